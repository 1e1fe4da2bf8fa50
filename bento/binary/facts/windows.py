"""Walks over a graph, and the placing of the fewest fences around a window."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.semantics import TIMERS, Effect

Test = Callable[[Node], bool]
FORWARD, BACKWARD = True, False
_ONWARD: dict[bool, Callable[[Node], list[Node]]] = {
    FORWARD: attrgetter("successors"),
    BACKWARD: attrgetter("predecessors"),
}

QUIET_EFFECTS = (Effect.QUIET, Effect.LOAD, Effect.FLUSH)
# The fences that both vendors document as ordering clwb.
NAMED_FENCES = (Effect.SFENCE, Effect.MFENCE)
FENCES = (*NAMED_FENCES, Effect.LOCKED)
FULL_FENCES = (Effect.MFENCE, Effect.LOCKED)
# A walk from one site stops here and proves nothing, which keeps the work linear in the sites.
_WALK_LIMIT = 1000
# How many other flushes a walk that starts from every flush may meet.
FEW_FLUSHES = 16


def among(*effects: Effect) -> Test:
    return lambda node: node.effect in effects


is_quiet = among(*QUIET_EFFECTS)


def spread(starts: Iterable[Node], forward: bool, passes: Test) -> set[Node]:
    """The nodes one step or more from `starts`, up to and including those that stop the walk."""
    reached: set[Node] = set()
    waiting, onward = list(starts), _ONWARD[forward]
    while waiting:
        for node in onward(waiting.pop()):
            if node not in reached:
                reached.add(node)
                if passes(node):
                    waiting.append(node)
    return reached


class Window(NamedTuple):
    inside: list[Node]
    ends: list[Node]

    def ends_only_in(self, test: Test) -> bool:
        return bool(self.ends) and all(map(test, self.ends))


def window(start: Node, forward: bool, passes: Test, max_flushes: int = _WALK_LIMIT) -> Window:
    """What every path from `start` crosses, and where each stops. No ends means no proof."""
    inside, ends, seen, waiting, flushes = [], [], set(), [start], 0
    onward, flush = _ONWARD[forward], Effect.FLUSH
    while waiting:
        for node in onward(waiting.pop()):
            if node not in seen:
                seen.add(node)
                flushes += node.effect is flush
                if passes(node):
                    inside.append(node)
                    waiting.append(node)
                else:
                    ends.append(node)
        if len(inside) > _WALK_LIMIT or flushes > max_flushes:
            return Window(inside, [])
    return Window(inside, ends)


def orders_a_timer(fence: Node) -> bool:
    following = window(fence, FORWARD, _may_precede_a_timed_read)
    return any(map(_reads_a_timer, following.inside))


def leads_to_a_delay(fence: Node) -> bool:
    """Whether its window has a flush and a loop that only waits on the clock, as programs have
    that imitate the latency of PM."""
    inside = window(fence, FORWARD, is_quiet, FEW_FLUSHES).inside
    return any(map(among(Effect.FLUSH), inside)) and any(
        timer in window(timer, FORWARD, among(Effect.QUIET)).inside
        for timer in filter(_reads_a_timer, inside)
    )


def _reads_a_timer(node: Node) -> bool:
    return node.instruction is not None and node.instruction.decoded.mnemonic in TIMERS


def _may_precede_a_timed_read(node: Node) -> bool:
    """Compilers spill between a fence and the read, whether or not the frame is private."""
    base = node.address.base if node.address else None
    is_spill = node.effect is Effect.STORE and base is not None and base.is_stack
    return is_spill or node.effect in (Effect.QUIET, Effect.LOAD)


def fence_edges(
    sources: list[Node], forward: bool, passes: Test, satisfies: Test, anchors: Iterable[Node] = ()
) -> Iterator[Edge]:
    """Where to put fences, so that every path from `sources` meets one while it still `passes`.

    A path is followed for as long as it could yet reach a fence, an anchor or another source,
    and is fenced on the first edge after which it cannot. So no path crosses two of the new
    fences in one window, and none that ends in an existing fence crosses any.
    """
    reached = spread(sources, forward, lambda node: passes(node) and not satisfies(node))
    goals = {*sources, *anchors, *filter(satisfies, reached)} & (reached | set(sources))
    before_a_goal = goals | set(
        filter(passes, spread(goals, not forward, lambda n: n in reached and passes(n)))
    )
    seen, waiting, edges = set(sources), list(sources), []
    while waiting:
        node = waiting.pop()
        for other in _ONWARD[forward](node):
            if other not in before_a_goal:
                edges.append(Edge(node, other) if forward else Edge(other, node))
            elif other not in seen and not satisfies(other):
                seen.add(other)
                waiting.append(other)
    return iter(edges)
