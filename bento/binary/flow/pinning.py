"""Finds functions whose inner addresses someone else knows, so that their code must not move.

The kernel restarts a restartable sequence, and a fault handler looks up a fix-up table, by the
address of the interrupted instruction. A copy of that instruction is in neither table.
"""

import re
from collections.abc import Callable, Container, Iterator
from functools import cached_property

import numpy as np
from iced_x86 import Mnemonic, OpKind

from bento.binary.elf import Span, abi
from bento.binary.elf.frames import CallFrames
from bento.binary.elf.words import AddressIndex, absolute_addresses
from bento.binary.flow.function import Function
from bento.binary.flow.instructions import IMMEDIATES, Flow, decode_one
from bento.binary.flow.layout import MAX_FUNCTION_SIZE, Layout

# The unwinder's own tables are rebuilt for a copy.
_UNWIND_SECTIONS = (".eh_frame", ".eh_frame_hdr", ".gcc_except_table", ".sframe")
_READS_RIP = b"\x80\x00"  # DW_OP_breg16 0
_OFFSET, _LONGEST = 4, 15
_LABEL_USERS = (Mnemonic.MOV, Mnemonic.CMP, Mnemonic.PUSH, Mnemonic.SUB)
# Their opcodes: alone, or before a ModRM byte with its index and displacement.
_BEFORE_IMMEDIATE = re.compile(
    rb"([\x2d\x3d\x68\xb8-\xbf]|[\x81\xc7]([\0-\x3f\xc0-\xff]|[\0-\x7f].|[\x40-\x7f]..|[\0-\xbf].{4,5}))\Z",
    re.DOTALL,
)
_CHUNK = 1 << 20


class Pinning:
    def __init__(self, layout: Layout, neighbours: Callable[[Function], list[Function]]) -> None:
        """`neighbours` gives the functions whose jump tables may seem to point into one."""
        self._layout = layout
        self._neighbours = neighbours

    def reason(self, function: Function) -> str | None:
        if self._layout.fixed_bytes(function.start, function.end):
            return "the dynamic linker or a debugger's probe writes to its code"
        if self._is_unwound_by_address(function):
            return "its unwind entry works out the frame from the instruction's address"
        named = self.immediates(function.body + 1, function.end, function.instructions)
        for address in sorted(self._inner(function, {*function.taken, *named})):
            # Such a call is made by the original, and `lea` of itself only finds the GOT.
            if not (address in function.return_addresses or _names_itself(function, address)):
                return f"the address of its instruction at {address:#x} is taken"
        held = [*self._absolute(function), *self._relative(function)]
        if held:
            owners = (function, *self._neighbours(function))
            tables = [span for owner in owners for span in owner.table_spans]
            for address, place in held:
                if not any(start <= place < end for start, end in tables):
                    return (
                        f"the address of its instruction at {address:#x} is held in data at "
                        f"{place:#x}, outside any jump table of known length"
                    )
        return None

    def _is_unwound_by_address(self, function: Function) -> bool:
        """As the linker describes the stubs of the linkage table."""
        image, unwind = self._layout.image, self._layout.unwind
        entry, _ = unwind.around(function.start)
        start, end = entry.program if entry else (0, 0)
        if _READS_RIP not in image.read(start, end - start):
            return False
        rows = CallFrames(image, unwind).rows_in(function.start, function.end)
        return any(_READS_RIP in row.expression for _, row in rows)

    def _inner(self, function: Function, addresses: set[int]) -> set[int]:
        return (addresses & function.instructions.keys()) - {function.start, function.body}

    def immediates(self, start: int, end: int, among: Container[int]) -> Iterator[int]:
        """The addresses in a range that instructions hold as numbers, in a file that is fixed."""
        for target, place in self._immediates.between(start, end):
            if target in among and self._is_immediate(target, place):
                yield target

    def _is_immediate(self, value: int, place: int) -> bool:
        if not _BEFORE_IMMEDIATE.search(self._layout.image.read(place - 8, 8)):
            return False
        bounds = self._layout.bounds_at(place)
        if bounds is None or bounds.end - bounds.start > MAX_FUNCTION_SIZE:
            return False
        boundaries = self._layout.sweep(bounds).boundaries
        start = next((a for a in range(place - 1, place - _LONGEST, -1) if a in boundaries), place)
        decoded = decode_one(self._layout.image.read(start, _LONGEST), start).decoded
        last = decoded.op_count - 1
        return (
            decoded.mnemonic in _LABEL_USERS
            and decoded.op_kind(last) in IMMEDIATES
            and decoded.immediate(last) == value
        )

    @cached_property
    def _immediates(self) -> AddressIndex:
        image = self._layout.image
        low = Span(image.code[0].start, min(image.code[-1].end, 1 << 31))
        is_possible = not image.is_position_independent and low.start < low.end
        return AddressIndex(absolute_addresses(image, image.code if is_possible else [], low))

    def _absolute(self, function: Function) -> Iterator[tuple[int, int]]:
        found = self._layout.references.from_data(function.start + 1, function.end)
        inner = self._inner(function, {target for target, _ in found})
        yield from ((target, place) for target, place in found if target in inner)
        # A pointer to its start is a table's entry if the next one leads to no function's start.
        for _, place in self._layout.references.from_data(function.body, function.body + 1):
            onward = self._layout.references.pointer_at(place + 8)
            bounds = self._layout.bounds_at(onward) if onward else None
            if bounds and _can_fault(function, function.body):
                if bounds.start != onward or not bounds.starts_with_code:
                    yield function.body, place

    def _relative(self, function: Function) -> Iterator[tuple[int, int]]:
        """Entries as in Linux's own fix-up table: a faulting access, then where to go on."""
        for target, place in self._relative_pairs.between(function.start, function.end):
            if _can_fault(function, target):
                yield target, place

    @cached_property
    def _relative_pairs(self) -> AddressIndex:
        image = self._layout.image
        low, high = image.code[0].start, image.code[-1].end
        found = []
        for start, end in self._data_spans():
            for first in range(abi.round_up(start, _OFFSET), end, _CHUNK):
                data = image.read(first, min(_CHUNK + _OFFSET, end - first))
                offsets = np.frombuffer(data, "<i4", len(data) // _OFFSET)
                places = first + _OFFSET * np.arange(len(offsets))
                targets = places + offsets
                is_code = (targets >= low) & (targets < high)
                pairs = np.flatnonzero(is_code[:-1] & is_code[1:])
                found.append(np.stack([targets[pairs], places[pairs]]))
        return AddressIndex(found)

    def _data_spans(self) -> Iterator[Span]:
        for section in self._layout.image.sections:
            is_data = section.flags & (abi.SHF_ALLOC | abi.SHF_EXECINSTR) == abi.SHF_ALLOC
            if is_data and section.type == abi.SHT_PROGBITS:
                if section.name not in _UNWIND_SECTIONS and ".bento" not in section.name:
                    yield Span(section.address, section.address + section.size)


def _names_itself(function: Function, address: int) -> bool:
    return function.instructions[address].rip_target == address


def _can_fault(function: Function, address: int) -> bool:
    instruction = function.instructions.get(address)
    if instruction is None or instruction.flow is not Flow.NEXT:
        return False
    decoded = instruction.decoded
    kinds = {decoded.op_kind(number) for number in range(decoded.op_count)}
    return OpKind.MEMORY in kinds or decoded.is_string_instruction
