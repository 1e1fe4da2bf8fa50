"""A flush goes if only stores to its own line lie between it and the next clflush of that line.

It needs `--assume single-threaded --assume line-order`. If the stores to one line reach memory in
order, which no vendor promises, then none of the later stores can be durable without the earlier
ones, and nothing else is visible until the later flush. An sfence takes the flush's place in case a
non-temporal store is pending, and goes too where none can be. No wait or call may lie between.
"""

from collections.abc import Iterator

from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import Effect
from bento.binary.facts.values import same_line
from bento.binary.facts.waits import lets_flush_pass, without_waits
from bento.binary.facts.windows import FORWARD, NAMED_FENCES, Test, window
from bento.binary.flow import SiteKind
from bento.rewriting.rules.draft import Draft, Replace, Step, kind_of
from bento.rewriting.rules.ops import Sfence
from bento.support.assumptions import (
    LINE_ORDER,
)


def drop_across_stores(draft: Draft) -> Iterator[Step]:
    if draft.settings.one_thread and LINE_ORDER in draft.settings.assumptions:
        is_brief = without_waits(draft.graph, _may_lie_between)
        for node in draft.flushes():
            if _is_covered(node, is_brief):
                yield Replace(
                    node, Sfence(), "stores to its line persist in order, up to the next flush"
                )


def _may_lie_between(node: Node) -> bool:
    return lets_flush_pass(node) or node.effect in (Effect.STORE, *NAMED_FENCES)


def _is_covered(flush: Node, is_brief: Test) -> bool:
    def stays_in_line(node: Node, between: set[int]) -> bool:
        if flush.address is None or node.address is None:
            return False
        edges = (node.address, node.address.plus(node.size - 1))
        return all(same_line(flush.address, edge, between) for edge in edges)

    def passes(node: Node) -> bool:
        if node.effect is Effect.FLUSH or not is_brief(node):
            return False
        return node.effect is not Effect.STORE or stays_in_line(node, set())

    found = window(flush, FORWARD, passes)
    between = {node.number for node in (*found.inside, *found.ends)}
    stores = [node for node in found.inside if node.effect is Effect.STORE]
    return (
        bool(stores)
        and found.ends_only_in(
            lambda node: (
                node is not flush
                and kind_of(node) is SiteKind.CLFLUSH
                and node.effect is Effect.FLUSH
            )
        )
        and all(stays_in_line(node, between) for node in stores + found.ends)
    )
