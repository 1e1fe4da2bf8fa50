"""The one place that says what an instruction means for persistence.

The static proof keeps a classification of its own, so that a mistake here cannot hide itself.
"""

from enum import Enum
from typing import Any, NamedTuple

import iced_x86 as iced
from iced_x86 import Mnemonic, OpAccess, OpKind, Register


class SiteKind(str, Enum):
    """The instructions that make a site."""

    CLFLUSH = "clflush"
    CLFLUSHOPT = "clflushopt"
    CLWB = "clwb"
    SFENCE = "sfence"
    MFENCE = "mfence"

    def __str__(self) -> str:
        return self.value

    @property
    def is_flush(self) -> bool:
        return self.value.startswith("cl")


def mnemonics(*prefixes: str) -> frozenset[int]:
    return frozenset(getattr(Mnemonic, name) for name in dir(Mnemonic) if name.startswith(prefixes))


SITE_KINDS: dict[int, SiteKind] = {getattr(Mnemonic, kind.name): kind for kind in SiteKind}
WRITES = frozenset(
    (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
)
_READS = frozenset(
    (OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
)
STREAMING_LOADS = mnemonics("MOVNTDQA", "VMOVNTDQA")
# Direct stores (movdiri, movdir64b) bypass the cache too, and only a fence orders them.
NON_TEMPORAL_STORES = (
    mnemonics("MOVNT", "VMOVNT", "MASKMOV", "VMASKMOVDQU", "MOVDIR") - STREAMING_LOADS
)
# For a non-temporal store, the ordinary one with the same operands, faults and CPU features.
CACHED_FORMS: dict[int, int] = {
    getattr(iced.Code, streaming): getattr(iced.Code, cached)
    for streaming, cached in (
        *((f"MOVNTI_M{bits}_R{bits}", f"MOV_RM{bits}_R{bits}") for bits in (32, 64)),
        *(
            (
                f"{prefix}MOVNT{kind}_M{bits}_{vector}",
                f"{prefix}MOV{aligned}_{vector}M{bits}{mask}_{vector}",
            )
            for prefix, mask, integers, widths in (
                ("", "", "DQA", 1),
                ("VEX_V", "", "DQA", 2),
                ("EVEX_V", "_K1Z", "DQA32", 3),
            )
            for kind, aligned in (("DQ", integers), ("PS", "APS"), ("PD", "APD"))
            for bits, vector in ((128, "XMM"), (256, "YMM"), (512, "ZMM"))[:widths]
        ),
    )
}
_MASKED_STORES = mnemonics("MASKMOV", "VMASKMOV", "VPMASKMOV", "VCOMPRESS", "VPCOMPRESS", "FXSAVE")
_PACKING_STORES = mnemonics("VCOMPRESS", "VPCOMPRESS")
_VECTOR_MASKED_STORES = mnemonics("VMASKMOVP", "VPMASKMOV")
_BIT_STORES = (Mnemonic.BTS, Mnemonic.BTR, Mnemonic.BTC)
_STRING_STORES = mnemonics("STOS", "MOVS", "INS")
_SYSTEM_CALLS = (Mnemonic.SYSCALL, Mnemonic.SYSENTER, Mnemonic.INT)
_INFO = iced.InstructionInfoFactory()


def site_kind(decoded: iced.Instruction) -> SiteKind | None:
    """Which flush or fence it is, if it is one."""
    return SITE_KINDS.get(decoded.mnemonic)


def is_non_temporal(decoded: iced.Instruction) -> bool:
    return decoded.mnemonic in NON_TEMPORAL_STORES


def is_string_store(decoded: iced.Instruction) -> bool:
    """stos or movs, with or without `rep`."""
    return decoded.is_string_instruction and decoded.mnemonic in _STRING_STORES


def is_repeated(decoded: iced.Instruction) -> bool:
    """A string instruction with `rep`, whose stores are not ordered among themselves."""
    return decoded.is_string_instruction and (decoded.has_rep_prefix or decoded.has_repne_prefix)


def is_locked(decoded: iced.Instruction) -> bool:
    """`xchg` with memory is locked without the prefix."""
    exchanges = decoded.mnemonic == Mnemonic.XCHG and decoded.op0_kind == OpKind.MEMORY
    return decoded.has_lock_prefix or exchanges


def is_system_call(decoded: iced.Instruction) -> bool:
    return decoded.mnemonic in _SYSTEM_CALLS


def written_memory(decoded: iced.Instruction) -> list[iced.UsedMemory]:
    """Implicit operands too, such as the stack slot of a push."""
    return [memory for memory in _INFO.info(decoded).used_memory() if memory.access in WRITES]


def read_memory(decoded: iced.Instruction) -> list[iced.UsedMemory]:
    return [memory for memory in _INFO.info(decoded).used_memory() if memory.access in _READS]


def writes_beyond_stack(decoded: iced.Instruction) -> bool:
    """Whether it stores through anything but rsp."""
    return any(memory.base != Register.RSP for memory in written_memory(decoded))


def writes_unknown_bytes(decoded: iced.Instruction, memory: iced.UsedMemory) -> bool:
    """Whether a mask, a vector of indexes or a bit offset decides which bytes a store writes."""
    reaches_out = decoded.mnemonic in _BIT_STORES and decoded.op1_kind == OpKind.REGISTER
    return not is_repeated(decoded) and (
        memory.access == OpAccess.COND_WRITE
        or decoded.mnemonic in _MASKED_STORES
        or decoded.is_vsib
        or reaches_out
        or not iced.MemorySizeExt.size(memory.memory_size)
    )


class Mask(NamedTuple):
    """An opmask, or a vector whose signs select, with a bit for each element of a store."""

    register: Any
    elements: int
    element_size: int


def mask_of(store: iced.Instruction) -> Mask | None:
    """None unless each selected element goes to its own place in the operand."""
    register = store.op1_register if store.mnemonic in _VECTOR_MASKED_STORES else store.op_mask
    if not register or store.is_vsib or store.mnemonic in _PACKING_STORES:
        return None
    size = iced.MemorySizeExt.element_size(store.memory_size)
    return Mask(register, iced.MemorySizeExt.size(store.memory_size) // size, size)


def wraps_at_32_bits(decoded: iced.Instruction) -> bool:
    return any(iced.RegisterExt.is_gpr32(memory.base) for memory in written_memory(decoded))
