"""Decodes code. An instruction knows no address, so equal bytes give the very same object."""

from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import iced_x86 as iced
from iced_x86 import FlowControl, Mnemonic, OpAccess, OpKind, Register

from bento.binary.elf import Image

RSP, RBP = 4, 5
# What an operand's base may be, beside the sixteen register numbers.
NONE, RIP, EIP = -1, -2, -3
# Where code ends up that only jumps in a circle.
SPIN = -1
# Where the original stands when a tail call that does nothing has yet to return.
RETURNING = -2
_CHUNK = 512
_LONGEST = 15
_MAX_SKIPPED = 8192


class ControlFlow(Enum):
    NEXT = auto()
    NOP = auto()
    JUMP = auto()
    BRANCH = auto()
    CALL = auto()
    RETURN = auto()
    INDIRECT_JUMP = auto()
    INDIRECT_CALL = auto()
    STOP = auto()  # it traps, or goes somewhere in a way that compilers do not use
    INVALID = auto()


_FLOWS = {
    FlowControl.UNCONDITIONAL_BRANCH: ControlFlow.JUMP,
    FlowControl.CONDITIONAL_BRANCH: ControlFlow.BRANCH,
    FlowControl.EXCEPTION: ControlFlow.STOP,
}
_FLOWS_BY_CODE = {
    iced.Code.INVALID: ControlFlow.INVALID,
    iced.Code.CALL_REL32_64: ControlFlow.CALL,
    iced.Code.CALL_RM64: ControlFlow.INDIRECT_CALL,
    iced.Code.JMP_RM64: ControlFlow.INDIRECT_JUMP,
    iced.Code.RETNQ: ControlFlow.RETURN,
    iced.Code.XBEGIN_REL32: ControlFlow.BRANCH,
    iced.Code.XBEGIN_REL16: ControlFlow.INVALID,
    iced.Code.HLT: ControlFlow.STOP,
}
_FAR_FLOWS = (FlowControl.RETURN, FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL)
FLUSHES = (Mnemonic.CLFLUSH, Mnemonic.CLFLUSHOPT, Mnemonic.CLWB)
_FENCES = (Mnemonic.SFENCE, Mnemonic.MFENCE)
# A prefetch never faults, and only brings in a line as the processor may at any time.
_WITHOUT_EFFECT = (Mnemonic.NOP, Mnemonic.ENDBR64, Mnemonic.PREFETCHW, Mnemonic.PREFETCHT0)
_NOP, _JUMP = ControlFlow.NOP, ControlFlow.JUMP
_ENDS_OF_CODE = (
    ControlFlow.JUMP,
    ControlFlow.RETURN,
    ControlFlow.INDIRECT_JUMP,
    ControlFlow.STOP,
    ControlFlow.INVALID,
)
_CACHED_FORMS = {
    Mnemonic.MOVNTI: (Mnemonic.MOV,),
    Mnemonic.MOVNTDQ: (Mnemonic.MOVDQA,),
    Mnemonic.MOVNTPS: (Mnemonic.MOVAPS,),
    Mnemonic.MOVNTPD: (Mnemonic.MOVAPD,),
    Mnemonic.VMOVNTDQ: (Mnemonic.VMOVDQA, Mnemonic.VMOVDQA32),
    Mnemonic.VMOVNTPS: (Mnemonic.VMOVAPS,),
    Mnemonic.VMOVNTPD: (Mnemonic.VMOVAPD,),
}
# A CPU that lacks these runs them as bsf and bsr, which may leave their result as it was.
_MAY_KEEP = (Mnemonic.TZCNT, Mnemonic.LZCNT)
IMMEDIATES = frozenset(getattr(OpKind, name) for name in dir(OpKind) if "IMMEDIATE" in name)
INFO = iced.InstructionInfoFactory()


def signed(value: int) -> int:
    return (value + (1 << 63) & (1 << 64) - 1) - (1 << 63)


def number_of(register: Any) -> int:
    """0 to 15 for a 64-bit general register, NONE for none, and more than 15 for any other."""
    if Register.RAX <= register <= Register.R15:
        return int(register - Register.RAX)
    special = {Register.NONE: NONE, Register.RIP: RIP, Register.EIP: EIP}
    return special.get(register, int(register) + 16)


