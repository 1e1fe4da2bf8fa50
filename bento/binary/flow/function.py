"""One function's reachable instructions, and every way into them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import Mnemonic, OpKind

from bento.binary.elf import Span
from bento.binary.flow.instructions import (
    ENDBR64,
    IMMEDIATES,
    NEXT,
    Flow,
    Instruction,
    decode_one,
    decoder_at,
    full_register,
    sweep,
    writes_register,
)
from bento.binary.flow.layout import MAX_FUNCTION_SIZE, Bounds, Layout
from bento.binary.flow.references import CALL, LEA
from bento.binary.flow.tables import MAX_ENTRIES, JumpTable, JumpTracer, Opaque

_SHORTEST_WITH_ADDRESS = 5


class Undecoded(NamedTuple):
    start: int
    end: int
    reason: str


@dataclass(eq=False)
class Function:
    start: int
    end: int
    names: list[str]
    instructions: dict[int, Instruction] = field(default_factory=dict)
    # Where control may arrive from code that is not part of this function's graph.
    entries: set[int] = field(default_factory=set)
    dead_ends: set[int] = field(default_factory=set)
    tables: dict[int, list[int]] = field(default_factory=dict)
    landing_pads: set[int] = field(default_factory=set)
    unreached: list[Span] = field(default_factory=list)
    read_as_data: set[int] = field(default_factory=set)
    invalid: list[int] = field(default_factory=list)
    # Why any instruction at all might be a jump's target, if that is so.
    opaque: str | None = None
    # Why its code must stay where it is, if that is so.
    pinned: str | None = None
    # Addresses in it that an instruction takes, or that other files can link to.
    taken: set[int] = field(default_factory=set)
    # The jump tables that are known not to run into other data.
    table_spans: list[Span] = field(default_factory=list)

    def __contains__(self, address: int) -> bool:
        return self.start <= address < self.end

    @property
    def name(self) -> str:
        return self.names[0] if self.names else f"sub_{self.start:x}"

    @property
    def body(self) -> int:
        """Its first instruction, after any endbr64."""
        first = self.instructions.get(self.start)
        return first.end if first and first.data == ENDBR64 else self.start

    @cached_property
    def return_addresses(self) -> set[int]:
        return {i.end for i in self.instructions.values() if i.flow is Flow.CALL}

    def successors(self, instruction: Instruction) -> list[int]:
        """The fall-through comes first. Addresses may lie outside the function."""
        flow = instruction.flow
        if flow is NEXT:
            return [instruction.end]
        if flow is Flow.CALL:
            return [] if instruction.address in self.dead_ends else [instruction.end]
        if instruction.target is None:
            return self.tables.get(instruction.address, [])
        return (
            [instruction.end, instruction.target] if flow is Flow.BRANCH else [instruction.target]
        )

    def predecessors(self) -> dict[int, list[Instruction]]:
        before = defaultdict(list)
        for instruction in self.instructions.values():
            for address in self.successors(instruction):
                before[address].append(instruction)
        return before


class FunctionDecoder:
    """Follows control flow from known entries, so that data among the code is never decoded."""

    def __init__(self, layout: Layout, bounds: Bounds) -> None:
        self._layout = layout
        self._bounds = bounds
        self._data = layout.image.read(bounds.start, bounds.end - bounds.start)
        self._decoder = decoder_at(self._data, bounds.start)
        self._computed_jumps: list[Instruction] = []
        self._table_spans: dict[int, Span] = {}
        self._has_pointer_jump = False
        self._taken: set[int] = set()
        self._possible_tables: set[int] = set()
        self._labels: dict[int, Instruction] = {}
        self.foreign_jumps: list[tuple[int, int]] = []
        names = [symbol.name for symbol in layout.symbols.at(bounds.start) if symbol.name]
        self.function = Function(bounds.start, bounds.end, list(dict.fromkeys(names)))

    def decode(self, more_entries: Iterable[int] = ()) -> Function:
        function = self.function
        if self._bounds.is_moved_code:
            self._descend(sorted(self._layout.sweep(self._bounds).boundaries))
        function.entries |= self._certain_entries() | set(more_entries)
        self._descend(sorted(function.entries))
        while True:
            known = len(function.instructions)
            self._resolve_jumps()
            # A taken address may as well be a table's, unless the whole function decodes as code.
            if self._has_pointer_jump and self._layout.sweep(self._bounds).is_clean:
                boundaries = self._layout.sweep(self._bounds).boundaries
                self._descend(sorted(self._taken_addresses() & boundaries))
            if len(function.instructions) == known:
                break
        self._finish()
        return function

    def _certain_entries(self) -> set[int]:
        layout, function = self._layout, self.function
        start, end = function.start, function.end
        entries = {start} if self._bounds.starts_with_code else set()
        entries |= {s.address for s in layout.symbols.between(start, end) if s.is_function}
        if self._bounds.frame:
            function.landing_pads = layout.unwind.landing_pads(self._bounds.frame)
            entries |= function.landing_pads
        self._taken |= set(layout.symbols.exported(start, end))
        is_called = layout.is_called(start)
        for reference in layout.references.from_code(start + is_called, end):
            if reference.source in function:
                continue
            is_real = layout.is_real(reference)
            if is_real and reference.kind != LEA:
                entries.add(reference.target)
                if reference.kind != CALL:
                    self.foreign_jumps.append((reference.source, reference.target))
            elif is_real is not False:
                self._taken.add(reference.target)
        for target, sources in layout.short_jumps_into(start, end).items():
            entries.add(target)
            self.foreign_jumps += ((source, target) for source in sources)
        return {address for address in entries if address in function}

    def _descend(self, roots: Iterable[int]) -> None:
        instructions, waiting = self.function.instructions, list(roots)[::-1]
        while waiting:
            address = waiting.pop()
            if address not in instructions and 0 <= address - self._bounds.start < len(self._data):
                if last := self._decode_straight_on(address):
                    waiting += self._note_control_flow(last)
                    waiting += self.function.successors(last)[::-1]

    def _decode_straight_on(self, address: int) -> Instruction | None:
        """Returns the transfer of control that ends the run, unless known code comes first."""
        decoder, data, instructions = self._decoder, self._data, self.function.instructions
        offset = decoder.position = address - self._bounds.start
        decoder.ip = address % (1 << 64)
        for decoded in decoder:
            if not decoded:
                self.function.invalid.append(address)
                break
            end = decoder.position
            instruction = instructions[address] = Instruction(decoded, data[offset:end], address)
            if instruction.flow is not NEXT:
                return instruction
            if end - offset >= _SHORTEST_WITH_ADDRESS and self._may_name_address(decoded):
                self._note_operands(instruction)
            offset, address = end, instruction.end
            if address in instructions:
                break
        return None

    def _may_name_address(self, decoded: iced.Instruction) -> bool:
        return decoded.is_ip_rel_memory_operand or not self._layout.image.is_position_independent

    def _note_control_flow(self, instruction: Instruction) -> list[int]:
        function, target = self.function, instruction.target
        if instruction.flow is Flow.COMPUTED_JUMP:
            self._computed_jumps.append(instruction)
        elif instruction.flow is Flow.CALL:
            is_data_next = instruction.end in function.read_as_data or self._takes_address(
                instruction
            )
            if is_data_next or (target is not None and self._layout.never_returns(target)):
                function.dead_ends.add(instruction.address)
            if target is not None and target in function:
                function.entries.add(target)
                return [target]
        return []

    def _takes_address(self, call: Instruction) -> bool:
        """`call 1f; data; 1: pop` is how assembly gets the address of data among its code."""
        target = call.target
        if target is None or target == call.end or target not in self.function:
            return False
        return (
            decode_one(self._layout.image.read(target, 15), target).decoded.mnemonic == Mnemonic.POP
        )

    def _note_operands(self, instruction: Instruction) -> None:
        decoded, address = instruction.decoded, instruction.rip_target
        if address is not None and decoded.mnemonic != Mnemonic.LEA:
            self.function.read_as_data.add(address)
            return
        if address is not None and address not in self.function:
            self._possible_tables.add(address)
        if address is None and not self._layout.image.is_position_independent:
            if decoded.mnemonic != Mnemonic.LEA and decoded.memory_displacement:
                self.function.read_as_data.add(decoded.memory_displacement)
            last = decoded.op_count - 1
            if last >= 0 and decoded.op_kind(last) in IMMEDIATES:
                address = decoded.immediate(last)
            elif decoded.mnemonic == Mnemonic.LEA:
                address = decoded.memory_displacement
        if address is not None and address != self.function.start and address in self.function:
            if self._is_dereferenced(instruction):
                self.function.read_as_data.add(address)
            else:
                self._labels[address] = instruction

    def _is_dereferenced(self, taker: Instruction) -> bool:
        if taker.decoded.op0_kind != OpKind.REGISTER:
            return False
        register, instruction = full_register(taker.decoded.op0_register), taker
        for _ in range(16):
            address = instruction.end
            instruction = decode_one(self._layout.image.read(address, 15), address)
            decoded = instruction.decoded
            if decoded.mnemonic == Mnemonic.NOP:
                continue
            if register in (decoded.memory_base, decoded.memory_index):
                return decoded.mnemonic != Mnemonic.LEA
            if instruction.flow is not Flow.NEXT or writes_register(instruction, register):
                break
        return False

    def _taken_addresses(self) -> set[int]:
        function = self.function
        stored = {
            target
            for target, place in self._layout.references.from_data(function.start, function.end)
            if not any(span.start <= place < span.end for span in self._table_spans.values())
        }
        return (stored | self._taken | set(self._labels)) - self.function.read_as_data

    def _resolve_jumps(self) -> None:
        """Every jump is traced again on each round, since new paths can change the answer."""
        function = self.function
        if not self._computed_jumps:
            return
        tracer = JumpTracer(self._layout.image, function.predecessors(), function.start.__eq__)
        traced = {jump: tracer.trace(jump) for jump in self._computed_jumps}
        starts = {table.address for table in traced.values() if isinstance(table, JumpTable)}
        for jump, table in traced.items():
            targets = []
            if isinstance(table, JumpTable):
                count = tracer.entry_count(table)
                targets = self._read_table(table, count, starts)
                self._table_spans[jump.address] = span = Span(
                    table.address, table.address + len(targets) * table.entry_size
                )
                # Offsets from a table's start are no one else's addresses, however many they are.
                if (count or table.base) and span not in function.table_spans:
                    function.table_spans.append(span)
                self._labels.pop(table.base, None)
            known = function.tables.pop(jump.address, [])
            if targets:
                function.tables[jump.address] = sorted({*targets, *known})
                self._descend(targets)
                continue
            function.entries.update(address for address in known if address in function)
            is_pointer = table is Opaque.POINTER or (
                isinstance(table, JumpTable) and not table.base
            )
            self._has_pointer_jump = True
            # A label in a register may have had an offset added, out of the tracer's sight.
            if not is_pointer or self._labels or self._has_stray_table(starts):
                function.opaque = f"the jump at {jump.address:#x} has targets that are not known"

    def _has_stray_table(self, resolved: set[int]) -> bool:
        """A switch's target may be worked out early, and reach its jump through memory."""
        image, function = self._layout.image, self.function
        for address in filter(image.is_read_only, self._possible_tables - resolved):
            first = address + int.from_bytes(image.read(address, 4), "little", signed=True)
            if first in function and first in self._layout.sweep(self._bounds).boundaries:
                return True
        return False

    def _read_table(self, table: JumpTable, count: int | None, starts: set[int]) -> list[int]:
        """With no proved length, read while entries are plausible: too many targets are safe."""
        targets: list[int] = []
        for index in range(count or MAX_ENTRIES):
            if index and not count and table.address + index * table.entry_size in starts:
                break
            target = table.target(self._layout.image, index)
            if target is None or not (count or self._is_plausible(target)):
                # Among data, a sweep may be out of step and miss a real target.
                is_doubtful = (
                    target is not None and target in self.function and self._holds_data(table)
                )
                return [] if count or is_doubtful else targets
            targets.append(target)
        return targets

    def _holds_data(self, table: JumpTable) -> bool:
        return table.address in self.function or not self._layout.sweep(self._bounds).is_clean

    def _is_plausible(self, target: int) -> bool:
        if target == self.function.end or target in self.function.instructions:
            return True
        bounds = self._bounds if target in self.function else self._layout.bounds_at(target)
        if bounds is None or bounds.end - bounds.start > MAX_FUNCTION_SIZE:
            return False
        return target in self._layout.sweep(bounds).boundaries

    def _finish(self) -> None:
        function = self.function
        function.instructions = dict(sorted(function.instructions.items()))
        function.unreached, position = [], function.start
        for address, instruction in function.instructions.items():
            if address > position:
                function.unreached.append(Span(position, address))
            position = max(position, instruction.end)
        if position < function.end:
            function.unreached.append(Span(position, function.end))
        maybe = self._taken_addresses()
        function.taken = self._taken | set(self._labels)
        vars(function).pop("return_addresses", None)
        for start, end in function.unreached:
            # Something unseen may run these bytes, so their jumps count as ways in.
            data = self._data[start - function.start : end - function.start]
            if padding_length(data) < len(data):
                maybe |= {end, *(target for _, target in sweep(data, start).branches)}
        function.entries = (function.entries | maybe) & function.instructions.keys()
        if function.invalid:
            function.opaque = f"the instruction at {min(function.invalid):#x} cannot be decoded"


def padding_length(data: bytes) -> int:
    """How many leading bytes are the no-ops or traps that fill the room between pieces of code."""
    length = 0
    for decoded in iced.Decoder(64, data):
        if decoded.mnemonic not in (Mnemonic.NOP, Mnemonic.INT3):
            break
        length += decoded.len
    return length
