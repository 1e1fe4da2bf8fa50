"""A write-back starts as early as it can, and its fence waits as late as it can.

A fence that waits for a write-back stalls for as long as memory takes, and the program could work
meanwhile. So a clwb is added just after a line's last store. That is always sound, since a line
may be evicted at any time. The original flush also covers other threads' stores, so it goes only
if it was clwb or clflushopt, and nothing but registers and stores to other lines lies between.

An sfence after a flush sinks to the first thing that can be seen: a visible store, a call, a
return or the next flush. It crosses a return only where the helper is inlined into its caller.
"""

from collections.abc import Iterator

from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.semantics import Effect, semantics_of
from bento.binary.facts.values import LINE, distance, same_line
from bento.binary.facts.waits import is_inert
from bento.binary.facts.windows import FORWARD, NAMED_FENCES, among, is_quiet, spread, window
from bento.binary.flow import SiteKind
from bento.rewriting.rules.draft import TRAILING, Draft, Insert, Replace, Step, kind_of
from bento.rewriting.rules.ops import Clwb, Sfence

# Fewer instructions than this are over before a write-back has left the core.
_WORTH_OVERLAPPING = 8
_LOOK_BACK = 200
_is_work = among(Effect.QUIET, Effect.LOAD)


def write_back_early(draft: Draft) -> Iterator[Step]:
    for flush in draft.flushes():
        found = _last_store(flush) if draft.is_plain_clwb(flush) else None
        if found is None or len(found[1]) < _WORTH_OVERLAPPING:
            continue
        store, between = found
        yield Insert(Edge(store, store.successors[0]), Clwb(store.instruction), "added")
        if kind_of(flush) is not SiteKind.CLFLUSH and all(_is_unrelated(n, flush) for n in between):
            yield Replace(flush, None, "its line is written back just after its last store")


def sink_fences(draft: Draft) -> Iterator[Step]:
    waiting = spread(draft.graph.having(Effect.FLUSH), FORWARD, is_quiet)
    for fence in draft.fences(Effect.SFENCE):
        ahead = window(fence, FORWARD, _is_work)
        inside = {fence, *ahead.inside}
        if fence in waiting and ahead.ends and len(ahead.inside) >= _WORTH_OVERLAPPING:
            # Where other paths join, they would have to run the fence too.
            if all(inside.issuperset(node.predecessors) for node in ahead.inside):
                edges = [
                    Edge(n, end) for end in ahead.ends for n in end.predecessors if n in inside
                ]
                for edge in edges:
                    if edge.target.effect not in NAMED_FENCES or edge.target is fence:
                        yield Insert(edge, Sfence(), TRAILING)
                yield Replace(fence, None, "it sinks to the next thing that is seen", moved=True)


def _last_store(flush: Node) -> tuple[Node, list[Node]] | None:
    """A store to the flush's line, on the only path to it, with the nodes in between."""
    node, between = flush, list[Node]()
    while flush.address and len(node.predecessors) == 1 and len(between) < _LOOK_BACK:
        (node,) = node.predecessors
        if node.effect is Effect.STORE and node.address and node.instruction:
            if same_line(node.address, flush.address, {n.number for n in (flush, *between)}):
                meaning = semantics_of(node.instruction.data)
                return (node, between) if meaning.is_plain_store and not meaning.written else None
        if node.effect in (Effect.UNKNOWN, Effect.FLUSH):
            break
        between.append(node)
    return None


def _is_unrelated(node: Node, flush: Node) -> bool:
    if node.effect is not Effect.STORE or node.loads_shared:
        return is_inert(node)
    gap = distance(flush.address, node.address) if flush.address and node.address else None
    return gap is not None and (gap >= LINE or gap + node.size <= 1 - LINE)
