"""Machine code for ops, and for instructions at a new address."""

import iced_x86 as iced
from iced_x86 import Code, MemoryOperand, OpKind, Register

from bento.binary.facts.semantics import R10, R11, semantics_of
from bento.binary.facts.values import LINE
from bento.binary.flow import Flow, Instruction
from bento.binary.flow.instructions import IMMEDIATES, Reg, decoder_at, signed
from bento.binary.isa import CACHED_FORMS
from bento.rewriting.backends.assembler import Fixed, Item, Jump, Label, Raw
from bento.rewriting.output import Origin
from bento.rewriting.rules import ops
from bento.rewriting.rules.ops import Op

BELOW, ABOVE_OR_EQUAL, EQUAL, NOT_EQUAL, ABOVE = (
    bytes([n]) for n in (0x72, 0x73, 0x74, 0x75, 0x77)
)
_GREATER_OR_EQUAL = b"\x7d"
RETURN, CALL = b"\xc3", b"\xe8\0\0\0\0"
_SFENCE, _MFENCE = b"\x0f\xae\xf8", b"\x0f\xae\xf0"
_LOCKED_NO_OP = b"\xf0\x83\x0c\x24\x00"  # lock or dword [rsp], 0
# lock add dword [rsp], 0; lfence. Not `or`, which a program's own lfence may follow.
_TIMER_BARRIER = bytes.fromhex("f083042400 0faee8")
_COMPARE_SIZES = b"\x48\x39\xca"  # cmp rdx, rcx
_LOAD_VECTOR_SIZE = Raw(b"\x0f\xb6\x05\0\0\0\0", Fixed("vectors"))  # movzx eax, byte [...]
_TEST_R11, _CLEAR_R11 = b"\x4d\x85\xdb", b"\x45\x31\xdb"
_HOLD_NOTHING = b"\x41\xbb\0\0\0\0"  # mov r11d, 0
_NEGATE_R11, _CLWB_R11 = b"\x49\xf7\xdb", b"\x66\x41\x0f\xae\x33"
_COMPARE_R11_TO_LINE, _ALIGN_R11 = b"\x49\x83\xfb\x40", b"\x49\x83\xe3\xc0"
# Writes back rdx bytes at rax, with rdi for the line:
# test rdx, rdx; jz past; add rdx, rax; mov rdi, rax; and rdi, -64
# again: clwb [rdi]; add rdi, 64; cmp rdi, rdx; jb again
_FLUSH_RANGE = bytes.fromhex("4885d2 7417 4801c2 4889c7 4883e7c0 660fae37 4883c740 4839d7 72f3")
_RANGE_OF_ARGUMENTS = bytes.fromhex("4889f8 4889f2")  # mov rax, rdi; mov rdx, rsi
# xor edx, edx; again: inc rdx; cmp byte [rax+rdx-1], 0; jne again
_MEASURE_STRING = bytes.fromhex("31d2 48ffc2 807c10ff00 75f6")
_NOTE_START = bytes.fromhex("4989fb")  # mov r11, rdi
# cmp r11, rdi; jae past; and r11, -64; again: clwb [r11]; add r11, 64; cmp r11, rdi; jb again
_FLUSH_FROM_START = bytes.fromhex("4939fb 7312 4983e3c0 66410fae33 4983c340 4939fb 72f2")
_PUSH_RDX, _POP_RDX = b"\x52", b"\x5a"


def relocated(instruction: Instruction) -> Item:
    """An instruction, other than a conditional branch, that does the same wherever it is."""
    if instruction.target is not None:
        is_call = instruction.flow is Flow.CALL
        return Raw(CALL, instruction.target) if is_call else Jump(instruction.target)
    return _relocatable(instruction.data, instruction.rip_target)


def branch(instruction: Instruction, target: Label | int) -> list[Item]:
    if instruction.decoded.is_jcc_short_or_near:
        condition = instruction.data[-2 if instruction.decoded.is_jcc_short else -5] & 15
        return [Jump(target, bytes([0x70 | condition]))]
    # jrcxz and loop have no long form, so they hop to a jump that has.
    hop, past = Label(), Label()
    return [Jump(hop, instruction.data[:-1]), Jump(past), hop, Jump(target), past]


def move_stack(change: int) -> Raw:
    return Raw(b"\x48\x8d\x64\x24" + change.to_bytes(1, "little", signed=True))


