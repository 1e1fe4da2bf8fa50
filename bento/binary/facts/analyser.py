"""Builds each function's graph and facts, deciding which callees to expand or summarise."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from iced_x86 import Mnemonic, OpKind

from bento.binary.facts.calls import PMEM_CALLS, Calls
from bento.binary.facts.clocks import Clocks
from bento.binary.facts.constants import Decisions, decided_branches, specialised
from bento.binary.facts.graph import Graph, Likely, Node
from bento.binary.facts.liveness import Liveness
from bento.binary.facts.numbering import Numbering
from bento.binary.facts.persisters import Persisters
from bento.binary.facts.pointers import PointerTargets
from bento.binary.facts.semantics import Effect, semantics_of
from bento.binary.facts.windows import BACKWARD, FORWARD, NAMED_FENCES, among, is_quiet, spread
from bento.binary.flow import Flow, Function, Instruction, Program

MAX_HELPER_SIZE = 200
_MAX_HELPER_BYTES = 1200
_MAX_SUMMARY_BYTES = 16_000
_MAX_DEPTH = 4
# A search among more targets than this would cost more than the table's one jump.
_MAX_TABLE_TARGETS = 64
_PLAIN_RETURNS = (b"\xc3", b"\xf3\xc3", b"\xf2\xc3")


@dataclass(frozen=True)
class Depth:
    """How far a graph looks past the function's own instructions."""

    helpers: bool = True
    summaries: bool = True
    pointers: bool = True
    tables: bool = True
    contracts: frozenset[str] = frozenset()  # the imports whose contracts are trusted
    persisters: bool = False  # whether calls that probably flush are of interest


_DIRECT_CALLS = Depth(pointers=False, tables=False)


class FunctionFacts(NamedTuple):
    graph: Graph
    values: Numbering
    liveness: Liveness
    callees: Persisters
    clocks: Clocks


class _Summary(NamedTuple):
    is_quiet: bool = False
    opens_with_fence: bool = False
    closes_with_fence: bool = False


