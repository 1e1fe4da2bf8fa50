"""An x86-64 ELF file, checked once so that later stages can read it without fear."""

import mmap
import os
import stat
import struct
from bisect import bisect_right
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bento.binary.elf import abi
from bento.binary.elf.abi import ElfHeader, Section, Segment
from bento.binary.elf.e9maps import e9patch_mappings
from bento.support.errors import BentoError
from bento.support.files import StrPath

MAX_FILE_SIZE = 2 << 30
_MAX_NAME = 4096
_ADDRESS_LIMIT = 1 << 56


class Span(NamedTuple):
    start: int
    end: int


class Image:
    """Headers and bytes. Addresses are those in the file, before any load bias."""

    def __init__(self, path: Path, data: mmap.mmap, mode: int) -> None:
        self.path = path
        self.data = data
        self.mode = mode
        self.header = self._read_header()
        self.segments = self._read_segments()
        self.sections = self._read_sections()
        self.loads = [segment for segment in self.segments if segment.type == abi.PT_LOAD]
        if not self.loads:
            raise self.damaged("it has no loadable segment")
        self.overlays = e9patch_mappings(data, self.loads)
        self._overlay_starts = [overlay.address for overlay in self.overlays]

    def damaged(self, cause: str) -> BentoError:
        return BentoError(f"{self.path}: damaged ELF file: {cause}")

    def file_bytes(self, offset: int, size: int, what: str) -> memoryview:
        if offset + size > len(self.data):
            raise BentoError(
                f"{self.path}: truncated or damaged ELF file: {what} at {offset:#x} "
                f"runs past the end, {len(self.data):#x}"
            )
        return memoryview(self.data)[offset : offset + size]

    def string(self, table: int, table_size: int, index: int) -> str:
        start = min(table + index, len(self.data))
        text = self.data[start : max(start, min(table + table_size, start + _MAX_NAME))]
        return text.partition(b"\0")[0].decode(errors="backslashreplace")

    def segment_at(self, address: int) -> Segment | None:
        """The mapping whose file bytes the running program sees at `address`."""
        index = bisect_right(self._overlay_starts, address)
        for segment in (*self.overlays[max(index - 1, 0) : index], *reversed(self.loads)):
            if 0 <= address - segment.address < segment.file_size:
                return segment
        return None

    def offset_of(self, address: int) -> int | None:
        segment = self.segment_at(address)
        return None if segment is None else segment.offset + address - segment.address

    def read(self, address: int, size: int) -> bytes:
        """Up to `size` bytes; fewer where the file's part of the memory image ends."""
        pieces = []
        while size > 0 and (segment := self.segment_at(address)) is not None:
            inside = address - segment.address
            length = min(size, segment.file_size - inside)
            if self.overlays:
                length = min(length, abi.PAGE - address % abi.PAGE)
            pieces.append(self.data[segment.offset + inside : segment.offset + inside + length])
            address += length
            size -= length
        return b"".join(pieces)

    def is_read_only(self, address: int) -> bool:
        segment = self.segment_at(address)
        return segment is not None and not segment.flags & abi.PF_W

    def is_code(self, address: int) -> bool:
        index = bisect_right(self.code, (address, _ADDRESS_LIMIT))
        return index > 0 and address < self.code[index - 1].end

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def segment(self, kind: int) -> Segment | None:
        return next((segment for segment in self.segments if segment.type == kind), None)

    @property
    def is_position_independent(self) -> bool:
        return self.header.type == abi.ET_DYN

    @cached_property
    def code(self) -> list[Span]:
        """Sorted, disjoint ranges that may hold instructions."""
        spans = []
        for load in self.loads:
            if not load.flags & abi.PF_X:
                continue
            end = load.address + load.file_size
            described = [
                Span(section.address, min(section.address + section.size, end))
                for section in self.sections
                if section.flags & abi.SHF_EXECINSTR and load.address <= section.address < end
            ]
            spans += described or [Span(load.address, end)]
        disjoint: list[Span] = []
        spans += (Span(m.address, m.address + m.file_size) for m in self.overlays if not m.physical)
        for start, end in sorted(spans):
            start = max(start, disjoint[-1].end) if disjoint else start
            if start < end:
                disjoint.append(Span(start, end))
        return disjoint

    @cached_property
    def interpreter(self) -> str | None:
        segment = self.segment(abi.PT_INTERP)
        return None if segment is None else self.string(segment.offset, segment.file_size, 0)

    @cached_property
    def dynamic(self) -> dict[int, list[int]]:
        """The values of each tag of the dynamic section."""
        tags: dict[int, list[int]] = {}
        segment = self.segment(abi.PT_DYNAMIC)
        if segment is not None:
            table = self.file_bytes(segment.offset, segment.file_size // 16 * 16, "PT_DYNAMIC")
            for tag, value in struct.iter_unpack("<qQ", table[: 1 << 20]):
                if tag == 0:
                    break
                tags.setdefault(tag, []).append(value)
        return tags

    def dynamic_value(self, tag: int) -> int:
        return self.dynamic.get(tag, [0])[0]

    def dynamic_string(self, index: int) -> str:
        table = self.offset_of(self.dynamic_value(abi.DT_STRTAB))
        if table is None:
            raise self.damaged("its dynamic string table is not in any segment")
        return self.string(table, self.dynamic_value(abi.DT_STRSZ), index)

    def dynamic_strings(self, tag: int) -> list[str]:
        return [self.dynamic_string(index) for index in self.dynamic.get(tag, [])]

    @property
    def needed(self) -> list[str]:
        return self.dynamic_strings(abi.DT_NEEDED)

    def _read_header(self) -> ElfHeader:
        header = ElfHeader(*abi.HEADER.unpack(self.file_bytes(0, abi.HEADER.size, "the header")))
        problem = _unsupported(header)
        if problem:
            raise BentoError(f"{self.path}: {problem}")
        return header

    def _read_segments(self) -> list[Segment]:
        header = self.header
        if header.segment_entry_size != abi.SEGMENT.size or header.segment_count > 1024:
            raise self.damaged("its program header table has a wrong size")
        size = header.segment_count * abi.SEGMENT.size
        table = self.file_bytes(header.segments_offset, size, "the program header table")
        segments = [Segment(*fields) for fields in abi.SEGMENT.iter_unpack(table)]
        for number, segment in enumerate(segments):
            if segment.file_size:
                self.file_bytes(segment.offset, segment.file_size, f"segment {number}")
            if segment.type == abi.PT_LOAD and (
                segment.file_size > segment.memory_size
                or segment.address + segment.memory_size > _ADDRESS_LIMIT
                or (segment.address - segment.offset) % abi.PAGE
            ):
                raise self.damaged(f"segment {number} cannot be loaded as a program's")
        loaded = sum(s.file_size for s in segments if s.type == abi.PT_LOAD)
        if loaded > 2 * len(self.data):
            raise self.damaged("its segments overlap")
        return segments

    def _read_sections(self) -> list[Section]:
        header = self.header
        if not header.sections_offset:
            return []
        if not 0 < header.section_count < abi.SHN_LORESERVE - 8:
            raise self.damaged("it has no sections, or more than 65,000")
        if header.section_entry_size != abi.SECTION.size:
            raise self.damaged("its section headers have a wrong size")
        if header.names_index >= header.section_count:
            raise self.damaged("its table of section names does not exist")
        size = header.section_count * abi.SECTION.size
        table = self.file_bytes(header.sections_offset, size, "the section header table")
        unnamed = [Section("", *fields) for fields in abi.SECTION.iter_unpack(table)]
        for number, section in enumerate(unnamed):
            if section.type not in (abi.SHT_NULL, abi.SHT_NOBITS):
                self.file_bytes(section.offset, section.size, f"section {number}")
            elif section.type == abi.SHT_NOBITS and section.flags & abi.SHF_EXECINSTR:
                raise BentoError(f"{self.path}: it holds debug information only, and no code")
        names = unnamed[header.names_index]
        if names.type != abi.SHT_STRTAB:
            raise self.damaged("its table of section names is not a string table")
        return [
            section._replace(name=self.string(names.offset, names.size, section.name_index))
            for section in unnamed
        ]


def _unsupported(header: ElfHeader) -> str | None:
    word_size, byte_order = header.identity[4:6]
    if header.machine != abi.EM_X86_64 or word_size != 2 or byte_order != 1:
        from elftools.elf.descriptions import describe_e_machine
        from elftools.elf.enums import ENUM_E_MACHINE

        number = header.machine
        if byte_order == 2:
            number = int.from_bytes(number.to_bytes(2, "little"), "big")
        name = next((name for name, value in ENUM_E_MACHINE.items() if value == number), "")
        machine = {"EM_AARCH64": "Arm (AArch64)", "EM_ARM": "Arm"}.get(name)
        width = {1: "a 32-bit", 2: "a 64-bit"}.get(word_size, "a damaged")
        return (
            f"it is {width} binary for {machine or describe_e_machine(name)}; "
            "bento needs 64-bit x86-64"
        )
    if header.type in (abi.ET_EXEC, abi.ET_DYN):
        return None
    return {
        abi.ET_REL: "it is an object file; link it first",
        abi.ET_CORE: "it is a core dump, not a program",
    }.get(header.type, f"damaged ELF file: unknown file type {header.type}")


def _describe_foreign(start: bytes) -> str:
    for magic, kind in (
        (b"#!", "a script; name the binary that it starts"),
        ((b"!<arch>", b"!<thin>"), "an archive; link it into a program first"),
        ((b"PK\3\4", b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "an archive; unpack it first"),
        (b"MZ", "a Windows program, not an ELF binary"),
    ):
        if start.startswith(magic):
            return kind
    return "not an ELF binary" if start else "empty"


def load_image(path: StrPath) -> Image:
    path = Path(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise BentoError(f"{path}: it is {kind}")
        if status.st_size > MAX_FILE_SIZE:
            raise BentoError(f"{path}: it is larger than the limit of {MAX_FILE_SIZE >> 30} GiB")
        with path.open("rb") as file:
            start = file.read(8)
            if not start.startswith(b"\x7fELF"):
                raise BentoError(f"{path}: it is {_describe_foreign(start)}")
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise BentoError(f"{path}: {os.strerror(error.errno or 0).lower()}") from error
    return Image(path, data, stat.S_IMODE(status.st_mode))
