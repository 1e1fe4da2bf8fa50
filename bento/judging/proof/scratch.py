"""Whether the original has any further use for the status flags, which new code may change.

They are dead at calls and returns, unless visible code reads them.
"""

from collections.abc import Iterator

from iced_x86 import Mnemonic, OpKind, RflagsBits

from bento.judging.proof.clocks import ClockCalls
from bento.judging.proof.flush_fences import FlushFences
from bento.judging.proof.instructions import RBP, RSP, ControlFlow, DecodedInstruction
from bento.judging.proof.original import Original

_STATUS = (
    RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.CF | RflagsBits.PF
)
_KEPT_BY_CALLS = (3, 12, 13, 14, 15)
_SHIFTS = {getattr(Mnemonic, name) for name in "SHL SHR SAL SAR ROL ROR RCL RCR SHLD SHRD".split()}
_DIRECT = (ControlFlow.JUMP, ControlFlow.BRANCH, ControlFlow.CALL)
# `lea rsp, [rsp+8]` and `add rsp, 8`, with which a return thunk discards its own return address.
_DISCARDS = (bytes.fromhex("488d642408"), bytes.fromhex("4883c408"))
_MAX_STEPS, _MAX_CALLS = 40_000, 10

# An address, the return addresses above it, the function that they start from, and the flags
# that nothing has overwritten yet.
_Place = tuple[int, tuple[int, ...], range, int]


class Scratch:
    def __init__(self, original: Original) -> None:
        self._original, self._code = original, original.code
        self._unwind = original.unwind
        self._dead: set[_Place] = set()
        self.clock_calls = ClockCalls(original)
        self.flush_fences = FlushFences()

    def is_needed_to_unwind(self, register: int, function: range) -> bool:
        """A signal may unwind the stack at any instruction, and may go on at a landing pad."""
        entry = self._unwind.around(function.start)[0] if register in _KEPT_BY_CALLS else None
        has_pads = entry and function.start < entry.end and self._unwind.landing_pads(entry)
        return register in (RSP, RBP) or bool(has_pads)

    def are_flags_dead(self, address: int, returns: tuple[int, ...], function: range) -> bool:
        first = (address, returns, function, _STATUS)
        seen, waiting, steps_outside = {first}, [first], 0
        while waiting:
            address, returns, function, needed = place = waiting.pop()
            if place in self._dead:
                continue
            read, overwritten = _flag_use(self._code[address])
            steps_outside += function != first[2] or len(returns) > len(first[1])
            if read & needed or steps_outside > _MAX_STEPS or len(returns) > _MAX_CALLS:
                return False
            needed &= ~overwritten
            for onward in self._onward(address, returns, function) if needed else ():
                if (place := (*onward, needed)) not in seen:
                    seen.add(place)
                    waiting.append(place)
        self._dead |= seen
        return True

    def _onward(
        self, address: int, returns: tuple[int, ...], function: range
    ) -> Iterator[tuple[int, tuple[int, ...], range]]:
        instruction = self._code[address]
        flow, end = instruction.flow, address + instruction.length
        if flow in (ControlFlow.NEXT, ControlFlow.NOP, ControlFlow.BRANCH):
            yield end, returns, function
        if flow in _DIRECT:
            first = self._code[address + instruction.distance]
            is_thunk = first.data in _DISCARDS or first.mnemonic == Mnemonic.POP
            deeper = (*returns, end) if flow is ControlFlow.CALL and not is_thunk else returns
            yield address + instruction.distance, deeper, function
        elif flow is ControlFlow.INDIRECT_JUMP and not instruction.is_relative:
            for case in self._original.cases(self._original.bounds(address) or range(0)):
                yield case, returns, function
        elif flow is ControlFlow.RETURN and returns:
            yield returns[-1], returns[:-1], function
        elif flow is ControlFlow.RETURN:
            for source, _ in self._original.ways_into(function):
                caller = self._original.function_around(source) or range(source, source)
                if self._code[source].flow is ControlFlow.CALL:
                    yield source + self._code[source].length, (), caller
                elif source not in function:
                    yield address, (), caller


def _flag_use(instruction: DecodedInstruction) -> tuple[int, int]:
    decoded = instruction.decoded
    if decoded.mnemonic in (Mnemonic.SYSCALL, Mnemonic.INT):
        return 0, 0
    is_counted = (
        decoded.mnemonic in _SHIFTS and decoded.op_kind(decoded.op_count - 1) == OpKind.REGISTER
    )
    may_keep = is_counted or decoded.has_rep_prefix or decoded.has_repne_prefix
    return decoded.rflags_read, 0 if may_keep else decoded.rflags_modified
