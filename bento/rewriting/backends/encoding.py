"""Machine code for ops, and for instructions at a new address."""

import iced_x86 as iced
from iced_x86 import Code, OpKind, Register

from bento.binary.flow import Instruction
from bento.binary.flow.instructions import decoder_at
from bento.rewriting.rules import ops
from bento.rewriting.rules.ops import Op, Raw

_SFENCE, _MFENCE = b"\x0f\xae\xf8", b"\x0f\xae\xf0"
_RCX, _RDX = 1, 2
_LEA_R11 = b"\x4c\x8d\x1d\0\0\0\0"
_CLWB_RCX, _CLWB_RDX = b"\x66\x0f\xae\x31", b"\x66\x0f\xae\x32"
# rcx = 4 * (rdx - (rcx & ~63)) & ~255, which is zero for one line. None of these writes a flag.
_COMPARE_LINES = (
    b"\x48\x8d\x0c\x8d\0\0\0\0"  # lea rcx, [rcx*4]
    b"\xb1\x00"  # mov cl, 0
    b"\x48\xf7\xd1"  # not rcx
    b"\x48\x8d\x4c\x91\x01"  # lea rcx, [rcx+rdx*4+1]
    b"\xb1\x00"  # mov cl, 0
)


def relocatable(data: bytes, rip_target: int | None) -> Raw:
    if rip_target is None:
        return Raw(data)
    decoder = decoder_at(data, 0)
    return Raw(data, rip_target, decoder.get_constant_offsets(decoder.decode()).displacement_offset)


def move_stack(change: int) -> Raw:
    return Raw(_on_stack(b"\x48\x8d", 4, change))


def encode(op: Op, instruction: Instruction) -> list[Raw]:
    match op:
        case ops.Sfence():
            return [Raw(_SFENCE)]
        case ops.Mfence():
            return [Raw(_MFENCE)]
        case ops.FullFence():
            return [Raw(_SFENCE + _on_stack(b"\xf0\xf6", 2, -ops.DEAD_BYTE))]
        case ops.Clwb():
            return [_with_operand_of(instruction, Code.CLWB_M8)]
        case ops.HoldNothing():
            return [Raw(_on_stack(b"\x48\xc7", 0, op.held) + bytes(4))]
        case ops.ReleaseLine():
            release = _load(_RCX, op.held) + _unless_rcx_is_zero(_CLWB_RCX)
            return [Raw(_store(_RCX, op.spill) + release + _load(_RCX, op.spill))]
        case ops.CoalescedFlush():
            return _coalesced_flush(op, instruction)
        case ops.ReturnAddress():
            return [Raw(_LEA_R11, op.address), Raw(_on_stack(b"\x4c\x89", 3, op.slot))]
        case Raw():
            return [op]


def _coalesced_flush(op: ops.CoalescedFlush, instruction: Instruction) -> list[Raw]:
    for_rdx, for_rcx = op.spills
    rest = b""
    if op.compares:
        write_back = _unless_rcx_is_zero(_load(_RCX, op.held) + _CLWB_RCX)
        guard = _load(_RCX, op.held) + _unless_rcx_is_zero(_COMPARE_LINES + write_back)
        rest = _store(_RCX, for_rcx) + guard + _load(_RCX, for_rcx)
    rest += _store(_RDX, op.held) if op.holds else _CLWB_RDX
    address = _with_operand_of(instruction, Code.LEA_R64_M)
    return [Raw(_store(_RDX, for_rdx)), address, Raw(rest + _load(_RDX, for_rdx))]


def _with_operand_of(instruction: Instruction, code: int) -> Raw:
    """`clwb operand` or `lea rdx, operand`."""
    changed = instruction.decoded.copy()
    changed.code = code  # type: ignore[assignment]
    if code == Code.LEA_R64_M:
        changed.op0_kind, changed.op0_register = OpKind.REGISTER, Register.RDX
        changed.op1_kind, changed.segment_prefix = OpKind.MEMORY, Register.NONE
    encoder = iced.Encoder(64)
    encoder.encode(changed, changed.ip)
    return relocatable(encoder.take_buffer(), instruction.rip_target)


def _on_stack(opcode: bytes, register: int, offset: int) -> bytes:
    mode, size = (0x44, 1) if -128 <= offset < 128 else (0x84, 4)
    displacement = offset.to_bytes(size, "little", signed=True)
    return opcode + bytes([mode | register << 3, 0x24]) + displacement


def _store(register: int, offset: int) -> bytes:
    return _on_stack(b"\x48\x89", register, offset)


def _load(register: int, offset: int) -> bytes:
    return _on_stack(b"\x48\x8b", register, offset)


def _unless_rcx_is_zero(code: bytes) -> bytes:
    return bytes([0xE3, len(code)]) + code
