"""clflush and clflushopt become clwb, with a fence before and after only where one is needed.

clflush is ordered with every store; clwb only with fences and with older stores to its own line.
So `sfence; clwb; sfence` always does what clflush did, and clwb always does what clflushopt did.

The trailing fence may wait, or be the program's own, as long as every path reaches one within a
quiet window: registers, loads, flushes and private stack slots. Nothing that happens there can be
seen, so no one can act on the flush before it is complete. A loop or a run of flushes therefore
shares one fence.

The leading fence keeps the flush behind older stores, which another thread may have relied on. It
is not needed if no visible store has come since the last fence; or if the last one was to this
line and no non-temporal store is pending, since stores become visible in order; or with one thread.
"""

from collections.abc import Iterator

from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.semantics import Effect
from bento.binary.facts.values import distance, line_of, same_line
from bento.binary.facts.windows import (
    BACKWARD,
    FENCES,
    FEW_FLUSHES,
    FORWARD,
    QUIET_EFFECTS,
    among,
    fence_edges,
    is_quiet,
    spread,
    window,
)
from bento.binary.flow import SiteKind
from bento.rewriting.rules.draft import LEADING, TRAILING, Draft, Insert, Remark, Replace, Step
from bento.rewriting.rules.ops import Clwb, Sfence


def convert(draft: Draft) -> Iterator[Step]:
    strong = draft.flushes(SiteKind.CLFLUSH)
    for node in draft.flushes(SiteKind.CLFLUSH, SiteKind.CLFLUSHOPT):
        yield Replace(node, Clwb(), "clwb keeps the line in the cache")
    for edge in fence_edges(strong, FORWARD, is_quiet, is_trailing_fence):
        yield Insert(edge, Sfence(), TRAILING)
    yield from leading_fences(draft, strong)
    yield from _describe(draft, strong)


def convert_each(draft: Draft) -> Iterator[Step]:
    """The form that is sound whatever is around it."""
    for node in draft.flushes(SiteKind.CLFLUSH):
        for before in list(node.predecessors):
            yield Insert(Edge(before, node), Sfence(), LEADING)
        yield Insert(Edge(node, node.successors[0]), Sfence(), TRAILING)
    for node in draft.flushes(SiteKind.CLFLUSH, SiteKind.CLFLUSHOPT):
        yield Replace(node, Clwb(), "clwb keeps the line in the cache")


def leading_fences(draft: Draft, flushes: list[Node]) -> Iterator[Step]:
    """Keep each of `flushes` behind every older store."""
    if draft.settings.one_thread:
        return
    stored = {line_of(n.address).terms for n in draft.graph.having(Effect.STORE) if n.address}
    candidates = (n for n in flushes if n.address and line_of(n.address).terms in stored)
    ordered = set(filter(follows_store_to_its_line, candidates))
    for group, passes in (
        ([node for node in flushes if node not in ordered], is_quiet),
        ([node for node in flushes if node in ordered], among(*QUIET_EFFECTS, Effect.STORE)),
    ):
        # A fence between two flushes would wait for the first, so it goes before them all.
        for edge in fence_edges(group, BACKWARD, passes, _is_leading_fence, draft.flushes()):
            yield Insert(edge, Sfence(), LEADING)


def _describe(draft: Draft, converted: list[Node]) -> Iterator[Step]:
    """Say where each converted clflush gets its ordering from."""
    added = [n for n, op in draft.ops.items() if op and not n.instruction and n.effect in FENCES]
    led, trailed = spread(added, FORWARD, is_quiet), spread(added, BACKWARD, is_quiet)
    for node in converted:
        yield Remark(
            node,
            {
                (True, True): "its window gets a leading and a trailing fence",
                (True, False): "its window gets a leading fence, and ends in the program's own",
                (False, True): "its window gets a trailing fence, and needs no new leading one",
                (False, False): "it needs no new fence",
            }[node in led, node in trailed],
        )


def is_trailing_fence(node: Node) -> bool:
    return node.effect in FENCES or node.opens_with_fence


def _is_leading_fence(node: Node) -> bool:
    return node.effect in FENCES or node.closes_with_fence


def follows_store_to_its_line(flush: Node, without: Node | None = None) -> bool:
    """Whether the last visible store on every path is to its line, if the fence `without` went."""
    before = window(flush, BACKWARD, lambda node: node is without or is_quiet(node), FEW_FLUSHES)
    between = {node.number for node in (flush, *before.inside)}

    def orders(store: Node) -> bool:
        if store.effect is not Effect.STORE or store.address is None or flush.address is None:
            return _is_leading_fence(store)
        gap = distance(store.address, flush.address)
        written = store.address.plus(gap) if gap and 0 < gap < store.size else store.address
        return same_line(written, flush.address, between)

    return before.ends_only_in(orders)
