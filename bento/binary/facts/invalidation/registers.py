"""What one instruction does to the guessed values of registers and memory."""

from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import Mnemonic, OpKind, Register

from bento.binary import isa
from bento.binary.facts import semantics as s
from bento.binary.facts.invalidation.addresses import (
    ELEMENT,
    LOADED,
    REMAINDER,
    SHIFTED,
    ZERO,
    Address,
    argument,
    bounded,
    computed,
    made,
)
from bento.binary.facts.semantics import RBP, RSP, Memory
from bento.binary.facts.values import LINE
from bento.binary.flow import Instruction
from bento.binary.flow.instructions import IMMEDIATES, full_register, signed

Operand = int | Address | Memory | None
_COPIES = frozenset((Mnemonic.MOV, Mnemonic.MOVSXD, Mnemonic.MOVZX, Mnemonic.MOVSX))
_SUMS = {Mnemonic.ADD: 1, Mnemonic.SUB: -1}
_COUNTS = {Mnemonic.INC: 1, Mnemonic.DEC: -1}
_NEGATIONS = {Mnemonic.NEG: 0, Mnemonic.NOT: -1}
_RIGHT_SHIFTS = (Mnemonic.SHR, Mnemonic.SAR)
_WITHOUT_EFFECT = isa.mnemonics("CDQE", "NOP", "ENDBR")
_WHOLE_MOVES = frozenset(
    getattr(Mnemonic, prefix + name)
    for prefix in ("", "V")
    for name in ("MOVUPS", "MOVAPS", "MOVDQU", "MOVDQA")
)
_LOW_MOVES = (Mnemonic.MOVQ, Mnemonic.VMOVQ)
_HIGH_MOVES = (Mnemonic.PUNPCKLQDQ, Mnemonic.VPUNPCKLQDQ, Mnemonic.MOVHPS, Mnemonic.VMOVHPS)
_HALF = 8
_PAGE = 4096
_MAX_REMEMBERED = 256


