"""The values that registers probably hold, for choices that decide only speed.

`numbering.py` may claim only what is certain. Here a callee keeps the ABI, pointers do not alias,
and the same calculation gives the same result, so an address is recognised when the code works it
out again, as it does without optimisation.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from bento.binary.facts import semantics as s
from bento.binary.facts.dominators import Dominators
from bento.binary.facts.expressions import Expression, Expressions, likeness, substituted, terms
from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.operands import Form, Operation, form_of
from bento.binary.facts.semantics import RAX, RBP, RCX, RDI, RDX, RSI, RSP, Constant, Memory
from bento.binary.facts.values import LINE, ZERO, Unknown, Value
from bento.binary.flow import Flow

ARGUMENTS = (RDI, RSI, RDX, RCX, s.R8, s.R9)
_CHANGED_BY_A_CALL = (*ARGUMENTS, s.R10, s.R11)
_MAX_WORDS, _MAX_PASSES, _MAX_NESTING = 96, 4, 8
_PAGE = 4096
# How much a callee may fill in behind a pointer that it is given.
_RESULT_BYTES, _OBJECT_BYTES = 16, 256


class _State(NamedTuple):
    registers: list[Value]
    words: dict[Value, Value]  # what was stored, by address; never changed once shared
    time: int  # the rank of the last node that may have changed the rest of memory


class Progress(NamedTuple):
    """A value in a loop's first round, and what each round adds."""

    first: Value
    stride: int


