"""Whether the original has any further use for the flags or r11, which new code may change."""

import re
from collections.abc import Iterator
from functools import cache, cached_property

from iced_x86 import Mnemonic, OpAccess, OpKind, Register, RflagsBits

from bento.judging.proof.flush_fences import FlushFences
from bento.judging.proof.instructions import (
    INFO,
    RSP,
    ControlFlow,
    DecodedInstruction,
    Operand,
    whole,
)
from bento.judging.proof.original import Original

_STATUS = (
    RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.CF | RflagsBits.PF
)
_R11 = 1 << 40
_SHIFTS = {getattr(Mnemonic, name) for name in "SHL SHR SAL SAR ROL ROR RCL RCR SHLD SHRD".split()}
_GOES_ON = (ControlFlow.NEXT, ControlFlow.NOP, ControlFlow.BRANCH, ControlFlow.INDIRECT_CALL)
_DIRECT = (ControlFlow.JUMP, ControlFlow.BRANCH, ControlFlow.CALL)
# `lea rsp, [rsp+8]` and `add rsp, 8`, with which a return thunk discards its own return address.
_DISCARDS = (bytes.fromhex("488d642408"), bytes.fromhex("4883c408"))
_POINTER_CALL = re.compile(rb"\xff(?=[\x10-\x14\x16\x17\x50-\x57\x90-\x97\xd0-\xd7])")
_RETPOLINE = re.compile(rb"[\x48\x4c]\x89[\x04\x0c\x14\x1c\x24\x2c\x34\x3c]\x24\xc3")
_MAX_SEARCHED_CODE = 16 << 20
_MAX_STEPS, _MAX_CALLS = 40_000, 10


