"""A function part-way through its rewrite.

Each edit is applied before the rule that yielded it goes on. So every condition is judged on the
patched code, and no two edits can lean on each other's instruction.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import NamedTuple

from bento.binary.facts.analyser import FunctionFacts
from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.registers import FreeRegisters
from bento.binary.facts.semantics import Effect
from bento.binary.facts.values import Unknown, Value
from bento.binary.facts.windows import (
    BACKWARD,
    FENCES,
    FORWARD,
    FULL_FENCES,
    NAMED_FENCES,
    QUIET_EFFECTS,
    among,
    spread,
)
from bento.binary.flow import SiteKind
from bento.rewriting.rules.cpu import Cpu
from bento.rewriting.rules.ops import Clwb, Op
from bento.support.assumptions import (
    SINGLE_THREADED,
    Assumptions,
)

# Why something was added, as the record tells it.
LEADING, TRAILING, BARRIER = "leading-fence", "trailing-fence", "barrier"


class Replace(NamedTuple):
    node: Node
    op: Op | None  # None removes it
    reason: str
    moved: bool = False  # whether ops that were just inserted stand for it


class Insert(NamedTuple):
    edge: Edge
    op: Op
    role: str = "added"


class Remark(NamedTuple):
    """A refusal, or anything else that the user should know about a site."""

    node: Node
    reason: str


class Peel(NamedTuple):
    """Gives the ways into a loop their own copy of its first nodes, which no rule has edited."""

    nodes: list[Node]
    ways_in: list[Edge]


Step = Replace | Insert | Remark | Peel


@dataclass(frozen=True)
class Settings:
    cpu: Cpu
    assumptions: Assumptions = frozenset()

    @property
    def one_thread(self) -> bool:
        return SINGLE_THREADED in self.assumptions


class Draft:
    def __init__(
        self, analysis: FunctionFacts, settings: Settings, skip_reason: Callable[[Node], str | None]
    ) -> None:
        self.facts = analysis
        self.graph, self.values, self.liveness = analysis.graph, analysis.values, analysis.liveness
        self.settings = settings
        self.ops: dict[Node, Op | None] = {}
        self.roles: dict[Node, str] = {}
        self.reasons: dict[Node, list[str]] = {}
        self.moved: set[Node] = set()
        nodes = self.graph.nodes
        self.sites = [node for node in nodes if node.instruction and node.instruction.kind]
        self.calls = [node for node in nodes if node.contract]
        self.skip_reason = skip_reason
        self.skipped = {n: why for n in self.sites + self.calls if (why := skip_reason(n))}
        # Flushes that stay as they are, with the fences around them.
        self.left_alone = {node for node in self.skipped if node.effect is Effect.FLUSH}
        # The clflushes that gain a trailing fence.
        self.unfenced: set[Node] = set()
        self._movable_fences: set[Node] | None = None
        self._free_registers: FreeRegisters | None = None
        if settings.one_thread:
            self._let_dram_stores_pass()

    def apply(self, step: Step) -> None:
        if isinstance(step, Peel):
            for node, copy in zip(step.nodes, self.graph.peel(*step), strict=True):
                self.values.share(node, copy)
            self._free_registers = None
            return
        if not isinstance(step, Remark) and step.op and set(step.op.reads) - set(step.op.clobbers):
            self._free_registers = None
        if isinstance(step, Insert):
            node = self.graph.split(step.edge, step.op.effect)
            self.ops[node], self.roles[node] = step.op, step.role
            return
        if isinstance(step, Replace):
            self.ops[step.node] = step.op
            step.node.effect = Effect.QUIET if step.op is None else step.op.effect
            if step.moved:
                self.moved.add(step.node)
        self.reasons.setdefault(step.node, []).append(step.reason)

    def free_registers(self) -> FreeRegisters:
        """It counts the ops too, which may read a register that the original is done with."""
        if self._free_registers is None:
            reads = {node: op.reads for node, op in self.ops.items() if op}
            self._free_registers = FreeRegisters(self.graph, lambda node: reads.get(node, ()))
        return self._free_registers

    def has_room_for(self, op: Op, before: Node) -> bool:
        """Whether all that an op clobbers is free just before a node."""
        if op.clobbers_flags and not self.liveness.are_flags_dead_before(before):
            return False
        return all(number in self.free_registers().before(before) for number in op.clobbers)

    def library_calls(self, names: Container[str]) -> list[Node]:
        return [n for n in self.calls if n.contract in names and n not in self.skipped]

    def is_plain_clwb(self, node: Node) -> bool:
        is_plain = isinstance(self.ops.get(node, Clwb()), Clwb)
        return node.instruction is not None and is_plain and self.is_weak_flush(node)

    def flushes(self, *kinds: SiteKind) -> list[Node]:
        """The flushes that rules may edit; with `kinds`, those that were one of them at first."""
        return [
            node
            for node in self.sites
            if node.effect is Effect.FLUSH
            and node not in self.left_alone
            and (not kinds or kind_of(node) in kinds)
        ]

    def is_weak_flush(self, node: Node) -> bool:
        is_weak = node in self.ops or kind_of(node) is not SiteKind.CLFLUSH
        return node.effect is Effect.FLUSH and is_weak and node not in self.left_alone

    def fences(self, effect: Effect) -> list[Node]:
        """The fences that rules may edit: added ones, and the program's that serve persistence."""
        candidates = self._program_fences() | self.ops.keys()
        return sorted((n for n in candidates if n.effect is effect), key=lambda n: n.number)

    def may_edit(self, fence: Node) -> bool:
        return fence in self._program_fences()

    def _program_fences(self) -> set[Node]:
        if self._movable_fences is None:
            serving = self._fences_near(self.flushes())
            if self.settings.one_thread and self.flushes():
                serving = set(self.graph.having(*NAMED_FENCES))
            frozen = self._fences_near(list(self.left_alone))
            frozen |= self._mfences_behind([n for n in self.left_alone if n in self.skipped])
            for fence in frozen - self.skipped.keys():
                self.apply(Remark(fence, "it orders a flush that is left alone"))
            self._movable_fences = serving - frozen - self.skipped.keys()
        return self._movable_fences

    def _fences_near(self, flushes: list[Node]) -> set[Node]:
        """The first fence on each path to or from a flush, and those in one window with it."""
        near: set[Node] = set()
        is_fence = among(*NAMED_FENCES)
        for direction in (FORWARD, BACKWARD):
            reached = spread(flushes, direction, among(*set(Effect) - {*FENCES, Effect.UNKNOWN}))
            first = set(filter(is_fence, reached))
            near |= first
            near.update(
                filter(is_fence, spread(first, direction, among(*QUIET_EFFECTS, *NAMED_FENCES)))
            )
        return near

    def _mfences_behind(self, flushes: list[Node]) -> set[Node]:
        """An sfence on the way does not keep a load behind an invalidation."""
        passes = among(*set(Effect) - {*FULL_FENCES, Effect.UNKNOWN})
        return set(filter(among(Effect.MFENCE), spread(flushes, FORWARD, passes)))

    def _let_dram_stores_pass(self) -> None:
        # A program that flushes its own data or stack is using it as persistent memory.
        flushed = {node.address.terms for node in self.sites if node.address is not None}
        for node in self.graph.having(Effect.STORE):
            if node.is_dram_store and not (node.address and _overlaps(node.address, flushed)):
                node.effect = Effect.LOAD


def _overlaps(address: Value, flushed: set[tuple[tuple[Unknown, int], ...]]) -> bool:
    return any(
        set(address.terms) <= set(terms) and (address.terms or not terms) for terms in flushed
    )


def kind_of(node: Node) -> SiteKind | None:
    return node.instruction.kind if node.instruction else None