class Guesses:
    def __init__(self, dominators: Dominators, returns_argument: Callable[[Node], bool]) -> None:
        """`returns_argument` picks out the calls that act as memcpy does."""
        self._dominators = dominators
        self._returns_argument = returns_argument
        self._expressions = Expressions()
        self.image, self.thread = (
            self._expressions.named("image"),
            self._expressions.named("thread"),
        )
        self._before: dict[Node, _State] = {}
        self._after: dict[Node, _State] = {}
        self._varying: dict[Node, set[int | Value]] = {}
        # For a value at a loop's head: the head, its first value, and its place.
        self._carried: dict[Expression, tuple[Node, Value, int | Value]] = {}
        self._remainders: dict[Value, Value] = {}
        self._origins: dict[Value, Value | Node] = {}
        self._narrow: set[Value] = set()
        for nodes, back_edges in dominators.pieces:
            for _ in range(_MAX_PASSES):
                for node in nodes:
                    self._before[node] = state = self._join(node)
                    self._after[node] = self._step(node, state) if node.instruction else state
                if not sum(map(self._widen, back_edges)):
                    break

    def before(self, node: Node) -> list[Value]:
        return self._before[node].registers

    def after(self, node: Node) -> list[Value]:
        return self._after[node].registers

    def address(self, node: Node, place: Memory) -> Value:
        registers, (base, index, scale, displacement) = self._before[node].registers, place
        if base == s.RIP and node.instruction:
            return self.image.plus(node.instruction.address + displacement)
        if base == s.UNKNOWN_BASE:
            return self._fresh(node, "address")
        value = registers[base] if base >= 0 else self.thread if base == s.THREAD else ZERO
        return (self._sum(value, registers[index], scale) if index >= 0 else value).plus(
            displacement
        )

    def operand_address(self, node: Node) -> Value | None:
        target = form_of(node.instruction.data).target if node.instruction else None
        return self.address(node, target) if isinstance(target, Memory) else None

    def origin(self, value: Value) -> Value | Node | None:
        """The address that it was loaded from, or the call that returned it."""
        return self._origins.get(likeness(value))

    def is_carried(self, part: Unknown) -> bool:
        """Whether a loop changes it from round to round."""
        return part in self._carried

    def sources(self, node: Node) -> tuple[Value, ...]:
        assert node.instruction is not None
        form = form_of(node.instruction.data)
        return tuple(self.read(node, operand, form.memory_size) for operand in form.sources)

    def read(self, node: Node, operand: s.Operand, size: int = 8) -> Value:
        if isinstance(operand, int):
            return self._before[node].registers[operand]
        if isinstance(operand, Constant):
            return ZERO.plus(operand.value)
        if operand is None:
            return self._fresh(node, "operand")
        return self._load(node, self.address(node, operand), size)

    def progress(self, value: Value, head: Node) -> Progress | None:
        """None if a round changes the value by anything but a constant."""
        linear = self._in_carried(value, head)
        if linear is None:
            return None
        stride, tail = 0, max(head.predecessors, key=self._dominators.rank.__getitem__)
        firsts = {}
        for part, weight in terms(linear):
            if part in self._carried and self._carried[part][0] is head:
                _, firsts[part], place = self._carried[part]
                last = _held(self._after[tail], place)
                step = last and self._in_carried(last, head)
                if step is None or step.terms != part.value.terms:
                    return None
                stride += weight * step.offset
        first = substituted(linear, lambda part: firsts.get(part, part.value))
        return first and Progress(first, stride)

    def _in_carried(self, value: Value, head: Node, depth: int = 0) -> Value | None:
        """As a sum of values that the loop carries round, and of older ones."""

        def meaning(part: Expression) -> Value | None:
            is_carried = part in self._carried and self._carried[part][0] is head
            if is_carried or part.born < self._dominators.rank[head]:
                return part.value
            if part.about is None or depth == _MAX_NESTING:
                return None
            return self._in_carried(part.about, head, depth + 1)

        return substituted(value, meaning)

    def _fresh(self, node: Node, what: Hashable) -> Value:
        return self._expressions.named((node, what), self._dominators.rank[node])

    def _sum(self, left: Value, right: Value, factor: int) -> Value:
        return left.add(right, factor) or self._expressions.result(("sum", factor), (left, right))

    def _load(self, node: Node, address: Value, size: int) -> Value:
        _, words, time = self._before[node]
        if (value := words.get(address)) is None:
            value = self._expressions.result(("load", size), (address,), time)
            self._origins[likeness(value)] = address
        return value

    def _join(self, node: Node) -> _State:
        rank, earlier = self._dominators.rank[node], self._dominators.earlier(node)
        if not earlier:
            registers = [self._fresh(node, number) for number in range(16)]
            terms(registers[RSP])[0][0].may_be_stack = True
            return _State(registers, {}, rank)
        state = self._after[earlier[0]]
        if len(earlier) > 1:
            state = self._merged(node, [self._after[other] for other in earlier])
        if len(earlier) == len(node.predecessors):
            return state
        registers, words = state.registers.copy(), state.words.copy()
        for place in self._varying.setdefault(node, set()):
            if (first := _held(state, place)) is not None:
                value = self._expressions.named((node, place, first), rank, likeness(first))
                self._carried[terms(value)[0][0]] = node, first, place
                if isinstance(place, int):
                    registers[place] = value
                else:
                    words[place] = value
        return _State(registers, words, rank)

    def _merged(self, node: Node, states: list[_State]) -> _State:
        rank = self._dominators.rank[node]

        def one_of(inputs: list[Value]) -> Value:
            is_one = inputs.count(inputs[0]) == len(inputs)
            return inputs[0] if is_one else self._expressions.choice(node, rank, inputs)

        registers = [one_of([state.registers[n] for state in states]) for n in range(16)]
        words = states[0].words
        if any(state.words is not words for state in states):
            common = (place for place in words if all(place in state.words for state in states))
            words = {place: one_of([state.words[place] for state in states]) for place in common}
        times = {state.time for state in states}
        return _State(registers, words, times.pop() if len(times) == 1 else rank)

    def _widen(self, edge: Edge) -> bool:
        assumed, found = self._before[edge.target], self._after[edge.source]
        places: list[int | Value] = [*range(16), *assumed.words]
        changed = {place for place in places if _held(assumed, place) != _held(found, place)}
        is_new = not changed <= self._varying[edge.target]
        self._varying[edge.target] |= changed
        return is_new

    def _step(self, node: Node, state: _State) -> _State:
        assert node.instruction is not None
        flow, meaning = node.instruction.flow, s.semantics_of(node.instruction.data)
        if node.targets or (flow is Flow.CALL and node.callee is None):
            return state if node.targets else self._call(node, state)
        stores = [access for access in meaning.accesses if access.writes]
        if not (meaning.written or stores):
            return state
        form, (old, words, time) = form_of(node.instruction.data), state
        registers, operation = old.copy(), form.operation
        if flow is not Flow.NEXT or operation in (Operation.PUSH, Operation.POP):
            registers[RSP] = old[RSP].plus(meaning.stack_change)
            if operation is Operation.PUSH:
                words = _with(words, registers[RSP], self.sources(node)[0])
            elif operation is Operation.POP and isinstance(form.target, int):
                registers[form.target] = self._load(node, old[RSP], 8)
        elif operation is Operation.LEAVE:
            registers[RSP], registers[RBP] = old[RBP].plus(8), self._load(node, old[RBP], 8)
        elif operation is not Operation.OTHER and isinstance(form.target, int):
            registers[form.target] = self._evaluate(node, form)
        elif operation is not Operation.OTHER and isinstance(form.target, Memory):
            words = _with(words, self.address(node, form.target), self._evaluate(node, form))
        else:
            implied = (old[number] for number in meaning.read if number not in form.sources)
            inputs = (*self.sources(node), *implied) or (self._fresh(node, "input"),)
            for number in meaning.written:
                which = None if number == form.target else number
                registers[number] = self._expressions.result(
                    (form.mnemonic, form.size, which), inputs
                )
            for access in stores:
                if (place := self.address(node, access.place)) in words:
                    words = _with(words, place, self._fresh(node, "stored"))
        return _State(registers, words, time)

    def _call(self, node: Node, state: _State) -> _State:
        assert node.instruction is not None
        rank, old, words = self._dominators.rank[node], state.registers, state.words
        registers = old.copy()
        # A compiler that has seen the callee may know that it leaves a register alone.
        for number in _CHANGED_BY_A_CALL:
            registers[number] = self._expressions.about((node, number), old[number], rank)
        if self._returns_argument(node):
            registers[RAX] = old[RDI]
            return _State(registers, words, state.time)
        registers[RAX] = self._expressions.result(
            ("call", node.instruction.target), (old[RDI],), rank
        )
        self._origins[likeness(registers[RAX])] = node
        given = {old[number].terms: old[number].offset for number in reversed(ARGUMENTS)}
        changed = {
            place: self._expressions.about((node, place), value, rank)
            for place, value in words.items()
            if place.terms in given
            and 0
            <= place.offset - given[place.terms]
            < (_RESULT_BYTES if place.may_be_stack else _OBJECT_BYTES)
        }
        return _State(registers, words | changed if changed else words, rank)

    def _evaluate(self, node: Node, form: Form) -> Value:
        if form.operation is Operation.LEA and isinstance(form.sources[0], Memory):
            value = self.address(node, form.sources[0])
        else:
            value = self._combine(node, form, self.sources(node))
        if form.size == 8 or value in self._narrow or (not value.terms and value.offset >= 0):
            return value
        self._narrow.add(value := self._expressions.about("narrow", value))
        return value

    def _combine(self, node: Node, form: Form, inputs: tuple[Value, ...]) -> Value:
        operation, left, right = form.operation, inputs[0], inputs[-1]
        constant, expressions = None if right.terms else right.offset, self._expressions
        if operation is Operation.COPY or (operation is Operation.EXTEND and not left.terms):
            return left
        if operation is Operation.EXTEND:
            return expressions.about(form.mnemonic, left)
        if operation is Operation.SUBTRACT and self._remainders.get(right) == left:
            return expressions.about(-LINE, left)
        if operation in (Operation.ADD, Operation.SUBTRACT):
            return self._sum(left, right, 1 if operation is Operation.ADD else -1)
        if operation is Operation.CHOOSE:
            return expressions.choice(node, self._dominators.rank[node], inputs)
        if constant is None:
            return expressions.result((form.mnemonic, form.size, None), inputs)
        if operation is Operation.MULTIPLY:
            return self._sum(ZERO, left, constant)
        if operation is Operation.SHIFT_LEFT:
            return self._sum(ZERO, left, 1 << (constant & 63))
        if operation is Operation.AND and -_PAGE <= _signed(constant, form.size) < 0:
            return expressions.about(_signed(constant, form.size), left)
        if operation is Operation.SHIFT_RIGHT and not (like := likeness(left)).terms:
            # The count of an inlined memcpy, worked out from its size and its rounded start.
            guess = ZERO.plus(like.offset >> (constant & 63))
            return expressions.named((node, left), self._dominators.rank[node], guess)
        value = expressions.result((form.mnemonic, form.size, None), inputs)
        if operation is Operation.AND and constant == LINE - 1:
            source = terms(left)[0][0].about if left in self._narrow else None
            self._remainders[expressions.about("narrow", value)] = source or left
            self._remainders[value] = left
        return value


def _held(state: _State, place: int | Value) -> Value | None:
    return state.registers[place] if isinstance(place, int) else state.words.get(place)


def _with(words: dict[Value, Value], address: Value, value: Value) -> dict[Value, Value]:
    words = words | {address: value}
    if len(words) > _MAX_WORDS:
        del words[next((place for place in words if not place.may_be_stack), next(iter(words)))]
    return words


def _signed(constant: int, size: int) -> int:
    half = 1 << 8 * size - 1
    return (constant + half) % (2 * half) - half
