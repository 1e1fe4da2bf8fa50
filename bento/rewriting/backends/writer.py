"""Writes the output: changed bytes, one added segment, and section headers that describe it.

No existing address or file offset changes. The segment takes over a PT_NOTE entry, and has a
section of its own, without which `strip` would drop it.
"""

import os
import shutil
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bento.binary.elf import Image, Record, abi, load_image
from bento.binary.elf.abi import Section, Segment, round_up
from bento.binary.elf.notes import (
    CODE_SECTION,
    RECORD_SECTION,
    UNWIND_INDEX_SECTION,
    UNWIND_SECTION,
)
from bento.binary.flow import Function
from bento.rewriting.backends.assembler import Assembled, Item, Label, assemble
from bento.rewriting.backends.unwinding import frame_program, unwind_data

_CODE_ALIGNMENT = 16
_CET_PROPERTY = struct.pack("<II", 0xC0000002, 4)
MOVED_HEADERS = "it has no spare program header, so the table was moved; do not strip the output"


class _Piece(NamedTuple):
    name: str
    start: int
    assembled: Assembled


class AddedCode:
    """The contents of the added segment: a carried blob, then each function's moved code."""

    def __init__(self, image: Image, blob: bytes = b"") -> None:
        self.spare = _spare_header(image)
        top = max(load.address + load.memory_size for load in image.loads)
        self.offset = round_up(len(image.data), abi.PAGE)
        self.segment_address = self.address = round_up(top, abi.PAGE)
        if self.spare is None:
            # Old kernels find the headers at the load address plus their file offset.
            bias = image.loads[0].address - image.loads[0].offset
            self.offset = max(self.offset, self.address - bias)
            self.segment_address = self.offset + bias
            table_size = (len(image.segments) + 1) * abi.SEGMENT.size
            self.address = self.segment_address + round_up(table_size, abi.PAGE)
        self.code = bytearray(blob)
        self.pieces: list[_Piece] = []

    def append(self, function: Function, items: list[Item]) -> dict[Label, int]:
        start = self.address + round_up(len(self.code), _CODE_ALIGNMENT)
        assembled = assemble(items, start, self.address)
        self.code += b"\xcc" * (start - self.address - len(self.code)) + assembled.code
        self.pieces.append(_Piece(f"{function.name}.bento", start, assembled))
        return assembled.labels


def _spare_header(image: Image) -> int | None:
    """PT_GNU_PROPERTY repeats the property note's entry, but glibc reads CET marks from that."""

    def cost(index: int) -> int:
        note = image.segments[index]
        if note.type == abi.PT_NULL:
            return 0
        if note.align != 8:
            return 2
        return 3 if _CET_PROPERTY in image.data[note.offset : note.offset + note.file_size] else 1

    spare = [n for n, s in enumerate(image.segments) if s.type in (abi.PT_NULL, abi.PT_NOTE)]
    return min(spare, key=cost, default=None)


def write_output(image: Image, path: Path, writes: dict[int, int], added: AddedCode) -> list[str]:
    """Returns warnings."""
    copy_file(image, path)
    with path.open("r+b") as file:
        for address, data in _runs(writes):
            offset = image.offset_of(address)
            assert offset is not None
            file.seek(offset)
            file.write(data)
        if not added.code:
            return []
        offset = added.offset + added.address - added.segment_address
        file.seek(offset)
        file.write(added.code)
        tables = _Tables(image, file)
        flags = abi.SHF_ALLOC | abi.SHF_EXECINSTR
        place = (added.address, offset, len(added.code))
        index = tables.add(Section(CODE_SECTION, 0, abi.SHT_PROGBITS, flags, *place, align=64))
        tables.add_segment(added, *_write_unwind_data(image, file, tables, added))
        tables.add_symbols(added.pieces, index)
        tables.finish()
    return [MOVED_HEADERS] if added.spare is None else []


def _write_unwind_data(
    image: Image, file: BinaryIO, tables: "_Tables", added: AddedCode
) -> tuple[int, Segment | None]:
    """Returns where the added segment ends, and the new PT_GNU_EH_FRAME if there is one."""
    end = added.address + len(added.code)
    address = round_up(end, 8)
    pieces = [
        (p.start, len(p.assembled.code), frame_program(p.assembled, p.start)) for p in added.pieces
    ]
    found = None if image.section(CODE_SECTION) else unwind_data(image, pieces, address)
    if found is None:
        return end, None
    data, table_size = found
    offset = file.seek(added.offset + address - added.segment_address)
    file.write(data)
    for name, skip, size in (
        (UNWIND_INDEX_SECTION, 0, table_size),
        (UNWIND_SECTION, table_size, len(data) - table_size),
    ):
        place = (address + skip, offset + skip, size)
        tables.add(Section(name, 0, abi.SHT_PROGBITS, abi.SHF_ALLOC, *place, align=8))
    table = (offset, address, address, table_size, table_size)
    return address + len(data), Segment(abi.PT_GNU_EH_FRAME, abi.PF_R, *table, 4)


