"""Fences that order nothing new are removed, the program's own as well as added ones.

An sfence goes if only loads and register operations separate it from another fence, or if there is
no flush or non-temporal store on either side of it, up to the neighbouring fences. With one thread
it also goes if flushes lie between it and the next fence. With more, it does if the last store
before it was to the line of those flushes, since a flush waits for that store anyway.

An sfence between two flushes of one quiet window only makes the second wait for the first, which no
one can observe. It goes, and the window gets the leading and trailing fence that it then needs.

The later of two mfences goes if only loads and register operations lie between them, and the
earlier if only register operations do. An mfence never goes because of an sfence.
Fences unrelated to any flush stay.
"""

from collections.abc import Iterator

from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import Effect
from bento.binary.facts.windows import (
    BACKWARD,
    FORWARD,
    NAMED_FENCES,
    QUIET_EFFECTS,
    among,
    fence_edges,
    is_quiet,
    orders_a_timer,
    spread,
    window,
)
from bento.binary.flow import SiteKind
from bento.rewriting.rules.clwb import follows_store_to_its_line, leading_fences
from bento.rewriting.rules.draft import TRAILING, Draft, Insert, Replace, Step
from bento.rewriting.rules.ops import FullFence, LockedNoOp, Sfence

_LOADS = (Effect.QUIET, Effect.LOAD)


def merge_within_windows(draft: Draft) -> Iterator[Step]:
    flushes, passes = draft.flushes(), among(*QUIET_EFFECTS, Effect.SFENCE)
    between = spread(flushes, FORWARD, passes) & spread(flushes, BACKWARD, passes)
    merged = [node for node in draft.fences(Effect.SFENCE) if node in between]
    for node in merged:
        yield Replace(node, None, "the flushes on both sides of it share their fences")
    converted = [node for node in draft.flushes(SiteKind.CLFLUSH) if node in draft.ops]
    # The program's own fence is never traded for a locked instruction, which AMD does not document.
    for edge in fence_edges(merged, FORWARD, is_quiet, _is_named_fence, anchors=converted):
        yield Insert(edge, Sfence(), TRAILING)
    exposed = filter(among(Effect.FLUSH), spread(merged, FORWARD, is_quiet))
    yield from leading_fences(draft, sorted(exposed, key=lambda node: node.number))


def _is_named_fence(node: Node) -> bool:
    return node.effect in NAMED_FENCES or node.opens_with_fence


def drop_repeated_mfences(draft: Draft) -> Iterator[Step]:
    for node in draft.fences(Effect.MFENCE):
        if _meets(node, BACKWARD, _LOADS, (Effect.MFENCE,)) and not orders_a_timer(node):
            yield Replace(node, None, "no store or flush has come since the last mfence")
    for node in draft.fences(Effect.MFENCE):
        if _meets(node, FORWARD, (Effect.QUIET,), (Effect.MFENCE,)) and not orders_a_timer(node):
            yield Replace(node, None, "another mfence follows at once")


def drop_idle_sfences(draft: Draft) -> Iterator[Step]:
    ahead = QUIET_EFFECTS if draft.settings.one_thread else _LOADS
    # Added fences are the latest nodes and go first, so that fewer of the program's are edited.
    for node in reversed(draft.fences(Effect.SFENCE)):
        if _meets(node, BACKWARD, _LOADS):
            yield Replace(node, None, "no store or flush has come since the last fence")
        elif _meets(node, FORWARD, ahead):
            yield Replace(node, None, "another fence follows before anything that it orders")
        elif _meets(node, BACKWARD, (*_LOADS, Effect.STORE)):
            if _meets(node, FORWARD, (*ahead, Effect.STORE)):
                yield Replace(node, None, "it has no flush or non-temporal store to order")
            elif _leads_only_ordered_flushes(node):
                yield Replace(node, None, "the flush after it waits for the last store anyway")
    for node in draft.fences(Effect.MFENCE):
        if draft.ops.get(node) == FullFence() and _meets(node, BACKWARD, (*_LOADS, Effect.STORE)):
            if _leads_only_ordered_flushes(node):
                yield Replace(node, LockedNoOp(), "only the order of later loads is left to keep")


def _leads_only_ordered_flushes(fence: Node) -> bool:
    ahead = window(fence, FORWARD, is_quiet)
    flushes = filter(among(Effect.FLUSH), ahead.inside)
    return (
        fence not in ahead.ends
        and ahead.ends_only_in(among(*NAMED_FENCES))
        and all(follows_store_to_its_line(flush, without=fence) for flush in flushes)
    )


def _meets(
    fence: Node,
    forward: bool,
    crossing: tuple[Effect, ...],
    goals: tuple[Effect, ...] = NAMED_FENCES,
) -> bool:
    """Whether every path from `fence` meets another one, crossing nothing but `crossing`."""
    found = window(fence, forward, lambda node: node is fence or node.effect in crossing)
    return found.ends_only_in(among(*goals))
