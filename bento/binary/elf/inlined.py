"""The names of inlined functions, from DWARF. Few are wanted, so little of it is ever parsed."""

import os
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from bento.binary.elf.image import Image
from bento.binary.elf.notes import build_id

_DEBUG_FOLDER = Path("/usr/lib/debug")
_CHECKSUM = 4
_Range = tuple[int, int]


class InlinedFunctions:
    """Those whose name holds a match of `wanted`. Damaged debug information counts as none."""

    def __init__(self, image: Image, wanted: re.Pattern[bytes]) -> None:
        self._image = image
        self._wanted = wanted
        self._in_unit = cache(self._read_unit)

    def at(self, address: int) -> list[str]:
        starts, units = self._units
        index = bisect_right(starts, address) - 1
        inlined = self._in_unit(units[index]) if index >= 0 else []
        return [name for (start, end), name in inlined if start <= address < end]

    @cached_property
    def _units(self) -> tuple[list[int], list[Any]]:
        """Where each range of code starts, and its compilation unit."""
        path = next(_files_with_dwarf(self._image), None)
        if path is None:
            return [], []
        # Loaded only here, since it is slow to import.
        from elftools.elf.elffile import ELFFile

        try:
            with path.open("rb") as stream:
                elf: Any = ELFFile(stream)
                strings = elf.get_section_by_name(".debug_str")
                if strings is None or not self._wanted.search(strings.data()):
                    return [], []
                units = elf.get_dwarf_info(
                    relocate_dwarf_sections=False, follow_links=False
                ).iter_CUs()
                found = {start: unit for unit in units for start, _ in _ranges(unit.get_top_DIE())}
        except Exception:  # pyelftools reports damage with errors of any type
            return [], []
        return sorted(found), [found[start] for start in sorted(found)]

    def _read_unit(self, unit: Any) -> list[tuple[_Range, str]]:
        try:
            return [
                (span, name.decode(errors="backslashreplace"))
                for entry in unit.iter_DIEs()
                if entry.tag == "DW_TAG_inlined_subroutine"
                and self._wanted.search(name := _name(entry))
                for span in _ranges(entry)
            ]
        except Exception:
            return []


def _files_with_dwarf(image: Image) -> Iterator[Path]:
    """The file itself, or a separate one where gdb would look for it."""
    if image.section(".debug_info"):
        yield image.path
    if identity := build_id(image):
        installed = _DEBUG_FOLDER / ".build-id" / identity[:2] / f"{identity[2:]}.debug"
        yield from filter(Path.is_file, [installed])
    if (link := image.section(".gnu_debuglink")) and link.size > _CHECKSUM:
        body = image.data[link.offset : link.offset + link.size]
        name, folder = os.fsdecode(body.partition(b"\0")[0]), image.path.resolve().parent
        for path in (
            folder / name,
            folder / ".debug" / name,
            Path(f"{_DEBUG_FOLDER}{folder}", name),
        ):
            if "/" not in name and _checksum(path) == body[-_CHECKSUM:]:
                yield path


def _checksum(path: Path) -> bytes | None:
    total = 0
    try:
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            while chunk := stream.read(1 << 20):
                total = zlib.crc32(chunk, total)
    except OSError:
        return None
    return total.to_bytes(_CHECKSUM, "little")


def _name(entry: Any) -> bytes:
    for _ in range(4):
        if name := entry.attributes.get("DW_AT_name"):
            return name.value if isinstance(name.value, bytes) else b""
        links = [
            a for a in ("DW_AT_abstract_origin", "DW_AT_specification") if a in entry.attributes
        ]
        if not links or "alt" in entry.attributes[links[0]].form:
            break
        entry = entry.get_DIE_from_attribute(links[0])
    return b""


def _ranges(entry: Any) -> Iterator[_Range]:
    attributes, unit = entry.attributes, entry.cu
    if high := attributes.get("DW_AT_high_pc"):
        low = attributes["DW_AT_low_pc"].value
        yield low, high.value if high.form.startswith("DW_FORM_addr") else low + high.value
    elif listed := attributes.get("DW_AT_ranges"):
        first = unit.get_top_DIE().attributes.get("DW_AT_low_pc")
        base = first.value if first else 0
        for each in unit.dwarfinfo.range_lists().get_range_list_at_offset(listed.value, cu=unit):
            if hasattr(each, "base_address"):
                base = each.base_address
            else:
                start = 0 if each.is_absolute else base
                yield start + each.begin_offset, start + each.end_offset
