"""Machine code for ops, and for instructions at a new address."""

import iced_x86 as iced
from iced_x86 import Code, MemoryOperand, OpKind, Register

from bento.binary.facts.semantics import R10, R11, semantics_of
from bento.binary.facts.values import LINE
from bento.binary.flow import Flow, Instruction
from bento.binary.flow.instructions import IMMEDIATES, Reg, decoder_at, signed
from bento.binary.isa import CACHED_FORMS, mask_of
from bento.rewriting.backends.assembler import Fixed, Item, Jump, Label, Raw
from bento.rewriting.output import Origin
from bento.rewriting.rules import ops
from bento.rewriting.rules.ops import Op

BELOW, ABOVE_OR_EQUAL, EQUAL, NOT_EQUAL, ABOVE = (
    bytes([n]) for n in (0x72, 0x73, 0x74, 0x75, 0x77)
)
_BELOW_OR_EQUAL, _GREATER_OR_EQUAL = b"\x76", b"\x7d"
RETURN, CALL = b"\xc3", b"\xe8\0\0\0\0"
_SFENCE, _MFENCE = b"\x0f\xae\xf8", b"\x0f\xae\xf0"
_LOCKED_NO_OP = b"\xf0\x83\x0c\x24\x00"  # lock or dword [rsp], 0
# lock add dword [rsp], 0; lfence. Not `or`, which a program's own lfence may follow.
_TIMER_BARRIER = bytes.fromhex("f083042400 0faee8")
_COMPARE_SIZES = b"\x48\x39\xca"  # cmp rdx, rcx
_LOAD_VECTOR_SIZE = Raw(b"\x0f\xb6\x05\0\0\0\0", Fixed("vectors"))  # movzx eax, byte [...]
_TEST_R11, _CLEAR_R11 = b"\x4d\x85\xdb", b"\x45\x31\xdb"
# Writes back rdx bytes at rax, with rdi for the line:
# test rdx, rdx; jz past; add rdx, rax; mov rdi, rax; and rdi, -64
# again: clwb [rdi]; add rdi, 64; cmp rdi, rdx; jb again
_FLUSH_RANGE = bytes.fromhex("4885d2 7417 4801c2 4889c7 4883e7c0 660fae37 4883c740 4839d7 72f3")
_EVICT_RANGE = bytes.fromhex("4885d2 7416 4801c2 4889c7 4883e7c0 0fae3f 4883c740 4839d7 72f4")
_RANGE_OF_ARGUMENTS = bytes.fromhex("4889f8 4889f2")  # mov rax, rdi; mov rdx, rsi
# xor edx, edx; again: inc rdx; cmp byte [rax+rdx-1], 0; jne again
_MEASURE_STRING = bytes.fromhex("31d2 48ffc2 807c10ff00 75f6")
_PUSH_RDX, _POP_RDX = b"\x52", b"\x5a"
_RED_ZONE = 128
_READ_OPMASK = {64: Code.VEX_KMOVQ_R64_KR, 32: Code.VEX_KMOVD_R32_KR, 16: Code.VEX_KMOVW_R32_KR}
# By the number of a vector's elements, and their size.
_READ_SIGNS = {
    (4, 4): Code.VEX_VMOVMSKPS_R32_XMM,
    (8, 4): Code.VEX_VMOVMSKPS_R32_YMM,
    (2, 8): Code.VEX_VMOVMSKPD_R32_XMM,
    (4, 8): Code.VEX_VMOVMSKPD_R32_YMM,
}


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
    return Raw(_lea(Register.RSP, MemoryOperand(Register.RSP, displ=change, displ_size=1)))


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
        case ops.Overwrite():
            return [_with_constant(Code.MOV_R32_IMM32, _narrow(op.register), op.value)]
        case ops.ReleaseLine():
            held = _wide(op.register)
            return [Raw(_negate(held)), Jump(done := Label(), EQUAL), _flush_at(held), done]
        case ops.Clwb() if op.of is not None:
            return [with_operand(op.of, _flush_code(op.evicts), -1, op.offset)]
        case ops.FlushMasked():
            return _with_scratch(op, op.of.end, _flush_masked(op))
        case ops.Prefetch():
            return [_prefetch(op)]
        case ops.PrefetchRange():
            return _prefetch_range(op)
        case ops.FlushRange():
            return [Raw(_RANGE_OF_ARGUMENTS + _FLUSH_RANGE)]
        case ops.CallThrough():
            return [Raw(b"\xff\x15\0\0\0\0", op.slot)]
    assert instruction is not None
    match op:
        case ops.FlushedString():
            return _with_scratch(op, instruction.address, _flushed_string(op, instruction))
        case ops.FlushedCopy():
            return _flushed_copy(op, instruction)
        case ops.Clwb():
            return [with_operand(instruction, _flush_code(op.evicts), -1)]
        case ops.CachedStore():
            cached = instruction.decoded.copy()
            cached.code = CACHED_FORMS[cached.code]  # type: ignore[assignment]
            return [_relocatable(_encoded(cached), instruction.rip_target)]
        case ops.HoldLine():
            return _hold_line(instruction, op.register)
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


def _prefetch_range(op: ops.PrefetchRange) -> list[Item]:
    def compare(size: int) -> Raw:
        code = Code.CMP_RM64_IMM8 if size < 128 else Code.CMP_RM64_IMM32
        return _with_constant(code, _wide(op.size), size)

    last, done = Label(), Label()
    items: list[Item] = [compare(op.limit), Jump(done, ABOVE)]
    for start in range(0, op.limit, LINE):
        items += [compare(start), Jump(last, _BELOW_OR_EQUAL)] if start else []
        items.append(_prefetch(ops.Prefetch(base=op.base, offset=op.offset + start)))
    end = ops.Prefetch(base=op.base, index=op.size, offset=op.offset - 1)
    return [*items, last, _prefetch(end), done]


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
        place = MemoryOperand(register, _wide(other), factor, displ=-undo, displ_size=1)
        restore = _negate(register) + _lea(register, place) + _negate(register)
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


