"""Works out where a computed jump can go, by tracing its register back to a table."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import Code, Mnemonic, OpKind, Register

from bento.binary.elf import Image
from bento.binary.flow.instructions import (
    IMMEDIATES,
    Flow,
    Instruction,
    Reg,
    full_register,
    signed,
    writes_register,
)

MAX_ENTRIES = 1 << 16
_MAX_DEPTH = 8
_COPIES = (Mnemonic.MOV, Mnemonic.MOVSXD, Mnemonic.MOVZX)


class Opaque(Enum):
    POINTER = auto()  # loaded or passed in, so it names an address that something took
    COMPUTED = auto()  # the result of arithmetic, so it could be anything


class JumpTable(NamedTuple):
    """The target is `base` plus an entry of `entry_size` bytes."""

    address: int
    entry_size: int
    is_signed: bool
    load: Instruction
    base: int = 0

    def target(self, image: Image, index: int) -> int | None:
        place = self.address + index * self.entry_size
        entry = image.read(place, self.entry_size)
        if len(entry) < self.entry_size or not image.is_read_only(place):
            return None
        return self.base + int.from_bytes(entry, "little", signed=self.is_signed)


_Value = int | JumpTable | Opaque


class JumpTracer:
    def __init__(
        self,
        image: Image,
        predecessors: Mapping[int, list[Instruction]],
        is_function_start: Callable[[int], bool],
    ) -> None:
        self._image = image
        self._predecessors = predecessors
        self._is_function_start = is_function_start

    def trace(self, jump: Instruction) -> JumpTable | Opaque:
        if jump.decoded.op0_kind == OpKind.MEMORY:
            value: _Value = self._load(jump, 0)
        else:
            value = self._register(jump.decoded.op0_register, jump, 0)
        if isinstance(value, int):
            return Opaque.POINTER
        if isinstance(value, JumpTable) and not value.base:
            is_static = not self._image.is_position_independent
            if not (is_static and self._image.is_read_only(value.address)):
                return Opaque.POINTER
        return value

    def entry_count(self, table: JumpTable) -> int | None:
        """The table's length, if `cmp index, n; ja` or a mask comes straight before its load."""
        decoded = table.load.decoded
        scale = decoded.memory_index_scale
        index: object = full_register(decoded.memory_index)
        if scale != table.entry_size or not decoded.memory_index:
            return None
        instruction, guard = table.load, None
        for _ in range(16):
            before = self._predecessors.get(instruction.address, [])
            if len(before) != 1 or before[0].flow is Flow.CALL:
                return None
            after, instruction = instruction, before[0]
            decoded = instruction.decoded
            if guard is None and instruction.flow is Flow.BRANCH:
                falls_through = instruction.end == after.address
                if decoded.mnemonic != (Mnemonic.JA if falls_through else Mnemonic.JBE):
                    return None
                guard = instruction
            elif guard and decoded.rflags_modified:
                is_bound = decoded.mnemonic == Mnemonic.CMP and decoded.op1_kind in IMMEDIATES
                if is_bound and _operand(decoded, 0) == index:
                    return min(decoded.immediate(1) + 1, MAX_ENTRIES)
                return None
            elif isinstance(index, int) and writes_register(instruction, index):
                if decoded.mnemonic == Mnemonic.AND and decoded.op1_kind in IMMEDIATES:
                    return decoded.immediate(1) + 1 if decoded.immediate(1) < 256 else None
                if decoded.mnemonic not in _COPIES or decoded.op1_kind in IMMEDIATES:
                    return None
                index = _operand(decoded, 1)
        return None

    def _register(self, register: Reg, user: Instruction, depth: int) -> _Value:
        if depth > _MAX_DEPTH:
            return Opaque.COMPUTED
        register = full_register(register)
        values: set[_Value] = set()
        waiting, seen = [(register, user.address)], {(register, user.address)}
        while waiting:
            register, address = waiting.pop()
            if self._is_function_start(address):
                values.add(Opaque.POINTER)
            for before in self._predecessors.get(address, []):
                # Code reads another register after a call only if the callee is known to keep it.
                if before.flow is Flow.CALL and register == Register.RAX:
                    values.add(Opaque.POINTER)
                elif (source := _carrier(before, register)) is None:
                    values.add(self._result(before, depth + 1))
                elif (source, before.address) not in seen:
                    seen.add((source, before.address))
                    waiting.append((source, before.address))
        if len(values) == 1:
            return values.pop()
        return _either(values)

    def _result(self, instruction: Instruction, depth: int) -> _Value:
        decoded = instruction.decoded
        mnemonic = decoded.mnemonic

        def source(register: Reg) -> _Value:
            return self._register(register, instruction, depth)

        if mnemonic == Mnemonic.CDQE:
            return _sign_extended(source(Register.RAX))
        if mnemonic in _COPIES or mnemonic == Mnemonic.MOVSX:
            if decoded.op1_kind == OpKind.MEMORY:
                return self._load(instruction, depth)
            if decoded.op1_kind in IMMEDIATES:
                return signed(decoded.immediate(1))
            value = source(decoded.op1_register)
            return _sign_extended(value) if mnemonic == Mnemonic.MOVSXD else value
        if mnemonic == Mnemonic.LEA:
            if instruction.rip_target is not None:
                return instruction.rip_target
            if decoded.memory_base and decoded.memory_index and not decoded.memory_displacement:
                if decoded.memory_index_scale == 1:
                    return _sum(source(decoded.memory_base), source(decoded.memory_index))
        if decoded.code in (Code.ADD_RM64_R64, Code.ADD_R64_RM64):
            if decoded.op1_kind == OpKind.MEMORY:
                return _sum(source(decoded.op0_register), self._load(instruction, depth))
            return _sum(source(decoded.op0_register), source(decoded.op1_register))
        if decoded.condition_code and decoded.op_count == 2:
            in_memory = decoded.op1_kind == OpKind.MEMORY
            other = Opaque.POINTER if in_memory else source(decoded.op1_register)
            return _either({source(decoded.op0_register), other})
        is_copy = mnemonic in (Mnemonic.POP, Mnemonic.MOVQ, Mnemonic.VMOVQ)
        return Opaque.POINTER if is_copy else Opaque.COMPUTED

    def _load(self, instruction: Instruction, depth: int) -> JumpTable | Opaque:
        decoded = instruction.decoded
        if instruction.rip_target is not None or (
            decoded.has_segment_prefix and (decoded.segment_prefix in (Register.FS, Register.GS))
        ):
            return Opaque.POINTER
        address, varies = signed(decoded.memory_displacement), False
        for register, scale in (
            (decoded.memory_base, 1),
            (decoded.memory_index, decoded.memory_index_scale),
        ):
            if register:
                value = self._register(register, instruction, depth + 1) if scale == 1 else None
                if isinstance(value, int):
                    address += value
                else:
                    varies = True
        if not varies or address < 256 or self._image.segment_at(address) is None:
            return Opaque.POINTER
        size = iced.MemorySizeExt.size(decoded.memory_size)
        is_signed = size == 8 or decoded.mnemonic in (Mnemonic.MOVSXD, Mnemonic.MOVSX)
        return JumpTable(address, size, is_signed, instruction)


