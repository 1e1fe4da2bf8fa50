"""Flushes of one cache line, in one quiet window with no fence, become a single clwb.

The earlier of two goes if the later follows on every path: it writes back all that the earlier
would have, before the same fence. No wait, call or visible store may lie between, since the power
may fail during a wait, and a signal handler may act on a store. The later goes only if no load,
store, fence or read of the clock lies between.

Where two flushes are a known, short distance apart, but the line is not proved, the earlier one's
address is tested at run time. A loop that flushes every few bytes is treated alike: each round
leaves its line to the next unless that starts a new one, and the last round always writes back.
Other flushes that may share a line are compared in a free register: see held_lines.py.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from bento.binary.facts.graph import Node
from bento.binary.facts.loops import SimpleLoop, simple_loop
from bento.binary.facts.semantics import CALLEE_SAVED, RBP, RSP, Effect, Memory, semantics_of
from bento.binary.facts.values import LINE, Value, distance, line_of, same_line
from bento.binary.facts.waits import is_inert, lets_flush_pass, without_waits
from bento.binary.facts.windows import BACKWARD, FEW_FLUSHES, FORWARD, Test, window
from bento.rewriting.rules.draft import Draft, Insert, Peel, Remark, Replace, Step
from bento.rewriting.rules.ops import Clwb, ClwbUnlessCovered

_MAX_GAP = LINE // 2
_NO_FLAGS = "the flags are live, so its line cannot be tested against the next flush's"


def drop_proved(draft: Draft) -> Iterator[Step]:
    lines = {n: line_of(n.address) for n in draft.flushes() if n.address and draft.is_weak_flush(n)}
    flushes_of = Counter(lines.values())
    repeated = [node for node, line in lines.items() if flushes_of[line] > 1]
    is_brief = without_waits(draft.graph, lets_flush_pass) if repeated else lets_flush_pass
    for node in repeated:
        if _twins(node, FORWARD, is_brief, draft.is_weak_flush, same_line):
            yield Replace(node, None, "a later flush of the same line covers it")
        elif _twins(node, BACKWARD, is_inert, draft.is_weak_flush, same_line):
            yield Replace(node, None, "the same line was flushed just before")


def guard_unproved(draft: Draft) -> Iterator[Step]:
    flushes = [node for node in draft.flushes() if node.address and draft.is_plain_clwb(node)]
    near = Counter((n.address.terms, n.address.offset // LINE) for n in flushes if n.address)
    is_brief = without_waits(draft.graph, lets_flush_pass) if len(flushes) > 1 else lets_flush_pass
    for node in flushes:
        assert node.address is not None
        terms, line = node.address.terms, node.address.offset // LINE
        if steps := list(_guard_in_loop(draft, node)):
            yield from steps
        elif sum(near[terms, line + step] for step in (-1, 0, 1)) > 1:
            yield from _guard_against_neighbour(draft, node, is_brief)


def _guard_against_neighbour(draft: Draft, flush: Node, is_brief: Test) -> Iterator[Step]:
    address = flush.address
    assert address is not None
    # A flush that is guarded already could hand the line back, round and round.
    twins = _twins(flush, FORWARD, is_brief, draft.is_plain_clwb, _are_near)
    gaps = {twin.address.offset - address.offset for twin in twins if twin.address}
    if not gaps or min(gaps) < 0 < max(gaps) or address.alignment == LINE:
        return
    guard = _guard(draft, flush, max(gaps, key=abs), 0)
    if guard is not None and draft.has_room_for(guard, flush):
        yield Replace(flush, guard, "a run-time test leaves its line to the next flush")
    elif guard is not None:
        yield Remark(flush, _NO_FLAGS)


def _are_near(first: Value, second: Value, between: Collection[int]) -> bool:
    gap = distance(first, second)
    return gap is not None and 0 < abs(gap) <= _MAX_GAP and first.sources.isdisjoint(between)


def _guard_in_loop(draft: Draft, flush: Node) -> Iterator[Step]:
    """The flush moves down past the loop's test, where it is known whether another round comes.
    It waits for at most the rounds that stay in its line, whatever ends the loop."""
    loop, address = simple_loop(flush), flush.address
    assert address is not None
    if loop is None or not all(map(lets_flush_pass, loop.nodes)):
        return
    # In an unrolled loop, the flushes hand their lines on to the last, and only that one moves.
    others = [n for n in loop.nodes if n is not flush and n.effect is Effect.FLUSH]
    if len(others) > FEW_FLUSHES or any(
        n.address and draft.is_plain_clwb(n) and _are_near(address, n.address, ()) for n in others
    ):
        return
    stride = loop.stride(address, draft.values)
    if not stride or abs(stride) > _MAX_GAP:
        return
    moved_by = _movement_up_to_the_test(draft, flush, loop)
    if moved_by is None or abs(moved_by) > LINE:
        return
    guard = _guard(draft, flush, stride, -moved_by)
    if guard is None or not draft.has_room_for(guard, loop.again.target):
        yield Remark(flush, _NO_FLAGS)
        return
    # Where the test comes first, no flush has come before its first run. That run gets a copy.
    if flush not in loop.up_to_the_test:
        if any(n in draft.ops or n.effect is Effect.FLUSH or n.callee for n in loop.up_to_the_test):
            return
        yield Peel(loop.up_to_the_test, loop.entries)
    yield Insert(loop.again, guard)
    yield Insert(loop.out, Clwb(flush.instruction, -moved_by))
    yield Replace(flush, None, "a run-time test merges the rounds that flush one line", moved=True)


def _movement_up_to_the_test(draft: Draft, flush: Node, loop: SimpleLoop) -> int | None:
    """What is added to a flush's operand between the flush and the loop's next test."""
    values, code = draft.values, [node for node in loop.nodes if node.instruction]
    start, at_flush, at_test, end = (
        values.address(flush, _operand(flush), registers)
        for registers in (
            values.before(code[0]),
            values.before(flush),
            values.after(loop.again.source),
            values.after(code[-1]),
        )
    )
    if flush in loop.up_to_the_test:
        return distance(at_flush, at_test)
    this_round, next_round = distance(at_flush, end), distance(start, at_test)
    return None if this_round is None or next_round is None else this_round + next_round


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


def _twins(
    flush: Node,
    forward: bool,
    crosses: Test,
    can_cover: Test,
    matches: Callable[[Value, Value, Collection[int]], bool],
) -> list[Node]:
    """The flushes that match, if every path meets one in time."""
    address = flush.address
    assert address is not None

    def is_twin(node: Node, between: Collection[int] = ()) -> bool:
        if node is flush or node.address is None or not can_cover(node):
            return False
        return matches(address, node.address, between)

    def passes(node: Node) -> bool:
        return node is not flush and crosses(node) and not is_twin(node)

    found = window(flush, forward, passes, FEW_FLUSHES)
    between = {node.number for node in (*found.inside, *(found.ends if forward else [flush]))}
    return found.ends if found.ends_only_in(lambda node: is_twin(node, between)) else []
