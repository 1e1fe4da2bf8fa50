"""The part of `coalesce` for flushes whose distance is not known.

Within a quiet window, a flush only notes its line in r11. The next one writes that line back
unless it names the same line, and the window's end writes back the last. So a flush is only ever
put off, within its window, or left to a later one of its line. It needs r11 and the flags free.
"""

from collections.abc import Iterator

from iced_x86 import Mnemonic, Register

from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.loops import simple_loop
from bento.binary.facts.semantics import NO_REGISTER, Effect, semantics_of
from bento.binary.facts.values import LINE, distance
from bento.binary.facts.windows import BACKWARD, FORWARD, Window, spread, window
from bento.binary.flow.instructions import IMMEDIATES, INFO, full_register
from bento.rewriting.rules.draft import Draft, Insert, Remark, Replace, Step
from bento.rewriting.rules.ops import HoldLine, HoldNothing, ReleaseLine

# Longer runs are unrolled loops over whole lines.
_MAX_MEMBERS = 8


def hold(draft: Draft) -> Iterator[Step]:
    for members, holding in _groups(draft):
        entries = [
            Edge(before, node)
            for node in _in_order(holding | members)
            for before in node.predecessors
            if before not in holding
        ]
        exits = [
            Edge(node, after)
            for node in _in_order(holding | members)
            for after in node.successors
            if node not in holding or after not in holding | members
        ]
        places = [*members, *(edge.target for edge in exits)]
        if len(members) > _MAX_MEMBERS:
            continue
        if not all(map(draft.liveness.are_flags_dead_before, places)) or not all(
            draft.liveness.is_r11_dead_before(edge.target) for edge in entries
        ):
            for node in _in_order(members):
                yield Remark(node, "r11 or the flags are in use, so lines cannot be compared")
            continue
        for node in _in_order(members):
            reason = "a run-time comparison merges it with flushes of the same line"
            yield Replace(node, HoldLine(), reason)
        for edge in exits:
            yield Insert(edge, ReleaseLine())
        for source, target in entries:
            # The way out of one window may be the way into the next.
            while target not in source.successors:
                (source,) = (
                    n for n in source.successors if target in n.successors and n in draft.ops
                )
            yield Insert(Edge(source, target), HoldNothing())


def _in_order(nodes: set[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.number)


def _can_hold_across(node: Node) -> bool:
    if node.effect not in (Effect.QUIET, Effect.LOAD) or node.is_call or node.targets:
        return False
    return not _uses_r11(node) and len(set(node.successors)) == len(node.successors)


def _uses_r11(node: Node) -> bool:
    uses = INFO.info(node.instruction.decoded).used_registers() if node.instruction else []
    return any(full_register(use.register) == Register.R11 for use in uses)


def _groups(draft: Draft) -> list[tuple[set[Node], set[Node]]]:
    """Flushes that may repeat each other's line, and the nodes after which a line is held."""
    candidates = {node for node in draft.flushes() if draft.is_plain_clwb(node) and _is_plain(node)}
    members: set[Node] = set()
    holding: set[Node] = set()
    for flush in _in_order(candidates):
        ahead = window(flush, FORWARD, _can_hold_across)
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
    return base >= NO_REGISTER and not _uses_r11(flush)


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
    decoded = node.instruction.decoded if node.instruction else None
    if decoded is None or decoded.mnemonic != Mnemonic.ADD or decoded.op0_register == Register.RSP:
        return False
    return decoded.op1_kind in IMMEDIATES and decoded.immediate(1) < LINE
