"""Where a value came from. It guesses whether two addresses are related, and proves nothing."""

from collections.abc import Hashable

from bento.binary.facts.graph import Graph
from bento.binary.facts.numbering import Numbering
from bento.binary.facts.semantics import semantics_of
from bento.binary.facts.values import Unknown, Value


def are_related(first: Value, second: Value, graph: Graph, values: Numbering) -> bool:
    ancestry = _Ancestry(graph, values)
    return not ancestry.of(first).isdisjoint(ancestry.of(second))


def may_lie_behind(address: Value, start: Value, graph: Graph, values: Numbering) -> bool:
    """Whether an address looks like `start` plus an offset or an index."""
    if address.terms == start.terms:
        return address.offset >= start.offset
    sources = _Ancestry(graph, values).of(address)
    return bool(start.terms) and all(unknown in sources for unknown, _ in start.terms)


class _Ancestry:
    def __init__(self, graph: Graph, values: Numbering) -> None:
        self._graph = graph
        self._values = values

    def of(self, value: Value) -> set[Hashable]:
        """The unknowns that it derives from. Two loads from one address count as one."""
        found: set[Hashable] = set() if value.terms else {"constant"}
        waiting = [unknown for unknown, _ in value.terms]
        while waiting:
            unknown = waiting.pop()
            if unknown not in found:
                found.add(unknown)
                inputs, places = self._inputs(unknown)
                found.update(map(self._name_of_place, places))
                waiting += (source for value in inputs for source, _ in value.terms)
        return found

    def _name_of_place(self, address: Value) -> Hashable:
        """A pointer that is loaded again is another unknown, so only its field is compared."""
        base = address.base
        is_reloaded = base is not None and self._inputs(base)[1]
        return "field" if is_reloaded else address.terms, address.offset

    def _inputs(self, unknown: Unknown) -> tuple[list[Value], list[Value]]:
        """The values that it was computed from, and the addresses that it was loaded from."""
        if unknown.inputs or len(unknown.sources) != 1:
            return list(unknown.inputs), []
        (node,) = (self._graph.nodes[number] for number in unknown.sources)
        if node.instruction is None or node.is_call:
            return [], []
        meaning, registers = semantics_of(node.instruction.data), self._values.before(node)
        places = [self._values.address(node, a.place, registers) for a in meaning.accesses]
        return [registers[number] for number in meaning.read], places
