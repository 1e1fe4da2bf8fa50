"""Shows that two files load the same program, but for detours, start-up code and added segments."""

from collections.abc import Iterator

import numpy as np

from bento.binary import startup
from bento.binary.elf import Image, abi
from bento.binary.elf.notes import build_id_note
from bento.binary.startup import Startup

_MOVABLE_SEGMENTS = (abi.PT_INTERP, abi.PT_NOTE, abi.PT_GNU_PROPERTY)
_REBUILT_SEGMENTS = (abi.PT_LOAD, abi.PT_PHDR, abi.PT_GNU_EH_FRAME)
_OPTIONAL_TAGS = (abi.DT_RELACOUNT, abi.DT_SYMENT)
_CHUNK = 4 << 20
_MAX_STRAY = 64


class MismatchError(Exception):
    """The second file is not made from the first."""


def stray_changes(original: Image, patched: Image, detours: set[int]) -> list[int]:
    """The addresses of code that differs outside `detours`. Any other difference is a mismatch."""
    if original.header.type != patched.header.type:
        raise MismatchError("it is another kind of file")
    excused = _headers(original, patched) + _dynamic_section(original, patched)
    if note := build_id_note(original):
        excused.append(range(note.offset, note.offset + len(note.body)))
    _check_loads(original, patched)
    stray: list[int] = []
    for load in original.loads:
        for first in range(0, load.file_size, _CHUNK):
            size = min(_CHUNK, load.file_size - first)
            old, new = (image.read(load.address + first, size) for image in (original, patched))
            if len(old) != len(new):
                raise MismatchError("its segments differ")
            differs = (
                np.frombuffer(old, np.uint8) != np.frombuffer(new, np.uint8)
                if old != new
                else np.zeros(0, bool)
            )
            for span in excused:
                start = load.offset + first
                differs[max(span.start - start, 0) : max(span.stop - start, 0)] = False
            places = np.flatnonzero(differs)[: len(detours) + _MAX_STRAY + 1] + load.address + first
            stray += (address for address in places.tolist() if address not in detours)
            if len(stray) > _MAX_STRAY or not all(map(original.is_code, stray)):
                raise MismatchError(f"its contents differ, from {stray[0]:#x} on")
    return stray


def gained_permissions(original: Image, patched: Image) -> Iterator[str]:
    """The loader maps whole pages, so a new segment may not share one with an old."""
    for new in patched.loads:
        pages = _pages(new)
        olds = [
            old
            for old in original.loads
            if _pages(old).start < pages.stop and pages.start < _pages(old).stop
        ]
        # Old segments may share a page among themselves.
        held = [old for old in olds if 0 <= old.address - new.address < new.memory_size]
        if any(new.flags & ~old.flags for old in held or olds):
            yield f"the segment at {olds[0].address:#x} gains a permission"
        elif olds and not held and new not in original.loads:
            yield f"the new segment at {new.address:#x} shares a page with an old one"
        elif not olds and new.flags & abi.PF_W and new.flags & abi.PF_X:
            yield f"the new segment at {new.address:#x} is both writable and executable"