def whole(register: Any) -> int:
    """The number of the 64-bit register that `register` is a part of."""
    return number_of(iced.RegisterExt.full_register(register))


class Operand(NamedTuple):
    """A memory operand. One that is relative to RIP counts from the start of its instruction."""

    base: int
    indexer: int = NONE
    scale: int = 1
    displacement: int = 0
    segment: int = Register.NONE  # FS or GS; the others mean nothing

    def at(self, address: int) -> "Operand":
        """The form in which operands of instructions at different addresses can be compared."""
        if self.base < NONE:
            return self._replace(displacement=self.displacement + address)
        return self

    @property
    def is_plain(self) -> bool:
        return RIP <= self.base < 16 and self.indexer < 16 and not self.segment


def operand_of(segment: int, base: int, index: int, scale: int, displacement: int) -> Operand:
    segment = segment if segment in (Register.FS, Register.GS) else Register.NONE
    return Operand(number_of(base), number_of(index), scale, signed(displacement), segment)


class DecodedInstruction:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.length = len(data)
        self.decoded = decoded = iced.Decoder(64, data).decode()
        self.mnemonic = decoded.mnemonic
        self.flow = _flow(decoded, data)
        has_target = self.flow in (ControlFlow.JUMP, ControlFlow.BRANCH, ControlFlow.CALL)
        self.distance = signed(decoded.near_branch_target) if has_target else 0
        self.is_flush = self.mnemonic in FLUSHES
        # Flushes and fences compute nothing, so either side may have them without the other.
        self.is_silent = self.is_flush or self.mnemonic in _FENCES
        self.is_relative = decoded.is_ip_rel_memory_operand
        self.is_simple = self.flow is ControlFlow.NEXT and not (self.is_silent or self.is_relative)

    @cached_property
    def memory(self) -> Operand | None:
        """Its explicit memory operand."""
        d = self.decoded
        if all(d.op_kind(n) != OpKind.MEMORY for n in range(d.op_count)):
            return None
        segment = Register.NONE if self.mnemonic == Mnemonic.LEA else d.memory_segment
        return operand_of(
            segment, d.memory_base, d.memory_index, d.memory_index_scale, d.memory_displacement
        )

    @cached_property
    def register_use(self) -> tuple[int, int]:
        """Bit masks of the general registers whose value it needs, and of those it only sets."""
        needed = overwritten = 0
        for use in INFO.info(self.decoded).used_registers():
            if 0 <= (number := whole(use.register)) < 16:
                is_set = use.access == OpAccess.WRITE and iced.RegisterExt.size(use.register) >= 4
                if is_set and self.mnemonic not in _MAY_KEEP:
                    overwritten |= 1 << number
                else:
                    needed |= 1 << number
        return needed, overwritten & ~needed

    def register(self, operand: int) -> int | None:
        """The number of an operand that is a whole general register."""
        if operand >= self.decoded.op_count or self.decoded.op_kind(operand) != OpKind.REGISTER:
            return None
        number = number_of(self.decoded.op_register(operand))
        return number if number < 16 else None

    def immediate(self, operand: int) -> int | None:
        if operand >= self.decoded.op_count or self.decoded.op_kind(operand) not in IMMEDIATES:
            return None
        return signed(self.decoded.immediate(operand))

    @property
    def memory_size(self) -> int:
        return int(iced.MemorySizeExt.size(self.decoded.memory_size))

    @property
    def condition(self) -> Any:
        """That of an ordinary conditional jump; 0 for any other instruction."""
        return self.decoded.condition_code if self.decoded.is_jcc_short_or_near else 0

    @cached_property
    def _without_displacement(self) -> bytes:
        decoder = iced.Decoder(64, self.data)
        start = decoder.get_constant_offsets(decoder.decode()).displacement_offset
        return self.data[:start] + self.data[start + 4 :]

    def does_the_same(self, address: int, other: "DecodedInstruction", other_address: int) -> bool:
        """For instructions that name no target."""
        if not (self.is_relative and other.is_relative):
            return self.data == other.data
        distance = self.decoded.memory_displacement - other.decoded.memory_displacement
        return (
            signed(distance) == other_address - address
            and self._without_displacement == other._without_displacement
        )

    def is_cached_form_of(
        self, address: int, other: "DecodedInstruction", other_address: int
    ) -> bool:
        """Whether it is an ordinary store of all that a non-temporal one stores."""
        if self.mnemonic not in _CACHED_FORMS.get(other.mnemonic, ()):
            return False
        ours, theirs = (
            (d.encoding, d.op0_kind, d.op1_kind, d.op1_register, d.op_mask, d.has_repe_prefix)
            for d in (self.decoded, other.decoded)
        )
        if ours != theirs or self.memory is None or other.memory is None:
            return False
        return self.memory.at(address) == other.memory.at(other_address)

    def text(self, address: int) -> str:
        if self.flow is ControlFlow.INVALID:
            return "no instruction"
        return format(iced.Decoder(64, self.data, ip=address).decode(), "fs")


