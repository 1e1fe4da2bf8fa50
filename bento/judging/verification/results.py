"""What a user sees of a run: its status, its output, its files and its pools."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from bento.judging.findings.sites import name_memory
from bento.judging.model import WORD
from bento.judging.verification.addresses import POINTER, Name, Pointers
from bento.judging.verification.runs import RecordedRun
from bento.judging.verification.violations import Violation
from bento.support.sparse import PAGE, data_ranges

_QUOTED = 80


@dataclass
class Mask:
    """What the original's own runs disagree on."""

    sites: set[int] = field(
        default_factory=set
    )  # of the first run, whose stores' data varies at large
    stores: set[tuple[int, Name]] = field(default_factory=set)  # a site, and a word where it does
    words: set[Name] = field(default_factory=set)
    lines: set[tuple[str, int]] = field(default_factory=set)
    streams: set[str] = field(default_factory=set)  # whose very number of lines varies

    def __ior__(self, other: "Mask") -> "Mask":
        """A site that varies at other words each time cannot be trusted at any."""
        self.sites |= {site for site, _ in other.stores - self.stores} & {
            site for site, _ in self.stores
        }
        for name, values in vars(other).items():
            getattr(self, name).update(values)
        return self

    def to_json(self) -> dict[str, int]:
        lines = sum(stream not in self.streams for stream, _ in self.lines)
        return {
            "pm_bytes": WORD * len(self.words),
            "output_lines": lines,
            "streams": len(self.streams),
        }


def different_status(old: RecordedRun, new: RecordedRun) -> Iterator[Violation]:
    before, after = old.trace.outcome, new.trace.outcome
    if before and after and before.status != after.status:
        yield Violation("different-status", f"the first run {before}, and the second {after}")


def different_output(
    old: RecordedRun, new: RecordedRun, mask: Mask, seen: Mask
) -> Iterator[Violation]:
    """All that differs is added to `seen`."""
    pointers = Pointers(old.space, new.space)
    olds, news = old.outputs, new.outputs
    for stream in (name for name in {**olds, **news} if name not in mask.streams):
        first, title = None, f"standard {stream}" if stream in old.streams else stream
        paths = (files.get(stream) or _untouched(stream) for files in (olds, news))
        for number, before, after in _different_lines(next(paths), next(paths), pointers):
            seen.lines.add((stream, number))
            if not (before and after):
                seen.streams.add(stream)
            if first is None and (stream, number) not in mask.lines:
                skipped = max((pointers.first_difference(before, after) or 0) - _QUOTED // 2, 0)
                a, b = (
                    line[skipped:][:_QUOTED].decode(errors="replace") for line in (before, after)
                )
                first = f"{title} differs at line {number:,}: {a!r}, then {b!r}"
        if first:
            yield Violation("different-output", first)


def different_pools(
    old: RecordedRun, new: RecordedRun, mask: Mask, seen: Mask
) -> Iterator[Violation]:
    if (len(old.space.pools), len(old.pools)) != (len(new.space.pools), len(new.pools)):
        yield Violation("different-pool", "the runs do not leave the same PM files")
        return
    pointers = Pointers(old.space, new.space)
    for (mapping, first), second in zip(old.pools.items(), new.pools.values(), strict=True):
        words = [old.space.locate(mapping, at) for at in _different_words(first, second, pointers)]
        seen.words.update(words)
        if word := next((word for word in words if word not in mask.words), None):
            place = name_memory(old.trace, mapping, word[1])
            yield Violation("different-pool", f"the final PM contents differ at {place}")


def _untouched(path: str) -> Path:
    return Path(path if os.path.isfile(path) else os.devnull)


def _different_lines(
    first: Path, second: Path, pointers: Pointers
) -> Iterator[tuple[int, bytes, bytes]]:
    with first.open("rb") as old_lines, second.open("rb") as new_lines:
        for number, (old, new) in enumerate(zip_longest(old_lines, new_lines, fillvalue=b""), 1):
            if old != new and not pointers.same_text(old, new):
                yield number, old, new


def _different_words(first: Path, second: Path, pointers: Pointers) -> Iterator[int]:
    sizes = first.stat().st_size, second.stat().st_size
    if sizes[0] != sizes[1]:
        yield min(sizes)
        return
    with first.open("rb") as old_file, second.open("rb") as new_file:
        files = old_file.fileno(), new_file.fileno()
        pages = {page for file in files for span in data_ranges(file) for page in span[::PAGE]}
        for page in sorted(pages):
            # The margins hold the rest of a pointer that crosses into or out of the page.
            start = max(page - POINTER, 0)
            old, new = (os.pread(file, page + PAGE + POINTER - start, start) for file in files)
            for at in range(page - start, page - start + PAGE, WORD) if old != new else ():
                if old[at : at + WORD] == new[at : at + WORD]:
                    continue
                near = slice(max(at - POINTER, 0), at + WORD + POINTER)
                word = range(at - near.start, at - near.start + WORD)
                if pointers.first_difference(old[near], new[near], word) is not None:
                    yield start + at
