"""Function ranges and landing pads, from the unwind tables. Only what is asked for is parsed."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.binary.elf import abi
from bento.binary.elf.image import Image
from bento.binary.elf.notes import UNWIND_SECTION
from bento.binary.elf.reader import OMITTED, Reader

_SEARCH_TABLE_ENCODING = 0x3B


class FrameEntry(NamedTuple):
    start: int
    end: int
    exception_table: int
    size_field: int  # the address at which the entry stores `end - start`


class _Common(NamedTuple):
    address_encoding: int
    table_encoding: int
    is_signal_frame: bool


class UnwindTable:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._common: dict[int, _Common] = {}

    def around(self, address: int) -> tuple[FrameEntry | None, int | None]:
        """The last entry that starts at or before `address`, and where the next one starts."""
        starts, entries = self._index
        index = int(starts.searchsorted(address, "right"))
        before = self._entry(int(entries[index - 1])) if index else None
        return before, int(starts[index]) if index < len(starts) else None

    def landing_pads(self, entry: FrameEntry) -> set[int]:
        if not entry.exception_table:
            return set()
        reader = Reader(self._image, entry.exception_table)
        encoding = reader.integer(1)
        base = entry.start if encoding == OMITTED else reader.encoded(encoding)
        if reader.integer(1) != OMITTED:
            reader.leb128()
        encoding = reader.integer(1)
        end = reader.leb128() + reader.address
        pads = set()
        while reader.address < end:
            _, _, pad = (reader.encoded(encoding) for _ in range(3))
            reader.leb128()
            if pad:
                pads.add(base + pad)
        return pads

    @cached_property
    def _index(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        table = self.search_table()
        pairs = table[1] if table else np.array(sorted(self._walk()), np.int64).reshape(-1, 2)
        # The entries that bento adds describe pieces of functions, not functions.
        if added := self._image.section(UNWIND_SECTION):
            pairs = pairs[pairs[:, 1] < added.address]
        return pairs[:, 0].copy(), pairs[:, 1]

    def search_table(self) -> tuple[int, NDArray[np.int64]] | None:
        """The address of .eh_frame, and each function's start with the address of its entry."""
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
                entry = self._entry(place)
                if 0 < entry.start < entry.end < 1 << 62:
                    pairs.append((entry.start, place))
            reader.address = place + 4 + length
        return pairs

    def _entry(self, address: int) -> FrameEntry:
        reader = Reader(self._image, address + 4)
        common_address = address + 4 - reader.integer(4)
        if common_address not in self._common:
            self._common[common_address] = self._read_common(common_address)
        common = self._common[common_address]
        start = reader.encoded(common.address_encoding)
        size_field = reader.address
        end = start + reader.encoded(common.address_encoding & 15)
        table = 0
        if common.table_encoding != OMITTED and reader.leb128():
            table = reader.encoded(common.table_encoding)
        # A signal frame's entry starts one byte early, inside the padding before its code.
        return FrameEntry(start + common.is_signal_frame, end, table, size_field)

    def _read_common(self, address: int) -> _Common:
        reader = Reader(self._image, address + 8)
        version = reader.integer(1)
        augmentation = reader.text()
        address_encoding, table_encoding = 0, OMITTED
        if augmentation.startswith("z"):
            reader.leb128()
            reader.leb128()
            _ = reader.integer(1) if version == 1 else reader.leb128()
            reader.leb128()
            for letter in augmentation[1:]:
                if letter == "R":
                    address_encoding = reader.integer(1)
                elif letter == "L":
                    table_encoding = reader.integer(1)
                elif letter == "P":
                    reader.encoded(reader.integer(1) & 15)
        return _Common(address_encoding, table_encoding, "S" in augmentation)
