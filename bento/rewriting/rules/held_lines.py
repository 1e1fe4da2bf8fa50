"""The part of `coalesce` for flushes whose distance is not known.

Within a quiet window, a flush only notes its line in a free register. The next one writes that line
back unless it names the same line, and the window's end writes back the last. So a flush is only
ever put off within its window, and never across a wait, a call or a store. Where no register is
free, or the flags are not, each flush stays where it was.
"""

from collections.abc import Iterator

from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.loops import simple_loop
from bento.binary.facts.registers import named_registers
from bento.binary.facts.semantics import NO_REGISTER, Effect, semantics_of
from bento.binary.facts.values import LINE, distance
from bento.binary.facts.waits import lets_flush_pass, without_waits
from bento.binary.facts.windows import BACKWARD, FEW_FLUSHES, FORWARD, Window, spread, window
from bento.rewriting.rules.draft import Draft, Insert, Remark, Replace, Step
from bento.rewriting.rules.ops import HoldLine, Overwrite, ReleaseLine

# Longer runs are unrolled loops over whole lines.
_MAX_MEMBERS = 8
_NOTHING_FREE = "no register or flag is free, so its line cannot be compared with the next flush's"


def hold(draft: Draft) -> Iterator[Step]:
    for members, holding in _groups(draft):
        if len(members) <= _MAX_MEMBERS:
            yield from _hold(draft, members, holding)


def _hold(draft: Draft, members: set[Node], holding: set[Node]) -> Iterator[Step]:
    nodes = _in_order(holding | members)
    entries = [Edge(n, node) for node in nodes for n in node.predecessors if n not in holding]
    exits = [
        Edge(node, after)
        for node in nodes
        for after in node.successors
        if node not in holding or (after not in holding and after not in members)
    ]
    named = {number for node in nodes for number in named_registers(node)}
    free = draft.free_registers().before(*(edge.target for edge in entries))
    register = next((number for number in free if number not in named), None)
    places = [*members, *(edge.target for edge in exits)]
    if register is None or not all(draft.has_room_for(HoldLine(register), n) for n in places):
        yield from (Remark(node, _NOTHING_FREE) for node in _in_order(members))
        return
    for node in _in_order(members):
        reason = "a run-time comparison merges it with flushes of the same line"
        yield Replace(node, HoldLine(register), reason)
    for edge in exits:
        yield Insert(edge, ReleaseLine(register))
    for source, target in entries:
        # The way out of one window may be the way into the next.
        while target not in source.successors:
            (source,) = (n for n in source.successors if target in n.successors and n in draft.ops)
        yield Insert(Edge(source, target), Overwrite(register))


def _in_order(nodes: set[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.number)


def _can_hold_across(node: Node) -> bool:
    if node.effect is Effect.FLUSH or node.targets or not lets_flush_pass(node):
        return False
    return len(set(node.successors)) == len(node.successors)


def _groups(draft: Draft) -> list[tuple[set[Node], set[Node]]]:
    """Flushes that may repeat each other's line, and the nodes after which a line is held."""
    plain = {node for node in draft.flushes() if draft.is_plain_clwb(node) and _is_plain(node)}
    if not plain:
        return []
    is_brief = without_waits(draft.graph, lambda node: node in plain or _can_hold_across(node))
    candidates = set(filter(is_brief, plain))
    members: set[Node] = set()
    holding: set[Node] = set()
    for flush in _in_order(candidates):
        ahead = window(flush, FORWARD, lambda n: n not in plain and is_brief(n), FEW_FLUSHES)
        partners = [n for n in ahead.ends if n in candidates and _may_share(draft, flush, n, ahead)]
        if partners:
            inside = set(ahead.inside)
            members.update([flush], partners)
            holding.update([flush], spread(partners, BACKWARD, inside.__contains__) & inside)
    groups, everything, seen = [], members | holding, set[Node]()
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
    return base >= NO_REGISTER


def _may_share(draft: Draft, first: Node, second: Node, between: Window) -> bool:
    """A guess at whether the comparison pays; soundness does not rest on it."""
    assert first.address is not None and second.address is not None
    if first is second:
        loop = simple_loop(first)
        stride = loop and loop.stride(first.address, draft.values)
        return abs(stride) < LINE if stride else any(map(_counts_in_small_steps, between.inside))
    gap = distance(first.address, second.address)
    if gap is None:
        return True
    return second.number > first.number and abs(gap) < LINE and first.address.alignment < LINE


def _counts_in_small_steps(node: Node) -> bool:
    """The stride of a counter in memory, or of 32 bits, is not followed."""
    step = semantics_of(node.instruction.data).constant_step if node.instruction else None
    return step is not None and abs(step) < LINE
