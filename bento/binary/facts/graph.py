"""A function's control-flow graph, with small helpers expanded at each call.

It holds only what its entries can reach. Wherever bento does not know what comes next, the graph
ends, and control goes back to the original code.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Protocol

from bento.binary.facts.semantics import Effect
from bento.binary.facts.values import Value
from bento.binary.flow import Flow, Function, Instruction
from bento.binary.flow.instructions import NEXT

_MAX_EXPANDED_NODES = 20_000


@dataclass(eq=False)
class Context:
    """The function itself, or one expansion of a helper."""

    function: Function
    call: "Node | None" = None
    nodes: dict[int, "Node"] = field(default_factory=dict)

    @property
    def chain(self) -> list[Function]:
        """The functions from the outermost to this one."""
        return [*(self.call.context.chain if self.call else []), self.function]

    @property
    def calls(self) -> tuple[Instruction, ...]:
        """The calls and tail jumps that lead here, from the outermost."""
        call = self.call
        return (*call.context.calls, call.instruction) if call and call.instruction else ()

    @property
    def key(self) -> tuple[int, ...]:
        return (*(call.address for call in self.calls), self.function.start)


class Node:
    """An instruction in a context; or, with none, an entry, an exit or something a rule added."""

    # Defaults live on the class, since most nodes never change them.
    effect = Effect.UNKNOWN
    callee: Context | None = None
    place: int | None = None  # the original address of an entry or an exit
    # A guard tests a pointer for each of these. Its successors are one for each, then the miss.
    targets: tuple[int, ...] = ()
    slot: int | None = None  # where that pointer is, for a call through the linkage table
    is_miss = False
    leaves = False  # whether the original must run this instruction itself
    address: Value | None = None  # of a flush, or of a store that always happens
    size = 0
    loads_shared = True
    is_dram_store = False
    stack: Value | None = None  # rsp before it runs, if that is a stack address
    frame_floor: Value | None = None  # rsp in the outermost function at that time
    is_call = False  # a call that stays a call
    contract: str | None = None  # the library function that it calls, if its contract is trusted
    opens_with_fence = False
    closes_with_fence = False

    def __init__(self, number: int, context: Context, instruction: Instruction | None) -> None:
        self.number = number
        self.context = context
        self.instruction = instruction
        self.successors: list[Node] = []
        self.predecessors: list[Node] = []

    @property
    def position(self) -> tuple[int, Context]:
        """The original instruction that runs here, or next."""
        node = self
        while node.instruction is None and node.place is None:
            (node,) = node.successors
        address = node.instruction.address if node.instruction else node.place
        assert address is not None
        return address, node.context

    def __repr__(self) -> str:
        return f"<{self.number} {self.effect.name} {self.instruction}>"


class Edge(NamedTuple):
    source: Node
    target: Node


class Likely(NamedTuple):
    """Where a jump or call through a pointer probably goes. It is tested at run time."""

    targets: tuple[int, ...] = ()
    slot: int | None = None


class Transfers(Protocol):
    """What is known of the calls and jumps in a graph."""

    def helper(self, address: int, key: tuple[int, ...]) -> Function | None: ...

    def likely(self, function: Function, instruction: Instruction) -> Likely: ...

    def stays(self, function: Function, instruction: Instruction) -> bool: ...

    def checks_return_addresses(self, function: Function) -> bool: ...

    def contract(self, instruction: Instruction) -> str | None: ...


class Graph:
    def __init__(self, function: Function, entries: Iterable[int], transfers: Transfers) -> None:
        self.function = function
        self.nodes: list[Node] = []
        self.root = Context(function)
        self.entries: list[Node] = []
        self._transfers = transfers
        starts = list(entries)
        for address, first in zip(starts, self._expand(self.root, starts, None), strict=True):
            self.entries.append(self._add(self.root, None, place=address))
            _link(self.entries[-1], first)
        exits = [node for node in self.nodes if node.place is not None and node.predecessors]
        self.nodes = [*self.entries, *_in_code_order(self.root), *exits]
        for number, node in enumerate(self.nodes):
            node.number = number
        # Filled in by value numbering.
        self.stack_bytes: set[tuple[int, int]] = set()
        self.has_escapes = False
        self.is_balanced = True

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

    def peel(self, nodes: list[Node], ways_in: list[Edge]) -> list[Node]:
        """Lead edges to `nodes[0]` into a copy of this straight code, which then rejoins."""
        copies = [copy(node) for node in nodes]
        for number, node in enumerate(copies, len(self.nodes)):
            node.number, node.predecessors, node.successors = number, [], []
        self.nodes += copies
        for source, target in ways_in:
            source.successors[source.successors.index(target)] = copies[0]
            target.predecessors.remove(source)
            copies[0].predecessors.append(source)
        for node, following in pairwise(copies):
            _link(node, following)
        for following in nodes[-1].successors:
            _link(copies[-1], following)
        return copies

    def having(self, *effects: Effect) -> list[Node]:
        return [node for node in self.nodes if node.effect in effects]

    def _add(
        self, context: Context, instruction: Instruction | None, place: int | None = None
    ) -> Node:
        node = Node(len(self.nodes), context, instruction)
        if place is not None:
            node.place = place
        self.nodes.append(node)
        return node

    def _expand(self, context: Context, starts: list[int], resume: Node | None) -> list[Node]:
        function, nodes, transfers = context.function, context.nodes, self._transfers
        waiting: list[Node] = []

        def node_at(address: int) -> Node:
            node = nodes.get(address)
            if node is None:
                instruction = function.instructions.get(address)
                if instruction is None:
                    return self._add(context, None, place=address)
                node = nodes[address] = self._add(context, instruction)
                waiting.append(node)
            return node

        def transfer(node: Node, instruction: Instruction, target: int | None) -> None:
            helper = None if target is None else self._helper(context, instruction, target)
            if helper is not None:
                node.callee = Context(helper, node)
                after = node_at(instruction.end) if instruction.flow is Flow.CALL else resume
                _link(node, *self._expand(node.callee, [helper.start], after))
            elif instruction.flow is Flow.CALL:
                is_checked = transfers.checks_return_addresses(function)
                node.is_call, node.contract = (
                    True,
                    None if is_checked else transfers.contract(instruction),
                )
                node.leaves = not node.contract and transfers.stays(function, instruction)
                if not node.leaves:
                    _link(node, node_at(instruction.end))
            elif resume is None and (contract := transfers.contract(instruction)):
                node.is_call, node.contract = True, contract
            elif instruction.target is not None:
                for address in function.successors(instruction):
                    _link(node, node_at(address))

        firsts = [node_at(address) for address in starts]
        while waiting:
            node = waiting.pop()
            instruction = node.instruction
            assert instruction is not None
            if instruction.is_anchored:
                node.leaves = True
            elif instruction.flow is NEXT:
                _link(node, node_at(instruction.end))
            elif instruction.flow is Flow.RETURN:
                if resume is not None:
                    _link(node, resume)
            elif (likely := transfers.likely(function, instruction)).targets:
                node.targets, node.slot = likely
                for target in likely.targets:
                    if instruction.address in function.tables:
                        _link(node, node_at(target))
                    else:
                        _link(node, hit := self._add(context, instruction))
                        transfer(hit, instruction, target)
                _link(node, miss := self._add(context, instruction))
                miss.is_miss = True
                transfer(miss, instruction, None)
            else:
                transfer(node, instruction, instruction.target)
        return firsts

    def _helper(self, context: Context, instruction: Instruction, target: int) -> Function | None:
        if target in context.function or instruction.flow is Flow.BRANCH:
            return None
        if instruction.flow is Flow.CALL and instruction.end not in context.function.instructions:
            return None
        if context is self.root and len(self.nodes) > _MAX_EXPANDED_NODES:
            return None
        calls = (*(call.address for call in context.calls), instruction.address)
        return self._transfers.helper(target, (*calls, target))


def _in_code_order(context: Context) -> Iterator[Node]:
    for _, first in sorted(context.nodes.items()):
        if first.targets or first.callee:
            outcomes = [n for n in first.successors if n.instruction is first.instruction]
            for node in dict.fromkeys([first, *outcomes]):
                yield node
                if node.callee is not None:
                    yield from _in_code_order(node.callee)
        else:
            yield first


def _link(source: Node, target: Node) -> None:
    source.successors.append(target)
    target.predecessors.append(source)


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
