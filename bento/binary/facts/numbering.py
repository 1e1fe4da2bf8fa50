"""Value numbering over a graph: addresses, the private stack, and each node's real effect."""

from collections.abc import Hashable
from itertools import count

from iced_x86 import Mnemonic, OpKind

from bento.binary.elf import Image
from bento.binary.facts import semantics as s
from bento.binary.facts.calls import COPY_CALLS, Calls
from bento.binary.facts.evaluation import Evaluator
from bento.binary.facts.graph import Edge, Graph, Node, loops_and_stretches
from bento.binary.facts.semantics import (
    CALLEE_SAVED,
    RAX,
    RBP,
    RDI,
    RSP,
    Access,
    Effect,
    Memory,
    Move,
    Semantics,
)
from bento.binary.facts.stack import (
    StackState,
    above,
    holds_loose_pointer,
    is_exposed,
    is_private_slot,
    loses_track,
    without,
)
from bento.binary.facts.values import Value
from bento.binary.flow import Flow
from bento.binary.flow.instructions import NEXT

_CANARY = Memory(s.THREAD, s.NO_REGISTER, 1, 0x28)
_MAX_SLOTS = 64
_ESCAPED = "escaped"
_FOREIGN_STACK = "foreign stack"
_PASSES_BEFORE_GIVING_UP = 12
# Looking a member up on its enum is slow, and these are tested for every instruction.
_UNKNOWN, _LOAD, _OTHER = Effect.UNKNOWN, Effect.LOAD, Move.OTHER
_SYSTEM_CALLS = (Mnemonic.SYSCALL, Mnemonic.INT)
_STACK_MOVES = (Move.PUSH, Move.POP)
_COPIES = (*_STACK_MOVES, Move.COPY, Move.LEAVE)


