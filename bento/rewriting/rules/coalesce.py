"""Flushes of one cache line, in one quiet window with no fence, become a single clwb.

The earlier of two goes if the later follows on every path: it writes back all that the earlier
would have, before the same fence. The later goes only if no load, store or fence lies between.

Where the line is not proved, it is compared at run time. The earlier flush only notes its address
in an unused stack slot. The next flush writes that line back unless it is its own, and so does
every way out of the window. Putting a clwb off within a quiet window loses nothing, and the guard
never skips a line because it was flushed before: a store may have come since.
"""

from collections import Counter
from collections.abc import Iterator

from iced_x86 import Code

from bento.binary.facts.graph import Edge, Graph, Node
from bento.binary.facts.semantics import THREAD, UNKNOWN_BASE, Effect, semantics_of
from bento.binary.facts.values import LINE, distance, line_of, same_line
from bento.binary.facts.windows import (
    BACKWARD,
    FEW_FLUSHES,
    FORWARD,
    Window,
    is_quiet,
    spread,
    window,
)
from bento.binary.flow import Flow
from bento.rewriting.rules.draft import Draft, Insert, Remark, Replace, Step
from bento.rewriting.rules.ops import RED_ZONE, CoalescedFlush, HoldNothing, ReleaseLine


def drop_proved(draft: Draft) -> Iterator[Step]:
    lines = {n: line_of(n.address) for n in draft.flushes() if n.address and draft.is_weak_flush(n)}
    flushes_of = Counter(lines.values())
    for node in (node for node, line in lines.items() if flushes_of[line] > 1):
        if _meets_its_line(draft, node, FORWARD):
            yield Replace(node, None, "a later flush of the same line covers it")
        elif _meets_its_line(draft, node, BACKWARD):
            yield Replace(node, None, "the same line was flushed just before")


def _meets_its_line(draft: Draft, flush: Node, forward: bool) -> bool:
    address = flush.address
    assert address is not None

    def is_twin(node: Node, between: set[int]) -> bool:
        if node is flush or node.address is None or not draft.is_weak_flush(node):
            return False
        return same_line(address, node.address, between)

    def passes(node: Node) -> bool:
        if node.effect is not Effect.FLUSH:
            return is_quiet(node) if forward else node.effect is Effect.QUIET
        return node is not flush and not is_twin(node, set())

    found = window(flush, forward, passes, FEW_FLUSHES)
    between = {node.number for node in (*found.inside, *(found.ends if forward else [flush]))}
    return found.ends_only_in(lambda node: is_twin(node, between))


def guard_unproved(draft: Draft) -> Iterator[Step]:
    groups = _groups(draft)
    has_room = bool(groups) and _red_zone_is_accounted_for(draft.graph)
    for members, holding in groups:
        entries = [
            Edge(before, node)
            for node in _in_order(holding | members)
            if node not in members or not holding.isdisjoint(node.predecessors)
            for before in node.predecessors
            if before not in holding
        ]
        exits = [
            Edge(node, after)
            for node in _in_order(holding)
            for after in node.successors
            if after not in holding and after not in members
        ]
        slots = _Slots(draft.graph, holding | members | {edge.target for edge in exits})
        if slots.held is None or not has_room:
            for node in members:
                yield Remark(node, "there is no safe place to compare its line with the next")
            continue
        draft.holding |= holding
        for node in _in_order(members):
            op = CoalescedFlush(
                slots.held_from(node),
                slots.spills_from(node),
                compares=not holding.isdisjoint(node.predecessors),
                holds=node in holding,
            )
            yield Replace(node, op, "a run-time comparison merges it with flushes of the same line")
        for edge in entries:
            yield Insert(edge, HoldNothing(slots.held_from(edge.target)))
        for edge in exits:
            spill = slots.spills_from(edge.target)[0]
            yield Insert(edge, ReleaseLine(slots.held_from(edge.target), spill))


