"""A function's control-flow graph, with small helpers expanded at each call."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from bento.binary.facts.semantics import NO_REGISTER, RSP, Effect, Memory, semantics_of
from bento.binary.facts.values import Value
from bento.binary.flow import Flow, Function, Instruction
from bento.binary.flow.instructions import NEXT

_MAX_EXPANDED_NODES = 20_000
_BELOW_STACK = range(-15, 0)


@dataclass(eq=False)
class Context:
    """The function itself, or one expansion of a helper."""

    function: Function
    call: "Node | None" = None
    # Whether a return here leaves the whole graph, as it does after a tail call.
    returns_outside: bool = True
    nodes: dict[int, "Node"] = field(default_factory=dict)

    @property
    def chain(self) -> list[Function]:
        """The functions from the outermost to this one."""
        return [*(self.call.context.chain if self.call else []), self.function]

    @property
    def calls(self) -> tuple[int, ...]:
        """The addresses of the calls that lead here."""
        call = self.call
        return (*call.context.calls, call.instruction.address) if call and call.instruction else ()

    @cached_property
    def reads_return_addresses(self) -> bool:
        """Speculative load hardening checks the one that each call leaves below the stack."""
        return any(
            access.reads and _is_return_slot(access.place)
            for instruction in self.function.instructions.values()
            for access in semantics_of(instruction.data).accesses
        )


class Node:
    """An instruction in a context; or, with none, an entry, an exit or something a rule added."""

    # Defaults live on the class, since most nodes never change them.
    effect = Effect.UNKNOWN
    callee: Context | None = None
    address: Value | None = None  # of a flush, or of a store that always happens
    size = 0
    loads_shared = True
    is_dram_store = False
    stack: Value | None = None  # rsp before it runs, if that is a stack address
    frame_floor: Value | None = None  # rsp in the outermost function at that time
    is_call = False  # a call that stays a call
    opens_with_fence = False
    closes_with_fence = False

    def __init__(self, number: int, context: Context, instruction: Instruction | None) -> None:
        self.number = number
        self.context = context
        self.instruction = instruction
        self.successors: list[Node] = []
        self.predecessors: list[Node] = []

    @property
    def has_fixed_exits(self) -> bool:
        """Whether control leaves it only for original addresses, so its edges cannot hold code."""
        instruction = self.instruction
        if instruction is None:
            return not self.predecessors
        if self.is_call or instruction.flow is Flow.COMPUTED_JUMP:
            return True
        return self.context.call is None and instruction.address in self.context.function.anchored

    def __repr__(self) -> str:
        return f"<{self.number} {self.effect.name} {self.instruction}>"


class Edge(NamedTuple):
    source: Node
    target: Node


# Given an address and the calls that lead to it, the helper to expand there.
HelperFinder = Callable[[int, tuple[int, ...]], Function | None]


class Graph:
    def __init__(self, function: Function, helper_at: HelperFinder) -> None:
        self.function = function
        self.nodes: list[Node] = []
        self.root = Context(function)
        self._helper_at = helper_at
        self._expand(self.root, function.instructions, None)
        self.entries: list[Node] = []
        starts = function.instructions.keys() if function.opaque else function.entries
        for address in sorted(starts):
            self.entries.append(self._add(self.root, None))
            _link(self.entries[-1], self.root.nodes[address])
        # Filled in by value numbering.
        self.stack_bytes: set[tuple[int, int]] = set()
        self.has_escapes = False
        self.is_balanced = True
        self.points_below_stack = False  # whether the red zone has uses beyond `stack_bytes`

    def split(self, edge: Edge, effect: Effect) -> Node:
        """Put a new node on an edge."""
        source, target = edge
        node = self._add(target.context, None)
        node.effect, node.loads_shared = effect, False
        node.stack, node.frame_floor = target.stack, target.frame_floor
        source.successors[source.successors.index(target)] = node
        target.predecessors[target.predecessors.index(source)] = node
        node.predecessors, node.successors = [source], [target]
        return node

    def having(self, *effects: Effect) -> list[Node]:
        return [node for node in self.nodes if node.effect in effects]

    def _add(self, context: Context, instruction: Instruction | None) -> Node:
        node = Node(len(self.nodes), context, instruction)
        self.nodes.append(node)
        return node

    def _expand(self, context: Context, addresses: Iterable[int], resume: Node | None) -> None:
        function, nodes = context.function, context.nodes
        for address in addresses:
            nodes[address] = self._add(context, function.instructions[address])
        for node in list(nodes.values()):
            instruction = node.instruction
            assert instruction is not None
            if instruction.flow is NEXT and instruction.end in nodes:
                _link(node, nodes[instruction.end])
            elif instruction.flow is Flow.RETURN:
                if resume is not None:
                    _link(node, resume)
            elif not self._expand_helper(node, instruction, resume):
                node.is_call = instruction.flow is Flow.CALL
                for address in function.successors(instruction):
                    _link(node, nodes.get(address) or self._add(context, None))

    def _expand_helper(self, node: Node, instruction: Instruction, resume: Node | None) -> bool:
        context, target = node.context, instruction.target
        if target is None or target in context.function or instruction.flow is Flow.BRANCH:
            return False
        if context is self.root and len(self.nodes) > _MAX_EXPANDED_NODES:
            return False
        if instruction.flow is Flow.CALL:
            resume = context.nodes.get(instruction.end)
            if resume is None:
                return False
        helper = self._helper_at(target, (*context.calls, instruction.address))
        if helper is None or (instruction.flow is Flow.CALL and context.reads_return_addresses):
            return False
        node.callee = Context(helper, node, returns_outside=resume is None)
        self._expand(node.callee, reachable_from_start(helper), resume)
        _link(node, node.callee.nodes[target])
        return True


def _is_return_slot(place: Memory) -> bool:
    return (place.base, place.indexer) == (RSP, NO_REGISTER) and place.displacement in _BELOW_STACK


def _link(source: Node, target: Node) -> None:
    source.successors.append(target)
    target.predecessors.append(source)


def reachable_from_start(function: Function) -> list[int]:
    seen, waiting = set(), [function.start]
    while waiting:
        address = waiting.pop()
        if address not in seen and address in function.instructions:
            seen.add(address)
            waiting += function.successors(function.instructions[address])
    return sorted(seen)


def loops_and_stretches(graph: Graph) -> Iterator[tuple[list[Node], list[Edge]]]:
    """The nodes in reverse postorder, cut so that each back edge lies within one piece."""
    order = _reverse_postorder(graph)
    position = {node: index for index, node in enumerate(order)}
    back_edges = sorted(
        (position[head], index)
        for index, tail in enumerate(order)
        for head in tail.successors
        if position[head] <= index
    )
    start, end, edges = 0, 0, list[Edge]()
    for head, tail in back_edges:
        if head >= end:
            yield order[start:end], edges
            yield order[end:head], []
            start, edges = head, []
        end = max(end, tail + 1)
        edges.append(Edge(order[tail], order[head]))
    yield order[start:end], edges
    yield order[end:], []


def _reverse_postorder(graph: Graph) -> list[Node]:
    order: list[Node] = []
    seen = bytearray(len(graph.nodes))
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(graph.entries))]
    while stack:
        for node in stack[-1][1]:
            if not seen[node.number]:
                seen[node.number] = True
                stack.append((node, iter(node.successors)))
                break
        else:
            finished = stack.pop()[0]
            if finished is not None:
                order.append(finished)
    return order[::-1]