def _carrier(instruction: Instruction, register: Reg) -> Reg | None:
    """The register that held, before an instruction, what `register` holds after it."""
    decoded = instruction.decoded
    if not writes_register(instruction, register):
        return register
    is_copy = decoded.code in (Code.MOV_RM64_R64, Code.MOV_R64_RM64)
    return decoded.op1_register if is_copy and decoded.op1_kind == OpKind.REGISTER else None


def _operand(decoded: iced.Instruction, number: int) -> object:
    if decoded.op_kind(number) == OpKind.REGISTER:
        return full_register(decoded.op_register(number))
    return decoded.memory_base, decoded.memory_index, decoded.memory_displacement


def _sign_extended(value: _Value) -> _Value:
    return value._replace(is_signed=True) if isinstance(value, JumpTable) else value


def _sum(left: _Value, right: _Value) -> _Value:
    for base, table in ((left, right), (right, left)):
        if isinstance(base, int) and isinstance(table, JumpTable) and not table.base:
            return table._replace(base=base)
    return Opaque.COMPUTED


def _either(values: set[_Value]) -> Opaque:
    is_computed = any(v is Opaque.COMPUTED or (isinstance(v, JumpTable) and v.base) for v in values)
    return Opaque.COMPUTED if is_computed else Opaque.POINTER
