"""Finds what might refer to an address, by searching bytes instead of decoding the whole file."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bento.binary.elf import Image, abi
from bento.binary.elf.symbols import relocations
from bento.binary.elf.words import AddressIndex, Words, relocated_pointers

CALL, JUMP, LEA = range(3)
_CHUNK = 1 << 18
_ZONE = 1 << 31
_LOW_HALF = (1 << 32) - 1


class Reference(NamedTuple):
    """Bytes that look like a reference. Only decoding can tell whether they are one."""

    target: int
    source: int
    kind: int


class References:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._low = image.code[0].start if image.code else 0
        self._high = image.code[-1].end if image.code else 0

    def from_code(self, start: int, end: int) -> Iterator[Reference]:
        """Every 32-bit call, jump or `lea` that could name an address in the range."""
        for base, keys in self._code_index.items():
            low, high = max(start - base, 0), min(end - base, _ZONE)
            if low < high:
                for key in keys[
                    keys.searchsorted(low << 32) : keys.searchsorted(high << 32)
                ].tolist():
                    target, displacement = base + (key >> 32), (key & _LOW_HALF) - _ZONE
                    yield self._reference(target, target - displacement - 4)

    def from_data(self, start: int, end: int) -> list[tuple[int, int]]:
        """Every stored pointer into the range, as (target, where it is stored)."""
        return self._data_index.between(start, end)

    def pointer_at(self, place: int) -> int | None:
        """The address of code that is stored there, if any."""
        return next((target for _, target in self._by_place.between(place, place + 1)), None)

    @cached_property
    def _by_place(self) -> AddressIndex:
        return AddressIndex([np.stack([self._data_index.places, self._data_index.targets])])

    def _reference(self, target: int, field: int) -> Reference:
        (opcode,) = self._image.read(field - 1, 1) or b"\0"
        if opcode in (0xE8, 0xE9):
            return Reference(target, field - 1, CALL if opcode == 0xE8 else JUMP)
        return (
            Reference(target, field - 2, JUMP)
            if opcode >= 0x80
            else Reference(target, field - 3, LEA)
        )

    @cached_property
    def _code_index(self) -> dict[int, Words]:
        """For each 2 GiB of targets, sorted words that pack a target with its displacement."""
        bases = {edge // _ZONE * _ZONE for span in self._image.code for edge in span}
        parts: dict[int, list[Words]] = {base: [np.empty(0, np.int64)] for base in sorted(bases)}
        for span in self._image.code:
            for start in range(span.start, span.end, _CHUNK):
                targets, displacements = self._search_code(start, min(_CHUNK, span.end - start))
                for base, keys in parts.items():
                    low, high = max(base, self._low), min(base + _ZONE, self._high)
                    inside = (targets >= low) & (targets < high)
                    keys.append((targets[inside] - base) << 32 | displacements[inside] + _ZONE)
        index = {base: np.concatenate(parts.pop(base)) for base in list(parts)}
        for packed in index.values():
            packed.sort()
        return index

    def _search_code(self, start: int, size: int) -> tuple[Words, Words]:
        data = self._image.read(start, size + 7).ljust(size + 7, b"\0")
        octets = np.frombuffer(data, np.uint8)
        first, second, third = (octets[n : size + n] for n in range(3))
        is_branch = (first == 0x0F) & (second & 0xF0 == 0x80)
        is_lea = (first & 0xFB == 0x48) & (second == 0x8D) & (third & 0xC7 == 0x05)
        places = np.flatnonzero((first & 0xFE == 0xE8) | is_branch | is_lea)
        fields = places + 1 + is_branch[places] + 2 * is_lea[places]
        displacements = np.ndarray(size + 4, "<i4", data, strides=(1,))[fields].astype(np.int64)
        return fields + (start + 4) + displacements, displacements

    @cached_property
    def _data_index(self) -> AddressIndex:
        image, entries = self._image, relocations(self._image)
        # A symbol's own address is an export, and is known as that.
        is_own = (entries["symbol"] == 0) | (entries["addend"] != 0)
        found = [relocated_pointers(image)[:, is_own]]
        is_fixed = not image.is_position_independent
        # Without a relocation that carries it, a pointer is in the bytes themselves.
        if is_fixed or abi.DT_RELR in image.dynamic:
            for load in image.loads:
                if is_fixed or load.flags & abi.PF_W:
                    found += self._search_words(load)
        return AddressIndex(p[:, (p[0] >= self._low) & (p[0] < self._high)] for p in found)

    def _search_words(self, load: abi.Segment) -> Iterator[Words]:
        skip = -load.address % 8
        count = max(load.file_size - skip, 0) // 8
        for first in range(0, count, _CHUNK):
            offset = load.offset + skip + first * 8
            words = np.frombuffer(self._image.data, "<i8", min(_CHUNK, count - first), offset)
            places = np.flatnonzero((words >= self._low) & (words < self._high))
            yield np.stack([words[places], (places + first) * 8 + load.address + skip])
