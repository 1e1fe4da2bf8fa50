"""Decoded instructions, and how control leaves each."""

from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import iced_x86 as iced
from iced_x86 import FlowControl, Mnemonic, OpKind, Register

from bento.binary.isa import SITE_KINDS, WRITES

# iced's registers are integers, which its stubs describe with a private type.
Reg = Any


class Flow(Enum):
    NEXT = auto()
    JUMP = auto()
    BRANCH = auto()
    CALL = auto()
    RETURN = auto()
    COMPUTED_JUMP = auto()
    STOP = auto()


# Looking a member up on its enum is slow, and these are tested for every instruction.
NEXT, STOP = Flow.NEXT, Flow.STOP
IMMEDIATES = frozenset(getattr(OpKind, name) for name in dir(OpKind) if name.startswith("IMMED"))
INFO = iced.InstructionInfoFactory()

_FLOWS = {
    FlowControl.UNCONDITIONAL_BRANCH: Flow.JUMP,
    FlowControl.CONDITIONAL_BRANCH: Flow.BRANCH,
    FlowControl.INDIRECT_BRANCH: Flow.COMPUTED_JUMP,
    FlowControl.RETURN: Flow.RETURN,
    FlowControl.EXCEPTION: Flow.STOP,
}
_FLOWS_BY_MNEMONIC = {
    Mnemonic.CALL: Flow.CALL,
    Mnemonic.HLT: Flow.STOP,
    Mnemonic.XBEGIN: Flow.BRANCH,
}


_ANCHORED = frozenset(
    getattr(Mnemonic, name) for name in "INT INT1 INT3 UD0 UD1 UD2 HLT XBEGIN".split()
)
ENDBR64 = b"\xf3\x0f\x1e\xfa"
_NOPS = [
    bytes.fromhex(text)
    for text in "90 6690 0f1f00 0f1f4000 0f1f440000 660f1f440000 0f1f8000000000".split()
]


class Instruction:
    __slots__ = ("address", "data", "decoded", "end", "flow", "kind", "target")

    def __init__(self, decoded: iced.Instruction, data: bytes, address: int) -> None:
        self.decoded = decoded
        self.data = data
        self.address = address
        self.end = address + len(data)
        mnemonic = decoded.mnemonic
        self.kind = SITE_KINDS.get(mnemonic)
        flow = _FLOWS_BY_MNEMONIC.get(mnemonic) or _FLOWS.get(decoded.flow_control)
        self.flow = flow or NEXT
        self.target: int | None = None
        if flow and decoded.op0_kind == OpKind.NEAR_BRANCH64:
            self.target = signed(decoded.near_branch_target)

    def __repr__(self) -> str:
        return f"{self.address:#x}: {self.decoded}"

    @property
    def is_anchored(self) -> bool:
        """Whether the processor, the kernel or a signal handler cares where it is."""
        decoded = self.decoded
        is_odd = self.flow is STOP or decoded.memory_base == Register.EIP
        return is_odd or decoded.mnemonic in _ANCHORED

    @property
    def rip_target(self) -> int | None:
        """The address that a RIP-relative operand names."""
        if self.decoded.memory_base != Register.RIP:
            return None
        return signed(self.decoded.memory_displacement)


def decoder_at(data: bytes, address: int) -> iced.Decoder:
    """Addresses are signed, since e9patch puts code below a program's base."""
    return iced.Decoder(64, data, ip=address % (1 << 64))


def decode_one(data: bytes, address: int) -> Instruction:
    decoded = decoder_at(data, address).decode()
    return Instruction(decoded, data[: decoded.len], address)


def nops(size: int) -> bytes:
    whole, rest = divmod(size, len(_NOPS))
    return _NOPS[-1] * whole + (_NOPS[rest - 1] if rest else b"")


def signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


@cache
def full_register(register: Reg) -> Reg:
    return iced.RegisterExt.full_register(register)


def writes_register(instruction: Instruction, register: Reg) -> bool:
    return any(
        used.access in WRITES and full_register(used.register) == register
        for used in INFO.info(instruction.decoded).used_registers()
    )


class Sweep(NamedTuple):
    """A linear decoding: quick, and right unless the range holds data."""

    boundaries: frozenset[int]
    branches: list[tuple[int, int]]  # the source and target of each direct jump or call
    is_clean: bool


def sweep(data: bytes, start: int) -> Sweep:
    boundaries, branches = [], []
    is_valid, wrap = True, (start < 0) << 64
    for decoded in decoder_at(data, start):
        address = decoded.ip - wrap
        boundaries.append(address)
        if target := decoded.near_branch_target:
            branches.append((address, signed(target)))
        elif not decoded or data.startswith(b"\0\0", address - start):
            is_valid = False
    known = frozenset(boundaries)
    end = start + len(data)
    in_step = all(target in known for _, target in branches if start <= target < end)
    return Sweep(known, branches, is_valid and in_step)
