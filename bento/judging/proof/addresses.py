"""Searches a file's bytes for all that may name an address of code. Nothing here is decoded."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bento.binary.elf import Image, Span, abi
from bento.binary.elf.words import (
    AddressIndex,
    Words,
    absolute_addresses,
    are_code,
    chunks,
    distinct,
    numbers_at,
    offset_table_address,
    relocated_pointers,
)

_STRETCH, _FARTHEST = 1 << 26, 1 << 32
_SHORT_REACH = 130
_SHORT_BRANCHES = frozenset([*range(0x70, 0x80), *range(0xE0, 0xE4), 0xEB])
_ENTRIES_AT_ONCE, _LONGEST_TABLE = 1 << 20, 1 << 19


class Addresses:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._code = Span(image.code[0].start, image.code[-1].end) if image.code else Span(0, 0)

    def branches_into(self, within: range) -> Iterator[tuple[int, int]]:
        """The place and target of all bytes that would call or jump into a range."""
        for base, keys in self._long_branches.items():
            if abs(within.start - base) < _FARTHEST:
                low, high = ((edge - base) * _STRETCH for edge in (within.start, within.stop))
                for key in keys[keys.searchsorted(low) : keys.searchsorted(high)].tolist():
                    yield base + key % _STRETCH, base + key // _STRETCH
        yield from self.short_branches_into(within)

    def short_branches_into(self, within: range) -> Iterator[tuple[int, int]]:
        for start, end in self._image.code:
            first = max(start, within.start - _SHORT_REACH)
            data = self._image.read(first, min(end, within.stop + _SHORT_REACH) - first)
            for index, opcode in enumerate(data[:-1]):
                if opcode in _SHORT_BRANCHES:
                    if (target := first + index + (data[index + 1] ^ 0x80) - 0x7E) in within:
                        yield first + index, target

    @cached_property
    def taken(self) -> AddressIndex:
        """The addresses of code that an operand may hold."""
        return AddressIndex(found[:, are_code(self._image, found[0])] for found in self._operands())

    @cached_property
    def held(self) -> AddressIndex:
        """The pointers to code. In a fixed file they need no relocation, nor any alignment."""
        image = self._image
        is_fixed = not image.is_position_independent
        spans = [
            Span(load.address, load.address + load.file_size)
            for load in image.loads
            if is_fixed or (load.flags & abi.PF_W and abi.DT_RELR in image.dynamic)
        ]
        found = absolute_addresses(image, spans, self._code)
        if not is_fixed:
            found = (pairs[:, _are_whole_words(image, *pairs)] for pairs in found)
        return AddressIndex([relocated_pointers(image), *found])

    @cached_property
    def table_targets(self) -> Words:
        """Where code would go that read any address which it takes as a table of offsets."""
        bases = self._bases
        return distinct(*(block for size in (4, 8) for block in self._read_tables(bases, size)))

    def cases(self, table: int) -> Iterator[Words]:
        """The entries of a switch's table, up to the next address that code takes: read as
        offsets of either size, and as addresses."""
        end = self._bases[self._bases.searchsorted(table, "right") :][:1].tolist() or [1 << 62]
        data = self._image.read(table, min(end[0] - table, _LONGEST_TABLE))
        for size, base in ((4, table), (8, table), (8, 0)):
            targets = np.frombuffer(data, f"<i{size}", len(data) // size).astype(np.int64) + base
            yield targets[np.logical_and.accumulate(are_code(self._image, targets))]

    @cached_property
    def _bases(self) -> Words:
        return distinct(*(found[0] for found in self._operands()))

    def _read_tables(self, bases: Words, size: int) -> Iterator[Words]:
        """Each is read until an entry leaves the code. None has a length that can be trusted."""
        done = 0
        while len(bases):
            count = max(min(done, _ENTRIES_AT_ONCE // len(bases)), 1)
            places = bases[:, None] + size * np.arange(done, done + count)
            targets = bases[:, None] + numbers_at(self._image, places, size)
            # Past the file's end there are only zeros, which would never leave.
            is_entry = are_code(self._image, targets) & self._are_loaded(places)
            is_entry = np.logical_and.accumulate(is_entry, axis=1)
            yield distinct(targets[is_entry])
            bases, done = bases[is_entry[:, -1]], done + count

    def _are_loaded(self, places: Words) -> Words:
        ends = ((load.address, load.address + load.file_size) for load in self._image.loads)
        inside: Words = np.any([(places >= start) & (places < end) for start, end in ends], axis=0)
        return inside

    def _operands(self) -> Iterator[Words]:
        """Two rows: each address that may be taken, and the place of the field that gives it."""
        image, origin = self._image, offset_table_address(self._image)
        for first, size, data in chunks(image, image.code, 10):
            octets = np.frombuffer(data, np.uint8)
            opcodes, following = octets[:size], octets[1 : size + 1]
            fields = first + 2 + np.flatnonzero((opcodes == 0x8D) & (following & 0xC7 == 5))  # lea
            yield np.stack([fields + 4 + numbers_at(image, fields, 4), fields])
            is_long_move = (opcodes & 0xFE == 0x48) & (following & 0xF8 == 0xB8)
            fields = first + 2 + np.flatnonzero(is_long_move)
            yield np.stack([origin + numbers_at(image, fields, 8), fields])
        if not image.is_position_independent:
            top = max(load.address + load.file_size for load in image.loads)
            for end in {min(top, (1 << 32) - 1), top}:
                if (start := min(load.address for load in image.loads)) < end:
                    yield from absolute_addresses(image, image.code, Span(start, end))

    @cached_property
    def _long_branches(self) -> dict[int, Words]:
        """For each stretch of code, sorted words that pack a target and its source, as offsets."""
        stretches = {}
        for start, end in self._image.code:
            for base in range(start, end, _STRETCH):
                pieces = chunks(self._image, [Span(base, min(base + _STRETCH, end))], 6)
                keys = np.concatenate([self._branch_keys(base, *piece) for piece in pieces])
                keys.sort()
                stretches[base] = keys
        return stretches

    def _branch_keys(self, base: int, first: int, size: int, data: bytes) -> Words:
        octets, offset = np.frombuffer(data, np.uint8), first - base
        is_conditional = (octets[:size] == 0x0F) & (octets[1 : size + 1] & 0xF0 == 0x80)
        places = np.flatnonzero((octets[:size] & 0xFE == 0xE8) | is_conditional)
        fields = places + 1 + is_conditional[places]
        targets = offset + fields + 4 + np.ndarray(size + 3, "<i4", data, strides=(1,))[fields]
        is_code = (targets >= self._code.start - base) & (targets < self._code.end - base)
        keys: Words = (targets * _STRETCH + offset + places)[is_code]
        return keys


def _are_whole_words(image: Image, values: Words, places: Words) -> Words:
    """A packed relocation applies only to those."""
    whole: Words = (places % 8 == 0) & (numbers_at(image, places, 8) == values)
    return whole