def _in_order(nodes: set[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.number)


def _can_hold_across(node: Node) -> bool:
    return node.effect in (Effect.QUIET, Effect.LOAD) and not node.has_fixed_exits


def _groups(draft: Draft) -> list[tuple[set[Node], set[Node]]]:
    """Flushes that may repeat each other's line, and the nodes after which a line is held."""
    candidates = {node for node in draft.flushes() if draft.is_weak_flush(node) and _is_plain(node)}
    members: set[Node] = set()
    holding: set[Node] = set()
    for flush in _in_order(candidates):
        ahead = window(flush, FORWARD, _can_hold_across)
        partners = [n for n in ahead.ends if n in candidates and _may_share_a_line(flush, n, ahead)]
        if partners:
            inside = set(ahead.inside)
            members.update([flush], partners)
            holding.update([flush], spread(partners, BACKWARD, inside.__contains__) & inside)
    groups, everything = [], members | holding
    seen: set[Node] = set()
    for flush in _in_order(members):
        if flush not in seen:
            group, waiting = {flush}, [flush]
            while waiting:
                node = waiting.pop()
                linked = [n for n in node.predecessors if n in holding]
                linked += [n for n in node.successors if n in everything and node in holding]
                waiting += set(linked) - group
                group.update(linked)
            seen |= group
            groups.append((group & members, group & holding))
    return groups


def _is_plain(flush: Node) -> bool:
    assert flush.instruction is not None
    base = semantics_of(flush.instruction.data).accesses[0].place.base
    return base not in (THREAD, UNKNOWN_BASE) and not flush.has_fixed_exits


def _counts_an_int(node: Node) -> bool:
    """The stride of a 32-bit index is not followed, and unoptimised loops are full of them."""
    decoded = node.instruction.decoded if node.instruction else None
    return bool(decoded and decoded.code == Code.ADD_RM32_IMM8 and decoded.immediate(1) < LINE)


def _may_share_a_line(first: Node, second: Node, between: Window) -> bool:
    """A guess at whether the guard pays; soundness does not rest on it."""
    assert first.address is not None and second.address is not None
    if first is second:
        stride = first.address.stride
        return abs(stride) < LINE if stride else any(map(_counts_an_int, between.inside))
    gap = distance(first.address, second.address)
    if gap is None:
        return True
    if second.number < first.number:
        gap += first.address.stride or 0
    return abs(gap) < LINE and (first.address.alignment < LINE or second.number < first.number)


class _Slots:
    """Stack slots that nothing else uses, and that the red zone keeps from signal handlers."""

    def __init__(self, graph: Graph, nodes: set[Node]) -> None:
        self.held: int | None = None
        self._graph = graph
        stacks = [node.stack for node in nodes] + [node.frame_floor for node in nodes]
        bases = {stack.base if stack else None for stack in stacks}
        base = bases.pop()
        if bases or base is None:
            return
        self._base = base.number
        self._ceiling = min(node.frame_floor.offset for node in nodes if node.frame_floor)
        free = self._free_below(max(stack.offset for stack in stacks if stack))
        if free:
            self.held = free[-1]
            if any(len(self._spills(node)) < 2 for node in nodes):
                self.held = None

    def held_from(self, node: Node) -> int:
        assert self.held is not None and node.stack is not None
        return self.held - node.stack.offset

    def spills_from(self, node: Node) -> tuple[int, int]:
        first, second = self._spills(node)[:2]
        return first, second

    def _spills(self, node: Node) -> list[int]:
        assert node.stack is not None
        top = node.stack.offset
        return [offset - top for offset in self._free_below(top) if offset != self.held]

    def _free_below(self, top: int) -> list[int]:
        offsets = range((top - RED_ZONE + 7) // 8 * 8, self._ceiling - 7, 8)
        return [offset for offset in offsets if (self._base, offset) not in self._graph.stack_bytes]


def _red_zone_is_accounted_for(graph: Graph) -> bool:
    """Compilers keep nothing there in a function with calls; a leaf must show every use."""
    if any(i.flow is Flow.CALL for i in graph.function.instructions.values()):
        return not graph.points_below_stack
    bases = {node.stack.terms if node.stack else None for node in graph.nodes if node.instruction}
    is_one_frame = len(bases) == 1
    return is_one_frame and graph.is_balanced and not graph.has_escapes