class State:
    """Widths are ignored, since an index that wraps round names no line that matters."""

    __slots__ = ("memory", "registers")

    def __init__(self, registers: list[Address], memory: dict[Address, Address]) -> None:
        self.registers = registers
        self.memory = memory

    @classmethod
    def at_entry(cls) -> "State":
        return cls([argument(number) for number in range(16)], {})

    def copy(self) -> "State":
        return State(self.registers.copy(), self.memory.copy())

    def load(self, at: int, address: Address) -> Address:
        if address.loops and address not in self.memory:
            # Another loop over the same list loads the same values.
            return computed(at, ELEMENT, address.first)._replace(loops=address.loops)
        return self.memory.get(address) or computed(at, LOADED, address)

    def store(self, address: Address, value: Address) -> None:
        room = _MAX_REMEMBERED * (2 if address.is_stack else 1)
        if address in self.memory or (len(self.memory) < room and not address.loops):
            self.memory[address] = value

    def address(self, instruction: Instruction, place: Memory) -> Address:
        base, index, scale, displacement = place
        if base == s.RIP:
            return ZERO.plus(instruction.address + displacement)
        if base == s.UNKNOWN_BASE:
            return made(instruction.address, "address")
        value = self.registers[base] if base >= 0 else _THREAD if base == s.THREAD else ZERO
        if index >= 0:
            value = bounded(instruction.address, value.add(self.registers[index], scale))
        return value.plus(displacement)

    def operands(self, instruction: Instruction) -> list[Address]:
        return [self._read(instruction, each) for each in _form_of(instruction.data).operands]

    def step(self, instruction: Instruction) -> None:
        """For any instruction that goes on to the next, but a call."""
        mnemonic, operands, meaning, vectors = _form_of(instruction.data)
        at, registers = instruction.address, self.registers
        if mnemonic == Mnemonic.PUSH:
            self.store(registers[RSP].plus(-8), self._read(instruction, operands[0]))
            registers[RSP] = registers[RSP].plus(-8)
        elif mnemonic in (Mnemonic.POP, Mnemonic.LEAVE):
            top = registers[RSP if operands else RBP]
            registers[RSP] = top.plus(8)
            self._write(instruction, operands[0] if operands else RBP, self.load(at, top))
        elif mnemonic in _WITHOUT_EFFECT or (vectors and self._move_halves(instruction)):
            pass
        elif meaning.written or any(access.writes for access in meaning.accesses):
            if (value := self._linear_result(instruction, mnemonic, operands)) is not None:
                self._write(instruction, operands[0], value)
            else:
                self._write_other_results(instruction, mnemonic, operands, meaning)

    def _move_halves(self, instruction: Instruction) -> bool:
        """Compilers build and copy a pointer with its length in one vector register. Returns
        whether it is such a move; any other leaves nothing known of the register that it sets."""
        mnemonic, operands, _, vectors = _form_of(instruction.data)
        at, (target, source) = instruction.address, (vectors[0], vectors[-1])
        places = [
            self.address(instruction, operand) if isinstance(operand, Memory) else vector
            for operand, vector in zip(operands, vectors, strict=True)
        ]
        low, high = (places[-1] and self.load(at, places[-1].plus(n)) for n in (0, _HALF))
        if isinstance(operands[-1], int):
            low = self.registers[operands[-1]]
        if places[0] and low and high and mnemonic in _WHOLE_MOVES and (target or source):
            self.store(places[0], low)
            self.store(places[0].plus(_HALF), high)
        elif target and low and mnemonic in _LOW_MOVES:
            self.store(target, low)
        elif target and low and mnemonic in _HIGH_MOVES and (kept := vectors[-2]):
            self.store(target, self.load(at, kept))
            self.store(target.plus(_HALF), low)
        else:
            for half in (target, target.plus(_HALF)) if target else ():
                self.memory.pop(half, None)
            return False
        return True

    def _read(self, instruction: Instruction, operand: Operand) -> Address:
        if isinstance(operand, int):
            return self.registers[operand]
        if isinstance(operand, Memory):
            return self.load(instruction.address, self.address(instruction, operand))
        return operand or made(instruction.address, "vector")

    def _write(self, instruction: Instruction, operand: Operand, value: Address) -> None:
        if isinstance(operand, int):
            # Realignment and alloca leave a frame that is still the function's own.
            is_lost = operand == RSP and not value.is_stack
            self.registers[operand] = self.registers[RSP] if is_lost else value
        elif isinstance(operand, Memory):
            self.store(self.address(instruction, operand), value)

    def _linear_result(
        self, instruction: Instruction, mnemonic: Hashable, operands: tuple[Operand, ...]
    ) -> Address | None:
        if not operands or operands[0] is None:
            return None
        last = operands[-1]
        if mnemonic in _COPIES:
            return self._read(instruction, last)
        if mnemonic == Mnemonic.LEA and isinstance(last, Memory):
            return self.address(instruction, last)
        values = [self._read(instruction, operand) for operand in operands]
        at, first, second = instruction.address, values[0], values[-1]
        is_constant = not second.terms and not second.loops
        if mnemonic in _SUMS:
            return bounded(at, first.add(second, _SUMS[mnemonic]))
        if mnemonic in _COUNTS:
            return first.plus(_COUNTS[mnemonic])
        if mnemonic in _NEGATIONS:
            return ZERO.add(first, -1).plus(_NEGATIONS[mnemonic])
        if mnemonic == Mnemonic.XOR and operands[0] == last:
            return ZERO
        if mnemonic == Mnemonic.SHL and is_constant:
            return bounded(at, ZERO.add(first, 1 << (second.offset & 63)))
        if mnemonic in _RIGHT_SHIFTS and is_constant and 1 << (second.offset & 63) == LINE:
            return computed(at, SHIFTED, first, ZERO.plus(LINE))
        if mnemonic == Mnemonic.IMUL and is_constant and len(values) > 1:
            return bounded(at, ZERO.add(values[-2], second.offset))
        if mnemonic == Mnemonic.IMUL and len(values) == 2:
            # A compiler may step a pointer for one use of `i * size`, and multiply for another.
            for counter, size in (values, values[::-1]):
                if counter.loops and not counter.terms and not size.loops:
                    return ZERO.add(size, counter.offset)._replace(loops=counter.loops)
        if mnemonic == Mnemonic.AND and second == ZERO.plus(LINE - 1):
            return computed(at, REMAINDER, first)
        if mnemonic == Mnemonic.AND:
            return first if _rounds_down(second) else second if _rounds_down(first) else None
        return None

    def _write_other_results(
        self,
        instruction: Instruction,
        mnemonic: Hashable,
        operands: tuple[Operand, ...],
        meaning: s.Semantics,
    ) -> None:
        at = instruction.address
        inputs = [self._read(instruction, o) for o in operands if not isinstance(o, int)]
        named = [number for number in operands if isinstance(number, int)]
        # Which registers an address is in makes no difference to the result.
        in_address = {n for each in operands if isinstance(each, Memory) for n in each[:2]}
        implied = [number for number in meaning.read if number not in in_address]
        inputs += (
            self.registers[n] for n in dict.fromkeys([*named, *implied]) if n in meaning.read
        )
        for access in meaning.accesses:
            if access.writes:
                self.store(self.address(instruction, access.place), made(at, "stored"))
        for order, number in enumerate(meaning.written):
            if number != RSP:
                self.registers[number] = (
                    computed(at, (mnemonic, order), *inputs) if inputs else made(at, number)
                )


