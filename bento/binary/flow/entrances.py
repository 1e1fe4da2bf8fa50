"""Whether a function's start is an entry, and whether anything in the file enters just behind it.

Such a way in need not show in the function's own code. Another part's switch or exception table
may name it, with no direct jump between the two.
"""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from bento.binary.elf import Span
from bento.binary.elf.frames import RSP, CallFrames
from bento.binary.elf.pads import landing_pads
from bento.binary.elf.words import (
    AddressIndex,
    Words,
    absolute_addresses,
    are_code,
    chunks,
    distinct,
    numbers_at,
    offset_table_address,
)
from bento.binary.flow.layout import SPLIT_OFF, Layout
from bento.binary.flow.references import CALL, LEA

_POINTER, _RETURN_ADDRESS = 8, 8
_FIRST_ENTRIES, _MORE_ENTRIES = 8, 1024


class Entrances:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._image = layout.image
        self._frames = CallFrames(layout.image, layout.unwind)

    def is_entry(self, start: int) -> bool:
        """A call's target, an export, or a function whose address is taken; no split-off part."""
        layout, ((_, row),) = self._layout, self._frames.rows_in(start, start + 1)
        if (row.register, row.offset) != (RSP, _RETURN_ADDRESS):
            return False
        if any(SPLIT_OFF.search(symbol.name) for symbol in layout.symbols.at(start)):
            return False
        references = layout.references
        return (
            self._is_declared(start, start + 1)
            or start in layout.loader_entries
            or any(
                reference.kind in (CALL, LEA) and layout.is_real(reference)
                for reference in references.from_code(start, start + 1)
            )
            or any(self._is_outside_tables(at) for _, at in references.from_data(start, start + 1))
            or any(
                layout.holds_operand(place, start)
                for _, place in self._taken.between(start, start + 1)
            )
        )

    def is_entered(self, start: int, end: int, instructions: Collection[int]) -> bool:
        """Whether control may arrive in a range, in which these `instructions` start."""
        layout = self._layout
        branches = [r for r in layout.references.from_code(start, end) if r.kind != LEA]
        branches += layout.possible_short_jumps(start, end)
        return (
            any(layout.is_real(branch) is not False for branch in branches)
            or self._is_declared(start, end)
            or not layout.loader_entries.isdisjoint(range(start, end))
            or bool(self._pads.between(start, end))
            or bool(layout.references.from_data(start, end))
            or any(map(self._is_named, instructions))
        )

    def last_taken(self, start: int, end: int) -> int | None:
        """The highest address in a range, of code or data, that code may take."""
        return max((address for address, _ in self._taken.between(start, end)), default=None)

    def _is_declared(self, start: int, end: int) -> bool:
        """A function's symbol also tells a tail call's target from a split-off part."""
        symbols = self._layout.symbols
        return any(
            s.is_function or symbols.is_global(s.address) for s in symbols.between(start, end)
        )

    def _is_named(self, address: int) -> bool:
        places = [*self._taken.between(address, address + 1)]
        places += self._unaligned.between(address, address + 1)
        if any(self._layout.holds_operand(place, address) is not False for _, place in places):
            return True
        index = self._in_tables.searchsorted(address)
        return address in self._in_tables[index : index + 1]

    def _is_outside_tables(self, place: int) -> bool:
        """A pointer beside one that leads inside a function is an entry of a switch's table."""
        if not self._image.is_read_only(place):
            return True
        beside = numbers_at(self._image, np.array([place - _POINTER, place + _POINTER]), _POINTER)
        return not self._image.is_code(place) and not any(
            (bounds := self._layout.bounds_at(other)) and bounds.frame and bounds.start != other
            for other in beside.tolist()
        )

    @cached_property
    def _pads(self) -> AddressIndex:
        return landing_pads(self._image, self._layout.unwind)

    @cached_property
    def _unaligned(self) -> AddressIndex:
        """Pointers in packed structures, and in tables of four-byte addresses."""
        image = self._image
        loads = [] if image.is_position_independent else image.loads
        spans = (Span(load.address, load.address + load.file_size) for load in loads)
        code = Span(image.code[0].start, image.code[-1].end)
        return AddressIndex(absolute_addresses(image, spans, code))

    @cached_property
    def _taken(self) -> AddressIndex:
        """What a `lea`, an immediate, or a distance from the global offset table may name."""
        image, parts = self._image, []
        loaded = Span(image.loads[0].address, max(s.address + s.file_size for s in image.loads))
        for first, size, data in chunks(image, image.code, 2):
            pairs = np.ndarray(size, "<u2", data, strides=(1,)).copy()
            fields = np.flatnonzero(pairs & 0xC7FF == 0x058D) + (first + 2)
            parts.append(np.stack([numbers_at(image, fields, 4) + (fields + 4), fields]))
            fields = np.flatnonzero(pairs & 0xF8FE == 0xB848) + (first + 2)
            counted = numbers_at(image, fields, _POINTER) + offset_table_address(image)
            parts.append(np.stack([counted, fields]))
        if not image.is_position_independent:
            parts += absolute_addresses(image, image.code, loaded)
            if loaded.start < (low := (1 << 32) - 1) < loaded.end:
                parts += absolute_addresses(image, image.code, Span(loaded.start, low))
        return AddressIndex(p[:, (p[0] >= loaded.start) & (p[0] < loaded.end)] for p in parts)

    @cached_property
    def _in_tables(self) -> Words:
        """Every taken address is read as a table of offsets, until one leaves the code."""
        found, taken = [], distinct(self._taken.targets)
        for size in (4, _POINTER):
            tables = taken
            for index in range(_FIRST_ENTRIES):
                targets = tables + numbers_at(self._image, tables + index * size, size)
                goes_on = are_code(self._image, targets)
                found.append(targets[goes_on])
                tables = tables[goes_on]
            found += (part for table in tables.tolist() for part in self._targets(table, size))
        return distinct(*found)

    def _targets(self, table: int, size: int) -> Iterator[Words]:
        place = table + _FIRST_ENTRIES * size
        while len(data := self._image.read(place, _MORE_ENTRIES * size)) >= size:
            targets = np.frombuffer(data, f"<i{size}", len(data) // size).astype(np.int64) + table
            outside = np.flatnonzero(~are_code(self._image, targets))
            yield targets[: outside[0]].copy() if len(outside) else targets
            if len(outside):
                return
            place += len(targets) * size
