"""Runs the rules on each function, and falls back to stronger forms when an edit does not fit."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum

from bento.binary.facts.analyser import Analyser
from bento.binary.facts.graph import Node
from bento.binary.facts.purpose import Purpose
from bento.binary.flow import Function, Kind, Program
from bento.rewriting.plan.edits import Edit, FunctionPlan, Unfit
from bento.rewriting.plan.lowering import NoPlaceError, lower
from bento.rewriting.plan.selection import Selection
from bento.rewriting.rules import ops
from bento.rewriting.rules.catalogue import RuleSet
from bento.rewriting.rules.draft import Draft, Settings, kind_of


class Action(str, Enum):
    REWRITTEN = "rewritten"
    REMOVED = "removed"
    KEPT = "kept"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Outcome:
    """What happens to a site: in its own function, or in the copy that replaces `call`."""

    address: int
    action: Action
    reason: str
    call: int | None = None
    is_coalesced: bool = False


class _Form(IntEnum):
    WHOLE = 0
    ONE_FUNCTION = 1  # no helper is inlined, and no line is held
    SITE_BY_SITE = 2  # each flush carries both of its fences


@dataclass
class _Attempt:
    form: _Form = _Form.WHOLE
    why: str = ""
    unfit: dict[int, str] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    unfenced_sites: int = 0


class Planner:
    def __init__(
        self, program: Program, rule_set: RuleSet, settings: Settings, selection: Selection
    ) -> None:
        self._program = program
        self._rule_set = rule_set
        self._settings = settings
        self._selection = selection
        self._analyser = Analyser(program)
        self._purpose = Purpose(program)
        functions = self._analyser.flushing_functions(across_calls="across-calls" in rule_set.rules)
        self._attempts = {function: _Attempt() for function in functions}
        self._plans = {function: self._plan(function) for function in functions}

    @property
    def plans(self) -> list[FunctionPlan]:
        return [plan for plan in self._plans.values() if plan.edits]

    @property
    def outcomes(self) -> list[Outcome]:
        """One for every site, and one more for each of its copies."""
        found = [outcome for attempt in self._attempts.values() for outcome in attempt.outcomes]
        for site in self._program.sites:
            if site.home not in self._attempts:
                excluded = self._selection.exclusion(site.address, [site.home])
                action = Action.SKIPPED if excluded else Action.KEPT
                found.append(Outcome(site.address, action, excluded or _UNRELATED))
        return found

    @property
    def unfenced_sites(self) -> int:
        """How many converted flushes gain a fence that the program did not wait for."""
        return sum(attempt.unfenced_sites for attempt in self._attempts.values())

    @property
    def fallbacks(self) -> dict[Function, str]:
        return {function: a.why for function, a in self._attempts.items() if a.form}

    def retreat(self, failures: list[Unfit]) -> None:
        """Plan again, asking for less, each function in which an edit could not be made."""
        by_function: dict[Function, list[Unfit]] = {}
        for failure in failures:
            by_function.setdefault(failure.plan.function, []).append(failure)
        for function, unfit in by_function.items():
            attempt = self._attempts[function]
            attempt.why = f"at {unfit[0].address:#x}, {unfit[0].reason}"
            if attempt.form < _Form.SITE_BY_SITE:
                attempt.form = _Form(attempt.form + 1)
            else:
                # Without those sites, the better form may fit after all; but try that only once.
                attempt.form = _Form.SITE_BY_SITE if attempt.unfit else _Form.WHOLE
                attempt.unfit |= {failure.address: failure.reason for failure in unfit}
            self._plans[function] = self._plan(function)

    def _plan(self, function: Function) -> FunctionPlan:
        attempt, rules = self._attempts[function], self._rule_set.rules
        if attempt.form is not _Form.WHOLE:
            rules -= {"across-calls", "coalesce"}
        graph = self._analyser.graph(function, across_calls="across-calls" in rules)
        draft = Draft(graph, self._settings, lambda node: self._skip_reason(node, attempt))
        if attempt.form is _Form.SITE_BY_SITE and "paper" not in rules:
            plan = _site_by_site(draft, self._rule_set._replace(rules=rules & {"clwb"}))
        else:
            self._rule_set._replace(rules=rules).run(draft)
            try:
                plan = lower(draft)
            except NoPlaceError:
                attempt.form = _Form(attempt.form + 1)
                attempt.why = "a fence is needed between two instructions that cannot move"
                return self._plan(function)
        note = f"a stronger form is used: {attempt.why}" if attempt.form else function.opaque
        attempt.unfenced_sites = len(draft.unfenced)
        if draft.unfenced and self._analyser.helper_at(function.start):
            # The calls that matter have a helper inlined, so its own body does not count.
            attempt.unfenced_sites *= not self._program.callers(function)
        attempt.outcomes = [
            _outcome(draft, node, note)
            for node in draft.sites
            if node.context.call is None or _outer_call(node) in plan.edits
        ]
        return plan

    def _skip_reason(self, node: Node, attempt: _Attempt) -> str | None:
        assert node.instruction is not None
        address, chain = node.instruction.address, node.context.chain
        if reason := self._selection.exclusion(address, chain) or attempt.unfit.get(address):
            return reason
        if node.has_fixed_exits:
            return "the dynamic linker or an overlapping instruction uses its bytes"
        if kind_of(node) in (Kind.CLFLUSH, Kind.CLFLUSHOPT):
            evidence = self._purpose.invalidation_evidence(node.context)
            if evidence and not self._selection.is_named(address, chain):
                return f"it may be there to invalidate: {evidence} (--only overrides this)"
        return None


_UNRELATED = "it is unrelated to any flush"


def _site_by_site(draft: Draft, rule_set: RuleSet) -> FunctionPlan:
    """The form that is always sound and touches nothing but the flushes themselves."""
    plan = FunctionPlan(draft.graph.function)
    rule_set.run(draft)
    for node, op in draft.ops.items():
        if node.instruction is not None and op is not None:
            fence = (ops.Sfence(),) if kind_of(node) is Kind.CLFLUSH else ()
            edit = Edit(node.instruction, before=fence, body=(op,), after=fence)
            plan.edits[node.instruction.address] = edit
            draft.reasons[node] = ["clwb keeps the line in the cache"]
    return plan


def _outer_call(node: Node) -> int | None:
    call = None
    while node.context.call is not None:
        node = call = node.context.call
    return call.instruction.address if call and call.instruction else None


def _outcome(draft: Draft, node: Node, note: str | None) -> Outcome:
    assert node.instruction is not None
    kind, reasons = kind_of(node), draft.reasons.get(node, [])
    op = draft.ops.get(node)
    if node in draft.skipped:
        action, reasons = Action.SKIPPED, [draft.skipped[node]]
    elif node in draft.ops:
        action = Action.REMOVED if op is None else Action.REWRITTEN
        reasons = reasons[-1:] if op is None else [*reasons, *filter(None, [note])]
    else:
        action = Action.KEPT
        if kind is not None and kind.is_flush:
            default = "it is clwb already" if kind is Kind.CLWB else "no rule in the set changes it"
        else:
            default = "it is needed, or not proved idle" if draft.may_edit(node) else _UNRELATED
        reasons = reasons or [default]
    is_flush = kind is not None and kind.is_flush
    is_coalesced = is_flush and node in draft.ops and not isinstance(op, ops.Clwb)
    address = node.instruction.address
    return Outcome(address, action, "; ".join(reasons), _outer_call(node), is_coalesced)