def with_operand(instruction: Instruction, code: int, register: int, offset: int = 0) -> Raw:
    """`code register, [operand + offset]`; without a register if that is negative."""
    changed = instruction.decoded.copy()
    changed.code = code  # type: ignore[assignment]
    changed.op0_kind = OpKind.MEMORY
    changed.has_repe_prefix = changed.has_repne_prefix = changed.has_lock_prefix = False
    changed.op_mask = Register.NONE
    changed.is_broadcast = changed.zeroing_masking = False
    if register >= 0:
        changed.op0_kind, changed.op0_register = OpKind.REGISTER, _wide(register)
        changed.op1_kind = OpKind.MEMORY
    if code == Code.LEA_R64_M or changed.segment_prefix not in (Register.FS, Register.GS):
        changed.segment_prefix = Register.NONE
    if instruction.rip_target is not None:
        return _relocatable(_encoded(changed), instruction.rip_target + offset)
    # A vector instruction scales its short displacement, so the size is worked out again.
    if offset or changed.memory_displ_size == 1:
        total = signed(changed.memory_displacement + offset)
        changed.memory_displacement = total % (1 << 64)
        is_short = -128 <= total < 128 and changed.memory_base
        is_narrow = iced.RegisterExt.is_gpr32(changed.memory_base)
        changed.memory_displ_size = 1 if is_short else 4 if is_narrow else 8
    return Raw(_encoded(changed))


def encode(op: Op, instruction: Instruction | None) -> list[Item]:
    """`instruction` is the one that the op stands for, if any."""
    match op:
        case ops.Sfence():
            return [Raw(_SFENCE)]
        case ops.Mfence():
            return [Raw(_MFENCE)]
        case ops.LockedNoOp():
            return [Raw(_LOCKED_NO_OP)]
        case ops.FullFence():
            return [Raw(_SFENCE + _LOCKED_NO_OP)]
        case ops.TimerFence():
            return [Raw(_SFENCE + _TIMER_BARRIER)]
        case ops.ClwbUnlessCovered():
            return _clwb_unless_covered(op)
        case ops.SkipToLastRound():
            return _skip_to_last_round(op)
        case ops.HoldNothing():
            return [Raw(_HOLD_NOTHING)]
        case ops.ReleaseLine():
            return [Raw(_NEGATE_R11), Jump(done := Label(), EQUAL), Raw(_CLWB_R11), done]
        case ops.Clwb() if op.of is not None:
            return [with_operand(op.of, Code.CLWB_M8, -1, op.offset)]
        case ops.Prefetch():
            return [_prefetch(op)]
        case ops.FlushRange():
            return [Raw(_RANGE_OF_ARGUMENTS + _FLUSH_RANGE)]
        case ops.CallThrough():
            return [Raw(b"\xff\x15\0\0\0\0", op.slot)]
    assert instruction is not None
    match op:
        case ops.FlushedString():
            return [Raw(_NOTE_START + instruction.data + _FLUSH_FROM_START)]
        case ops.FlushedCopy():
            return _flushed_copy(op, instruction)
        case ops.Clwb():
            return [with_operand(instruction, Code.CLWB_M8, -1)]
        case ops.CachedStore():
            cached = instruction.decoded.copy()
            cached.code = CACHED_FORMS[cached.code]  # type: ignore[assignment]
            return [_relocatable(_encoded(cached), instruction.rip_target)]
        case ops.HoldLine():
            return _hold_line(instruction)
        case ops.StreamingCopy():
            return _streaming_copy(op, instruction)
        case ops.ClwbUnlessStreamed():
            return _clwb_unless_streamed(op, instruction)
        case ops.PersistUnstreamed():
            return _persist_unstreamed(instruction)
    raise AssertionError(op)


def _prefetch(op: ops.Prefetch) -> Raw:
    if op.of is not None:
        return with_operand(op.of, Code.PREFETCHW_M8, -1, op.offset)
    base, index = (
        _wide(number) if number >= 0 else Register.NONE for number in (op.base, op.index)
    )
    size = 1 if op.offset or op.base < 0 else 0
    place = MemoryOperand(base, index, op.scale, displ=op.offset, displ_size=size)
    return Raw(_encoded(iced.Instruction.create_mem(Code.PREFETCHW_M8, place)))


def _clwb_unless_covered(op: ops.ClwbUnlessCovered) -> list[Item]:
    base, index, scale, distance = semantics_of(op.of.data).accesses[0].place
    register, skip = _wide(op.register), Label()
    other = index if op.register == base else base
    factor = scale if op.register == base else 1
    undo = -distance - op.probe
    if other < 0:
        restore = _lea(register, MemoryOperand(register, displ=undo, displ_size=1))
    else:
        # register = -(-register + other * factor - undo)
        negate = _encoded(iced.Instruction.create_reg(Code.NEG_RM64, register))
        place = MemoryOperand(register, _wide(other), factor, displ=-undo, displ_size=1)
        restore = negate + _lea(register, place) + negate
    low_byte: Reg = Register.AL + op.register + 4 * (op.register >= 4)
    line = MemoryOperand(register, displ=op.offset - op.probe, displ_size=1)
    test = iced.Instruction.create_reg_i32(Code.TEST_RM8_IMM8, low_byte, LINE - op.step)
    return [
        with_operand(op.of, Code.LEA_R64_M, op.register, op.probe),
        Raw(_encoded(test)),
        Jump(skip, NOT_EQUAL),
        Raw(_encoded(iced.Instruction.create_mem(Code.CLWB_M8, line))),
        skip,
        Raw(restore),
    ]