def copy_file(image: Image, path: Path) -> None:
    shutil.copyfile(image.path, path)


def write_record(path: Path, record: Record) -> None:
    """Add the note to a finished output, or replace the one that it has."""
    image = load_image(path)
    with path.open("r+b") as file:
        tables, note = _Tables(image, file), record.to_note()
        old = image.section(RECORD_SECTION)
        new = Section(RECORD_SECTION, 0, abi.SHT_NOTE, align=4)
        tables.store(image.sections.index(old) if old else tables.add(new), note)
        tables.finish()


def _runs(writes: dict[int, int]) -> list[tuple[int, bytearray]]:
    runs: list[tuple[int, bytearray]] = []
    for address, byte in sorted(writes.items()):
        if not runs or runs[-1][0] + len(runs[-1][1]) != address:
            runs.append((address, bytearray()))
        runs[-1][1].append(byte)
    return runs


class _Tables:
    """Grown copies of the header tables, which go at the end of the file."""

    def __init__(self, image: Image, file: BinaryIO) -> None:
        self._image = image
        self._file = file
        self._header = image.header._replace(section_entry_size=abi.SECTION.size)
        self._sections = list(image.sections)
        if not self._sections:
            self._sections = [Section(""), Section(".shstrtab", 1, abi.SHT_STRTAB, align=1)]
            self._header = self._header._replace(names_index=1)
            self._names = bytearray(b"\0.shstrtab\0")
        else:
            self._names = self._contents(self._header.names_index)

    def add(self, section: Section) -> int:
        self._sections.append(section._replace(name_index=len(self._names)))
        self._names += section.name.encode() + b"\0"
        return len(self._sections) - 1

    def store(self, index: int, data: bytes | bytearray) -> None:
        self._sections[index] = self._sections[index]._replace(
            offset=self._append(data), size=len(data)
        )

    def add_symbols(self, pieces: list[_Piece], section: int) -> None:
        """Name the moved code for debuggers and profilers, unless the file is stripped."""
        index = next((n for n, s in enumerate(self._sections) if s.type == abi.SHT_SYMTAB), None)
        if index is None:
            return
        link = self._sections[index].link
        is_shared = link == self._header.names_index
        symbols, names = self._contents(index), self._names if is_shared else self._contents(link)
        info = abi.STB_GLOBAL << 4 | abi.STT_FUNC
        for name, address, assembled in pieces:
            symbols += abi.SYMBOL.pack(len(names), info, 0, section, address, len(assembled.code))
            names += name.encode() + b"\0"
        self.store(index, symbols)
        self.store(link, names)

    def add_segment(self, added: AddedCode, end: int, unwind_index: Segment | None) -> None:
        size = end - added.segment_address
        place = (added.offset, added.segment_address, added.segment_address)
        load = Segment(abi.PT_LOAD, abi.PF_R | abi.PF_X, *place, size, size, abi.PAGE)
        segments = [s for n, s in enumerate(self._image.segments) if n != added.spare]
        if unwind_index is not None:
            segments = [unwind_index if s.type == unwind_index.type else s for s in segments]
        last_load = max(n for n, segment in enumerate(segments) if segment.type == abi.PT_LOAD)
        segments.insert(last_load + 1, load)
        if added.spare is None:
            size = len(segments) * abi.SEGMENT.size
            table = Segment(abi.PT_PHDR, abi.PF_R, *place, size, size, 8)
            segments = [table if s.type == abi.PT_PHDR else s for s in segments]
            self._header = self._header._replace(
                segments_offset=added.offset, segment_count=len(segments)
            )
        self._file.seek(self._header.segments_offset)
        self._file.write(b"".join(abi.SEGMENT.pack(*segment) for segment in segments))

    def finish(self) -> None:
        self.store(self._header.names_index, self._names)
        offset = self._append(b"".join(abi.SECTION.pack(*s[1:]) for s in self._sections))
        header = self._header._replace(sections_offset=offset, section_count=len(self._sections))
        self._file.seek(0)
        self._file.write(abi.HEADER.pack(*header))

    def _contents(self, index: int) -> bytearray:
        section = self._sections[index]
        return bytearray(self._image.file_bytes(section.offset, section.size, section.name))

    def _append(self, data: bytes | bytearray) -> int:
        offset = self._file.seek(round_up(self._file.seek(0, os.SEEK_END), 8))
        self._file.write(data)
        return offset
