"""The entries of the unwind tables, and their landing pads. Only what is asked for is parsed."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.binary.elf import abi
from bento.binary.elf.image import Image, Span
from bento.binary.elf.notes import UNWIND_SECTION
from bento.binary.elf.reader import OMITTED, PC_RELATIVE, Reader

_SEARCH_TABLE_ENCODING = 0x3B


class CommonEntry(NamedTuple):
    address: int
    address_encoding: int
    table_encoding: int
    is_signal_frame: bool
    has_augmentation: bool
    code_unit: int
    data_unit: int
    personality: tuple[int, int] | None  # the field's address and encoding
    program: Span


class FrameEntry(NamedTuple):
    start: int
    end: int
    exception_table: int
    common: CommonEntry
    program: Span


class CallSite(NamedTuple):
    start: int
    end: int
    pad: int  # from the table's base; 0 for none
    action: int


class ExceptionTable(NamedTuple):
    base: int
    call_sites: list[CallSite]
    actions: int
    type_encoding: int
    types_end: int


class UnwindTable:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._common: dict[int, CommonEntry] = {}

    def around(self, address: int) -> tuple[FrameEntry | None, int | None]:
        """The last entry that starts at or before `address`, and where the next one starts."""
        starts, entries = self._index
        index = int(starts.searchsorted(address, "right"))
        before = self.frame_entry(int(entries[index - 1])) if index else None
        return before, int(starts[index]) if index < len(starts) else None

    def landing_pads(self, entry: FrameEntry) -> set[int]:
        table = self.exception_table(entry)
        return {table.base + site.pad for site in table.call_sites if site.pad} if table else set()

    def exception_table(self, entry: FrameEntry) -> ExceptionTable | None:
        if not entry.exception_table:
            return None
        reader = Reader(self._image, entry.exception_table)
        encoding = reader.integer(1)
        has_base = encoding != OMITTED
        base = reader.encoded(encoding) if has_base else entry.start
        type_encoding = reader.integer(1)
        types_end = 0 if type_encoding == OMITTED else reader.leb128() + reader.address
        encoding = reader.integer(1)
        end, sites = reader.leb128() + reader.address, []
        while reader.address < end and not (
            has_base and self._is_sibling(reader.address, base, end)
        ):
            start, size, pad = (reader.encoded(encoding) for _ in range(3))
            start += entry.start
            sites.append(CallSite(start, start + size, pad, reader.leb128()))
        return ExceptionTable(base, sites, end, type_encoding, types_end)

    def _is_sibling(self, address: int, base: int, end: int) -> bool:
        """With a section for each block, the next block's table starts within this one's length."""
        for start in (address, address + -address % 4):
            encoding = self._image.read(start, 1)[0] if start + 9 < end else OMITTED
            if (
                encoding in (0, PC_RELATIVE)
                and Reader(self._image, start + 1).encoded(encoding) == base
            ):
                return True
        return False

    def all_entries(self) -> tuple[int, NDArray[np.int64]] | None:
        """The address of .eh_frame, and each function's start with the address of its entry."""
        if table := self._search_table():
            return table
        section, pairs = self._image.section(".eh_frame"), sorted(self._walk())
        return (section.address, np.array(pairs, np.int64)) if section and pairs else None

    @cached_property
    def _index(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        table = self.all_entries()
        pairs = table[1] if table else np.empty((0, 2), np.int64)
        # The entries that format 1 added describe pieces of functions, not functions.
        if added := self._image.section(UNWIND_SECTION):
            pairs = pairs[pairs[:, 1] < added.address]
        return pairs[:, 0].copy(), pairs[:, 1]

    def _search_table(self) -> tuple[int, NDArray[np.int64]] | None:
        segment = self._image.segment(abi.PT_GNU_EH_FRAME)
        if segment is None or not segment.file_size:
            return None
        reader = Reader(self._image, segment.address)
        version, frame_encoding, count_encoding, encoding = (reader.integer(1) for _ in range(4))
        if version != 1 or encoding != _SEARCH_TABLE_ENCODING:
            return None
        frames = reader.encoded(frame_encoding)
        size = reader.encoded(count_encoding) * 8
        table = self._image.read(reader.address, size)
        if len(table) != size:
            raise self._image.damaged("the index of its unwind table ends early")
        pairs = np.frombuffer(table, "<i4").reshape(-1, 2).astype(np.int64) + segment.address
        if (np.diff(pairs[:, 0]) < 0).any():
            raise self._image.damaged("the index of its unwind table is out of order")
        return frames, pairs

    def _walk(self) -> list[tuple[int, int]]:
        """Static programs have no search table."""
        section = self._image.section(".eh_frame")
        if section is None or not section.size:
            return []
        reader, pairs = Reader(self._image, section.address), []
        while (place := reader.address) + 8 <= section.address + section.size:
            length = reader.integer(4)
            if length and reader.integer(4):
                entry = self.frame_entry(place)
                if 0 < entry.start < entry.end < 1 << 62:
                    pairs.append((entry.start, place))
            reader.address = place + 4 + length
        return pairs

    def frame_entry(self, address: int) -> FrameEntry:
        reader = Reader(self._image, address)
        program_end = reader.integer(4) + reader.address
        common = self.common_entry(address + 4 - reader.integer(4))
        start = reader.encoded(common.address_encoding)
        end = start + reader.encoded(common.address_encoding & 15)
        size = reader.leb128() if common.has_augmentation else 0
        program = Span(reader.address + size, program_end)
        has_table = size and common.table_encoding != OMITTED
        table = reader.encoded(common.table_encoding) if has_table else 0
        # A signal frame's entry starts one byte early, inside the padding before its code.
        return FrameEntry(start + common.is_signal_frame, end, table, common, program)

    def common_entry(self, address: int) -> CommonEntry:
        if address not in self._common:
            self._common[address] = self._read_common(address)
        return self._common[address]

    def _read_common(self, address: int) -> CommonEntry:
        reader = Reader(self._image, address)
        end = reader.integer(4) + reader.address
        reader.integer(4)
        version, augmentation = reader.integer(1), reader.text()
        units = reader.leb128(), reader.leb128(signed=True)
        _ = reader.integer(1) if version == 1 else reader.leb128()
        address_encoding, table_encoding, personality = 0, OMITTED, None
        has_augmentation = augmentation.startswith("z")
        program = reader.leb128() + reader.address if has_augmentation else reader.address
        for letter in augmentation[1:] if has_augmentation else "":
            if letter == "R":
                address_encoding = reader.integer(1)
            elif letter == "L":
                table_encoding = reader.integer(1)
            elif letter == "P":
                encoding = reader.integer(1)
                personality = reader.address, encoding
                reader.encoded(encoding & 15)
        kind = (address_encoding, table_encoding, "S" in augmentation, has_augmentation)
        return CommonEntry(address, *kind, *units, personality, Span(program, end))
