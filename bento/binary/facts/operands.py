"""What `guesses.py` needs to know of an instruction, cached by its bytes."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import Mnemonic, OpKind, Register

from bento.binary import isa
from bento.binary.facts import semantics
from bento.binary.facts.semantics import NO_REGISTER, RAX, Constant, Memory, Operand
from bento.binary.flow.instructions import IMMEDIATES, full_register, signed


class Operation(Enum):
    OTHER = auto()
    COPY = auto()
    EXTEND = auto()
    LEA = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    AND = auto()
    CHOOSE = auto()
    COMPARE = auto()
    PUSH = auto()
    POP = auto()
    LEAVE = auto()


class Form(NamedTuple):
    operation: Operation
    mnemonic: int
    target: Operand
    sources: tuple[Operand, ...]  # None stands for what is not followed, such as a vector
    size: int  # the target's
    memory_size: int
    repeats: bool  # whether it is a string store of rcx elements at rdi
    is_non_temporal: bool
    is_prefetch: bool


_OPERATIONS = {
    getattr(Mnemonic, name): operation
    for operation, names in {
        Operation.COPY: "MOV",
        Operation.EXTEND: "MOVSXD MOVZX MOVSX CDQE",
        Operation.LEA: "LEA",
        Operation.ADD: "ADD INC",
        Operation.SUBTRACT: "SUB DEC",
        Operation.MULTIPLY: "IMUL",
        Operation.SHIFT_LEFT: "SHL SAL SHLX",
        Operation.SHIFT_RIGHT: "SHR",
        Operation.AND: "AND",
        Operation.CHOOSE: " ".join(name for name in dir(Mnemonic) if name.startswith("CMOV")),
        Operation.COMPARE: "CMP",
        Operation.PUSH: "PUSH",
        Operation.POP: "POP",
        Operation.LEAVE: "LEAVE",
    }.items()
    for name in names.split()
}
_ONLY_WRITE = (Operation.COPY, Operation.EXTEND, Operation.LEA, Operation.POP)
_PREFETCHES = isa.mnemonics("PREFETCH")


@lru_cache(maxsize=1 << 16)
def form_of(data: bytes) -> Form:
    """A RIP-relative displacement is given from the start of the instruction."""
    decoded = iced.Decoder(64, data).decode()
    mnemonic, memory_size = decoded.mnemonic, iced.MemorySizeExt.size(decoded.memory_size)
    operation = _OPERATIONS.get(mnemonic, Operation.OTHER)
    operands = [_operand(decoded, number) for number in range(decoded.op_count)]
    is_register = bool(operands) and decoded.op0_kind == OpKind.REGISTER
    size = iced.RegisterExt.size(decoded.op0_register) if is_register else memory_size
    if mnemonic == Mnemonic.CDQE:
        operands, size = [RAX, RAX], 8
    elif mnemonic in (Mnemonic.INC, Mnemonic.DEC):
        operands.append(Constant(1))
    elif mnemonic == Mnemonic.XOR and operands[0] == operands[1]:
        operation, operands[1] = Operation.COPY, Constant(0)
    elif mnemonic == Mnemonic.IMUL and len(operands) == 1:
        operation = Operation.OTHER
    elif (
        operation is Operation.AND and size == 1 and is_register and decoded.op1_kind in IMMEDIATES
    ):
        # `and al, -64` rounds the whole register.
        operands[1], size = Constant(decoded.immediate(1) | -256), 8
    skips_target = operation in _ONLY_WRITE or len(operands) == 3
    return Form(
        operation,
        mnemonic,
        operands[0] if operands else None,
        tuple(operands[skips_target:]),
        size,
        memory_size,
        repeats=decoded.is_string_instruction and isa.is_repeated(decoded),
        is_non_temporal=mnemonic in isa.NON_TEMPORAL_STORES,
        is_prefetch=mnemonic in _PREFETCHES,
    )


def _operand(decoded: iced.Instruction, number: int) -> Operand:
    kind = decoded.op_kind(number)
    if kind in IMMEDIATES:
        return Constant(signed(decoded.immediate(number)))
    if kind == OpKind.REGISTER:
        return _number(full_register(decoded.op_register(number)))
    if kind != OpKind.MEMORY:
        return None
    displacement = signed(decoded.memory_displacement)
    if decoded.memory_base == Register.RIP:
        return Memory(semantics.RIP, NO_REGISTER, 1, displacement)
    base, index = (
        _number(register) if register else NO_REGISTER
        for register in (decoded.memory_base, decoded.memory_index)
    )
    if decoded.memory_segment in (Register.FS, Register.GS) and index == NO_REGISTER:
        return None if base is None else Memory(semantics.THREAD, base, 1, displacement)
    if base is None or index is None:
        return None
    return Memory(base, index, decoded.memory_index_scale, displacement)


def _number(register: int) -> int | None:
    number: int = register - Register.RAX
    return number if 0 <= number < 16 else None
