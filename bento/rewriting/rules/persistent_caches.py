"""With persistent caches a visible store is durable, so flushes go, and so does what served them.

It needs `--assume persistent-caches`: eADR, CXL's global persistent flush, or a save window. The
output keeps the safe code too, and runs that if the kernel does not agree.

Non-temporal stores still need their fence, on either side, and an mfence still orders loads. So a
flush is first given the fences that make clwb as strong as it was. Then it goes, and the fences
that order nothing go after it. A call to libpmem's pmem_flush goes; pmem_persist and pmem_drain
become sfence. A loop that has nothing left to do skips to its last round, which leaves every
register as the whole loop would have.

A non-temporal store no longer saves a flush, and its fence still waits for the memory. So it
becomes an ordinary store, which is ordered at least as strongly. A loop with no call keeps
streaming, since a long copy gains from bypassing the cache.

While pmem_deep_*, pmem2_deep_flush or pmem_msync runs, the whole file runs its safe code.
"""

from collections.abc import Iterator

from bento.binary.elf.library_names import deep_flush_names
from bento.binary.facts.calls import PMEM_CALLS
from bento.binary.facts.graph import Node
from bento.binary.facts.idle_loops import counting
from bento.binary.facts.loops import SimpleLoop, simple_loop
from bento.binary.facts.semantics import Effect
from bento.binary.facts.windows import FORWARD, window
from bento.binary.flow import Function, Program
from bento.binary.isa import CACHED_FORMS
from bento.rewriting.rules.draft import Draft, Insert, Replace, Step
from bento.rewriting.rules.ops import CachedStore, Sfence, SkipToLastRound


def deep_flushes(program: Program) -> list[Function]:
    """The file's own functions that must reach the medium, whatever the caches promise."""
    starts = sorted(deep_flush_names(program.layout.symbols))
    return list(filter(None, map(program.function_at, starts)))


def drop_flushes(draft: Draft) -> Iterator[Step]:
    for node in draft.flushes():
        if draft.is_weak_flush(node):
            yield Replace(node, None, "the caches are persistent")
        else:
            yield Replace(node, Sfence(), "the caches are persistent; the fence keeps its order")
    for node in draft.library_calls(PMEM_CALLS):
        op = None if node.contract == "pmem_flush" else Sfence()
        yield Replace(node, op, "the caches are persistent")


def cache_short_streams(draft: Draft) -> Iterator[Step]:
    # Beside a flush that may be there to invalidate, a store may have to bypass the cache too.
    if draft.left_alone:
        return
    for node in draft.graph.having(Effect.WEAK_STORE):
        if node.instruction and node.instruction.decoded.code in CACHED_FORMS:
            ahead = window(node, FORWARD, lambda each: each.effect is not Effect.UNKNOWN)
            if ahead.ends and node not in ahead.inside and not draft.skip_reason(node):
                yield Replace(node, CachedStore(), "the caches are persistent")


def skip_idle_loops(draft: Draft) -> Iterator[Step]:
    seen: set[Node] = set()
    for node in [node for node, op in draft.ops.items() if op is None]:
        loop = None if node in seen else simple_loop(node)
        seen.update(loop.nodes if loop else ())
        if loop and (op := _skip(draft, loop)) and draft.has_room_for(op, loop.nodes[0]):
            for edge in loop.entries:
                yield Insert(edge, op, role="skip")


def _skip(draft: Draft, loop: SimpleLoop) -> SkipToLastRound | None:
    if any(node.effect is not Effect.QUIET or node.contract for node in loop.nodes):
        return None
    code = [node.instruction for node in loop.nodes if node.instruction and node not in draft.ops]
    found = counting(loop, code, draft.values)
    return found and SkipToLastRound(found.counter, found.comparison, found.stride, found.is_signed)
