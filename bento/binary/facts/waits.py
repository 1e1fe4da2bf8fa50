"""What a flush may be put off across: straight code, and loops that only count.

Px86 has no time, so it lets a flush wait for ever. But a power failure does not wait, and a signal
handler that sees a later store may act on it.
"""

from collections.abc import Iterator

from bento.binary.facts.graph import Graph, Node
from bento.binary.facts.loops import simple_loop
from bento.binary.facts.semantics import Effect, semantics_of
from bento.binary.facts.windows import QUIET_EFFECTS, Test


def lets_flush_pass(node: Node) -> bool:
    """A quiet callee may wait, and a store to DRAM is quiet only for another thread."""
    return node.effect in QUIET_EFFECTS and not (node.is_call or node.is_dram_store)


def is_inert(node: Node) -> bool:
    """It neither loads nor reads a clock, so an earlier flush still stands for one after it."""
    return node.effect in (Effect.QUIET, Effect.FLUSH) and not _polls(node)


def without_waits(graph: Graph, passes: Test) -> Test:
    """`passes`, less one node of every loop among such nodes that does more than count."""
    heads = {head for tail, head in _back_edges(graph, passes) if not _only_counts(tail, head)}
    return lambda node: node not in heads and passes(node)


def _only_counts(tail: Node, head: Node) -> bool:
    loop = simple_loop(head)
    if loop is None or (loop.nodes[0], loop.nodes[-1]) != (head, tail):
        return False
    return not any(map(_polls, loop.nodes))


def _polls(node: Node) -> bool:
    instruction = node.instruction
    return node.loads_shared or bool(instruction and semantics_of(instruction.data).is_polling)


def _back_edges(graph: Graph, passes: Test) -> Iterator[tuple[Node, Node]]:
    """Those of a depth-first search among the nodes that pass. Every cycle there has one."""
    inside = dict.fromkeys(filter(passes, graph.nodes))
    ways_in = [node for node in inside if any(n not in inside for n in node.predecessors)]
    is_open: dict[Node, bool] = {}
    for root in (node for node in ways_in if node not in is_open):
        is_open[root], stack = True, [(root, iter(root.successors))]
        while stack:
            node, onward = stack[-1]
            for following in onward:
                if is_open.get(following):
                    yield node, following
                elif following in inside and following not in is_open:
                    is_open[following] = True
                    stack.append((following, iter(following.successors)))
                    break
            else:
                is_open[stack.pop()[0]] = False
