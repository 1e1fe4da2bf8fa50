"""Shows that a detour leaves every way into the original whole."""

import re
from collections.abc import Iterator
from functools import cached_property

from bento.binary.elf.pads import landing_pads
from bento.binary.elf.words import AddressIndex, Words
from bento.judging.proof.instructions import ControlFlow
from bento.judging.proof.original import ENDBR64, Original
from bento.judging.proof.results import Risk, Unproved

DETOUR_SIZE = 5
_PART_NAME = re.compile(r"\.(cold|warm|eh|__part)\b")
_FRAME_SET_UP = bytes.fromhex("554889e5")
_CALLS = (ControlFlow.CALL, ControlFlow.INDIRECT_CALL)


class WaysIn:
    def __init__(self, original: Original) -> None:
        self._original = original
        self._addresses = original.addresses

    def check_detour(self, function: range, detour: int) -> None:
        original, covered = self._original, range(detour + 1, detour + DETOUR_SIZE)
        first, swept = original.code[detour], original.sweep(function)
        if detour not in swept or first.data == ENDBR64:
            raise _refusal(detour, "does not stand on an instruction that may move")
        ways = [("a branch", target) for target in covered if target in original.targets(function)]
        ways += (("a pointer", target) for target in original.stored_pointers(covered))
        if first.length < DETOUR_SIZE:
            if detour != original.body(function.start) or not self.is_entry(function.start):
                raise _refusal(detour, "is not at a function's entry, nor in one instruction")
            ways += self._ways_into(function, covered)
        for way, target in ways:
            raise _refusal(detour, f"covers {target:#x}, to which {way} leads")

    def is_entry(self, start: int) -> bool:
        """Whether it is a call's target, an export, or a function whose address is taken. Only a
        function's symbol tells a tail call's target from a split-off part."""
        original, end = self._original, start + 1
        if self._is_split_off(start):
            return False
        if self._has_symbol(start) or start in original.loader_entries:
            return True
        sources = (source for source, _ in original.ways_into(range(start, end), is_sure=True))
        return (
            any(original.code[source].flow is ControlFlow.CALL for source in sources)
            or any(original.takes(at, start) for _, at in self._addresses.taken.between(start, end))
            or any(self._is_callback(at) for _, at in self._addresses.held.between(start, end))
        )

    def is_called_at(self, start: int) -> bool:
        """Whether it has a frame of its own. A leaf's cold part shares its owner's red zone."""
        original = self._original
        if original.image.read(original.body(start), 4) == _FRAME_SET_UP:
            return not self._is_split_off(start)
        return self.is_entry(start)

    def _has_symbol(self, address: int) -> bool:
        symbols = self._original.symbols
        return symbols.is_global(address) or any(s.is_function for s in symbols.at(address))

    def _is_split_off(self, start: int) -> bool:
        names = (symbol.name for symbol in self._original.symbols.at(start))
        return any(map(_PART_NAME.search, names)) or not self._original.has_empty_frame(start)

    def _is_callback(self, place: int) -> bool:
        """A switch's table holds pointers too, beside others that lead inside a function."""
        original = self._original
        if place % 8 or original.image.is_code(place):
            return False
        for beside in (place - 8, place + 8) if original.image.is_read_only(place) else ():
            other = int.from_bytes(original.image.read(beside, 8), "little")
            if (function := original.function_around(other)) and function.start != other:
                return False
        return True

    def _ways_into(self, function: range, covered: range) -> Iterator[tuple[str, int]]:
        original, starts, at = self._original, set(), covered.start - 1
        while (length := original.code[at].length) and at + length in covered:
            if original.code[at].flow in _CALLS:
                yield "a return", at + length
            starts.add(at := at + length)
        yield from (("a branch", target) for _, target in original.ways_into(covered))
        yield from (
            ("an exception", pad) for pad, _ in self._pads.between(covered.start, covered.stop)
        )
        for address in covered:
            if self._has_symbol(address):
                yield "a symbol", address
            if address in original.loader_entries:
                yield "the loader", address
            if address not in function and original.function_around(address):
                yield "another function's start", address
        # Most such bytes only look like an address, so they count where an instruction starts.
        for index in (self._addresses.held, self._addresses.taken):
            for target, place in index.between(covered.start, covered.stop):
                if target in starts and original.takes(place, target) is not False:
                    yield "a pointer", target
        tabled = _inside(self._addresses.table_targets, covered) if starts else []
        yield from (("a table of offsets", target) for target in tabled if target in starts)

    @cached_property
    def _pads(self) -> AddressIndex:
        return landing_pads(self._original.image, self._original.unwind)


def _inside(addresses: Words, within: range) -> list[int]:
    first, last = addresses.searchsorted([within.start, within.stop])
    return list(addresses[first:last].tolist())


def _refusal(detour: int, why: str) -> Unproved:
    return Unproved(Risk.RESULT, f"the jump at {detour:#x} {why}")
