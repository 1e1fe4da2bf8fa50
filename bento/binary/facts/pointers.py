"""Guesses where calls through pointers go. Each guess is tested at run time, so none need hold."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property

import numpy as np
from iced_x86 import FlowControl, Mnemonic, Register

from bento.binary import isa
from bento.binary.facts.calls import Calls
from bento.binary.facts.graph import Likely
from bento.binary.facts.pointer_calls import is_searchable, pointer_callers
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.flow.instructions import ENDBR64, decoder_at, full_register
from bento.binary.flow.references import LEA

_MAX_TARGETS = 4
_MAX_GUESSED_CALLERS = 64
_CHUNK = 1 << 20
_NEARBY = 24
_THROUGH_POINTER = (FlowControl.INDIRECT_CALL, FlowControl.INDIRECT_BRANCH)


class PointerTargets:
    def __init__(
        self, program: Program, calls: Calls, helpers: Callable[[], list[Function]]
    ) -> None:
        """`helpers` gives the small functions that flush or fence."""
        self._program = program
        self._calls = calls
        self._helpers = helpers
        self._held_in = cache(self._find_held_in)
        # For a call's address, helpers that it is known to reach. The planner fills it in.
        self.expected: Mapping[int, tuple[int, ...]] = {}

    def likely(self, function: Function, instruction: Instruction) -> Likely:
        if not self._taken and not self._exported:
            return Likely()
        slot = self._calls.slot(instruction)
        stub_slot = None if instruction.target is None else slot
        if name := self._calls.imported(instruction):
            helper = self._exported.get(name)
            return Likely((helper,), stub_slot) if helper else Likely()
        if instruction.target is not None:
            return Likely()
        if expected := [h for h in self.expected.get(instruction.address, ()) if h in self._taken]:
            return Likely(tuple(expected[:_MAX_TARGETS]))
        if slot is not None and (held := self._held_in(slot)):
            return Likely(held[:_MAX_TARGETS])
        is_close = any(_kinds(function)) or function.start in self._close_callers
        if self._taken and is_close and _may_flush(function, instruction):
            return Likely(self._taken[:_MAX_TARGETS])
        return Likely()

    def users(self) -> Iterator[Function]:
        """The functions that may call a helper through a pointer."""
        yield from self.callers_of_imports(self._exported)
        yield from filter(None, map(self._program.function_at, self._pointer_callers))
        yield from filter(None, map(self._program.function_at, self.expected))

    @cached_property
    def _pointer_callers(self) -> list[int]:
        if not (self._taken and is_searchable(self._program)):
            return []
        return [code[0].ip for code in pointer_callers(self._program)]

    @cached_property
    def _close_callers(self) -> set[int]:
        """A helper's users are linked beside it, and the runtime's thousands lie further off."""
        by_distance = sorted(
            self._pointer_callers, key=lambda at: min(abs(at - h) for h in self._taken)
        )
        return set(by_distance[:_MAX_GUESSED_CALLERS])

    def callers_of_imports(self, names: Iterable[str]) -> Iterator[Function]:
        program, wanted = self._program, set(names)
        slots = [slot for slot, name in program.layout.imports.items() if name in wanted]
        for place in self._transfers_through(slots):
            # A stub starts at its jump, at that jump's prefix, or at the endbr64 before both.
            stubs = [place - skip for skip in (0, 1, len(ENDBR64), len(ENDBR64) + 1)]
            sources = [
                reference.source
                for stub in stubs
                for reference in program.layout.references.from_code(stub, stub + 1)
                if reference.kind != LEA and program.layout.is_real(reference)
            ]
            yield from filter(None, map(program.function_at, sources or [place]))

    def _transfers_through(self, slots: list[int]) -> Iterator[int]:
        """The places of `call [rip+slot]` and `jmp [rip+slot]`."""
        image = self._program.image
        for start, end in image.code if slots else ():
            for first in range(start, end, _CHUNK):
                size = min(_CHUNK, end - first)
                data = image.read(first, size + 6).ljust(size + 6, b"\0")
                octets = np.frombuffer(data, np.uint8)
                forms = octets[1 : size + 1]
                at = np.flatnonzero((octets[:size] == 0xFF) & ((forms == 0x15) | (forms == 0x25)))
                offsets = np.ndarray(size, "<i4", data, offset=2, strides=(1,))[at]
                yield from (first + at[np.isin(first + at + 6 + offsets, slots)]).tolist()

    @cached_property
    def _exported(self) -> dict[str, int]:
        symbols, imported = self._program.layout.symbols, self._program.layout.imports.values()
        return {
            name: helper.start
            for helper in self._helpers()
            if symbols.exported(helper.start, helper.start + 1)
            for name in helper.names
            if name in imported
        }

    @cached_property
    def _taken(self) -> tuple[int, ...]:
        """Those that flush with clflush come first, since they gain most."""
        taken = [helper for helper in self._helpers() if self._program.is_taken(helper)]
        taken.sort(key=lambda helper: isa.SiteKind.CLFLUSH not in _kinds(helper))
        return tuple(helper.start for helper in taken)

    def _find_held_in(self, slot: int) -> tuple[int, ...]:
        """The helpers that a variable starts with, or that code near a store to it names."""
        layout, held = self._program.layout, []
        for helper in self._taken:
            places = [place for _, place in layout.references.from_data(helper, helper + 1)]
            takers = [r.source for r in layout.references.from_code(helper, helper + 1)]
            if slot in places or any(self._stores_soon(taker, slot) for taker in takers):
                held.append(helper)
        return tuple(held)

    def _stores_soon(self, address: int, slot: int) -> bool:
        code = decoder_at(self._program.image.read(address, 2 * _NEARBY), address)
        return any(
            decoded.memory_displacement == slot and isa.written_memory(decoded) for decoded in code
        )


def _kinds(function: Function) -> set[isa.SiteKind | None]:
    return {instruction.kind for instruction in function.instructions.values()}


def _may_flush(function: Function, call: Instruction) -> bool:
    """A flush helper returns nothing, so its caller does not go on to test a result."""
    following = function.instructions.get(call.end) if call.flow is Flow.CALL else None
    if following and following.decoded.mnemonic in (Mnemonic.TEST, Mnemonic.CMP):
        if full_register(following.decoded.op0_register) == Register.RAX:
            return False
    return _is_among_flushes(function, call)


def _is_among_flushes(function: Function, call: Instruction) -> bool:
    """Whether a site or a call through a pointer, itself included, is a few quiet steps away."""
    before = function.predecessors()

    def meets(onward: Callable[[Instruction], Iterable[Instruction]]) -> bool:
        front = [call]
        for _ in range(_NEARBY):
            front = list({near.address: near for at in front for near in onward(at)}.values())
            if any(near.kind or near.decoded.flow_control in _THROUGH_POINTER for near in front):
                return True
            front = [near for near in front if _is_quiet(near)]
        return False

    def after(instruction: Instruction) -> Iterable[Instruction]:
        return filter(None, map(function.instructions.get, function.successors(instruction)))

    return meets(after) or meets(lambda instruction: before[instruction.address])


def _is_quiet(instruction: Instruction) -> bool:
    decoded = instruction.decoded
    if instruction.flow is Flow.CALL or decoded.mnemonic == Mnemonic.SYSCALL:
        return False
    return all(m.base in (Register.RSP, Register.RBP) for m in isa.written_memory(decoded))
