"""The source lines and the instructions around a site."""

import textwrap
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import Element

from bento.judging.findings.binaries import Binary
from bento.judging.findings.places import Place
from bento.support.names import short_name
from bento.surface.reporting.html.elements import tag

_CONTEXT = 4
_LARGEST_SOURCE = 16 << 20
_LONGEST_LINE = 200


class Excerpts:
    def __init__(self, binaries: dict[str, Binary]) -> None:
        self._binaries = binaries

    def of(self, place: Place, label: str) -> Element:
        frames = (tag("li", f"{short_name(f.function)} ({f.file}:{f.line})") for f in place.frames)
        return tag(
            "div",
            tag("h4", f"{label} {place}"),
            tag("ul", *frames, class_="frames") if len(place.frames) > 1 else None,
            tag("div", source_listing(place), self._disassembly(place), class_="pair"),
        )

    def _disassembly(self, place: Place) -> Element:
        binary = self._binaries.get(place.module)
        code = binary.listing(place.address, _CONTEXT) if binary else []
        if not code:
            return _absent("No disassembly: the traced file is gone, or has changed.")
        return _listing("disassembly", ((f"{at:x}", text, here) for at, text, here in code))


def source_listing(place: Place) -> Element:
    _, file, line = place.own_frame
    if not file:
        return _absent("No source line: that needs a build with -g, and llvm-symbolizer.")
    lines = _source_lines(file)
    if not 0 < line <= len(lines):
        return _absent(f"{file}:{line} is not on this machine.")
    numbers = range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(lines)) + 1)
    texts = textwrap.dedent("\n".join(lines[n - 1] for n in numbers)).split("\n")
    return _listing("source", ((str(n), t, n == line) for n, t in zip(numbers, texts, strict=True)))


@lru_cache(maxsize=32)
def _source_lines(file: str) -> list[str]:
    try:
        path = Path(file)
        if not path.is_file() or path.stat().st_size > _LARGEST_SOURCE:
            return []
        lines = path.read_bytes().splitlines()
    except (OSError, ValueError):
        return []
    return [line.decode(errors="replace").expandtabs(4)[:_LONGEST_LINE] for line in lines]


def _listing(style: str, lines: Iterable[tuple[str, str, bool]]) -> Element:
    rows = (
        tag("span", tag("b", label), text, class_="here" if here else None)
        for label, text, here in lines
    )
    return tag("pre", *rows, class_=style)


def _absent(reason: str) -> Element:
    return tag("p", reason, class_="muted")