class Analyser:
    def __init__(
        self,
        program: Program,
        opaque: Iterable[Function] = (),
        *,
        copies_calls: bool = True,
        linked: Sequence[Program] = (),
        is_kept: Callable[[Node], bool] = lambda flush: False,
    ) -> None:
        """Calls to the `opaque` functions count as calls to unknown code."""
        self.program = program
        self.calls = Calls(program, copies_calls)
        self.liveness = Liveness(program)
        self.pointers = PointerTargets(program, self.calls, cache(self._persisting_helpers))
        self.persisters = Persisters(program, linked, is_kept)
        self.clocks = Clocks(program, self.calls)
        self._opaque = set(opaque)
        self._in_progress: list[int] = []
        self.helper_at = cache(self._find_helper)
        self.persists_at = cache(self._is_persisting_helper)
        self.stores_at = cache(self._is_storing_helper)
        self._summary_at = cache(self._summarise)

    def analyse(self, function: Function, entries: list[int], depth: Depth) -> FunctionFacts:
        transfers = _Transfers(self, depth)
        for _ in range(_MAX_DEPTH):
            graph = Graph(function, entries, transfers)
            values = self._number(graph)
            # A value that passed through memory never removes the program's test.
            if not decided_branches(graph, values):
                break
            found = decided_branches(graph, self._number(graph, follows_slots=False))
            values = self._number(graph)
            if not found:
                break
            for key, branches in found.items():
                transfers.decisions.setdefault(key, {}).update(branches)
        if depth.summaries:
            self._apply_summaries(graph, graph.having(Effect.FLUSH))
        return FunctionFacts(graph, values, self.liveness, self.persisters, self.clocks)

    def flushing_functions(self, depth: Depth) -> list[Function]:
        """Those with a flush of their own, or one in a helper or a library that they may call."""
        found = {site.home for site in self.program.sites if site.kind.is_flush}
        if depth.pointers and depth.helpers and any(self.helper_at(each.start) for each in found):
            found.update(self.pointers.users())
        if depth.contracts:
            found.update(self.pointers.callers_of_imports(depth.contracts & {*self._pmem_imports}))
        waiting = list(found) if depth.helpers else []
        while waiting:
            callee = waiting.pop()
            if self.helper_at(callee.start) is not None:
                waiting += set(callers := self.program.callers(callee)) - found
                found.update(callers)
        if depth.persisters:
            found |= self.persisters.callers
        useful = (f for f in found - self._opaque if self.points_of_interest(f, depth))
        return sorted(useful, key=lambda function: function.start)

    def points_of_interest(self, function: Function, depth: Depth) -> set[int]:
        """Its flushes, and the calls and jumps that may lead straight to one."""
        transfers = _Transfers(self, depth)

        def leads_to_flush(instruction: Instruction) -> bool:
            if instruction.target is not None and instruction.target in function:
                return False
            if depth.persisters and self.persisters.flushes(function, instruction):
                return True
            targets = (instruction.target, *transfers.likely(function, instruction).targets)
            return transfers.contract(instruction) in self._pmem_imports or any(
                depth.helpers and target is not None and self.persists_at(target)
                for target in targets
            )

        return {
            address
            for address, instruction in function.instructions.items()
            if (instruction.kind and instruction.kind.is_flush)
            or (instruction.flow in _CALLS_AND_JUMPS and leads_to_flush(instruction))
        }

    def ways_back(self, function: Function, depth: Depth) -> set[int]:
        """Where the original may go on, after a copy has left for it or from outside."""
        transfers, found = _Transfers(self, depth), function.entries - {function.start}
        for address, instruction in function.instructions.items():
            if address in function.tables:
                leaves = not transfers.likely(function, instruction).targets
            elif instruction.flow is Flow.CALL:
                is_inlined = depth.helpers and self.helper_at(instruction.target or 0)
                leaves = not is_inlined and self.calls.stays(function, instruction)
            else:
                leaves = instruction.is_anchored
            if leaves:
                found.update(function.successors(instruction))
        return found

    @property
    def _pmem_imports(self) -> frozenset[str]:
        return PMEM_CALLS if self.calls.has_libpmem else frozenset()

    def _number(self, graph: Graph, *, follows_slots: bool = True) -> Numbering:
        is_called = self.program.layout.is_called(graph.function.start)
        return Numbering(graph, self.program.image, self.calls, is_called, follows_slots)

    def _persisting_helpers(self) -> list[Function]:
        found = {site.home for site in self.program.sites if self.helper_at(site.home.start)}
        waiting = list(found & {site.home for site in self.program.sites if site.kind.is_flush})
        while waiting:
            callers = self.program.callers(waiting.pop())
            waiting += (new := {c for c in callers if self.helper_at(c.start)} - found)
            found |= new
        return sorted(found, key=lambda function: function.start)

    def _is_persisting_helper(self, address: int) -> bool:
        helper = self.helper_at(address)
        return helper is not None and any(
            instruction.kind
            or (
                instruction.target is not None
                and instruction.target not in helper
                and self.persists_at(instruction.target)
            )
            for instruction in helper.instructions.values()
        )

    def _is_storing_helper(self, address: int) -> bool:
        helper = self.helper_at(address)
        if helper is None:
            return False
        self._number(graph := self._look_into(helper))
        return any(not node.is_dram_store for node in graph.having(Effect.STORE))

    def _callee(self, address: int, max_bytes: int) -> Function | None:
        bounds = self.program.layout.bounds_at(address)
        if bounds is None or bounds.start != address or bounds.end - address > max_bytes:
            return None
        if address in self._in_progress or len(self._in_progress) >= _MAX_DEPTH:
            return None
        function = self.program.function_at(address)
        if function is None or function.opaque or function.pinned or function in self._opaque:
            return None
        is_usable = address in function.instructions and self.program.layout.is_called(address)
        return function if is_usable else None

    def _look_into(self, function: Function) -> Graph:
        self._in_progress.append(function.start)
        try:
            return Graph(function, [function.start], _Transfers(self, _DIRECT_CALLS))
        finally:
            self._in_progress.pop()

    def _find_helper(self, address: int) -> Function | None:
        """A small function that can be copied into its caller: it is all known, and keeps the
        address of its frame, and its return address, to itself."""
        function = self._callee(address, _MAX_HELPER_BYTES)
        if function is None or function.landing_pads:
            return None
        graph = self._look_into(function)
        if len(graph.nodes) > MAX_HELPER_SIZE or not all(
            _can_be_inlined(node, self.calls) for node in graph.nodes
        ):
            return None
        if not any(n.instruction and n.instruction.flow is Flow.RETURN for n in graph.nodes):
            return None
        self._number(graph)
        stack = graph.root.nodes[address].stack
        if stack is None or stack.base is None or (stack.base.number, 0) in graph.stack_bytes:
            return None
        return function if graph.is_balanced and not graph.has_escapes else None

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
        graph = self._look_into(function)
        self._number(graph)
        ends = [node for node in graph.nodes if not node.successors]
        self._in_progress.append(address)
        try:
            self._apply_summaries(graph, graph.entries + ends)
        finally:
            self._in_progress.pop()
        is_plain = graph.is_balanced and all(
            node.instruction and node.instruction.data in _PLAIN_RETURNS for node in ends
        )
        first = {n for n in spread(graph.entries, FORWARD, is_quiet) if not is_quiet(n)}
        last = {n for n in spread(ends, BACKWARD, is_quiet) if not is_quiet(n)}
        is_fence = among(*NAMED_FENCES)
        return _Summary(
            is_quiet=is_plain and first <= set(ends) and not graph.having(Effect.FLUSH),
            opens_with_fence=bool(first) and all(is_fence(n) or n.opens_with_fence for n in first),
            closes_with_fence=is_plain and all(is_fence(n) or n.closes_with_fence for n in last),
        )