def _flow(decoded: iced.Instruction, data: bytes) -> ControlFlow:
    if decoded.mnemonic in _WITHOUT_EFFECT:
        return ControlFlow.NOP
    flow = _FLOWS_BY_CODE.get(decoded.code) or _FLOWS.get(decoded.flow_control)
    if flow in (None, ControlFlow.NEXT, ControlFlow.INVALID, ControlFlow.STOP):
        return flow or (
            ControlFlow.STOP if decoded.flow_control in _FAR_FLOWS else ControlFlow.NEXT
        )
    # Intel ignores an operand-size prefix on a branch, and AMD does not.
    if b"\x66" in data[:-1]:
        on_amd = iced.Decoder(64, data, iced.DecoderOptions.AMD).decode()
        if on_amd.code != decoded.code:
            return ControlFlow.INVALID
    return flow


NOTHING = DecodedInstruction(b"")
SFENCE = DecodedInstruction(bytes.fromhex("0faef8"))
RET = DecodedInstruction(b"\xc3")


class Code(dict[int, DecodedInstruction]):
    """The instruction at each address of one range. Outside it there is `NOTHING`."""

    def __init__(self, image: Image, known: dict[bytes, DecodedInstruction], within: range) -> None:
        self.image = image
        self.within = within
        self._known = known
        self._landings: dict[int, int] = {}
        self[RETURNING] = known.setdefault(RET.data, RET)

    def __missing__(self, address: int) -> DecodedInstruction:
        segment = self.image.segment_at(address) if address in self.within else None
        if segment is None or not segment.flags & 1:
            return NOTHING
        data = self.image.read(address, min(_CHUNK, self.within.stop - address))
        # An instruction that the chunk cuts off is left for the next one.
        last = _CHUNK - _LONGEST if len(data) == _CHUNK else len(data)
        known, start = self._known, 0
        for decoded in iced.Decoder(64, data):
            end = start + len(decoded)
            piece = data[start:end]
            instruction = known.get(piece) or known.setdefault(piece, DecodedInstruction(piece))
            self[address + start] = instruction
            if end > last or (not instruction.is_simple and instruction.flow in _ENDS_OF_CODE):
                break
            start = end
        return self[address]

    def landing(self, address: int) -> int:
        """Where `address` leads, past any jumps and no-ops."""
        flow = self[address].flow
        if flow is not _NOP and flow is not _JUMP:
            return address
        if address not in self._landings:
            self._landings[address] = self.trail(address)[-1]
        return self._landings[address]

    def run(self, address: int, count: int) -> list[tuple[int, DecodedInstruction]]:
        """The next instructions in memory, each with its address."""
        found = []
        for _ in range(count):
            found.append((address, self[address]))
            address += self[address].length
        return found

    def trail(self, address: int) -> list[int]:
        """The addresses from `address` to its landing."""
        passed: dict[int, None] = {}
        while address not in passed:
            passed[address] = None
            instruction = self[address]
            if instruction.flow not in (_NOP, _JUMP) or len(passed) > _MAX_SKIPPED:
                return list(passed)
            address += instruction.distance if instruction.flow is _JUMP else instruction.length
        return [*passed, SPIN]


def sweep(image: Image, within: range) -> dict[int, int]:
    """The address of each instruction in a range, decoded from its start, with its target or 0."""
    decoder = iced.Decoder(64, image.read(within.start, len(within)), ip=within.start)
    return {decoded.ip: decoded.near_branch_target for decoded in decoder}
