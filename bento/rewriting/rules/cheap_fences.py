"""An mfence that serves persistence becomes sfence, alone or with a locked no-op.

An mfence does two jobs. It completes flushes, as sfence does, and it keeps later loads behind
earlier stores. The second job is idle if no shared, mutable load comes before the next full fence,
or with one thread. Where it is needed, a locked no-op on the top of the stack does it more cheaply.
That changes no byte, but it does change the flags, so the mfence stays where they are live.

That job concerns stores, not flushes, so it can be done at any point after the last visible store.
It is moved ahead of the window's flushes, and later loads no longer wait for the write-back.
No one can observe that: the thread's next visible store still waits behind the sfence.

An mfence unrelated to any flush stays. So does one that may be there to order a timer read or a
call for the time, unless one thread is assumed. Where the timer only paces a delay loop beside a
flush, the mfence takes the cheaper form, with an lfence that keeps the read behind it.
"""

from collections.abc import Iterator
from functools import partial

from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import Effect
from bento.binary.facts.windows import (
    BACKWARD,
    FORWARD,
    FULL_FENCES,
    NAMED_FENCES,
    QUIET_EFFECTS,
    among,
    fence_edges,
    leads_to_a_delay,
    orders_a_timer,
    spread,
    window,
)
from bento.rewriting.rules import fences_for_flushes
from bento.rewriting.rules.draft import BARRIER, Draft, Insert, Remark, Replace, Step
from bento.rewriting.rules.ops import FullFence, Mfence, Sfence, TimerFence
from bento.support.assumptions import FENCES_FOR_FLUSHES

LOCKED_NO_OP = "sfence and a locked no-op order as much, sooner"
HOISTED = "a full fence ahead of its flushes orders the later loads"


def weaken(draft: Draft) -> Iterator[Step]:
    if draft.settings.one_thread:
        for node in draft.fences(Effect.MFENCE):
            yield Replace(node, Sfence(), "one thread has no use for a full fence")
        return
    if FENCES_FOR_FLUSHES in draft.settings.assumptions:
        yield from fences_for_flushes.weaken(draft, partial(_ends_a_measurement, draft))
    yield from _hoist_above_flushes(draft)
    for node in draft.fences(Effect.MFENCE):
        if not _is_timed(draft, node) and _no_shared_load_follows(node):
            yield Replace(node, Sfence(), "no shared load comes before the next full fence")
    for node in draft.fences(Effect.MFENCE):
        op = TimerFence() if orders_a_timer(node) else FullFence()
        if _ends_a_measurement(draft, node):
            yield Remark(node, "it may be there to order a timer read")
        elif node.stack is None:
            yield Remark(node, "rsp may not point to a stack here, so a locked no-op has no place")
        elif not draft.has_room_for(op, node):
            yield Remark(node, "the flags are live here, and a locked no-op would change them")
        elif not draft.settings.cpu.locked_no_op_beats_mfence:
            yield Remark(node, "a locked no-op is no faster on this CPU")
        else:
            yield Replace(node, op, LOCKED_NO_OP)


def _is_timed(draft: Draft, fence: Node) -> bool:
    return orders_a_timer(fence) or draft.facts.clocks.is_read_after(fence)


def _ends_a_measurement(draft: Draft, fence: Node) -> bool:
    if draft.facts.clocks.is_read_after(fence):
        return True
    return orders_a_timer(fence) and not leads_to_a_delay(fence)


def _hoist_above_flushes(draft: Draft) -> Iterator[Step]:
    flushes = draft.flushes()
    after_flush = spread(flushes, FORWARD, among(*QUIET_EFFECTS, *NAMED_FENCES))
    hoisted = [
        n for n in draft.fences(Effect.MFENCE) if n in after_flush and not _is_timed(draft, n)
    ]
    for node in hoisted:
        yield Replace(node, Sfence(), HOISTED)
    passes = among(*QUIET_EFFECTS, Effect.SFENCE)
    for edge in fence_edges(hoisted, BACKWARD, passes, among(*FULL_FENCES), anchors=flushes):
        yield Insert(edge, Mfence(), BARRIER)


def _no_shared_load_follows(fence: Node) -> bool:
    def passes(node: Node) -> bool:
        return node is fence or not (node.loads_shared or node.effect in FULL_FENCES)

    return window(fence, FORWARD, passes).ends_only_in(among(*FULL_FENCES))
