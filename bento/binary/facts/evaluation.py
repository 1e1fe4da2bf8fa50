"""The symbolic values of one instruction's addresses and results."""

from collections.abc import Hashable, Iterable

from bento.binary.elf import Image
from bento.binary.facts import semantics as s
from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import RBP, RSP, Constant, Memory, Move, Semantics
from bento.binary.facts.stack import StackState, is_private_slot
from bento.binary.facts.values import LINE, ZERO, Unknown, Value


class Evaluator:
    """It gives the same unknown for the same question, so that passes over a graph can agree."""

    def __init__(self, image: Image) -> None:
        self._unknowns: dict[Hashable, Unknown] = {}
        self.load_base = self._fixed("image", LINE) if image.is_position_independent else ZERO
        self.thread = self._fixed("thread")
        self.entry_stack = self._fixed("stack", is_stack=True)

    def _unknown(self, key: Hashable, sources: frozenset[int], alignment: int = 1) -> Unknown:
        unknown = self._unknowns.get(key)
        if unknown is None:
            unknown = self._unknowns[key] = Unknown(len(self._unknowns), sources, alignment)
        return unknown

    def _fixed(self, name: str, alignment: int = 1, *, is_stack: bool = False) -> Value:
        unknown = self._unknown(name, frozenset(), alignment)
        unknown.is_stack = unknown.may_be_stack = is_stack
        return unknown.value

    def fresh(
        self, node: Node, what: Hashable, *, is_stack: bool = False, may_be_stack: bool = False
    ) -> Value:
        key = (node.number, what, is_stack, may_be_stack)
        unknown = self._unknowns.get(key) or self._unknown(key, frozenset([node.number]))
        unknown.is_stack, unknown.may_be_stack = is_stack, is_stack or may_be_stack
        return unknown.value

    def choice(
        self, node: Node, what: Hashable, inputs: Iterable[Value | None], **kinds: bool
    ) -> Value:
        """The value of a register or a slot where paths meet."""
        value = self.fresh(node, ("join", what), **kinds)
        value.terms[0][0].inputs = tuple(filter(None, inputs))
        return value

    def address(self, node: Node, place: Memory, registers: list[Value]) -> Value:
        base, index, scale, displacement = place
        value: Value | None = ZERO
        if base >= 0:
            value = registers[base]
        elif base == s.RIP:
            assert node.instruction is not None
            value = self.load_base.plus(node.instruction.address)
        elif base != s.NO_REGISTER:
            value = self.thread if base == s.THREAD else None
        if value is not None and index >= 0:
            value = value.add(registers[index], scale)
        if value is None:
            may_be_stack = any(n >= 0 and registers[n].may_be_stack for n in (base, index))
            return self.fresh(node, "address", may_be_stack=may_be_stack)
        return value.plus(displacement)

    def _read(self, node: Node, operand: s.Operand, state: StackState) -> Value | None:
        if isinstance(operand, int):
            return state.registers[operand]
        if isinstance(operand, Constant):
            return ZERO.plus(operand.value)
        assert operand is not None
        return self._slot(node, self.address(node, operand, state.registers), state)

    def _slot(self, node: Node, address: Value, state: StackState) -> Value | None:
        is_private = is_private_slot(node, address, 8, state.escaped)
        return state.slots.get(address) if is_private else None

    def evaluate(
        self, node: Node, meaning: Semantics, state: StackState
    ) -> tuple[dict[int, Value | None], Value | None]:
        """The new values of registers, and the value stored to memory, as far as they are known."""
        move, (first, second), registers = meaning.move, meaning.operands, state.registers
        stack = registers[RSP]
        if move is Move.LEAVE:
            return {RSP: registers[RBP].plus(8), RBP: self._slot(node, registers[RBP], state)}, None
        if move in (Move.OTHER, Move.PUSH, Move.POP):
            changes: dict[int, Value | None] = {}
            if meaning.stack_change and RSP not in meaning.read:
                assert node.instruction is not None
                if node.instruction.data != b"\x5c":  # pop rsp
                    changes[RSP] = stack.plus(meaning.stack_change)
            if isinstance(first, int) and move is Move.POP:
                changes[first] = self._slot(node, stack, state)
            elif isinstance(first, int):
                return changes, registers[first]
            return changes, None
        if move is Move.NARROW:
            assert isinstance(first, int) and isinstance(second, int)
            source = registers[second]
            return {first: source if not source.terms and 0 <= source.offset < 256 else None}, None
        if move is Move.LEA:
            assert isinstance(second, Memory)
            result: Value | None = self.address(node, second, registers)
        elif move is Move.COPY:
            result = self._read(node, second, state)
        else:
            left, right = self._read(node, first, state), self._read(node, second, state)
            result = self._combine(node, move, left, right) if left and right else None
            if first == RSP and stack.is_stack and not (result and result.is_stack):
                if move in (Move.AND, Move.SUBTRACT):  # realignment and alloca
                    result = self.fresh(node, RSP, is_stack=True)
        return ({first: result}, None) if isinstance(first, int) else ({}, result)

    def _combine(self, node: Node, move: Move, left: Value, right: Value) -> Value | None:
        if move in (Move.ADD, Move.SUBTRACT):
            return left.add(right, 1 if move is Move.ADD else -1)
        if move is Move.SHIFT:
            return ZERO.add(left, 1 << (right.offset & 63))
        mask = right.offset
        if not left.terms or not mask:
            return ZERO.plus(left.offset & mask)
        lowest = mask & -mask
        if mask == -lowest and left.alignment >= lowest:
            return Value(left.terms, left.offset & mask)
        unknown = self._unknown((left, mask), left.sources, min(lowest, LINE))
        unknown.inputs = (left,)
        unknown.rounds = left if mask | LINE - 1 == -1 else None
        return unknown.value
