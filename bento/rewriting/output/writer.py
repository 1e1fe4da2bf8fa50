"""Puts the output together. No address of the original's code or data changes."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bento.binary import startup
from bento.binary.elf import Image, Record, abi, build_id, load_image
from bento.binary.elf.abi import Section, Segment, round_up
from bento.binary.elf.notes import CODE_SECTION, DATA_SECTION, build_id_note
from bento.rewriting.output.pieces import Piece
from bento.rewriting.output.room import Block, Room, content_end
from bento.rewriting.output.sections import Sections
from bento.rewriting.output.unwinding import unwind_tables
from bento.support.errors import BentoError

MOVED_HEADERS = "its program header table had no room to grow, and was moved; do not strip it"


class Added(NamedTuple):
    room: Room
    pieces: list[Piece]  # ascending, from the room's code address
    words: list[int]
    asks_kernel: bool
    search_path: str | None = None  # for the dynamic linker, in place of the file's own


def write_output(
    image: Image, path: Path, writes: dict[int, bytes], added: Added | None, record: Record
) -> list[str]:
    """Returns warnings. The record gains the original's build ID.

    Raises OverflowError if the new tables cannot reach the old code.
    """
    record.original_build_id = record.original_build_id or build_id(image)
    shutil.copyfile(image.path, path)
    with path.open("r+b") as file:
        file.truncate(end := content_end(image))
        writer = _Writer(image, file)
        for address, data in writes.items():
            writer.put(image.offset_of(address) or 0, data)
        if added is not None:
            writer.add(added)
        writer.finish(record)
        file.seek(0, os.SEEK_END)
        file.write(memoryview(image.data)[end:])
    return [MOVED_HEADERS] if added and added.room.growth is None else []


def write_record(path: Path, record: Record) -> None:
    """Add the note to another program's output."""
    image = load_image(path)
    with path.open("r+b") as file:
        Sections(image, file).finish(image.header, record)