class Numbering:
    """Making one fills in the graph's facts."""

    def __init__(
        self,
        graph: Graph,
        image: Image,
        calls: Calls,
        starts_as_function: bool,
        follows_slots: bool,
    ) -> None:
        self._calls = calls
        self._max_slots = _MAX_SLOTS if follows_slots else 0
        self._graph = graph
        self._image = image
        self._starts_as_function = starts_as_function
        self._values = Evaluator(image)
        # A call may return again, by longjmp, after an address has escaped further on.
        self._calls_see_escapes = False
        self._is_private_after_a_call = False
        self._run()
        if graph.has_escapes and self._is_private_after_a_call:
            self._calls_see_escapes = True
            self._run()

    def before(self, node: Node) -> list[Value]:
        """The registers as an instruction finds them."""
        state = self._states_in.get(node)
        while state is None:
            node = node.predecessors[0]
            state = self._states_out.get(node)
        return state.registers

    def after(self, node: Node) -> list[Value]:
        return self._states_out[node].registers

    def share(self, node: Node, copy: Node) -> None:
        """A node's facts hold on every path to it, and so in a copy that takes some of them."""
        self._states_out[copy] = self._states_out[node]
        if node in self._states_in:
            self._states_in[copy] = self._states_in[node]

    def address(self, node: Node, place: Memory, registers: list[Value]) -> Value:
        return self._values.address(node, place, registers)

    def _run(self) -> None:
        graph = self._graph
        graph.stack_bytes, graph.has_escapes, graph.is_balanced = set(), False, True
        # For each loop head, the registers and slots that a round of the loop changes.
        self._varying: dict[Node, set[Hashable]] = {}
        # Those of them that may come round holding a stack address.
        self._tainted: dict[Node, set[Hashable]] = {}
        self._states_in: dict[Node, StackState] = {}
        self._states_out: dict[Node, StackState] = {}
        for nodes, back_edges in loops_and_stretches(graph):
            self._settle(nodes, back_edges)

    def _settle(self, nodes: list[Node], back_edges: list[Edge]) -> None:
        """Assume that loops change nothing, and withdraw that until every back edge agrees."""
        heads = {head: self._varying.setdefault(head, set()) for _, head in back_edges}
        for passes in count(1):
            self._pass(nodes)
            if not sum(self._widen(tail, head) for tail, head in back_edges):
                return
            for node in nodes:
                del self._states_out[node]
            if passes == _PASSES_BEFORE_GIVING_UP:
                for varying in heads.values():
                    varying.update(set(range(16)) - {RSP}, [_ESCAPED])

    def _pass(self, order: list[Node]) -> None:
        graph, states = self._graph, self._states_out
        last_stack = known_stack = None
        for node in order:
            before = node.predecessors
            if not before:
                states[node] = self._at_entry(node)
                continue
            state = states[before[0]] if len(before) == 1 else self._join(node)
            stack, call = state.registers[RSP], node.context.call
            if stack is not last_stack:
                last_stack, known_stack = stack, stack if stack.is_stack else None
            node.stack = known_stack
            node.frame_floor = call.frame_floor if call else node.stack
            if node.instruction is None:
                graph.is_balanced &= stack == self._values.entry_stack
            else:
                state = self._step(node, state)
            graph.has_escapes |= state.escaped
            states[node] = state

    def _at_entry(self, node: Node) -> StackState:
        registers = [self._values.fresh(node, number) for number in range(16)]
        function = self._graph.function
        is_call = self._starts_as_function and node.place in (function.start, function.body)
        registers[RSP] = (
            self._values.entry_stack if is_call else self._values.fresh(node, RSP, is_stack=True)
        )
        return StackState(registers, {}, escaped=not is_call)

    def _join(self, node: Node) -> StackState:
        states = [self._states_out[n] for n in node.predecessors if n in self._states_out]
        varying, tainted = self._varying.get(node, set()), self._tainted.get(node, set())
        escaped = _ESCAPED in varying or any(state.escaped for state in states)
        registers = states[0].registers.copy()
        was_loose = bool(tainted) or any(state.is_loose for state in states)
        for number, inputs in enumerate(zip(*(state.registers for state in states), strict=True)):
            if inputs.count(inputs[0]) == len(inputs) and number not in varying:
                continue
            is_stack = number == RSP and _FOREIGN_STACK not in varying
            is_stack = is_stack and all(value.is_stack for value in inputs)
            may_be = (was_loose or number in (RSP, RBP)) and (
                number in tainted or any(value.may_be_stack for value in inputs)
            )
            escaped |= may_be and number in (RSP, RBP)
            registers[number] = self._values.choice(
                node, number, inputs, is_stack=is_stack, may_be_stack=may_be
            )
        slots = self._join_slots(node, [state.slots for state in states])
        is_loose = was_loose and holds_loose_pointer(registers)
        state = self._states_in[node] = StackState(registers, slots, escaped, is_loose)
        return state

    def _join_slots(self, node: Node, inputs: list[dict[Value, Value]]) -> dict[Value, Value]:
        varying, tainted = self._varying.get(node, set()), self._tainted.get(node, set())
        if not varying and inputs.count(inputs[0]) == len(inputs):
            return inputs[0]
        slots = {}
        places = [place for known in inputs for place in known]
        for place in dict.fromkeys([*places, *(t for t in tainted if isinstance(t, Value))]):
            values = [known.get(place) for known in inputs]
            may_be = place in tainted or any(value and value.may_be_stack for value in values)
            if values[0] is not None and place not in varying and len(set(values)) == 1:
                slots[place] = values[0]
            elif may_be or None not in values:
                slots[place] = self._values.choice(node, place, values, may_be_stack=may_be)
        return slots

    def _widen(self, tail: Node, head: Node) -> bool:
        assumed, found = self._states_in[head], self._states_out[tail]
        varying, tainted = self._varying[head], self._tainted.setdefault(head, set())
        known = len(varying) + len(tainted)
        places = dict.fromkeys([*assumed.slots, *found.slots])
        pairs: list[tuple[Hashable, Value | None, Value | None]] = [
            *((n, assumed.registers[n], found.registers[n]) for n in range(16)),
            *((place, assumed.slots.get(place), found.slots.get(place)) for place in places),
        ]
        for what, old, new in pairs:
            if new != old and new and new.may_be_stack:
                varying.add(what)
                tainted.add(what)
            elif new != old and old:
                varying.add(what)
        if found.escaped:
            varying.add(_ESCAPED)
        if not found.registers[RSP].is_stack:
            varying.add(_FOREIGN_STACK)
        return len(varying) + len(tainted) > known

    def _step(self, node: Node, state: StackState) -> StackState:
        instruction = node.instruction
        assert instruction is not None
        meaning = s.semantics_of(instruction.data)
        node.effect, node.loads_shared = meaning.effect, meaning.effect is _UNKNOWN
        if node.leaves and not node.is_call:
            node.effect, node.loads_shared = _UNKNOWN, True
            return state
        if instruction.flow is not NEXT and (after := self._transfer(node, meaning, state)):
            return after
        registers, slots, escaped, is_loose = state
        on_stack = meaning.uses_frame or is_loose
        if not (meaning.accesses or meaning.written or on_stack or meaning.effect is _UNKNOWN):
            return state
        changes: dict[int, Value | None] = {}
        stored = None
        if on_stack or meaning.move is not _OTHER:
            changes, stored = self._values.evaluate(node, meaning, state)
        if on_stack:
            escaped |= loses_track(meaning, registers, changes, stored)
        if not on_stack and meaning.effect is _LOAD and meaning.accesses[0].place.base >= 0:
            node.loads_shared = True
        elif not on_stack and meaning.is_plain_store:
            access = meaning.accesses[0]
            node.address = self._values.address(node, access.place, registers)
            node.size, node.is_dram_store = access.size, self._is_dram(node.address)
        elif meaning.accesses:
            slots, escaped = self._access(
                node, meaning, StackState(registers, slots, escaped), stored
            )
        if node.effect is _UNKNOWN:
            slots, escaped = {}, escaped or is_exposed(state)
        elif not (meaning.written or on_stack):
            return state
        if meaning.written:
            registers = registers.copy()
            for number in meaning.written:
                registers[number] = changes.get(number) or self._values.fresh(node, number)
        if node.effect is _UNKNOWN and instruction.decoded.mnemonic in _SYSTEM_CALLS:
            registers = [self._values.fresh(node, 0), *registers[1:]]
        return StackState(registers, slots, escaped, on_stack and holds_loose_pointer(registers))

    def _transfer(self, node: Node, meaning: Semantics, state: StackState) -> StackState | None:
        """Calls and returns; other control flow is evaluated like any instruction."""
        assert node.instruction is not None
        flow, (registers, slots, escaped, is_loose) = node.instruction.flow, state
        stack = registers[RSP]
        if node.targets:
            is_load = node.slot is not None or node.instruction.decoded.op0_kind == OpKind.MEMORY
            node.effect, node.loads_shared = _LOAD if is_load else Effect.QUIET, is_load
            return state
        if node.is_call:
            return self._call(node, state)
        if node.callee and flow is Flow.COMPUTED_JUMP:
            node.effect, node.loads_shared = Effect.QUIET, False
            return state
        if not node.successors and flow in (Flow.RETURN, Flow.COMPUTED_JUMP):
            node.effect, node.loads_shared = Effect.UNKNOWN, True
            self._graph.is_balanced &= stack == self._values.entry_stack
            return state
        if flow not in (Flow.CALL, Flow.RETURN):
            return None
        node.effect, node.loads_shared = Effect.QUIET, False
        registers = registers.copy()
        registers[RSP] = stack = stack.plus(meaning.stack_change)
        slots = {
            place: value
            for place, value in slots.items()
            if place.terms != stack.terms or place.offset >= stack.offset + 8 * (flow is Flow.CALL)
        }
        return StackState(registers, slots, escaped, is_loose)

    def _call(self, node: Node, state: StackState) -> StackState:
        assert node.instruction is not None
        node.effect, node.loads_shared = _UNKNOWN, True
        if not node.successors:
            # The copy ends here, so what the callee could learn does not matter.
            self._graph.is_balanced &= (
                node.leaves or state.registers[RSP] == self._values.entry_stack
            )
            return state
        # Without a contract, even a callee-saved register may change, as a global variable.
        kept = CALLEE_SAVED if node.contract else ()
        registers = [
            value
            if n in kept or (n in (RSP, RBP) and value.may_be_stack)
            else self._values.fresh(node, n)
            for n, value in enumerate(state.registers)
        ]
        escaped = state.escaped or is_exposed(state)
        if node.contract:
            if node.contract in COPY_CALLS:
                registers[RAX] = state.registers[RDI]
            slots = {} if escaped else above(state.slots, state.registers[RSP])
            return StackState(registers, slots, escaped, holds_loose_pointer(registers))
        escaped |= self._calls_see_escapes or self._calls.may_return_twice(node.instruction)
        self._is_private_after_a_call |= not escaped
        return StackState(registers, {}, escaped)

    def _access(
        self, node: Node, meaning: Semantics, state: StackState, stored: Value | None
    ) -> tuple[dict[Value, Value], bool]:
        registers, slots, escaped, _ = state
        is_visible = False
        node.address, node.is_dram_store = None, True
        for access in meaning.accesses:
            address = self._values.address(node, access.place, registers)
            if meaning.effect is Effect.FLUSH:
                node.address, node.size = address, 1
                continue
            if address.is_stack and access.size:
                self._note_stack_bytes(address, access.size)
            elif address.may_be_stack:
                escaped = True
            is_push = access.place[:2] == (RSP, s.NO_REGISTER) and meaning.move in _STACK_MOVES
            is_private = is_private_slot(node, address, access.size, escaped)
            is_kept = is_private and stored is not None and len(slots) < self._max_slots
            if address.is_stack:
                rest = without(slots, address, access.size)
                for place in slots.keys() - rest.keys():
                    # A saved stack address may only be read or replaced whole.
                    is_whole = (place, access.size) == (address, 8) and meaning.move in _COPIES
                    escaped |= slots[place].may_be_stack and not (is_whole and is_private)
                if access.writes:
                    slots = rest | {address: stored} if is_kept and stored else rest
            if access.writes and stored and stored.may_be_stack and not is_kept:
                escaped = True
            if is_private or (is_push and address.is_stack):
                continue
            node.loads_shared |= access.reads and not self._is_constant(access, address)
            if access.writes:
                is_visible = True
                node.is_dram_store &= self._is_dram(address)
                if access.always_writes and access.size:
                    node.address, node.size = address, access.size
        node.is_dram_store &= is_visible
        if meaning.effect in (Effect.LOAD, Effect.STORE) and not is_visible:
            node.effect = Effect.LOAD if node.loads_shared else Effect.QUIET
        return slots, escaped

    def _note_stack_bytes(self, address: Value, size: int) -> None:
        base = address.terms[0][0].number
        for offset in range(address.offset // 8 * 8, address.offset + size, 8):
            self._graph.stack_bytes.add((base, offset))

    def _is_constant(self, access: Access, address: Value) -> bool:
        in_image = address.terms == self._values.load_base.terms
        return access.place == _CANARY or (in_image and self._image.is_read_only(address.offset))

    def _is_dram(self, address: Value) -> bool:
        if address.terms != self._values.load_base.terms:
            return address.terms == self._values.thread.terms or address.is_stack
        loads = self._image.loads
        return any(0 <= address.offset - load.address < load.memory_size for load in loads)
