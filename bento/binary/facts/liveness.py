"""Whether the status flags may be changed at a place, since nothing reads what they hold.

They are dead at calls and returns, unless visible code reads them. So the search follows direct
calls, and returns to every direct caller.
"""

from collections.abc import Iterator
from functools import cache

from iced_x86 import Mnemonic, OpKind, Register, RflagsBits

from bento.binary import isa
from bento.binary.facts.graph import Node
from bento.binary.flow import Flow, Instruction, Program
from bento.binary.flow.instructions import decode_one
from bento.binary.flow.references import CALL, LEA

_ALL = RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.CF | RflagsBits.PF
_SHIFTS = isa.mnemonics("SHL", "SHR", "SAL", "SAR", "ROL", "ROR", "RCL", "RCR")
_MAX_STEPS = 20_000
_MAX_CALLS = 8
_CALL_SIZE = 5

# An address, the return addresses above it, the function that they start from, and the flags
# that nothing has overwritten yet.
_State = tuple[int, tuple[int, ...], int, int]


class Liveness:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._decode = cache(lambda address: decode_one(program.image.read(address, 15), address))
        self._dead_states: set[_State] = set()
        self._live_states: set[_State] = set()

    def are_flags_dead_at(self, address: int, function: int) -> bool:
        return self._search((address, (), function, _ALL))

    def are_flags_dead_before(self, node: Node) -> bool:
        address, context = node.position
        returns = tuple(call.end for call in context.calls if call.flow is Flow.CALL)
        return self._search((address, returns, context.chain[0].start, _ALL))

    def _search(self, first: _State) -> bool:
        """Both verdicts are remembered, so that a long run of flushes is walked once."""
        came_from: dict[_State, _State | None] = {first: None}
        waiting, steps_outside = [first], 0
        while waiting:
            address, returns, home, needed = state = waiting.pop()
            if state in self._dead_states:
                continue
            instruction = self._decode(address)
            reads, overwrites = _use_of_flags(instruction)
            steps_outside += home != first[2] or len(returns) > len(first[1])
            is_lost = len(returns) > _MAX_CALLS or steps_outside > _MAX_STEPS
            if reads & needed or is_lost or state in self._live_states:
                live: _State | None = state
                while live is not None:
                    self._live_states.add(live)
                    live = came_from[live]
                return False
            if needed := needed & ~overwrites:
                for place in self._onward(instruction, returns, home):
                    if (following := (*place, needed)) not in came_from:
                        came_from[following] = state
                        waiting.append(following)
        self._dead_states.update(came_from)
        return True

    def _onward(
        self, instruction: Instruction, returns: tuple[int, ...], home: int
    ) -> Iterator[tuple[int, tuple[int, ...], int]]:
        flow, target = instruction.flow, instruction.target
        if flow in (Flow.NEXT, Flow.BRANCH):
            yield instruction.end, returns, home
        if target is not None:
            comes_back = flow is Flow.CALL and not _drops_return_address(self._decode(target))
            yield target, (*returns, instruction.end) if comes_back else returns, home
        elif flow is Flow.RETURN and returns:
            yield returns[-1], returns[:-1], home
        elif flow is Flow.RETURN:
            yield from self._returns_from(home, instruction.address)
        elif flow is Flow.COMPUTED_JUMP and instruction.rip_target is None:
            if function := self._program.function_at(instruction.address):
                for address in function.tables.get(instruction.address, ()):
                    yield address, returns, home

    def _returns_from(self, home: int, ret: int) -> Iterator[tuple[int, tuple[int, ...], int]]:
        """A function that jumps here returns through the same `ret`, to its own callers."""
        layout = self._program.layout
        bounds = layout.bounds_at(home)
        if bounds is None:
            return
        references = layout.references.from_code(bounds.start, bounds.end)
        sources = [
            (reference.source, reference.kind == CALL)
            for reference in references
            if (reference.kind == CALL or not bounds.start <= reference.source < bounds.end)
            and reference.kind != LEA
            and layout.is_real(reference) is not False
        ]
        for short in layout.short_jumps_into(bounds.start, bounds.end).values():
            sources += ((source, False) for source in short)
        for source, is_call in sources:
            if caller := layout.bounds_at(source):
                yield source + _CALL_SIZE if is_call else ret, (), caller.start


def _drops_return_address(first: Instruction) -> bool:
    """As a return thunk does, whose `ret` then returns from the function that called it."""
    decoded = first.decoded
    steps_up = (
        decoded.mnemonic in (Mnemonic.LEA, Mnemonic.ADD) and decoded.op0_register == Register.RSP
    )
    return (steps_up and first.data[-1] == 8) or decoded.mnemonic == Mnemonic.POP


def _use_of_flags(instruction: Instruction) -> tuple[int, int]:
    """Those that it reads, and those that it surely overwrites."""
    decoded = instruction.decoded
    # A system call hands the flags back, and leaves a copy in r11 that no program may use.
    if not decoded or isa.is_system_call(decoded):
        return 0 if decoded else _ALL, 0
    # A shift or a repeated comparison leaves the flags alone when its count is zero.
    is_counted = (
        decoded.mnemonic in _SHIFTS and decoded.op_kind(decoded.op_count - 1) == OpKind.REGISTER
    )
    return decoded.rflags_read, 0 if is_counted or isa.is_repeated(
        decoded
    ) else decoded.rflags_modified
