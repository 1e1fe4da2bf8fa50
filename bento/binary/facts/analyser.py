"""Builds each function's graph and facts, deciding which callees to expand or summarise."""

from functools import cache
from typing import NamedTuple

from bento.binary.facts.constants import Decisions, decided_branches, specialised
from bento.binary.facts.graph import Graph, Node, reachable_from_start
from bento.binary.facts.numbering import number_values
from bento.binary.facts.semantics import Effect, semantics_of
from bento.binary.facts.windows import BACKWARD, FORWARD, NAMED_FENCES, among, is_quiet, spread
from bento.binary.flow import Flow, Function, Program
from bento.binary.flow.instructions import ENDBR64

MAX_HELPER_SIZE = 200
_MAX_HELPER_BYTES = 1200
_MAX_SUMMARY_BYTES = 16_000
_MAX_DEPTH = 4
_PLAIN_RETURNS = (b"\xc3", b"\xf3\xc3", b"\xf2\xc3")


class _Summary(NamedTuple):
    is_quiet: bool = False
    opens_with_fence: bool = False
    closes_with_fence: bool = False


class Analyser:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._in_progress: list[int] = []
        self.helper_at = cache(self._find_helper)
        self._summary_at = cache(self._summarise)

    def graph(self, function: Function, *, across_calls: bool) -> Graph:
        decisions: Decisions = {}

        def helper_for(address: int, calls: tuple[int, ...]) -> Function | None:
            helper = self.helper_at(address) if across_calls else None
            return (
                specialised(helper, decisions[calls]) if helper and calls in decisions else helper
            )

        is_called = self._program.layout.is_called(function.start)
        for _ in range(_MAX_DEPTH):
            graph = Graph(function, helper_for)
            found = decided_branches(graph, number_values(graph, self._program.image, is_called))
            if not found:
                break
            for calls, branches in found.items():
                decisions.setdefault(calls, {}).update(branches)
        if across_calls and not function.opaque:
            self._apply_summaries(graph, graph.having(Effect.FLUSH))
        return graph

    def flushing_functions(self, *, across_calls: bool) -> list[Function]:
        """Those with a flush of their own, or one in a helper that they call."""
        found = {site.home.start: site.home for site in self._program.sites if site.kind.is_flush}
        waiting = list(found.values()) if across_calls else []
        while waiting:
            callee = waiting.pop()
            if self.helper_at(callee.start) is not None:
                for caller in self._program.callers(callee):
                    if caller.start not in found:
                        found[caller.start] = caller
                        waiting.append(caller)
        return [found[start] for start in sorted(found)]

    def _any_helper(self, address: int, _calls: tuple[int, ...]) -> Function | None:
        return self.helper_at(address)

    def _callee(self, address: int, max_bytes: int) -> Function | None:
        bounds = self._program.layout.bounds_at(address)
        if bounds is None or bounds.start != address or bounds.end - address > max_bytes:
            return None
        if address in self._in_progress or len(self._in_progress) >= _MAX_DEPTH:
            return None
        function = self._program.function_at(address)
        is_usable = function and not function.opaque and address in function.instructions
        return function if is_usable and self._program.layout.is_called(address) else None

    def _find_helper(self, address: int) -> Function | None:
        """A small function that can be copied into its caller: it is all known, and keeps the
        address of its frame, and its return address, to itself."""
        function = self._callee(address, _MAX_HELPER_BYTES)
        if function is None or function.landing_pads:
            return None
        for instruction in map(function.instructions.__getitem__, reachable_from_start(function)):
            if instruction.flow is Flow.RETURN:
                is_known = instruction.data in _PLAIN_RETURNS
            elif instruction.flow is Flow.NEXT:
                is_known = semantics_of(instruction.data).effect is not Effect.UNKNOWN
            else:
                is_known = instruction.target is not None
            is_anchored = instruction.address in function.anchored and instruction.data != ENDBR64
            if not is_known or is_anchored:
                return None
        self._in_progress.append(address)
        try:
            alone = Function(
                address,
                function.end,
                function.names,
                entries={address},
                dead_ends=function.dead_ends,
            )
            alone.instructions = {
                a: function.instructions[a] for a in reachable_from_start(function)
            }
            graph = Graph(alone, self._any_helper)
        finally:
            self._in_progress.pop()
        exits = [node for node in graph.nodes if node.instruction is None and node.predecessors]
        if not any(n.instruction and n.instruction.flow is Flow.RETURN for n in graph.nodes):
            return None
        calls = [node for node in graph.nodes if node.is_call]
        if exits or len(graph.nodes) > MAX_HELPER_SIZE or not all(map(self._ends_process, calls)):
            return None
        number_values(graph, self._program.image, starts_as_function=True)
        stack = graph.root.nodes[address].stack
        if any(not (call.stack and stack and call.stack.terms == stack.terms) for call in calls):
            return None
        if stack is None or stack.base is None or (stack.base.number, 0) in graph.stack_bytes:
            return None
        return function if graph.is_balanced and not graph.has_escapes else None

    def _ends_process(self, call: Node) -> bool:
        target = call.instruction.target if call.instruction else None
        return target is not None and self._program.layout.ends_process(target)

    def _apply_summaries(self, graph: Graph, starts: list[Node]) -> None:
        """Look into just those calls that end a window around `starts`."""

        def passes(node: Node) -> bool:
            target = node.instruction.target if node.is_call and node.instruction else None
            if target is not None and node.successors:
                summary = self._summary_at(target)
                node.effect = Effect.LOAD if summary.is_quiet else Effect.UNKNOWN
                node.opens_with_fence = summary.opens_with_fence
                node.closes_with_fence = summary.closes_with_fence
            return is_quiet(node) or node.effect in NAMED_FENCES

        spread(starts, FORWARD, passes)
        spread(starts, BACKWARD, passes)

    def _summarise(self, address: int) -> _Summary:
        """What the original callee does. Patching it only takes behaviours away, so this holds."""
        function = self._callee(address, _MAX_SUMMARY_BYTES)
        if function is None or function.entries != {address}:
            return _Summary()
        self._in_progress.append(address)
        try:
            graph = Graph(function, self._any_helper)
            number_values(graph, self._program.image, starts_as_function=True)
            returns = [n for n in graph.nodes if not n.successors and not n.is_call]
            self._apply_summaries(graph, graph.entries + returns)
        finally:
            self._in_progress.pop()
        is_plain = graph.is_balanced and all(
            node.instruction and node.instruction.data in _PLAIN_RETURNS for node in returns
        )
        first = {n for n in spread(graph.entries, FORWARD, is_quiet) if not is_quiet(n)}
        last = {n for n in spread(returns, BACKWARD, is_quiet) if not is_quiet(n)}
        is_fence = among(*NAMED_FENCES)
        return _Summary(
            is_quiet=is_plain and first <= set(returns) and not graph.having(Effect.FLUSH),
            opens_with_fence=bool(first) and all(is_fence(n) or n.opens_with_fence for n in first),
            closes_with_fence=is_plain and all(is_fence(n) or n.closes_with_fence for n in last),
        )
