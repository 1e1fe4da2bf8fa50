"""Describes an instruction to the ptrace observer (`struct description`) and to the probe."""

from enum import IntFlag
from typing import Any, NamedTuple

import iced_x86 as iced
from iced_x86 import Code, CodeSize, MemorySizeExt, Mnemonic, OpKind, Register

from bento.binary import isa
from bento.binary.flow.instructions import IMMEDIATES, full_register
from bento.running.events import Kind


class Trait(IntFlag):
    FLUSH = 1 << 0
    FENCE = 1 << 1
    NON_TEMPORAL = 1 << 2
    LOCKED = 1 << 3
    REPEATED = 1 << 4
    SYSCALL = 1 << 5
    WRITES = 1 << 6
    WRITES_SOME = 1 << 7
    SHORT_ADDRESS = 1 << 8
    COPIES_CONSTANT = 1 << 9
    COPIES_REGISTER = 1 << 10
    COPIES_VECTOR = 1 << 11
    MAY_CHANGE = 1 << 12
    STARTS_PROGRAM = 1 << 13
    STARTS_CALL = 1 << 14
    READS = 1 << 15


class Description(NamedTuple):
    address: int
    length: int = 0
    first_byte: int = 0
    traits: int = 0
    kind: int = 0
    segment: int = 0
    base: int = 0
    scaled: int = 0
    scale: int = 0
    displacement: int = 0
    size: int = 0
    source: int = 0
    alignment: int = 1

    def having(self, trait: int) -> "Description":
        return self._replace(traits=self.traits | trait)


_ALIGNED_MOVES = isa.mnemonics("MOVAP", "VMOVAP", "MOVDQA", "VMOVDQA", "MOVNT", "VMOVNT")
_VECTOR_MOVES = _ALIGNED_MOVES | isa.mnemonics(
    "MOVUP", "VMOVUP", "MOVDQU", "VMOVDQU", "MOVQ", "VMOVQ"
)
_HIGH_BYTES = (Register.AH, Register.BH, Register.CH, Register.DH)
LONGEST_INSTRUCTION = 15
_LARGEST_STORE = 4096

# In the order of user_regs_struct.
_SAVED = "R15 R14 R13 R12 RBP RBX R11 R10 R9 R8 RAX RCX RDX RSI RDI - - - - RSP - FS GS".split()
_NUMBERS = {getattr(Register, name): at for at, name in enumerate(_SAVED, 1) if name != "-"}


def _number(register: Any) -> int:
    return _NUMBERS.get(full_register(register), 0)


def describe(data: bytes, address: int) -> Description:
    decoded = iced.Decoder(64, data, ip=address).decode()
    if decoded.code == Code.INVALID:
        return Description(address)
    found = Description(address, decoded.len, data[0])
    if isa.is_system_call(decoded):
        return found.having(Trait.SYSCALL)
    if (site := isa.site_kind(decoded)) is not None:
        kind = Kind[site.name]
        if not site.is_flush:
            return found._replace(kind=kind, traits=Trait.FENCE)
        registers = decoded.memory_base, decoded.memory_index
        is_short = decoded.memory_displ_size == 4 and not any(registers)
        is_short |= any(map(iced.RegisterExt.is_gpr32, registers)) or Register.EIP in registers
        return found._replace(
            kind=kind,
            traits=Trait.FLUSH | (Trait.SHORT_ADDRESS if is_short else 0),
            segment=_number(decoded.memory_segment),
            base=_number(decoded.memory_base),
            scaled=_number(decoded.memory_index),
            scale=decoded.memory_index_scale,
            displacement=decoded.memory_displacement,
        )
    written = isa.written_memory(decoded)
    return _describe_store(found, decoded, written[0]) if written else found


def shape_of(data: bytes) -> tuple[int, int, int]:
    """As `struct shape`. An explicit operand in `data` has a displacement of one, to be scaled."""
    decoded = iced.Decoder(64, data).decode()
    written = [memory for memory in isa.written_memory(decoded) if memory.base != Register.RSP]
    read = [memory for memory in isa.read_memory(decoded) if memory.base != Register.RSP]
    size = MemorySizeExt.size(decoded.memory_size)
    reads = Trait.READS if read and size and not decoded.is_vsib else 0
    scale = min(max(decoded.memory_displacement, 1), 64)
    if not written:
        return reads | (Trait.REPEATED if reads and isa.is_repeated(decoded) else 0), size, scale
    found = _describe_store(Description(0), decoded, written[0])
    return found.traits | reads, found.size, scale


def _describe_store(
    found: Description, decoded: iced.Instruction, memory: iced.UsedMemory
) -> Description:
    is_repeated, is_partial = isa.is_repeated(decoded), isa.writes_unknown_bytes(decoded, memory)
    size = MemorySizeExt.size(decoded.memory_size if is_repeated else memory.memory_size)
    traits = {
        Trait.WRITES: True,
        Trait.WRITES_SOME: is_partial,
        Trait.REPEATED: is_repeated,
        Trait.NON_TEMPORAL: isa.is_non_temporal(decoded),
        Trait.LOCKED: isa.is_locked(decoded),
        Trait.SHORT_ADDRESS: memory.address_size == CodeSize.CODE32,
    }
    copies, source = (0, 0) if is_partial else _copied_value(decoded)
    return found._replace(
        traits=sum(trait for trait, holds in traits.items() if holds) | copies,
        segment=_number(memory.segment),
        base=_number(memory.base),
        scaled=_number(memory.index),
        scale=memory.scale,
        displacement=memory.displacement,
        size=size or _LARGEST_STORE,
        source=source,
        alignment=size if decoded.mnemonic in _ALIGNED_MOVES else 1,
    )


def _copied_value(decoded: iced.Instruction) -> tuple[int, int]:
    """For a move that the observer can carry out itself."""
    if decoded.op_count != 2 or decoded.op0_kind != OpKind.MEMORY:
        return 0, 0
    register = decoded.op1_register
    if decoded.mnemonic in (Mnemonic.MOV, Mnemonic.MOVNTI):
        if decoded.op1_kind in IMMEDIATES:
            return Trait.COPIES_CONSTANT, decoded.immediate(1)
        if iced.RegisterExt.is_gpr(register) and register not in _HIGH_BYTES:
            return Trait.COPIES_REGISTER, _number(register)
    if decoded.mnemonic in _VECTOR_MOVES and iced.RegisterExt.is_vector_register(register):
        return Trait.COPIES_VECTOR, iced.RegisterExt.number(register)
    return 0, 0