def _pages(load: abi.Segment) -> range:
    end = abi.round_up(load.address + load.memory_size, abi.PAGE)
    return range(load.address // abi.PAGE, end // abi.PAGE)


def starts_alike(original: Image, patched: Image) -> bool:
    starts = {(i.header.entry, i.dynamic_value(abi.DT_INIT)) for i in (original, patched)}
    return len(starts) == 1


def start_up(original: Image, patched: Image) -> Startup | None:
    """bento's start-up code, if the patched file runs that and then starts as the original does."""
    found = startup.match(patched)
    if found is None:
        return None
    entry, init = patched.header.entry, patched.dynamic_value(abi.DT_INIT)
    entry = found.entry if entry == found.address + startup.FROM_ENTRY else entry
    init = found.init if init == found.address + startup.FROM_INIT else init
    top = max(load.address + load.memory_size for load in original.loads)
    is_apart = min(found.address, found.data_address) >= top
    is_same = (entry, init) == (original.header.entry, original.dynamic_value(abi.DT_INIT))
    return found if is_apart and is_same else None


def _check_loads(original: Image, patched: Image) -> None:
    for old in original.loads:
        end = old.address + old.memory_size
        covering = [
            n for n in patched.loads if n.address < end and old.address < n.address + n.memory_size
        ]
        if len(covering) != bool(old.memory_size):
            raise MismatchError("its segments differ")
        for new in covering:
            holds = new.address <= old.address and end <= new.address + new.memory_size
            zeroed = old.memory_size > old.file_size
            is_zeroed = new.address + new.file_size == old.address + old.file_size
            if not holds or old.flags & ~new.flags or (zeroed and not is_zeroed):
                raise MismatchError("its segments differ")


def _headers(original: Image, patched: Image) -> list[range]:
    """The offsets of the headers, and of what has moved to make room for them."""
    header = patched.header
    table_end = header.segments_offset + header.segment_count * abi.SEGMENT.size
    excused = [range(abi.HEADER.size)]
    if header.segments_offset == original.header.segments_offset:
        excused.append(range(header.segments_offset, table_end))
    # The kernel reads these by offset, and the dynamic linker by address.
    for segment in patched.segments:
        is_table = segment.type == abi.PT_PHDR
        if is_table or (segment.type in _MOVABLE_SEGMENTS and segment not in original.segments):
            offset = header.segments_offset if is_table else segment.offset
            if patched.offset_of(segment.address) != offset:
                raise MismatchError("a program header's address and offset disagree")
    olds, news = (
        [s for s in i.segments if s.type not in _REBUILT_SEGMENTS] for i in (original, patched)
    )
    notes = [[s for s in segments if s.type == abi.PT_NOTE] for segments in (olds, news)]
    if len(notes[0]) > len(notes[1]) == 1 and not original.interpreter:
        # A static program's notes may share one header.
        first, last = notes[0][0], notes[0][-1]
        size = last.offset + last.file_size - first.offset
        joined = first._replace(file_size=size, memory_size=size, align=notes[1][0].align)
        olds = [joined if s == first else s for s in olds if s not in notes[0][1:]]
    if len(olds) != len(news):
        raise MismatchError("its program headers differ")
    for old, new in zip(olds, news, strict=True):
        if old == new:
            continue
        is_moved = old[:2] + old[5:] == new[:2] + new[5:] and old.type in _MOVABLE_SEGMENTS
        if not is_moved or _contents(original, old) != _contents(patched, new):
            raise MismatchError("its program headers differ")
        excused += (range(s.offset, s.offset + s.file_size) for s in (old, new))
    return excused


def _contents(image: Image, segment: abi.Segment) -> bytes:
    data, note = image.read(segment.address, segment.file_size), build_id_note(image)
    return data.replace(note.body, b"") if note else data


def _dynamic_section(original: Image, patched: Image) -> list[range]:
    segment = original.segment(abi.PT_DYNAMIC)
    excused = [range(segment.offset, segment.offset + segment.file_size)] if segment else []
    # `--with-libraries` has a file look beside itself first.
    looks_beside = any(p.split(":")[0] == "$ORIGIN" for p in patched.dynamic_strings(abi.DT_RPATH))
    free = {abi.DT_INIT, *(abi.DT_RPATH, abi.DT_RUNPATH, abi.DT_STRSZ) * looks_beside}
    for tag in (original.dynamic.keys() | patched.dynamic.keys()) - free:
        old, new = original.dynamic.get(tag), patched.dynamic.get(tag)
        if old == new or (tag in _OPTIONAL_TAGS and new is None):
            continue
        table = next((s for s in original.sections if [s.address] == old and s.size), None)
        if tag not in abi.TABLE_TAGS or table is None or new is None:
            raise MismatchError("its dynamic section differs")
        if original.read(table.address, table.size) != patched.read(new[0], table.size):
            raise MismatchError(f"its {table.name} differs")
        excused.append(range(table.offset, table.offset + table.size))
    return excused
