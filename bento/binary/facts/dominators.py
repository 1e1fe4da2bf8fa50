"""What must run before a node, what must follow it, and which loops hold it.

Loops with several ways in are read as if they had one, so this may decide what pays, and never
what is sound.
"""

from collections.abc import Callable, Iterator
from functools import cache

from bento.binary.facts.graph import Graph, Node, loops_and_stretches

# A walk from one node stops after this many, which keeps the work linear in the graph.
REACH = 120


class Dominators:
    def __init__(self, graph: Graph) -> None:
        self.pieces = list(loops_and_stretches(graph))
        self.order = [node for nodes, _ in self.pieces for node in nodes]
        self.rank = {node: rank for rank, node in enumerate(self.order)}
        self._parents: dict[Node, Node | None] = {}
        for node in self.order:
            earlier = self.earlier(node)
            parent = earlier[0] if earlier else None
            for other in earlier[1:]:
                parent = self._common(parent, other)
            self._parents[node] = parent
        # The head of the innermost loop around each node. A head lies in the loop around its own.
        self._outer: dict[Node, Node] = {}
        self._heads = {head for _, edges in self.pieces for _, head in edges}
        for head in sorted(self._heads, key=self.rank.__getitem__, reverse=True):
            self._gather(head)
        self._follows_parent = cache(self._find_follows_parent)

    def earlier(self, node: Node) -> list[Node]:
        """Its predecessors, less those that come round a loop."""
        rank = self.rank[node]
        return [other for other in node.predecessors if self.rank.get(other, rank) < rank]

    def above(self, node: Node) -> Iterator[Node]:
        """The nodes on every path to it, from the nearest."""
        for _ in range(REACH):
            if (parent := self._parents[node]) is None:
                return
            yield (node := parent)

    def below(self, node: Node) -> Iterator[Node]:
        """The nodes that may run soon after it, before a loop goes round."""
        return following(node, lambda source, target: self.rank[source] < self.rank[target])

    def leading_to(self, node: Node) -> Iterator[Node]:
        """The node, and those `above` it that always go on to it."""
        yield node
        for parent in self.above(node):
            if not self._follows_parent(node):
                return
            yield (node := parent)

    def loops(self, node: Node) -> list[Node]:
        """The heads of the loops around it, from the innermost."""
        heads = [node] if node in self._heads else []
        while node in self._outer:
            heads.append(node := self._outer[node])
        return heads

    def _common(self, first: Node | None, second: Node | None) -> Node | None:
        while first is not second:
            if first is None or second is None:
                return None
            if self.rank[first] > self.rank[second]:
                first = self._parents[first]
            else:
                second = self._parents[second]
        return first

    def _gather(self, head: Node) -> None:
        rank = self.rank[head]
        waiting = [node for node in head.predecessors if self.rank.get(node, -1) > rank]
        while waiting:
            node = waiting.pop()
            while node in self._outer:
                node = self._outer[node]
            if self.rank.get(node, -1) > rank:
                self._outer[node] = head
                waiting += node.predecessors

    def _find_follows_parent(self, node: Node) -> bool:
        parent = self._parents[node]
        assert parent is not None
        seen, waiting = {parent, node}, [parent]
        while waiting:
            other = waiting.pop()
            if is_rare(other):
                continue
            goes_round = self.rank[other] < self.rank[parent] and other in self.loops(node)
            if not other.successors or goes_round or len(seen) > 3 * REACH:
                return False
            waiting += (new := set(other.successors) - seen)
            seen |= new
        return True


def is_rare(node: Node) -> bool:
    """A wrong guess, or a call that never returns, does not decide what pays."""
    instruction = node.instruction
    return node.is_miss or bool(
        instruction and instruction.address in node.context.function.dead_ends
    )


def following(
    node: Node, takes: Callable[[Node, Node], bool] = lambda source, target: True
) -> Iterator[Node]:
    """The nodes that may run soon after it, from the nearest."""
    found = [other for other in dict.fromkeys(node.successors) if takes(node, other)]
    seen = set(found)
    for other in found:
        yield other
        if len(found) < 5 * REACH:
            found += (new := [n for n in other.successors if n not in seen and takes(other, n)])
            seen.update(new)