_THREAD = computed(0, "thread")


def _rounds_down(mask: Address) -> bool:
    """`-64`, or `-size` for a size that is read at run time."""
    if mask.terms:
        return mask.offset == 0 and all(weight == -1 for _, weight in mask.terms)
    return -_PAGE <= mask.offset < 0


class _Form(NamedTuple):
    mnemonic: Hashable
    operands: tuple[Operand, ...]
    meaning: s.Semantics
    # If it names an xmm register: for each operand, the made-up place in memory that stands for it.
    vectors: tuple[Address | None, ...]


@lru_cache(maxsize=1 << 16)
def _form_of(data: bytes) -> _Form:
    decoded, meaning = iced.Decoder(64, data).decode(), s.semantics_of(data)
    operands = tuple(_operand(decoded, number, meaning) for number in range(decoded.op_count))
    numbers = (decoded.op_register(n) - Register.XMM0 for n in range(decoded.op_count))
    vectors = tuple(made(0, ("xmm", n)) if 0 <= n < 32 else None for n in numbers)
    return _Form(decoded.mnemonic, operands, meaning, vectors if any(vectors) else ())


def _operand(decoded: iced.Instruction, number: int, meaning: s.Semantics) -> Operand:
    kind = decoded.op_kind(number)
    if kind == OpKind.REGISTER:
        register: int = full_register(decoded.op_register(number)) - Register.RAX
        return register if 0 <= register < 16 else None
    if kind in IMMEDIATES:
        value = decoded.immediate(number)
        return ZERO.plus(signed(value << 32) >> 32 if kind == OpKind.IMMEDIATE32 else value)
    if kind != OpKind.MEMORY:
        return None
    if decoded.mnemonic != Mnemonic.LEA:
        return meaning.accesses[0].place if meaning.accesses else None
    place = meaning.operands[1] or _widened(decoded).operands[1]
    return place if isinstance(place, Memory) else None


def _widened(lea: iced.Instruction) -> s.Semantics:
    """The same `lea`, into a 64-bit register."""
    wide, encoder = lea.copy(), iced.Encoder(64)
    wide.code, wide.op0_register = iced.Code.LEA_R64_M, Register.RAX
    encoder.encode(wide, 0)
    return s.semantics_of(encoder.take_buffer())
