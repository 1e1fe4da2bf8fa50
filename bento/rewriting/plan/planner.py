"""Runs the rules on each function, and falls back to a stronger form when it is told to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache

from bento.binary.facts.analyser import Analyser, Depth
from bento.binary.facts.calls import COPY_CALLS, PMEM_CALLS
from bento.binary.facts.graph import Node
from bento.binary.facts.invalidation import Invalidation
from bento.binary.flow import CodeSite, Flow, Function, Program, SiteKind
from bento.rewriting.plan.detours import Detours
from bento.rewriting.plan.outcomes import UNRELATED, Action, SiteOutcome, outcomes_of
from bento.rewriting.plan.plans import Detour, EntryRoute, FunctionPlan, Version
from bento.rewriting.plan.selection import Selection
from bento.rewriting.rules.catalogue import RUN_TIME_TESTS, SITE_BY_SITE, RuleSet, run_rules
from bento.rewriting.rules.cpu import AMD, ANY, INTEL
from bento.rewriting.rules.draft import Draft, Settings
from bento.rewriting.rules.persistent_caches import deep_flushes
from bento.rewriting.rules.prefetch import PREFETCH, approaches, only_prefetches, prefetched
from bento.support.assumptions import (
    PERSISTENT_CACHES,
    UNORDERED_COPIES,
)
from bento.support.errors import BentoError

OUT_OF_REACH = "the added code would lie more than 2 GiB away"
NO_DETOUR = "no jump to new code fits on the way to it"
_EVICTING = (SiteKind.CLFLUSH, SiteKind.CLFLUSHOPT)
PassObserver = Callable[[str, Draft], None]


def _unobserved(name: str, draft: Draft) -> None:
    pass


class _Form(IntEnum):
    WHOLE = 0
    NO_RUN_TIME_TESTS = 1
    ONE_FUNCTION = 2  # no helper is inlined or summarised
    SITE_BY_SITE = 3  # each flush carries both of its fences
    STAYS = 4


@dataclass
class _Attempt:
    plan: FunctionPlan
    form: _Form = _Form.WHOLE
    why: str = ""
    outcomes: list[SiteOutcome] = field(default_factory=list)
    unfenced_sites: int = 0
    prefetched: set[int] = field(default_factory=set)


class Planner:
    def __init__(
        self,
        program: Program,
        rule_set: RuleSet,
        settings: Settings,
        selection: Selection,
        *,
        has_gates: bool = True,
        opaque: Iterable[Function] = (),
        linked: Sequence[Program] = (),
        after_pass: PassObserver | None = None,
    ) -> None:
        """Without gates there is no data, and no call is copied. `opaque` functions are left to
        the caller. `linked` are the other files of the same process."""
        self._program = program
        # These two rules are in force exactly when their assumptions are.
        assumed = {PERSISTENT_CACHES, UNORDERED_COPIES}
        self._rules = rule_set.rules - assumed | settings.assumptions & assumed | {RUN_TIME_TESTS}
        self._settings = settings
        self._selection = selection
        self._has_gates = has_gates
        self._after_pass = after_pass
        self._refused: set[int] = set()
        self._deep = deep_flushes(program) if PERSISTENT_CACHES in self._rules else []
        self.invalidation = Invalidation(program, linked)
        self.analyser = Analyser(
            program,
            [*opaque, *self._deep],
            copies_calls=has_gates,
            linked=linked,
            is_kept=lambda flush: bool(self._skip_reason(flush)),
        )
        self.analyser.pointers.expected = self.invalidation.writers_behind_pointers
        functions = self.analyser.flushing_functions(self._depth(self._rules))
        self._attempts = {function: _Attempt(FunctionPlan(function)) for function in functions}
        for attempt in self._attempts.values():
            self._plan(attempt)

    @property
    def plans(self) -> list[FunctionPlan]:
        plans = [attempt.plan for attempt in self._attempts.values() if attempt.plan.routes]
        return plans + [self._deep_flush(function) for function in self._deep if plans]

    @property
    def outcomes(self) -> list[SiteOutcome]:
        """One for every site, one for each of its copies, and one for each library call."""
        found = [outcome for attempt in self._attempts.values() for outcome in attempt.outcomes]
        planned = {outcome.address for outcome in found if outcome.call is None}
        return found + [self._untouched(s) for s in self._program.sites if s.address not in planned]

    @property
    def prefetches(self) -> list[tuple[int, Function]]:
        """Each store or copy that is prefetched, and the function whose new code does that."""
        return [
            (at, f) for f, attempt in self._attempts.items() for at in sorted(attempt.prefetched)
        ]

    @property
    def converts_flushes(self) -> bool:
        """Whether a flush that evicts its line no longer does."""
        evicting = {s.address for s in self._program.sites if s.kind in _EVICTING}
        changed = (Action.REWRITTEN, Action.REMOVED)
        return any(o.address in evicting and o.action in changed for o in self.outcomes)

    @property
    def unfenced_sites(self) -> int:
        """How many converted flushes gain a fence that the program did not wait for."""
        return sum(attempt.unfenced_sites for attempt in self._attempts.values())

    @property
    def fallbacks(self) -> dict[Function, str]:
        return {function: a.why for function, a in self._attempts.items() if a.form}

    def detours(self, function: Function) -> Detours:
        return Detours(self.analyser, function, self._refused, fits_anywhere=not self._has_gates)

    def retreat(self, function: Function, why: str, *, is_final: bool = False) -> None:
        """Plan a function again, asking for less."""
        attempt = self._attempts.get(function)
        if attempt is None:
            raise BentoError(f"{self._program.image.path}: cannot patch {function.name}: {why}")
        attempt.form = _Form.STAYS if is_final else _Form(attempt.form + 1)
        attempt.why = attempt.why or why
        self._plan(attempt)

    def avoid(self, function: Function, detours: list[int]) -> None:
        """Plan a function again, with other detours."""
        if function not in self._attempts:
            self.retreat(function, NO_DETOUR)
        self._refused.update(detours)
        self._plan(self._attempts[function])

    def _rules_for(self, form: _Form) -> frozenset[str]:
        rules = self._rules
        if form >= _Form.NO_RUN_TIME_TESTS:
            rules -= {RUN_TIME_TESTS}
        if form >= _Form.ONE_FUNCTION:
            rules -= {"across-calls", "coalesce", "overlap"}
        if form >= _Form.SITE_BY_SITE and "paper" not in rules:
            return frozenset([SITE_BY_SITE] if "clwb" in rules else [])
        return rules

    def _depth(self, rules: frozenset[str]) -> Depth:
        crosses, tests = "across-calls" in rules, RUN_TIME_TESTS in rules and self._has_gates
        contracts = PMEM_CALLS if PERSISTENT_CACHES in rules else frozenset()
        if UNORDERED_COPIES in rules:
            contracts = PMEM_CALLS | COPY_CALLS
        prefetches = {PREFETCH, RUN_TIME_TESTS} <= rules and self._settings.cpu.prefetch_pays
        summaries = crosses and self._has_gates
        return Depth(crosses, summaries, crosses and tests, tests, contracts, prefetches)

    def _plan(self, attempt: _Attempt) -> None:
        function, rules = attempt.plan.function, self._rules_for(attempt.form)
        attempt.plan, attempt.outcomes, attempt.unfenced_sites = FunctionPlan(function), [], 0
        attempt.prefetched = set()
        if function.pinned or attempt.form is _Form.STAYS:
            return
        if self.analyser.persisters.is_copying_routine(function):
            rules -= {PREFETCH}
        depth = self._depth(rules)
        goals = self.analyser.points_of_interest(function, depth)
        note = f"a stronger form is used: {attempt.why}" if attempt.form else None
        outcomes: dict[tuple[int, int | None], SiteOutcome] = {}
        tried = cache(lambda group: self._drafts(function, group, rules, _unobserved))
        ways_back = self.analyser.ways_back(function, depth)
        groups = self.detours(function).groups(ways_back, goals, tried)
        if len(groups) == 1:
            groups = [self._off_other_paths(function, groups[0], goals, tried)]
        for group in groups:
            drafts = tried(tuple(group))
            if self._after_pass:
                self._drafts(function, group, rules, self._after_pass)
            shown = next(iter(drafts.values()))
            if any(draft.ops for draft in drafts.values()):
                copies = {
                    version: draft if draft.ops else None for version, draft in drafts.items()
                }
                attempt.plan.routes.append(EntryRoute(group, dict(copies)))
            for outcome in outcomes_of(shown, note):
                if shown.ops or outcome.call is None:
                    outcomes.setdefault((outcome.address, outcome.call), outcome)
            attempt.prefetched.update(node.position[0] for node in prefetched(shown))
            attempt.unfenced_sites = attempt.unfenced_sites or len(shown.unfenced)
        attempt.outcomes = list(outcomes.values())
        # The calls that matter have a helper inlined, so its own body does not count.
        if attempt.unfenced_sites and self.analyser.helper_at(function.start):
            attempt.unfenced_sites *= not self._program.callers(function)

    def _off_other_paths(
        self,
        function: Function,
        detours: list[Detour],
        goals: set[int],
        tried: Callable[[tuple[Detour, ...]], dict[Version, Draft]],
    ) -> list[Detour]:
        """A detour costs a little, so one that only leads to prefetches goes where just the paths
        that persist meet it, if that loses none of them."""
        draft, *others = tried(tuple(detours)).values()
        if others or not draft.ops or not only_prefetches(draft):
            return detours
        ways = approaches(draft)
        starts = {way[-1] for way in ways}
        later = self.detours(function).on_the_way(starts, goals, [])
        places = {detour.address for detour in later}
        if any(detour.address in starts for detour in detours) or any(map(places.isdisjoint, ways)):
            return detours
        moved = prefetched(tried(tuple(later))[Version.DEFAULT])
        return later if len(moved) >= len(ways) else detours

    def _drafts(
        self,
        function: Function,
        detours: Sequence[Detour],
        rules: frozenset[str],
        observe: PassObserver,
    ) -> dict[Version, Draft]:
        def draft_for(rules: frozenset[str], settings: Settings) -> Draft:
            entries = [detour.address for detour in detours]
            analysis = self.analyser.analyse(function, entries, self._depth(rules))
            draft = Draft(analysis, settings, self._skip_reason)
            run_rules(rules, draft, lambda name: observe(name, draft))
            return draft

        drafts, settings, safe = {}, self._settings, rules - {PERSISTENT_CACHES}
        if PERSISTENT_CACHES in rules:
            without_flushes = rules - {UNORDERED_COPIES, "overlap", PREFETCH}
            drafts[Version.PERSISTENT_CACHES] = draft_for(
                without_flushes, replace(settings, cpu=INTEL)
            )
        drafts[Version.DEFAULT] = draft_for(safe, settings)
        if settings.cpu is ANY and drafts[Version.DEFAULT].unfenced:
            drafts[Version.AMD] = draft_for(safe, replace(settings, cpu=AMD))
        return drafts

    def _deep_flush(self, function: Function) -> FunctionPlan:
        detour = self.detours(function).at_start()
        if detour is None:
            raise BentoError(
                f"{self._program.image.path}: {function.name} must keep its flushes under "
                f"--assume {PERSISTENT_CACHES}, and no jump fits at its start"
            )
        return FunctionPlan(function, [EntryRoute([detour], {})], is_deep_flush=True)

    def _skip_reason(self, node: Node) -> str | None:
        assert node.instruction is not None
        address, chain = node.instruction.address, node.context.chain
        if reason := self._selection.exclusion(address, chain):
            return reason
        if node.instruction.flow is not Flow.NEXT and not node.contract:
            return None
        if node.leaves:
            return "its operand depends on where it is"
        evidence = self.invalidation.reason_to_keep(node)
        if evidence and not self._selection.is_named(address, chain):
            return f"it may be there to invalidate: {evidence} (--only overrides this)"
        return None

    def _untouched(self, site: CodeSite) -> SiteOutcome:
        attempt, function = self._attempts.get(site.home), site.home
        if excluded := self._selection.exclusion(site.address, [function]):
            return SiteOutcome(site.address, Action.SKIPPED, excluded)
        if function in self._deep:
            return SiteOutcome(site.address, Action.KEPT, "a deep flush keeps its flushes")
        if attempt is None:
            return SiteOutcome(site.address, Action.KEPT, UNRELATED)
        if function.pinned:
            reason = f"its function stays where it is: {function.pinned}"
        elif attempt.form is _Form.STAYS:
            reason = f"its function stays as it was: {attempt.why}"
        else:
            reason = f"{NO_DETOUR}, and {function.opaque}" if function.opaque else NO_DETOUR
        is_lost = site.kind in _EVICTING or function.pinned or attempt.form
        return SiteOutcome(site.address, Action.SKIPPED if is_lost else Action.KEPT, reason)
