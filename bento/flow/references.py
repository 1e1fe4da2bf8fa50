"""Finds what might refer to an address, by searching bytes instead of decoding the whole file."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.elf import Image, abi
from bento.elf.symbols import relocations

CALL, JUMP, LEA = range(3)
_CHUNK = 1 << 20
_Words = NDArray[np.int64]


class Reference(NamedTuple):
    """Bytes that look like a reference. Only decoding can tell whether they are one."""

    target: int
    source: int
    kind: int


class _Index:
    def __init__(self, rows: list[_Words], columns: int) -> None:
        table = np.concatenate([np.empty((columns, 0), np.int64), *rows], axis=1)
        # Sorting one packed column is several times faster than sorting indices.
        self._base = int(table[0].min(initial=0))
        self._shift = max(table.shape[1], 1).bit_length()
        keys = (table[0] - self._base) << self._shift | np.arange(table.shape[1])
        self._keys, self._table = np.sort(keys), table

    def between(self, start: int, end: int) -> list[list[int]]:
        limit = 1 << 62 - self._shift
        low, high = (
            self._keys.searchsorted(min(max(edge - self._base, 0), limit) << self._shift)
            for edge in (start, end)
        )
        rows: list[list[int]] = self._table[
            :, self._keys[low:high] & (1 << self._shift) - 1
        ].T.tolist()
        return rows


class References:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._low = image.code[0].start if image.code else 0
        self._high = image.code[-1].end if image.code else 0

    def from_code(self, start: int, end: int) -> list[Reference]:
        """Every 32-bit call, jump or `lea` that could name an address in the range."""
        return [Reference(*row) for row in self._code_index.between(start, end)]

    def from_data(self, start: int, end: int) -> list[tuple[int, int]]:
        """Every stored pointer into the range, as (target, where it is stored)."""
        return [(target, place) for target, place in self._data_index.between(start, end)]

    @cached_property
    def _code_index(self) -> _Index:
        rows: list[_Words] = []
        for span in self._image.code:
            for start in range(span.start, span.end, _CHUNK):
                size = min(_CHUNK, span.end - start)
                rows += self._search_code(start, size)
        return _Index(rows, 3)

    def _search_code(self, start: int, size: int) -> Iterator[_Words]:
        data = self._image.read(start, size + 7).ljust(size + 7, b"\0")
        octets = np.frombuffer(data, np.uint8)
        words = np.ndarray(size + 4, "<i4", data, strides=(1,))
        first, second, third = (octets[n : size + n] for n in range(3))
        for matches, kind, opcode_size in (
            (first == 0xE8, CALL, 1),
            (first == 0xE9, JUMP, 1),
            ((first == 0x0F) & (second & 0xF0 == 0x80), JUMP, 2),
            ((first & 0xFB == 0x48) & (second == 0x8D) & (third & 0xC7 == 0x05), LEA, 3),
        ):
            places = np.flatnonzero(matches)
            sources = places + start
            targets = sources + (opcode_size + 4) + words[places + opcode_size]
            inside = (targets >= self._low) & (targets < self._high)
            targets = targets[inside]
            yield np.stack([targets, sources[inside], np.full_like(targets, kind)])

    @cached_property
    def _data_index(self) -> _Index:
        image, entries = self._image, relocations(self._image)
        found = [np.stack([entries["addend"], entries["at"]])]
        is_fixed = not image.is_position_independent
        # Without a relocation that carries it, a pointer is in the bytes themselves.
        if is_fixed or abi.DT_RELR in image.dynamic:
            for load in image.loads:
                if is_fixed or load.flags & abi.PF_W:
                    found += self._search_words(load)
        return _Index([row[:, (row[0] >= self._low) & (row[0] < self._high)] for row in found], 2)

    def _search_words(self, load: abi.Segment) -> Iterator[_Words]:
        skip = -load.address % 8
        count = max(load.file_size - skip, 0) // 8
        for first in range(0, count, _CHUNK):
            offset = load.offset + skip + first * 8
            words = np.frombuffer(self._image.data, "<i8", min(_CHUNK, count - first), offset)
            places = np.flatnonzero((words >= self._low) & (words < self._high))
            yield np.stack([words[places], (places + first) * 8 + load.address + skip])
