"""An instruction's effects, boiled down from iced-x86 and cached by its bytes."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import FlowControl, Mnemonic, OpAccess, OpKind, Register

from bento.binary import isa
from bento.binary.flow.instructions import IMMEDIATES, INFO, Reg, full_register, signed

RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11 = range(12)
CALLEE_SAVED = (RBX, RSP, RBP, 12, 13, 14, 15)
# Stand-ins for a memory operand's base, beside the sixteen register numbers.
NO_REGISTER, RIP, THREAD, UNKNOWN_BASE = -1, -2, -3, -4


class Effect(Enum):
    QUIET = auto()  # registers, constants and the private stack only
    LOAD = auto()
    FLUSH = auto()
    STORE = auto()
    WEAK_STORE = auto()  # non-temporal and string stores, which only a fence orders
    SFENCE = auto()
    MFENCE = auto()
    LOCKED = auto()
    UNKNOWN = auto()


class Move(Enum):
    """The operations that value numbering follows."""

    OTHER = auto()
    COPY = auto()
    NARROW = auto()  # a copy of at least the low byte, extended with zeros
    LEA = auto()
    ADD = auto()
    SUBTRACT = auto()
    AND = auto()
    SHIFT = auto()
    PUSH = auto()
    POP = auto()
    LEAVE = auto()


class Memory(NamedTuple):
    base: int
    indexer: int
    scale: int
    displacement: int


class Access(NamedTuple):
    place: Memory
    size: int  # 0 where it is not fixed
    reads: bool
    writes: bool
    always_writes: bool


class Constant(NamedTuple):
    value: int


Operand = int | Constant | Memory | None


class Semantics(NamedTuple):
    effect: Effect  # before anything is known about addresses
    move: Move
    operands: tuple[Operand, Operand]
    accesses: tuple[Access, ...]
    written: tuple[int, ...]
    read: tuple[int, ...]  # the registers used as values, not just to address memory
    stack_change: int
    uses_frame: bool  # whether it involves rsp or rbp in any way
    is_plain_store: bool  # it only writes, always, one operand of a fixed size
    is_masked: bool  # which bytes it writes is decided at run time
    is_polling: bool  # a loop that has it may be waiting, even if it loads nothing
    constant_step: int | None  # what it adds to its first operand, unless that is rsp


_UNKNOWN = isa.mnemonics(
    *"CLZERO CPUID SERIALIZE MONITOR MWAIT UMONITOR UMWAIT TPAUSE ENQCMD MOVDIR SENDUIPI MCOMMIT "
    "PCOMMIT WRPKRU WRFSBASE WRGSBASE XEND XABORT XBEGIN ENCL VMFUNC LLWPCB SLWPCB LWP XSTORE "
    "XCRYPT XSHA MONTMUL ENTER WRSS RSTORSSP SAVEPREVSSP XRSTOR AADD AAND AOR AXOR".split()
)
_BIT_TESTS = frozenset((Mnemonic.BT, Mnemonic.BTC, Mnemonic.BTR, Mnemonic.BTS))
_EXCHANGES = isa.mnemonics("CMPXCHG", "MUL", "IMUL", "DIV", "IDIV")
TIMERS = isa.mnemonics("RDTSC", "RDPMC", "RDPRU")
_POLLING = TIMERS | isa.mnemonics("PAUSE", "RDRAND", "RDSEED", "RDPID", "LSL")
_FIXED_EFFECTS = {
    **dict.fromkeys(isa.NON_TEMPORAL_STORES, Effect.WEAK_STORE),
    **dict.fromkeys(_UNKNOWN | isa.STREAMING_LOADS, Effect.UNKNOWN),
    **{
        m: Effect.FLUSH if kind.is_flush else Effect[kind.name]
        for m, kind in isa.SITE_KINDS.items()
    },
}
_MOVES = {
    Mnemonic.MOV: Move.COPY,
    Mnemonic.LEA: Move.LEA,
    Mnemonic.ADD: Move.ADD,
    Mnemonic.SUB: Move.SUBTRACT,
    Mnemonic.AND: Move.AND,
    Mnemonic.SHL: Move.SHIFT,
    Mnemonic.PUSH: Move.PUSH,
    Mnemonic.POP: Move.POP,
}
_STEPS = {Mnemonic.INC: Move.ADD, Mnemonic.DEC: Move.SUBTRACT}
_ONLY_WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE)
_PLAIN_FLOWS = (
    FlowControl.NEXT,
    FlowControl.CONDITIONAL_BRANCH,
    FlowControl.UNCONDITIONAL_BRANCH,
    FlowControl.INDIRECT_BRANCH,
)


def _number(register: Reg) -> int:
    """0 to 15 for a 64-bit general register."""
    if not register:
        return NO_REGISTER
    number: int = register - Register.RAX
    return number if 0 <= number < 16 else UNKNOWN_BASE


def _place(decoded: iced.Instruction, segment: Reg, base: Reg, index: Reg, *rest: int) -> Memory:
    scale, displacement = rest[0], signed(rest[1])
    numbers = (_number(base), _number(index))
    if segment in (Register.FS, Register.GS):
        if segment == Register.FS and not base and not index:
            return Memory(THREAD, NO_REGISTER, 1, displacement)
    elif decoded.memory_base == Register.RIP and base in (Register.NONE, Register.RIP):
        return Memory(RIP, NO_REGISTER, 1, displacement)
    elif UNKNOWN_BASE not in numbers and decoded.memory_base != Register.EIP:
        return Memory(*numbers, scale, displacement)
    return Memory(UNKNOWN_BASE, NO_REGISTER, 1, 0)


def _operand(decoded: iced.Instruction, number: int) -> Operand:
    """None for whatever is not a whole 64-bit value."""
    kind = decoded.op_kind(number) if number < decoded.op_count else None
    if kind == OpKind.REGISTER:
        register = _number(decoded.op_register(number))
        return register if register >= 0 else None
    if kind in IMMEDIATES:
        return Constant(signed(decoded.immediate(number)))
    is_whole = iced.MemorySizeExt.size(decoded.memory_size) == 8
    if kind == OpKind.MEMORY and (is_whole or decoded.mnemonic == Mnemonic.LEA):
        return _explicit_place(decoded)
    return None


def _explicit_place(decoded: iced.Instruction) -> Memory:
    segment = Register.NONE if decoded.mnemonic == Mnemonic.LEA else decoded.memory_segment
    parts = (decoded.memory_index_scale, decoded.memory_displacement)
    return _place(decoded, segment, decoded.memory_base, decoded.memory_index, *parts)


def _effect(decoded: iced.Instruction, accesses: tuple[Access, ...]) -> Effect:
    mnemonic = decoded.mnemonic
    if mnemonic in _FIXED_EFFECTS:
        return _FIXED_EFFECTS[mnemonic]
    if decoded.flow_control not in _PLAIN_FLOWS or decoded.is_privileged:
        return Effect.UNKNOWN
    if isa.is_locked(decoded):
        return Effect.LOCKED
    if any(access.writes for access in accesses):
        return Effect.WEAK_STORE if decoded.is_string_instruction else Effect.STORE
    return Effect.LOAD if accesses else Effect.QUIET


@lru_cache(maxsize=1 << 16)
def semantics_of(data: bytes) -> Semantics:
    """A RIP-relative displacement is given from the start of the instruction."""
    decoded = iced.Decoder(64, data).decode()
    mnemonic = decoded.mnemonic
    # A bit number in a register reaches past the operand, and a string past its first element.
    is_unbounded = decoded.is_string_instruction or (
        mnemonic in _BIT_TESTS and decoded.op1_kind == OpKind.REGISTER
    )
    is_masked = any(isa.writes_unknown_bytes(decoded, m) for m in isa.written_memory(decoded))
    info = INFO.info(decoded)
    accesses = tuple(
        Access(
            _place(decoded, m.segment, m.base, m.index, m.scale, m.displacement),
            0 if is_unbounded else iced.MemorySizeExt.size(m.memory_size),
            reads=m.access not in _ONLY_WRITES,
            writes=m.access in isa.WRITES,
            always_writes=m.access in (OpAccess.WRITE, OpAccess.READ_WRITE) and not is_masked,
        )
        for m in info.used_memory()
        if m.access != OpAccess.NO_MEM_ACCESS
    )
    effect = _effect(decoded, accesses)
    if effect is Effect.FLUSH:
        accesses = (Access(_explicit_place(decoded), 1, False, False, False),)
    uses = [(_number(full_register(use.register)), use.access) for use in info.used_registers()]
    written = {number for number, access in uses if access in isa.WRITES}
    as_values = [
        decoded.op_register(n)
        for n in range(decoded.op_count)
        if decoded.op_kind(n) == OpKind.REGISTER and info.op_access(n) != OpAccess.WRITE
    ]
    if mnemonic == Mnemonic.LEA or any(a.place.base == UNKNOWN_BASE for a in accesses):
        as_values.append(decoded.memory_base)
    as_values.append(decoded.memory_index if mnemonic != Mnemonic.NOP else Register.NONE)
    implied = {number for number, access in uses if access not in _ONLY_WRITES}
    read = {_number(full_register(register)) for register in as_values}
    read |= implied - {RSP} - {access.place.base for access in accesses}
    # These read a register that may also be the base of their operand.
    read |= implied - {RSP} if mnemonic in _EXCHANGES else set()
    move, operands = _move(decoded)
    only = accesses[0] if len(accesses) == 1 and effect is not Effect.UNKNOWN else None
    return Semantics(
        effect,
        move,
        operands,
        accesses,
        tuple(sorted(number for number in written if number >= 0)),
        tuple(sorted(number for number in read if number >= 0)),
        decoded.stack_pointer_increment,
        uses_frame=any(number in (RSP, RBP) for number, _ in uses),
        is_plain_store=bool(only and only.always_writes and only.size and not only.reads),
        is_masked=is_masked,
        is_polling=mnemonic in _POLLING,
        constant_step=_constant_step(decoded),
    )


def address_registers(data: bytes) -> tuple[int, ...]:
    """Those of an instruction's explicit memory operand."""
    decoded = iced.Decoder(64, data).decode()
    parts = (_number(full_register(r)) for r in (decoded.memory_base, decoded.memory_index))
    return tuple(number for number in parts if number >= 0)