class Scratch:
    def __init__(self, original: Original) -> None:
        self._original, self._code = original, original.code
        self.flush_fences = FlushFences()
        self._may_keep_r11 = cache(self._find_whether_r11_is_kept)
        self._dead: set[tuple[int, tuple[int, ...], range, int]] = set()

    def are_flags_dead(self, address: int, returns: tuple[int, ...], function: range) -> bool:
        return self._is_dead((address, returns, function, _STATUS))

    def is_r11_dead(self, address: int, returns: tuple[int, ...], function: range) -> bool:
        return self._is_dead((address, returns, function, _R11))

    def _is_dead(self, first: tuple[int, tuple[int, ...], range, int]) -> bool:
        """It takes the flags to carry nothing through a pointer, and r11 to be no argument."""
        seen, waiting = {first}, [first]
        while waiting:
            address, returns, function, needed = place = waiting.pop()
            if place in self._dead:
                continue
            read, overwritten = (_r11_use if needed == _R11 else _flag_use)(self._code[address])
            if read & needed or len(seen) > _MAX_STEPS or len(returns) > _MAX_CALLS:
                return False
            needed &= ~overwritten
            if needed == _R11 and self._goes_out_of_sight(address, returns, function):
                return False
            for onward in self._onward(address, returns, function, needed) if needed else ():
                if (place := (*onward, needed)) not in seen:
                    seen.add(place)
                    waiting.append(place)
        self._dead |= seen
        return True

    def _goes_out_of_sight(self, address: int, returns: tuple[int, ...], function: range) -> bool:
        instruction = self._code[address]
        if instruction.flow is ControlFlow.RETURN:
            return not returns and self._may_keep_r11(function)
        is_store = instruction.mnemonic == Mnemonic.MOV and instruction.register(0) is None
        if is_store and instruction.memory == Operand(RSP):
            return (
                self._code[address + instruction.length].flow is ControlFlow.RETURN
            )  # a retpoline
        return False

    def _find_whether_r11_is_kept(self, function: range) -> bool:
        """For a caller that knows the function and calls it through a register, as gcc may."""
        seen, waiting = {function.start}, [function.start]
        while waiting and len(seen) < _MAX_STEPS:
            instruction = self._code[address := waiting.pop()]
            flow, end = instruction.flow, address + instruction.length
            is_linked = (
                flow in (ControlFlow.INDIRECT_CALL, ControlFlow.INDIRECT_JUMP)
                and instruction.is_relative
            )
            if is_linked or _r11_use(instruction) == (0, _R11):
                return False
            onward = {address + instruction.distance} if flow in _DIRECT else set()
            if flow in (ControlFlow.NEXT, ControlFlow.NOP, ControlFlow.BRANCH) or (
                flow in (ControlFlow.CALL, ControlFlow.INDIRECT_CALL)
                and end in (self._original.function_around(address) or ())
            ):
                onward.add(end)
            waiting += onward - seen
            seen |= onward
        return self._keeps_r11_across_pointers

    @cached_property
    def _keeps_r11_across_pointers(self) -> bool:
        """Whether any function reads r11 after a call through one, before it sets it or makes a
        direct call."""
        if sum(end - start for start, end in self._original.image.code) > _MAX_SEARCHED_CODE:
            return True
        callers: set[range | None] = set()
        for start, end in self._original.image.code:
            code = self._original.image.read(start, end - start)
            if _RETPOLINE.search(code):
                return True
            callers.update(
                self._original.function_around(start + m.start())
                for m in _POINTER_CALL.finditer(code)
            )
        return any(self._reads_r11_after_a_pointer_call(each) for each in callers if each)

    def _reads_r11_after_a_pointer_call(self, function: range) -> bool:
        swept = {at: self._code[at] for at in self._original.sweep(function)}
        waiting = [
            at + i.length
            for at, i in swept.items()
            if i.flow is ControlFlow.INDIRECT_CALL and not i.is_relative
        ]
        has_direct_calls, seen = any(i.flow is ControlFlow.CALL for i in swept.values()), set()
        while waiting:
            if (at := waiting.pop()) in seen or at not in swept:
                continue
            seen.add(at)
            instruction = swept[at]
            reads, sets = _named_use_of_r11(instruction)
            if reads:
                return True
            if not sets and instruction.flow in _GOES_ON:
                waiting.append(at + instruction.length)
            if instruction.flow in (ControlFlow.JUMP, ControlFlow.BRANCH):
                waiting.append(at + instruction.distance)
            if instruction.flow is ControlFlow.INDIRECT_JUMP and not has_direct_calls:
                waiting += (at + i.length for at, i in swept.items() if i.flow not in _GOES_ON)
        return False

    def _onward(
        self, address: int, returns: tuple[int, ...], function: range, needed: int
    ) -> Iterator[tuple[int, tuple[int, ...], range]]:
        instruction = self._code[address]
        flow, end = instruction.flow, address + instruction.length
        is_by_register = flow is ControlFlow.INDIRECT_CALL and not instruction.is_relative
        if flow in (ControlFlow.NEXT, ControlFlow.NOP, ControlFlow.BRANCH) or (
            is_by_register and needed == _R11
        ):
            yield end, returns, function
        if flow in _DIRECT:
            first = self._code[address + instruction.distance]
            is_thunk = first.data in _DISCARDS or first.mnemonic == Mnemonic.POP
            deeper = (*returns, end) if flow is ControlFlow.CALL and not is_thunk else returns
            yield address + instruction.distance, deeper, function
        elif flow is ControlFlow.RETURN and returns:
            yield returns[-1], returns[:-1], function
        elif flow is ControlFlow.RETURN:
            for source, _ in self._original.ways_into(function):
                caller, way = (
                    self._original.function_around(source) or range(source, source),
                    self._code[source],
                )
                if way.flow is ControlFlow.CALL:
                    yield source + way.length, (), caller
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


def _r11_use(instruction: DecodedInstruction) -> tuple[int, int]:
    is_local_jump = instruction.flow is ControlFlow.INDIRECT_JUMP and not instruction.is_relative
    is_tls_call = instruction.flow is ControlFlow.INDIRECT_CALL and instruction.memory == Operand(0)
    if is_local_jump or is_tls_call or instruction.flow is ControlFlow.INVALID:
        return _R11, 0
    return _named_use_of_r11(instruction)


def _named_use_of_r11(instruction: DecodedInstruction) -> tuple[int, int]:
    uses = [
        use for use in INFO.info(instruction.decoded).used_registers() if whole(use.register) == 11
    ]
    whole_forms = (Register.R11, Register.R11D)
    if any(use.access != OpAccess.WRITE or use.register not in whole_forms for use in uses):
        return _R11, 0
    return 0, _R11 * bool(uses)