def _hold_line(flush: Instruction) -> list[Item]:
    """r11 holds the line's address negated, so that `lea` alone can subtract it."""
    base, index, scale, distance = semantics_of(flush.data).accesses[0].place
    r11, hold, add = _wide(R11), Label(), b""
    if index >= 0:
        add = _lea(r11, MemoryOperand(r11, _wide(index), scale))
    first, second = (_wide(base), r11) if base >= 0 else (r11, Register.NONE)
    add += _lea(r11, MemoryOperand(first, second, displ=distance, displ_size=1))
    return [
        *(Raw(_TEST_R11), Jump(hold, EQUAL)),
        *(Raw(add + _COMPARE_R11_TO_LINE), Jump(hold, BELOW)),
        Raw(_NEGATE_R11 + add + _CLWB_R11),
        *(hold, with_operand(flush, Code.LEA_R64_M, R11), Raw(_ALIGN_R11 + _NEGATE_R11)),
    ]


def _skip_to_last_round(op: ops.SkipToLastRound) -> list[Item]:
    """counter = limit - 1 - (limit - 1 - counter) % stride, if it is below the limit."""
    compared, counter, done = op.comparison.decoded, _wide(op.counter), Label()
    create = iced.Instruction
    if compared.op1_kind in IMMEDIATES:
        limit = signed(compared.immediate(1))
        compare = create.create_reg_i32(Code.CMP_RM64_IMM32, counter, limit)
        add = create.create_reg_i32(Code.ADD_RM64_IMM32, counter, limit)
    else:
        (other,) = {compared.op0_register, compared.op1_register} - {counter}
        compare = create.create_reg_reg(Code.CMP_RM64_R64, counter, other)
        add = create.create_reg_reg(Code.ADD_RM64_R64, counter, other)
    invert = create.create_reg(Code.NOT_RM64, counter)
    remainder = create.create_reg_i32(Code.AND_RM64_IMM32, counter, op.stride - 1)
    return [
        Raw(_encoded(compare)),
        Jump(done, _GREATER_OR_EQUAL if op.is_signed else ABOVE_OR_EQUAL),
        Raw(b"".join(map(_encoded, (invert, add, remainder, invert, add)))),
        done,
    ]


def _streaming_copy(op: ops.StreamingCopy, call: Instruction) -> list[Item]:
    old, done = Label(), Label()
    size_test: list[Item] = [Raw(_COMPARE_SIZES), Jump(old, ABOVE)]
    return [
        *size_test * op.checks_size,
        _LOAD_VECTOR_SIZE,
        Raw(CALL, Fixed(op.routine)),
        Raw(_TEST_R11),
        Jump(done, NOT_EQUAL),
        old,
        relocated(call),
        Raw(_CLEAR_R11),
        done,
    ]


def _flushed_copy(op: ops.FlushedCopy, call: Instruction) -> list[Item]:
    """The size waits where the callee's frame would be. It is pushed twice, to keep rsp aligned."""
    if op.is_string:
        return [relocated(call), Raw(_MEASURE_STRING + _FLUSH_RANGE)]
    level, one, two = (Origin(call.address, stack, "replaced") for stack in (0, 8, 16))
    save: list[Item] = [Raw(_PUSH_RDX), one, Raw(_PUSH_RDX), two]
    return [*save, relocated(call), Raw(_POP_RDX), one, Raw(_POP_RDX), level, Raw(_FLUSH_RANGE)]


def _clwb_unless_streamed(op: ops.ClwbUnlessStreamed, flush: Instruction) -> list[Item]:
    items: list[Item] = []
    address, needed, skip = op.scratch, Label(), Label()
    if address is None:
        address = semantics_of(flush.data).accesses[0].place.base
    else:
        items.append(with_operand(flush, Code.LEA_R64_M, address))
    for bound, target in ((R10, needed), (R11, skip)):
        compare = iced.Instruction.create_reg_reg(Code.CMP_RM64_R64, _wide(address), _wide(bound))
        items += [Raw(_encoded(compare)), Jump(target, BELOW)]
    return [*items, needed, with_operand(flush, Code.CLWB_M8, -1), skip]


def _persist_unstreamed(call: Instruction) -> list[Item]:
    routine, old, done = Fixed("persist_rest"), Label(), Label()
    rest = [Raw(CALL, routine), Jump(done)] if call.flow is Flow.CALL else [Jump(routine)]
    return [Raw(_TEST_R11), Jump(old, EQUAL), *rest, old, relocated(call), done]


def _relocatable(data: bytes, rip_target: int | None) -> Raw:
    if rip_target is None:
        return Raw(data)
    decoder = decoder_at(data, 0)
    return Raw(data, rip_target, decoder.get_constant_offsets(decoder.decode()).displacement_offset)


def _wide(number: int) -> Reg:
    return Register.RAX + number


def _lea(register: Reg, place: MemoryOperand) -> bytes:
    return _encoded(iced.Instruction.create_reg_mem(Code.LEA_R64_M, register, place))


def _encoded(decoded: iced.Instruction) -> bytes:
    encoder = iced.Encoder(64)
    encoder.encode(decoded, decoded.ip)
    return encoder.take_buffer()
