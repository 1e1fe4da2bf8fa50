"""A memcpy, memmove or memset whose range is then flushed streams its whole lines past the cache.

It needs `--assume unordered-copies`: these functions are the C library's, nothing relies on the
order of their stores, and no other thread writes a range between its copy and its flush.

Non-temporal stores need no flush, only a fence. One comes before them, so they stay behind older
stores, and every path reaches another within a quiet window, so no later store passes them.

The copy notes which lines it streamed, in two registers that the call was free to change. The
flushes of its window skip exactly those lines, by a test at run time, so partly covered lines and
any others are flushed as before. A copy that is short, badly aligned or overlapping makes the
original call and streams nothing.
"""

from collections.abc import Iterator

from bento.binary.facts.calls import COPY_CALLS, PMEM_FLUSHES
from bento.binary.facts.graph import Node
from bento.binary.facts.provenance import are_related, may_lie_behind
from bento.binary.facts.registers import named_registers
from bento.binary.facts.semantics import (
    NO_REGISTER,
    R8,
    R9,
    R10,
    R11,
    RCX,
    RDI,
    RDX,
    RSI,
    THREAD,
    UNKNOWN_BASE,
    Effect,
    semantics_of,
)
from bento.binary.facts.windows import (
    BACKWARD,
    FORWARD,
    NAMED_FENCES,
    QUIET_EFFECTS,
    among,
    fence_edges,
    is_quiet,
    spread,
    window,
)
from bento.rewriting.rules.draft import TRAILING, Draft, Insert, Remark, Replace, Step
from bento.rewriting.rules.ops import (
    ClwbUnlessStreamed,
    Op,
    PersistUnstreamed,
    Sfence,
    StreamingCopy,
)

_CHANGED_BY_A_CALL = (R9, R8, RCX, RSI, RDX, RDI)
_MAX_SHORT = 256
_SOON = 200  # instructions
_crosses = among(*QUIET_EFFECTS, *NAMED_FENCES)


def stream(draft: Draft) -> Iterator[Step]:
    for copy in draft.library_calls(COPY_CALLS):
        if copy.successors:
            yield from _stream(draft, copy)


def _stream(draft: Draft, copy: Node) -> Iterator[Step]:
    assert copy.contract is not None and copy.instruction is not None
    arguments, ahead = draft.values.before(copy), window(copy, FORWARD, _crosses)
    persists = [node for node in ahead.ends if node in draft.library_calls(PMEM_FLUSHES)]
    flushes = [node for node in ahead.inside if node.address and draft.is_plain_clwb(node)]
    addresses = [n.address for n in flushes if n.address]
    addresses += (draft.values.before(node)[RDI] for node in persists)
    if not any(are_related(arguments[RDI], a, draft.graph, draft.values) for a in addresses):
        return
    size = arguments[RDX]
    between = {n for n in spread(flushes + persists, BACKWARD, _crosses) if n in ahead.inside}
    between.update(flushes)
    used = {number for node in between for number in named_registers(node)}
    guards = {node: _guard(draft, node, used) for node in flushes}
    ways_in = {n for node in (*between, *persists) for n in node.predecessors} - between
    if _is_read_back(draft, copy):
        yield Remark(copy, "its data is read back at once, so it should stay in the cache")
    elif not size.terms and size.offset < _MAX_SHORT:
        yield Remark(copy, "it is too short for streaming to pay")
    elif ways_in != {copy}:
        yield Remark(copy, "other paths share the code that flushes its range")
    elif used & {R10, R11} or None in guards.values():
        yield Remark(copy, "no register or flag is free to tell its flushes what was streamed")
    else:
        routine = "stream_set" if "memset" in copy.contract else "stream_copy"
        op = StreamingCopy(routine, checks_size=copy.contract.endswith("_chk"))
        yield Replace(copy, op, "its range is flushed, so its whole lines are streamed")
        for node, guard in guards.items():
            yield Replace(node, guard, "it skips the lines that the copy before it streamed")
        for node in persists:
            yield Replace(node, PersistUnstreamed(), "it skips the lines that were streamed")
        fenced = {*persists, *draft.graph.having(*NAMED_FENCES)}
        for edge in fence_edges([copy], FORWARD, is_quiet, fenced.__contains__):
            yield Insert(edge, Sfence(), TRAILING)


def _is_read_back(draft: Draft, copy: Node) -> bool:
    """A guess: a load from the destination follows soon, or a call that is given it."""
    start, seen, waiting = draft.values.before(copy)[RDI], {copy}, list(copy.successors)
    for node in waiting:
        if node in seen or len(seen) > _SOON:
            continue
        seen.add(node)
        if node.effect is Effect.LOAD and node.instruction:
            for access in semantics_of(node.instruction.data).accesses:
                address = draft.values.address(node, access.place, draft.values.before(node))
                if may_lie_behind(address, start, draft.graph, draft.values):
                    return True
        elif node.is_call and not node.contract and not node.callee and node.instruction:
            if start.terms and any(draft.values.before(node)[n] == start for n in (RDI, RSI)):
                return True
        waiting += node.successors
    return False


def _guard(draft: Draft, flush: Node, used: set[int]) -> Op | None:
    assert flush.instruction is not None and flush.effect is Effect.FLUSH
    base, index, _, displacement = semantics_of(flush.instruction.data).accesses[0].place
    if base in (THREAD, UNKNOWN_BASE) or not draft.has_room_for(ClwbUnlessStreamed(None), flush):
        return None
    if base >= 0 and (index, displacement) == (NO_REGISTER, 0):
        return ClwbUnlessStreamed(None)
    scratch = next((number for number in _CHANGED_BY_A_CALL if number not in used), None)
    return None if scratch is None else ClwbUnlessStreamed(scratch)