def _hold_line(flush: Instruction, register: int) -> list[Item]:
    """The register holds the line's address negated, so that `lea` alone can subtract it."""
    base, index, scale, distance = semantics_of(flush.data).accesses[0].place
    held, hold, add = _wide(register), Label(), b""
    if index >= 0:
        add = _lea(held, MemoryOperand(held, _wide(index), scale))
    first, second = (_wide(base), held) if base >= 0 else (held, Register.NONE)
    add += _lea(held, MemoryOperand(first, second, displ=distance, displ_size=1))
    return [
        *(_with_registers(Code.TEST_RM64_R64, held, held), Jump(hold, EQUAL)),
        *(Raw(add), _with_constant(Code.CMP_RM64_IMM8, held, LINE), Jump(hold, BELOW)),
        *(Raw(_negate(held) + add), _flush_at(held)),
        *(hold, with_operand(flush, Code.LEA_R64_M, register)),
        *(_with_constant(Code.AND_RM64_IMM8, held, -LINE), Raw(_negate(held))),
    ]


def _flushed_string(op: ops.FlushedString, store: Instruction) -> list[Item]:
    line, again, done = _wide(op.register), Label(), Label()
    compare = _with_registers(Code.CMP_RM64_R64, line, Register.RDI)
    return [
        *(_with_registers(Code.MOV_RM64_R64, line, Register.RDI), Raw(store.data)),
        *(compare, Jump(done, ABOVE_OR_EQUAL), _with_constant(Code.AND_RM64_IMM8, line, -LINE)),
        *(again, _flush_at(line, op.evicts), _with_constant(Code.ADD_RM64_IMM8, line, LINE)),
        *(compare, Jump(again, BELOW), done),
    ]


def _flush_masked(op: ops.FlushMasked) -> list[Item]:
    mask, scratch, done = mask_of(op.of.decoded), _wide(op.register), Label()
    assert mask is not None
    base, index, scale, distance = semantics_of(op.of.data).accesses[0].place
    is_opmask = iced.RegisterExt.is_k(mask.register)
    read = _READ_OPMASK[max(mask.elements, 16)] if is_opmask else _READ_SIGNS[mask[1:]]
    bits = scratch if mask.elements == 64 else _narrow(op.register)
    items: list[Item] = [_with_registers(read, bits, mask.register)]
    if is_opmask and mask.elements < 16:
        items.append(_with_constant(Code.AND_RM32_IMM32, bits, (1 << mask.elements) - 1))
    find = Code.BSR_R64_RM64 if op.is_last else Code.BSF_R64_RM64
    distance += (mask.element_size - 1) * op.is_last
    element = MemoryOperand(_wide(base), scratch, mask.element_size, displ=distance, displ_size=1)
    items += [
        _with_registers(find, scratch, scratch),
        Jump(done, EQUAL),
        Raw(_lea(scratch, element)),
    ]
    if index >= 0:
        items.append(Raw(_lea(scratch, MemoryOperand(scratch, _wide(index), scale))))
    return [*items, _flush_at(scratch, op.evicts), done]


def _with_scratch(op: ops.ScratchWriteBack, address: int, code: list[Item]) -> list[Item]:
    """`address` is the original instruction that runs here, or next."""
    if not op.saves_register:
        return code
    level, below, saved = (Origin(address, n, "replaced") for n in (0, _RED_ZONE, _RED_ZONE + 8))
    push, pop = (
        Raw(_encoded(iced.Instruction.create_reg(each, _wide(op.register))))
        for each in (Code.PUSH_R64, Code.POP_R64)
    )
    down, up = move_stack(-_RED_ZONE), move_stack(_RED_ZONE)
    return [down, below, push, saved, *code, pop, below, up, level]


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
    flush = _EVICT_RANGE if op.evicts else _FLUSH_RANGE
    if op.is_string:
        return [relocated(call), Raw(_MEASURE_STRING + flush)]
    level, one, two = (Origin(call.address, stack, "replaced") for stack in (0, 8, 16))
    save: list[Item] = [Raw(_PUSH_RDX), one, Raw(_PUSH_RDX), two]
    return [*save, relocated(call), Raw(_POP_RDX), one, Raw(_POP_RDX), level, Raw(flush)]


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


def _narrow(number: int) -> Reg:
    return Register.EAX + number


def _flush_code(evicts: bool) -> Reg:
    return Code.CLFLUSH_M8 if evicts else Code.CLWB_M8


def _flush_at(register: Reg, evicts: bool = False) -> Raw:
    return Raw(_encoded(iced.Instruction.create_mem(_flush_code(evicts), MemoryOperand(register))))


def _negate(register: Reg) -> bytes:
    return _encoded(iced.Instruction.create_reg(Code.NEG_RM64, register))


def _with_registers(code: Reg, first: Reg, second: Reg) -> Raw:
    return Raw(_encoded(iced.Instruction.create_reg_reg(code, first, second)))


def _with_constant(code: Reg, register: Reg, constant: int) -> Raw:
    return Raw(_encoded(iced.Instruction.create_reg_i32(code, register, constant)))


def _lea(register: Reg, place: MemoryOperand) -> bytes:
    return _encoded(iced.Instruction.create_reg_mem(Code.LEA_R64_M, register, place))


def _encoded(decoded: iced.Instruction) -> bytes:
    encoder = iced.Encoder(64)
    encoder.encode(decoded, decoded.ip)
    return encoder.take_buffer()
