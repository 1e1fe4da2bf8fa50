"""Loops with one way in, one path round and one way out, whose rounds can be reasoned about."""

from typing import NamedTuple

from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.numbering import Numbering
from bento.binary.facts.values import Value

_MAX_NODES = 64


class SimpleLoop(NamedTuple):
    nodes: list[Node]  # from the head, in the order in which they run
    again: Edge
    out: Edge

    @property
    def entries(self) -> list[Edge]:
        head = self.nodes[0]
        return [Edge(node, head) for node in head.predecessors if node is not self.nodes[-1]]

    @property
    def up_to_the_test(self) -> list[Node]:
        return self.nodes[: self.nodes.index(self.again.source) + 1]

    def stride(self, value: Value, values: Numbering) -> int | None:
        """What each round adds to a value that the loop computes, if that is a constant."""
        code = [node for node in self.nodes if node.instruction]
        inside = {node.number for node in self.nodes}
        steps = {
            first.base: last.offset - first.offset
            for first, last in zip(values.before(code[0]), values.after(code[-1]), strict=True)
            if first.terms == last.terms
        }
        total = 0
        for unknown, weight in value.terms:
            if not unknown.sources.isdisjoint(inside):
                if unknown not in steps:
                    return None
                total += weight * steps[unknown]
        return total


def simple_loop(member: Node) -> SimpleLoop | None:
    to_branch = _straight_from(member, member)
    branch = to_branch[-1]
    if len(branch.successors) != 2 or branch.targets:
        return None
    for again, out in (branch.successors, branch.successors[::-1]):
        back = [] if again is member else _straight_from(again, member)
        if not back or (back[-1].successors == [member] and branch not in back):
            nodes = to_branch + back
            heads = [n for n, node in enumerate(nodes) if len(node.predecessors) > 1]
            if len(heads) == 1 and out not in nodes:
                nodes = nodes[heads[0] :] + nodes[: heads[0]]
                return SimpleLoop(nodes, Edge(branch, again), Edge(branch, out))
    return None


def _straight_from(first: Node, stop: Node) -> list[Node]:
    nodes = [first]
    while len(onward := nodes[-1].successors) == 1 and onward[0] is not stop:
        if len(nodes) == _MAX_NODES:
            break
        nodes += onward
    return nodes