def _constant_step(decoded: iced.Instruction) -> int | None:
    if decoded.mnemonic not in (Mnemonic.ADD, Mnemonic.SUB) or decoded.op1_kind not in IMMEDIATES:
        return None
    step = signed(decoded.immediate(1)) * (1 if decoded.mnemonic == Mnemonic.ADD else -1)
    return None if decoded.op0_register == Register.RSP else step


def _move(decoded: iced.Instruction) -> tuple[Move, tuple[Operand, Operand]]:
    if decoded.code == iced.Code.LEAVEQ:
        return Move.LEAVE, (None, None)
    if decoded.code == iced.Code.MOV_R32_IMM32:
        register = _number(full_register(decoded.op0_register))
        return Move.COPY, (register, Constant(decoded.immediate(1)))
    if decoded.op_count == 2 and decoded.op0_kind == decoded.op1_kind == OpKind.REGISTER:
        target, source = decoded.op0_register, decoded.op1_register
        if iced.RegisterExt.is_gpr32(target) and iced.RegisterExt.is_gpr(source):
            whole = _number(full_register(target))
            if decoded.mnemonic == Mnemonic.XOR and target == source:
                return Move.COPY, (whole, Constant(0))
            is_high_byte = Register.AH <= source <= Register.BH
            if decoded.mnemonic in (Mnemonic.MOV, Mnemonic.MOVZX) and not is_high_byte:
                return Move.NARROW, (whole, _number(full_register(source)))
    if decoded.mnemonic in _STEPS and (counter := _operand(decoded, 0)) is not None:
        return _STEPS[decoded.mnemonic], (counter, Constant(1))
    move = _MOVES.get(decoded.mnemonic)
    if move is not None:
        first, second = _operand(decoded, 0), _operand(decoded, 1)
        if move in (Move.PUSH, Move.POP):
            if isinstance(first, int) and first != RSP:
                return move, (first, None)
        elif first is not None and second is not None:
            if isinstance(second, Constant) or move not in (Move.AND, Move.SHIFT):
                return move, (first, second)
    return Move.OTHER, (None, None)
