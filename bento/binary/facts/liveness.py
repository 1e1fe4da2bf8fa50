"""Whether the status flags or r11 may be changed at a place, since nothing reads what they hold.

The search follows direct calls, and returns to every direct caller, since a compiler that sees
both ends may keep a value there. The flags are taken to carry nothing through a pointer. r11 may:
gcc keeps it across a call through a register when it knows the callee, as in the large code model.
"""

import re
from collections.abc import Iterator
from functools import cache, cached_property

from iced_x86 import Mnemonic, OpKind, Register, RflagsBits

from bento.binary import isa
from bento.binary.facts.graph import Node
from bento.binary.facts.pointer_calls import may_keep_r11_across_pointers, use_of_r11
from bento.binary.flow import Flow, Instruction, Program
from bento.binary.flow.instructions import decode_one
from bento.binary.flow.references import CALL, LEA

_ALL = RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.CF | RflagsBits.PF
_R11 = 1 << 32
_SHIFTS = isa.mnemonics("SHL", "SHR", "SAL", "SAR", "ROL", "ROR", "RCL", "RCR")
_MAX_STEPS = 20_000
_MAX_CALLS = 8
_CALL_SIZE = 5
_STORE_AT_RSP = re.compile(rb"[\x48\x4c]\x89[\x04\x0c\x14\x1c\x24\x2c\x34\x3c]\x24")

# An address, the return addresses above it, the function that they start from, and the flags
# that nothing has overwritten yet.
_State = tuple[int, tuple[int, ...], int, int]


class Liveness:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._decode = cache(lambda address: decode_one(program.image.read(address, 15), address))
        self._hides_callers = cache(
            lambda start: not self._changes_r11(start) and self._is_kept_anywhere
        )
        self._dead_states: set[_State] = set()

    def are_flags_dead_at(self, address: int, function: int) -> bool:
        return self._search((address, (), function, _ALL))

    def are_flags_dead_before(self, node: Node) -> bool:
        return self._is_dead_before(node, _ALL)

    def is_r11_dead_before(self, node: Node) -> bool:
        return self._is_dead_before(node, _R11)

    def _is_dead_before(self, node: Node, wanted: int) -> bool:
        address, context = node.position
        returns = tuple(call.end for call in context.calls if call.flow is Flow.CALL)
        return self._search((address, returns, context.chain[0].start, wanted))

    def _search(self, first: _State) -> bool:
        seen, waiting = {first}, [first]
        while waiting:
            address, returns, home, needed = state = waiting.pop()
            if state in self._dead_states:
                continue
            instruction = self._decode(address)
            reads, overwrites = (_use_of_r11 if needed == _R11 else _use_of_flags)(instruction)
            if reads & needed or len(returns) > _MAX_CALLS or len(seen) > _MAX_STEPS:
                return False
            if needed == _R11 and not overwrites and self._loses_track(instruction, returns, home):
                return False
            if needed := needed & ~overwrites:
                for place in self._onward(instruction, returns, home, needed == _R11):
                    if (following := (*place, needed)) not in seen:
                        seen.add(following)
                        waiting.append(following)
        self._dead_states |= seen
        return True

    def _loses_track(self, instruction: Instruction, returns: tuple[int, ...], home: int) -> bool:
        """At a return to callers that cannot all be seen, or at the jump of a retpoline."""
        if instruction.flow is Flow.RETURN:
            return not returns and self._hides_callers(home)
        is_store = _STORE_AT_RSP.fullmatch(instruction.data)
        return bool(is_store) and self._decode(instruction.end).flow is Flow.RETURN

    def _onward(
        self, instruction: Instruction, returns: tuple[int, ...], home: int, is_r11: bool
    ) -> Iterator[tuple[int, tuple[int, ...], int]]:
        flow, target = instruction.flow, instruction.target
        is_by_register = flow is Flow.CALL and target is None and instruction.rip_target is None
        if flow in (Flow.NEXT, Flow.BRANCH) or (is_r11 and is_by_register):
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

    @cached_property
    def _is_kept_anywhere(self) -> bool:
        return may_keep_r11_across_pointers(self._program)

    def _changes_r11(self, start: int) -> bool:
        """Whether its compiler knew that it may: it sets r11, or calls into another file."""
        seen, waiting = {start}, [start]
        while waiting and len(seen) < _MAX_STEPS:
            instruction = self._decode(waiting.pop())
            flow, is_fixed = instruction.flow, instruction.rip_target is not None
            if _use_of_r11(instruction)[1] or (
                flow in (Flow.CALL, Flow.COMPUTED_JUMP) and is_fixed
            ):
                return True
            following = {instruction.end} if flow in (Flow.NEXT, Flow.BRANCH) else set()
            if flow is Flow.CALL and self._is_within(instruction.address, instruction.end):
                following.add(instruction.end)
            following = (following | {instruction.target or start}) - seen
            seen |= following
            waiting += following
        return False

    def _is_within(self, address: int, other: int) -> bool:
        bounds = self._program.layout.bounds_at(address)
        return bounds is not None and other < bounds.end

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


def _use_of_r11(instruction: Instruction) -> tuple[int, int]:
    decoded = instruction.decoded
    # A jump may stay in its function, and `call [rax]` may be a TLS descriptor's, which keeps r11.
    keeps_it = instruction.flow is Flow.COMPUTED_JUMP and instruction.rip_target is None
    if not decoded or keeps_it or instruction.data == b"\xff\x10":
        return _R11, 0
    reads, names = use_of_r11(decoded)
    return _R11 * reads, _R11 * names