_CALLS_AND_JUMPS = (Flow.CALL, Flow.JUMP, Flow.COMPUTED_JUMP)


def _can_be_inlined(node: Node, calls: Calls) -> bool:
    instruction = node.instruction
    if instruction is None:
        return not node.predecessors
    if node.is_call:
        # If it does return, it is to the original helper, whose frame is all there.
        is_last = instruction.address in node.context.function.dead_ends
        return is_last and not calls.may_unwind_shadow_stack(instruction)
    if instruction.flow is Flow.RETURN:
        return instruction.data in _PLAIN_RETURNS
    if instruction.flow is Flow.NEXT:
        return not node.leaves and semantics_of(instruction.data).effect is not Effect.UNKNOWN
    return not node.leaves and instruction.target is not None


class _Transfers:
    def __init__(self, analyser: Analyser, depth: Depth) -> None:
        self._analyser = analyser
        self._depth = depth
        self.decisions: Decisions = {}
        self.stays = analyser.calls.stays
        self.checks_return_addresses = analyser.calls.checks_return_addresses

    def helper(self, address: int, key: tuple[int, ...]) -> Function | None:
        helper = self._analyser.helper_at(address) if self._depth.helpers else None
        if helper is not None and key in self.decisions:
            return specialised(helper, self.decisions[key])
        return helper

    def contract(self, instruction: Instruction) -> str | None:
        name = self._analyser.calls.imported(instruction) if self._depth.contracts else None
        is_known = name not in PMEM_CALLS or self._analyser.calls.has_libpmem
        return name if name in self._depth.contracts and is_known else None

    def likely(self, function: Function, instruction: Instruction) -> Likely:
        analyser, depth, address = self._analyser, self._depth, instruction.address
        if instruction.flow is Flow.BRANCH or (instruction.target or 0) in function:
            return Likely()
        if address in function.tables:
            targets = tuple(t for t in function.tables[address] if t in function.instructions)
            is_wanted = depth.tables and len(targets) <= _MAX_TABLE_TARGETS
            likely = Likely(targets) if is_wanted else Likely()
        elif depth.pointers and depth.helpers and not self.contract(instruction):
            likely = analyser.pointers.likely(function, instruction)
            if (
                analyser.calls.slot(instruction) is None
                and address not in analyser.pointers.expected
            ):
                # A helper that stores shares no window with its caller, and a wrong guess costs.
                likely = Likely(tuple(t for t in likely.targets if not analyser.stores_at(t)))
        else:
            return Likely()
        if not likely.targets or not _can_compare(analyser.program, function, instruction, likely):
            return Likely()
        return likely if analyser.liveness.are_flags_dead_at(address, function.start) else Likely()


def _can_compare(program: Program, function: Function, jump: Instruction, likely: Likely) -> bool:
    """A pointer in memory is compared with an immediate, or needs a register for a moment."""
    if jump.flow is Flow.CALL:
        return jump.end in function.instructions and jump.address not in function.dead_ends
    in_register = likely.slot is None and jump.decoded.op0_kind == OpKind.REGISTER
    if in_register or program.has_low_addresses:
        return True
    return jump.address not in function.tables and popped_before(function, jump) is not None


def popped_before(function: Function, jump: Instruction) -> Instruction | None:
    """The `pop` that is the only way to a jump. Its register's value is still on the stack."""
    before = function.predecessors()[jump.address]
    if len(before) != 1 or jump.address in function.entries:
        return None
    decoded = before[0].decoded
    is_pop = decoded.mnemonic == Mnemonic.POP and decoded.op0_kind == OpKind.REGISTER
    return before[0] if is_pop and decoded.stack_pointer_increment == 8 else None
