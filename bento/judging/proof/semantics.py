"""What an instruction that both sides run does to the state."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import ConditionCode, FlowControl, Mnemonic, OpAccess, OpKind, Register

from bento.judging.proof.instructions import (
    INFO,
    NONE,
    RBP,
    RSP,
    DecodedInstruction,
    Operand,
    operand_of,
    whole,
)
from bento.judging.proof.state import Action, PathState
from bento.judging.proof.values import CONSTANT, Base, Value, add, masked, plus, unknown


def _family(*prefixes: str) -> frozenset[int]:
    return frozenset(getattr(Mnemonic, name) for name in dir(Mnemonic) if name.startswith(prefixes))


# These order, publish or read memory in ways that the model does not describe.
_OPAQUE = _family(
    *"AADD AAND AOR AXOR CLZERO CPUID ENCL ENQCMD ENTER LLWPCB LWP MCOMMIT MONITOR MONTMUL MOVDIR "
    "MOVNTDQA MWAIT PCOMMIT RSTORSSP SAVEPREVSSP SENDUIPI SERIALIZE SLWPCB TPAUSE UMONITOR UMWAIT "
    "VMFUNC VMOVNTDQA WRFSBASE WRGSBASE WRPKRU WRSS XABORT XBEGIN XCRYPT XEND XRSTOR XSHA XSTORE "
    "TILE".split()
)
_NON_TEMPORAL = _family("MOVNT", "VMOVNT", "MASKMOV", "VMASKMOVDQU")
CLOCKS = _family("RDTSC", "RDPMC", "RDPRU")
_POLLING = CLOCKS | _family("PAUSE", "RDRAND", "RDSEED", "RDPID", "LSL")
# The decoder has these write their whole operand, though they may leave out any part of it.
_PARTIAL = _family("MASKMOV", "VMASKMOV", "VPMASKMOV", "VCOMPRESS", "VPCOMPRESS", "FXSAVE", "XSAVE")
_BIT_TESTS = (Mnemonic.BT, Mnemonic.BTC, Mnemonic.BTR, Mnemonic.BTS)
_ORDINARY_FLOWS = (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH)
_ONLY_WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE)
_ALWAYS_WRITES = (OpAccess.WRITE, OpAccess.READ_WRITE)
WRITES = (*_ONLY_WRITES, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
_CHANGED_BY_KERNEL = {Mnemonic.SYSCALL: (0, 1, 11)}


class _Access(NamedTuple):
    operand: Operand
    size: int  # 0 where it is not fixed
    reads: bool
    writes: bool
    always: bool
    may_be_skipped: bool  # it need not even fault


def action_of(instruction: DecodedInstruction) -> Action | None:
    """None if it changes nothing that is followed. Not for calls, returns, flushes or fences."""
    if is_opaque(instruction):
        return _opaque(instruction)
    if instruction.mnemonic in _FOLLOWED and not instruction.decoded.has_lock_prefix:
        if action := _FOLLOWED[instruction.mnemonic](instruction):
            return action
    return _unfollowed(instruction)


def is_opaque(instruction: DecodedInstruction) -> bool:
    """Whether it may do anything, with any register, as a system call or a call may."""
    decoded = instruction.decoded
    is_ordinary = decoded.flow_control in _ORDINARY_FLOWS and not decoded.is_privileged
    return instruction.mnemonic in _OPAQUE or not is_ordinary


def _opaque(instruction: DecodedInstruction) -> Action:
    uses = INFO.info(instruction.decoded).used_registers()
    changed = {whole(use.register) for use in uses if use.access in WRITES} & set(range(16))
    if instruction.decoded.flow_control not in _ORDINARY_FLOWS:
        changed.update(_CHANGED_BY_KERNEL.get(instruction.mnemonic, set(range(16)) - {RSP, RBP}))
    touches_stack = bool(changed & {RSP, RBP}) or instruction.memory is not None
    event = f"`{instruction.text(0).split()[0]}`"

    def act(state: PathState, at: int) -> None:
        state.ordering.settle(event)
        state.run_unknown_code((), returns_twice=touches_stack)
        for number in changed:
            state.registers[number] = Base(), 0

    return act


def _accesses(instruction: DecodedInstruction, info: iced.InstructionInfo) -> list[_Access]:
    decoded = instruction.decoded
    # A string goes on past its first element, and a bit number in a register past the operand.
    is_unbounded = decoded.is_string_instruction or (
        instruction.mnemonic in _BIT_TESTS and decoded.op1_kind == OpKind.REGISTER
    )
    accesses = []
    for use in info.used_memory():
        if use.access != OpAccess.NO_MEM_ACCESS:
            operand = operand_of(use.segment, use.base, use.index, use.scale, use.displacement)
            if instruction.is_relative and operand.base < 0 and instruction.memory:
                operand = instruction.memory
            size = 0 if is_unbounded else iced.MemorySizeExt.size(use.memory_size)
            reads, always = use.access != OpAccess.WRITE, use.access in _ALWAYS_WRITES
            is_masked = use.access == OpAccess.COND_WRITE or instruction.mnemonic in _PARTIAL
            always &= not is_masked
            accesses.append(_Access(operand, size, reads, use.access in WRITES, always, is_masked))
    return accesses


def _unfollowed(instruction: DecodedInstruction) -> Action | None:
    """Its results are unknown, and any pointer into the stack that it reads has escaped."""
    decoded = instruction.decoded
    info = INFO.info(decoded)
    accesses = _accesses(instruction, info)
    uses = [(whole(use.register), use.access) for use in info.used_registers()]
    uses = [use for use in uses if 0 <= use[0] < 16]
    reads = Counter(number for number, access in uses if access != OpAccess.WRITE)
    for access in accesses:
        if access.operand.is_plain:
            reads.subtract(access.operand[:2])
    written = sorted({number for number, access in uses if access in WRITES})
    inputs = [number for number, times in reads.items() if times > 0]
    if not written and not any(access.writes for access in accesses):
        inputs = [] if instruction.mnemonic in (Mnemonic.CMP, Mnemonic.TEST) else inputs
    changes_flags = bool(decoded.rflags_modified)
    is_clock, is_polling = instruction.mnemonic in CLOCKS, instruction.mnemonic in _POLLING
    is_locked = decoded.has_lock_prefix or (instruction.mnemonic == Mnemonic.XCHG and accesses)
    is_weak = instruction.mnemonic in _NON_TEMPORAL or decoded.is_string_instruction
    if not (accesses or written or inputs or changes_flags or is_polling):
        return None
    if RSP in written:
        inputs.append(RSP)

    def act(state: PathState, at: int) -> None:
        registers, ordering = state.registers, state.ordering
        for number in inputs:
            if registers[number][0].frames:
                state.escape(registers[number][0].frames)
        if is_locked:
            ordering.locked()
        for operand, size, reads, writes, always, may_be_skipped in accesses:
            address = state.address(operand, at)
            if reads and (value := state.read(address, size)):
                state.escape(value[0].frames)
            if writes and (is_locked or is_weak):
                if address[0].frames:
                    state.overwrite(address, size, None)
                if not is_locked:
                    ordering.stream()
            elif writes:
                state.write(address, size, always=always)
            if writes and size and not may_be_skipped:
                ordering.reach(address, size)
        if is_polling:
            ordering.poll()
        if is_clock:
            ordering.read_clock()
        for number in written:
            registers[number] = Base(), 0
        if changes_flags:
            state.comparison = None

    return act


_Reader = Callable[[PathState, int], Value]
_Writer = Callable[[PathState, int, Value], None]


def _reader(instruction: DecodedInstruction, number: int) -> _Reader | None:
    """For an operand that is a whole 64-bit value."""
    register, constant = instruction.register(number), instruction.immediate(number)
    if register is not None:
        return lambda state, at: state.registers[register]
    if constant is not None:
        return lambda state, at: (CONSTANT, constant)
    operand = _whole_memory(instruction, number)
    if operand is None:
        return None
    return lambda state, at: state.read(state.address(operand, at), 8) or (Base(), 0)


def _writer(instruction: DecodedInstruction) -> _Writer | None:
    register, operand = instruction.register(0), _whole_memory(instruction, 0)

    def to_register(state: PathState, at: int, value: Value) -> None:
        assert register is not None
        if register == RSP and not value[0].is_frame:
            state.expose([value, state.registers[RSP]])
        state.registers[register] = value

    def to_memory(state: PathState, at: int, value: Value) -> None:
        assert operand is not None
        state.write(state.address(operand, at), 8, value)

    return to_register if register is not None else to_memory if operand else None


def _whole_memory(instruction: DecodedInstruction, number: int) -> Operand | None:
    operand = instruction.memory
    if operand is None or instruction.decoded.op_kind(number) != OpKind.MEMORY:
        return None
    is_followed = operand.is_plain or operand[:2] == (NONE, NONE)
    return operand if is_followed and instruction.memory_size == 8 else None


def _set_register(number: int, constant: int) -> Action:
    def act(state: PathState, at: int) -> None:
        if number == RSP:
            state.expose([state.registers[RSP]])
        state.registers[number] = CONSTANT, constant

    return act


def _move(instruction: DecodedInstruction) -> Action | None:
    decoded = instruction.decoded
    if decoded.op0_kind == OpKind.REGISTER and iced.RegisterExt.is_gpr32(decoded.op0_register):
        return _narrow_move(instruction)
    read, write = _reader(instruction, 1), _writer(instruction)
    if read is None or write is None:
        return None
    return lambda state, at: write(state, at, read(state, at))


def _narrow_move(instruction: DecodedInstruction) -> Action | None:
    decoded = instruction.decoded
    target, constant = whole(decoded.op0_register), instruction.immediate(1)
    if constant is not None:
        return _set_register(target, constant & 0xFFFFFFFF)
    part, otherwise = _low_part(decoded, 1), _unfollowed(instruction)
    if part is None or otherwise is None or target == RSP:
        return None
    source, mask = part

    def act(state: PathState, at: int) -> None:
        base, offset = state.registers[source]
        if base is CONSTANT:
            state.registers[target] = CONSTANT, offset & mask
        else:
            otherwise(state, at)

    return act


def _low_part(decoded: iced.Instruction, number: int) -> tuple[int, int] | None:
    """The register that an operand is the low part of, and the mask of that part."""
    if decoded.op_kind(number) != OpKind.REGISTER:
        return None
    register = decoded.op_register(number)
    if not iced.RegisterExt.is_gpr(register) or Register.AH <= register <= Register.BH:
        return None
    return whole(register), (1 << 8 * iced.RegisterExt.size(register)) - 1


def _zero_extend(instruction: DecodedInstruction) -> Action | None:
    is_wide = iced.RegisterExt.is_gpr32(instruction.decoded.op0_register)
    return _narrow_move(instruction) if is_wide else None


def _exclusive_or(instruction: DecodedInstruction) -> Action | None:
    decoded, part = instruction.decoded, _low_part(instruction.decoded, 0)
    if part is None or part != _low_part(decoded, 1) or part[1] < 0xFFFFFFFF:
        return None
    clear = _set_register(part[0], 0)

    def act(state: PathState, at: int) -> None:
        clear(state, at)
        state.comparison = None

    return act


def _load_address(instruction: DecodedInstruction) -> Action | None:
    operand, write = instruction.memory, _writer(instruction)
    if operand is None or not operand.is_plain or write is None:
        return None
    return lambda state, at: write(state, at, plus(state.address(operand, at), 0))


def _arithmetic(instruction: DecodedInstruction) -> Action | None:
    mnemonic, constant = instruction.mnemonic, instruction.immediate(1)
    first, write = _reader(instruction, 0), _writer(instruction)
    is_step = mnemonic in (Mnemonic.INC, Mnemonic.DEC)
    second = (lambda state, at: (CONSTANT, 1)) if is_step else _reader(instruction, 1)
    if first is None or second is None or write is None:
        return None
    if constant is None and mnemonic in (Mnemonic.AND, Mnemonic.SHL):
        return None
    factor = -1 if mnemonic in (Mnemonic.SUB, Mnemonic.DEC) else 1
    lowers_stack = instruction.register(0) == RSP and mnemonic in (Mnemonic.SUB, Mnemonic.AND)
    is_mask, is_shift = mnemonic == Mnemonic.AND, mnemonic == Mnemonic.SHL

    def act(state: PathState, at: int) -> None:
        left, right = first(state, at), second(state, at)
        if is_mask:
            result = masked(left, right[1])
        elif is_shift:
            result = add((CONSTANT, 0), left, 1 << (right[1] & 63))
        else:
            result = add(left, right, factor)
        if lowers_stack and left[0].is_frame and not result[0].is_frame:  # alloca, or alignment
            result = unknown(left[0].frames, is_frame=True)
        write(state, at, result)
        state.comparison = None

    return act


def _push(instruction: DecodedInstruction) -> Action | None:
    read = _reader(instruction, 0)
    if read is None or instruction.decoded.stack_pointer_increment != -8:
        return None

    def act(state: PathState, at: int) -> None:
        value = read(state, at)
        state.registers[RSP] = top = plus(state.registers[RSP], -8)
        state.write(top, 8, value, is_push=True)

    return act


def _pop(instruction: DecodedInstruction) -> Action | None:
    is_leave = instruction.decoded.code == iced.Code.LEAVEQ
    register = RBP if is_leave else instruction.register(0)
    if register is None or register == RSP:
        return None

    def act(state: PathState, at: int) -> None:
        registers = state.registers
        top = registers[RBP if is_leave else RSP]
        if not top[0].is_frame:
            state.expose([top, registers[RSP]])
        registers[register] = state.read(top, 8, is_pop=True) or (Base(), 0)
        registers[RSP] = plus(top, 8)

    return act


def _compare(instruction: DecodedInstruction) -> Action | None:
    decoded, constant = instruction.decoded, instruction.immediate(1)
    first, second = _low_part(decoded, 0), _low_part(decoded, 1)
    if first is None or (second is None and constant is None):
        return None
    (register, mask), is_test = first, instruction.mnemonic == Mnemonic.TEST

    def act(state: PathState, at: int) -> None:
        left = state.registers[register]
        right = state.registers[second[0]] if second else (CONSTANT, constant or 0)
        state.comparison = None
        if left[0] is CONSTANT and right[0] is CONSTANT:
            a, b = left[1] & mask, right[1] & mask
            state.comparison = _conditions(a & b, 0, mask) if is_test else _conditions(a, b, mask)

    return act


def _conditions(left: int, right: int, mask: int) -> frozenset[int]:
    """Those that hold after `cmp left, right`."""
    sign, difference = mask + 1 >> 1, left - right & mask
    is_less = left ^ sign < right ^ sign
    code = ConditionCode
    return frozenset(
        condition if holds else opposite
        for holds, condition, opposite in (
            (left == right, code.E, code.NE),
            (left < right, code.B, code.AE),
            (left <= right, code.BE, code.A),
            (is_less, code.L, code.GE),
            (is_less or left == right, code.LE, code.G),
            (difference & sign, code.S, code.NS),
            (bool(difference & sign) != is_less, code.O, code.NO),
            ((difference & 0xFF).bit_count() % 2 == 0, code.P, code.NP),
        )
    )


_FOLLOWED: dict[int, Callable[[DecodedInstruction], Action | None]] = {
    Mnemonic.MOV: _move,
    Mnemonic.MOVZX: _zero_extend,
    Mnemonic.XOR: _exclusive_or,
    Mnemonic.LEA: _load_address,
    **dict.fromkeys((Mnemonic.ADD, Mnemonic.SUB, Mnemonic.INC, Mnemonic.DEC), _arithmetic),
    **dict.fromkeys((Mnemonic.AND, Mnemonic.SHL), _arithmetic),
    Mnemonic.PUSH: _push,
    **dict.fromkeys((Mnemonic.POP, Mnemonic.LEAVE), _pop),
    **dict.fromkeys((Mnemonic.CMP, Mnemonic.TEST), _compare),
}
