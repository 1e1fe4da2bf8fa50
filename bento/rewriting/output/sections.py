"""The section headers, the symbols and the record, which go after everything that is loaded."""

import os
from typing import BinaryIO

from bento.binary.elf import Image, Record, abi
from bento.binary.elf.abi import ElfHeader, Section, round_up
from bento.binary.elf.notes import RECORD_SECTION
from bento.rewriting.output.pieces import Piece


class Sections:
    def __init__(self, image: Image, file: BinaryIO) -> None:
        self._image = image
        self._file = file
        self.all = list(image.sections) or [Section("")]
        self._names_index = image.header.names_index
        if image.sections:
            self._names = self._contents(image.sections[self._names_index])
        else:
            self._names = bytearray(1)
            self._names_index = self.add(Section(".shstrtab", 0, abi.SHT_STRTAB, align=1))

    def add(self, section: Section) -> int:
        """An older section of that name gives the name up."""
        for index, old in enumerate(self.all):
            if old.name == section.name:
                self.all[index] = self._named(old, f".bento.old{old.name}")
        self.all.append(self._named(section, section.name))
        return len(self.all) - 1

    def add_symbols(self, pieces: list[Piece], section: int) -> None:
        """Name the new code for debuggers and profilers. These read the exported symbols only if
        there are no others, so a stripped library's new table starts with those."""
        tables = {s.type: n for n, s in enumerate(self._image.sections)}
        index = tables.get(abi.SHT_SYMTAB, tables.get(abi.SHT_DYNSYM))
        if index is None or self.all[index].link >= len(self._image.sections):
            return
        table = self._image.sections[index]
        if table.type == abi.SHT_DYNSYM and all(p.name.startswith("sub_") for p in pieces):
            return
        is_shared = table.link == self._names_index
        symbols = self._contents(table)
        names = self._names if is_shared else self._contents(self._image.sections[table.link])
        if table.type == abi.SHT_DYNSYM:
            link = self.add(Section(".strtab", 0, abi.SHT_STRTAB, align=1))
            table = table._replace(
                name=".symtab", type=abi.SHT_SYMTAB, flags=0, address=0, link=link
            )
            index = self.add(table)
        info = abi.STB_GLOBAL << 4 | abi.STT_FUNC
        for piece in pieces:
            symbols += abi.SYMBOL.pack(len(names), info, 0, section, piece.start, len(piece.code))
            names += f"{piece.name}.bento\0".encode()
        self._store(index, symbols)
        self._store(table.link, names)

    def finish(self, header: ElfHeader, record: Record) -> None:
        names = [section.name for section in self.all]
        if RECORD_SECTION in names:
            self._store(names.index(RECORD_SECTION), record.to_note())
        else:
            self._store(
                self.add(Section(RECORD_SECTION, 0, abi.SHT_NOTE, align=4)), record.to_note()
            )
        self._store(self._names_index, self._names)
        header = header._replace(
            sections_offset=self._append(b"".join(abi.SECTION.pack(*s[1:]) for s in self.all)),
            section_entry_size=abi.SECTION.size,
            section_count=len(self.all),
            names_index=self._names_index,
        )
        self._file.seek(0)
        self._file.write(abi.HEADER.pack(*header))

    def _named(self, section: Section, name: str) -> Section:
        section = section._replace(name=name, name_index=len(self._names))
        self._names += name.encode() + b"\0"
        return section

    def _store(self, index: int, data: bytes | bytearray) -> None:
        self.all[index] = self.all[index]._replace(offset=self._append(data), size=len(data))

    def _contents(self, section: Section) -> bytearray:
        return bytearray(self._image.file_bytes(section.offset, section.size, section.name))

    def _append(self, data: bytes | bytearray) -> int:
        offset = self._file.seek(round_up(self._file.seek(0, os.SEEK_END), 8))
        self._file.write(data)
        return offset