class _Writer:
    def __init__(self, image: Image, file: BinaryIO) -> None:
        self._image = image
        self._file = file
        self._header = image.header
        self._segments = list(image.segments)
        self._sections = Sections(image, file)
        self._moves: dict[Block, tuple[int, int]] = {}  # to a new offset and address
        self._new_tags: dict[int, int] = {}  # of dynamic entries, by offset
        self._digest = hashlib.shake_256()

    def put(self, offset: int, data: bytes | bytearray | memoryview) -> None:
        self._file.seek(offset)
        self._file.write(data)

    def add(self, added: Added) -> None:
        room, image = added.room, self._image
        shift = room.segment_offset - room.segment_address
        code = bytearray()
        for piece in added.pieces:
            code += b"\xcc" * (piece.start - room.code_address - len(code)) + piece.code
        code += b"\xcc" * (-len(code) % 64)
        code += self._hook_startup(added, room.code_address + len(code))
        self._digest.update(code)
        self.put(room.code_address + shift, code)
        flags, place = abi.SHF_ALLOC | abi.SHF_EXECINSTR, (room.code_address + shift, len(code))
        self._add_data(room)
        text = Section(
            CODE_SECTION, 0, abi.SHT_PROGBITS, flags, room.code_address, *place, align=64
        )
        text_index = self._sections.add(text)
        end = room.code_address + len(code)
        tables = unwind_tables(image, added.pieces, round_up(end, 8))
        for name, address, data in (table for table in tables if table.data):
            self.put(address + shift, data)
            where = (address, address + shift, len(data))
            self._sections.add(Section(name, 0, abi.SHT_PROGBITS, abi.SHF_ALLOC, *where, align=8))
            end = address + len(data)
        if tables:
            self._set_unwind_index(tables[-1].address, shift, len(tables[-1].data))
        end = self._make_room_for_headers(room, end, shift)
        if added.search_path is not None:
            end = self._set_search_path(added.search_path, end, shift)
        size = end - room.segment_address
        self._add_load(abi.PF_R | abi.PF_X, room.segment_offset, room.segment_address, size)
        self._write_headers(room)
        self._sections.add_symbols(added.pieces, text_index)

    def finish(self, record: Record) -> None:
        if note := build_id_note(self._image):
            self._digest.update(note.body + record.to_note())
            moved = self._moved(note.offset)
            self.put(moved[0] if moved else note.offset, self._digest.digest(len(note.body)))
        self._sections.finish(self._header, record)

    def _hook_startup(self, added: Added, address: int) -> bytes:
        """A program starts at its entry point, a library at DT_INIT, and some files at either."""
        image = self._image
        entry = image.header.entry if image.is_code(image.header.entry) else 0
        is_program = image.dynamic_value(abi.DT_FLAGS_1) & abi.DF_1_PIE
        init = 0
        if entry:
            self._header = self._header._replace(entry=address + startup.FROM_ENTRY)
        if image.is_position_independent and not (entry and is_program):
            init = image.dynamic_value(abi.DT_INIT)
            self._set_dynamic(abi.DT_INIT, address + startup.FROM_INIT)
        data = added.room.data_address
        return startup.build(
            startup.Startup(address, data, added.words, added.asks_kernel, entry, init)
        )

    def _dynamic_entries(self) -> list[tuple[int, ...]]:
        """The offset, tag and value of each, with the spare ones at the end."""
        segment = self._image.segment(abi.PT_DYNAMIC)
        if segment is None:
            return []
        offsets = range(segment.offset, segment.offset + segment.file_size - 15, abi.DYNAMIC.size)
        return [(at, *abi.DYNAMIC.unpack_from(self._image.data, at)) for at in offsets[: 1 << 16]]

    def _set_dynamic(self, tag: int, value: int, *replaced: int) -> None:
        entries = [(at, self._new_tags.get(at, old)) for at, old, _ in self._dynamic_entries()]
        spare = [offset for offset, old in entries if old == 0][:2]
        own = [offset for offset, old in entries if old in (tag, *replaced)]
        # Both of these only repeat what the dynamic linker knows anyway.
        others = spare[:-1] + [
            at for at, old in entries if old in (abi.DT_RELACOUNT, abi.DT_SYMENT)
        ]
        if not own and not others:
            raise BentoError(f"{self._image.path}: its dynamic section has no room for an entry")
        for offset in own or others[:1]:
            self._new_tags[offset] = tag
            self.put(offset, abi.DYNAMIC.pack(tag, value))

    def _set_search_path(self, path: str, address: int, shift: int) -> int:
        """The string table moves here, so as to grow. Unlike DT_RUNPATH, DT_RPATH also serves the
        libraries' own needs. Returns where the table ends."""
        image = self._image
        old = image.read(image.dynamic_value(abi.DT_STRTAB), image.dynamic_value(abi.DT_STRSZ))
        table = old + os.fsencode(path) + b"\0"
        self.put(address + shift, table)
        self._set_dynamic(abi.DT_STRTAB, address)
        self._set_dynamic(abi.DT_STRSZ, len(table))
        self._set_dynamic(abi.DT_RPATH, len(old), abi.DT_RUNPATH)
        for number, section in enumerate(self._sections.all):
            if section.type == abi.SHT_STRTAB and section.flags & abi.SHF_ALLOC:
                self._sections.all[number] = section._replace(
                    offset=address + shift, address=address, size=len(table)
                )
        return address + len(table)

    def _add_data(self, room: Room) -> None:
        kind, offset = abi.SHT_PROGBITS, room.data_offset
        if offset is None:
            last = max(self._image.loads, key=lambda load: load.address + load.memory_size)
            grown = last._replace(memory_size=room.data_address + room.data_size - last.address)
            self._segments[self._segments.index(last)] = grown
            kind, offset = abi.SHT_NOBITS, last.offset + last.file_size
        else:
            self._add_load(abi.PF_R | abi.PF_W, offset, room.data_address, room.data_size)
        place = (room.data_address, offset, room.data_size)
        flags = abi.SHF_ALLOC | abi.SHF_WRITE
        self._sections.add(Section(DATA_SECTION, 0, kind, flags, *place, align=64))

    def _add_load(self, flags: int, offset: int, address: int, size: int) -> None:
        load = Segment(abi.PT_LOAD, flags, offset, address, address, size, size, abi.PAGE)
        last = max(n for n, segment in enumerate(self._segments) if segment.type == abi.PT_LOAD)
        self._segments.insert(last + 1, load)

    def _set_unwind_index(self, address: int, shift: int, size: int) -> None:
        place = (address + shift, address, address, size, size)
        index = Segment(abi.PT_GNU_EH_FRAME, abi.PF_R, *place, 4)
        self._segments = [index if s.type == index.type else s for s in self._segments]
        if index not in self._segments:
            self._segments.append(index)

    def _make_room_for_headers(self, room: Room, end: int, shift: int) -> int:
        """Returns where the new segment then ends."""
        image, growth, first = self._image, room.growth, self._image.loads[0]
        if growth is None:
            return end
        self._moves = {block: (at, first.address + at) for block, at in growth.near.items()}
        for block in growth.far:
            end = round_up(end, block.align)
            self._moves[block] = end + shift, end
            end += block.size
        for block in self._moves:
            self.put(block.offset, bytes(block.size))
        for block, (offset, _) in self._moves.items():
            self.put(offset, image.file_bytes(block.offset, block.size, "a table"))
        for number, section in enumerate(self._sections.all):
            if section.flags & abi.SHF_ALLOC and (to := self._moved(section.offset)):
                self._sections.all[number] = section._replace(offset=to[0], address=to[1])
        for number, segment in enumerate(self._segments):
            if segment.type != abi.PT_LOAD and (to := self._moved(segment.offset)):
                self._segments[number] = segment._replace(
                    offset=to[0], address=to[1], physical=to[1]
                )
        for offset, tag, value in self._dynamic_entries():
            if tag in abi.TABLE_TAGS and (to := self._moved(value - first.address)):
                self.put(offset, abi.DYNAMIC.pack(tag, to[1]))
        if growth.merges_notes:
            note, other = (s for s in self._segments if s.type == abi.PT_NOTE)
            size = note.file_size + other.file_size
            joined = note._replace(file_size=size, memory_size=size, align=other.align)
            self._segments = [joined if s == note else s for s in self._segments if s != other]
        number = next(n for n, s in enumerate(self._segments) if s.type == abi.PT_LOAD)
        load, size = self._segments[number], growth.first_load_end
        zeroed = load.memory_size - load.file_size
        self._segments[number] = load._replace(file_size=size, memory_size=size + zeroed)
        return end

    def _moved(self, offset: int) -> tuple[int, int] | None:
        for block, (new_offset, address) in self._moves.items():
            if 0 <= (inside := offset - block.offset) < block.size:
                return new_offset + inside, address + inside
        return None

    def _write_headers(self, room: Room) -> None:
        size, segments = len(self._segments) * abi.SEGMENT.size, self._segments
        self._header = self._header._replace(segment_count=len(segments))
        if room.growth is None:
            self._header = self._header._replace(segments_offset=room.segment_offset)
        for number, segment in enumerate(segments):
            if segment.type == abi.PT_PHDR:
                address = room.segment_address if room.growth is None else segment.address
                place = (self._header.segments_offset, address, address, size, size)
                segments[number] = Segment(abi.PT_PHDR, segment.flags, *place, segment.align)
        self.put(self._header.segments_offset, b"".join(abi.SEGMENT.pack(*s) for s in segments))
