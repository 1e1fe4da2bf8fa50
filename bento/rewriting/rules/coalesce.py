"""Flushes of one cache line, in one quiet window with no fence, become a single clwb.

The earlier of two goes if the later follows on every path: it writes back all that the earlier
would have, before the same fence. A clwb of the original may also cross ordinary stores, since
nothing ordered it before them. The later goes only if no load, store or fence lies between.

Where two flushes are a known, short distance apart, but the line is not proved, the earlier one's
address is tested at run time. A loop that flushes every few bytes is treated alike: each round
leaves its line to the next unless that starts a new one, and the last round always writes back.
Other flushes that may share a line are compared through r11: see held_lines.py.
No line is ever skipped because it was flushed before: a store may have come since.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from bento.binary.facts.graph import Node
from bento.binary.facts.loops import simple_loop
from bento.binary.facts.semantics import CALLEE_SAVED, RBP, RSP, Effect, Memory, semantics_of
from bento.binary.facts.values import LINE, Value, distance, line_of, same_line
from bento.binary.facts.windows import BACKWARD, FEW_FLUSHES, FORWARD, is_quiet, window
from bento.binary.flow import SiteKind
from bento.rewriting.rules.draft import Draft, Insert, Remark, Replace, Step, kind_of
from bento.rewriting.rules.ops import Clwb, ClwbUnlessCovered

_MAX_GAP = LINE // 2
_NO_FLAGS = "the flags are live, so its line cannot be tested against the next flush's"


def drop_proved(draft: Draft) -> Iterator[Step]:
    lines = {n: line_of(n.address) for n in draft.flushes() if n.address and draft.is_weak_flush(n)}
    flushes_of = Counter(lines.values())
    for node in (node for node, line in lines.items() if flushes_of[line] > 1):
        if _twins(draft, node, FORWARD, same_line):
            yield Replace(node, None, "a later flush of the same line covers it")
        elif _twins(draft, node, BACKWARD, same_line):
            yield Replace(node, None, "the same line was flushed just before")


def guard_unproved(draft: Draft) -> Iterator[Step]:
    flushes = [node for node in draft.flushes() if node.address and draft.is_plain_clwb(node)]
    near = Counter((n.address.terms, n.address.offset // LINE) for n in flushes if n.address)
    for node in flushes:
        assert node.address is not None
        terms, line = node.address.terms, node.address.offset // LINE
        if steps := list(_guard_in_loop(draft, node)):
            yield from steps
        elif sum(near[terms, line + step] for step in (-1, 0, 1)) > 1:
            yield from _guard_against_neighbour(draft, node)


def _guard_against_neighbour(draft: Draft, flush: Node) -> Iterator[Step]:
    address = flush.address
    assert address is not None and flush.instruction is not None

    def is_near(first: Value, second: Value, between: set[int]) -> bool:
        gap = distance(first, second)
        return gap is not None and 0 < abs(gap) <= _MAX_GAP and first.sources.isdisjoint(between)

    twins = _twins(draft, flush, FORWARD, is_near)
    gaps = {twin.address.offset - address.offset for twin in twins if twin.address}
    if not gaps or min(gaps) < 0 < max(gaps) or address.alignment == LINE:
        return
    guard = _guard(draft, flush, max(gaps, key=abs), 0)
    if guard is not None and draft.liveness.are_flags_dead_before(flush):
        yield Replace(flush, guard, "a run-time test leaves its line to the next flush")
    elif guard is not None:
        yield Remark(flush, _NO_FLAGS)


def _guard_in_loop(draft: Draft, flush: Node) -> Iterator[Step]:
    """The flush moves down past the loop's test, where it is known whether another round comes."""
    loop, address = simple_loop(flush), flush.address
    assert address is not None
    if loop is None or not all(map(_crossable_by(flush), loop.nodes)):
        return
    stride, branch = loop.stride(address, draft.values), loop.again.source
    moved_by = distance(
        address, draft.values.address(flush, _operand(flush), draft.values.after(branch))
    )
    if not stride or abs(stride) > _MAX_GAP or moved_by is None or abs(moved_by) > LINE:
        return
    guard = _guard(draft, flush, stride, -moved_by)
    if guard is None or not draft.liveness.are_flags_dead_before(loop.again.target):
        yield Remark(flush, _NO_FLAGS)
        return
    yield Insert(loop.again, guard)
    yield Insert(loop.out, Clwb(flush.instruction, -moved_by))
    yield Replace(flush, None, "a run-time test merges the rounds that flush one line", moved=True)


def _guard(draft: Draft, flush: Node, gap: int, offset: int) -> ClwbUnlessCovered | None:
    """For a flush of the operand plus `offset`, which one `gap` further on may cover."""
    assert flush.instruction is not None
    base, index, scale, _ = _operand(flush)
    usable = [base] if base == index or index < 0 or scale > 1 else [index, base]
    # An unwinder needs rsp and rbp, and a landing pad may need any register that calls keep.
    reserved = CALLEE_SAVED if draft.graph.function.landing_pads else (RSP, RBP)
    usable = [n for n in usable if n not in reserved and (scale == 1 or index not in reserved)]
    if base < 0 or base == index or not usable:
        return None
    step = 1 << (abs(gap) - 1).bit_length()
    probe = offset + step if gap > 0 else offset
    return ClwbUnlessCovered(flush.instruction, offset, probe, step, usable[0])


def _operand(flush: Node) -> Memory:
    assert flush.instruction is not None
    return semantics_of(flush.instruction.data).accesses[0].place


def _crossable_by(flush: Node) -> Callable[[Node], bool]:
    was_weak = kind_of(flush) is not SiteKind.CLFLUSH
    return lambda node: is_quiet(node) or (was_weak and node.effect is Effect.STORE)


def _twins(
    draft: Draft, flush: Node, forward: bool, matches: Callable[[Value, Value, set[int]], bool]
) -> list[Node]:
    """The flushes that match, if every path meets one in time."""
    address, crosses = flush.address, _crossable_by(flush)
    assert address is not None

    def is_twin(node: Node, between: set[int]) -> bool:
        if node is flush or node.address is None or not draft.is_weak_flush(node):
            return False
        return matches(address, node.address, between)

    def passes(node: Node) -> bool:
        if node.effect is not Effect.FLUSH:
            return crosses(node) if forward else node.effect is Effect.QUIET
        return node is not flush and not is_twin(node, set())

    found = window(flush, forward, passes, FEW_FLUSHES)
    between = {node.number for node in (*found.inside, *(found.ends if forward else [flush]))}
    return found.ends if found.ends_only_in(lambda node: is_twin(node, between)) else []
