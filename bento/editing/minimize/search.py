"""The search for edits to which the oracle has no objection, on recorded runs alone.

An edit only ever adds crash states. So the state that refutes one candidate still refutes it after
later edits, and one pass leaves no site that could go by itself.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Literal, NamedTuple

from bento.judging.crash import Coverage, Oracle, State, Timeline, try_states
from bento.judging.model import Reading
from bento.judging.races.result import Race
from bento.running.events import FENCES, Frame, Kind
from bento.support.progress import Progress

# Rough relative costs. Only the order of the search depends on them.
_COST = {Kind.CLFLUSH: 8, Kind.CLFLUSHOPT: 5, Kind.CLWB: 4, Kind.MFENCE: 3, Kind.SFENCE: 1}
_COST[Kind.FILE_SYNC] = 10_000
_WEAKER = {Kind.CLFLUSH: Kind.CLWB, Kind.MFENCE: Kind.SFENCE}

# Each candidate gets this share of the budget. The edits together then get all of it.
_CANDIDATE_SHARE = 4

Action = Literal["removed", "weakened", "kept"]
Choices = dict[int, Kind | None]


class Candidate(NamedTuple):
    address: int
    kind: Kind
    executed: int
    may_go: bool = True  # or else it can only be weakened


class Subject(NamedTuple):
    """One recorded workload."""

    oracle: Oracle
    module: int  # the binary, in its trace
    # For each of the binary's calls to PMDK: the flushes and fences that it leads to.
    calls: Mapping[int, Sequence[tuple[int, Kind]]] = MappingProxyType({})

    def timeline(self, reading: Reading, choices: Choices) -> Timeline:
        return Timeline(self.oracle.recording, reading, edits_of(choices, self.module, self.calls))


def edits_of(
    choices: Choices, module: int, calls: Mapping[int, Sequence[tuple[int, Kind]]]
) -> dict[Frame | int, Kind | None]:
    """A weakened call keeps its flushes, as clwb, and loses its fences."""
    edits: dict[Frame | int, Kind | None] = {Frame(module, a): choices[a] for a in choices}
    for address in choices.keys() & calls.keys():
        edits |= {
            site: None if kind in FENCES else choices[address] for site, kind in calls[address]
        }
    return edits


class Objection(NamedTuple):
    workload: int
    state: State
    form: Kind | None = None  # of the site, in the edit that was refused


@dataclass
class Decisions:
    edits: Choices = field(default_factory=dict)
    evidence: dict[int, list[Coverage]] = field(default_factory=dict)  # one for each workload
    objections: dict[int, Objection] = field(default_factory=dict)  # to the next weaker form
    races: dict[int, Race] = field(default_factory=dict)  # that the next weaker form would add
    final: set[int] = field(default_factory=set)  # they persist what only the exit follows
    inherent: Objection | None = None  # a failure that needs no edit at all

    def outcome(self, address: int, kind: Kind, is_call: bool = False) -> tuple[Action, str]:
        """What became of a site that was tried, and why."""
        if address in self.final and address not in self.edits:
            return "kept", "it persists the last store before the exit, which nothing can judge"
        form = "a flush" if is_call else _WEAKER.get(kind, kind).name.lower()
        if address not in self.edits:
            weaker = f"as {form}" if kind in _WEAKER else "without it"
            race = self.races.get(address)
            harm = f"there is a race: {race.summary}" if race else "a crash state is rejected"
            return "kept", f"{weaker}, {harm}"
        if self.edits[address] is not None:
            return "weakened", f"{form} is enough, but it cannot go altogether"
        if any(coverage.states for coverage in self.evidence[address]):
            return "removed", "every new crash state that was tried was accepted"
        return "removed", "that adds no crash state"


class _Refuted(Exception):
    """A state that the edits accepted so far allow, and that their samples had missed."""


class Search:
    def __init__(
        self,
        workloads: Sequence[Subject],
        reading: Reading,
        budget: int,
        seed: int,
        added_race: Callable[[Choices], Race | None] = lambda _: None,
    ) -> None:
        self._workloads, self._reading = workloads, reading
        self._budget, self._seed = budget, seed
        self._added_race = added_race
        self._known: list[Objection] = []

    def run(self, candidates: Sequence[Candidate], progress: Progress | None = None) -> Decisions:
        costliest = sorted(candidates, key=lambda c: (-c.executed * _COST[c.kind], c.address))
        unedited = self._timelines({})
        while not (inherent := self._known_objection(unedited)):
            try:
                return self._one_pass(costliest, unedited, progress)
            except _Refuted:
                continue
        return Decisions(inherent=inherent)

    def _one_pass(
        self, candidates: Sequence[Candidate], current: list[Timeline], progress: Progress | None
    ) -> Decisions:
        decisions = Decisions()
        budget = -(-self._budget // _CANDIDATE_SHARE)
        for done, (address, kind, _, may_go) in enumerate(candidates):
            if progress:
                progress(done, len(candidates) + 1)
            for form in [None] * may_go + ([_WEAKER[kind]] if kind in _WEAKER else []):
                edited = self._timelines({**decisions.edits, address: form})
                answer = self._known_objection(edited) or self._try(edited, budget, current)
                if self._known_objection(current):
                    raise _Refuted
                if isinstance(answer, Objection):
                    decisions.objections[address] = answer._replace(form=form)
                    decisions.races.pop(address, None)
                elif race := self._added_race({**decisions.edits, address: form}):
                    decisions.races[address] = race
                    decisions.objections.pop(address, None)
                elif (
                    not any(c.states for c in answer) and _at_exit(edited) > _at_exit(current)
                ) or self._drops_last_sync(current, edited):
                    decisions.final.add(address)
                else:
                    decisions.edits[address], decisions.evidence[address] = form, answer
                    current = edited
                    break
        if isinstance(self._try(current, self._budget), Objection):
            raise _Refuted
        return decisions

    def _timelines(self, edits: Choices) -> list[Timeline]:
        return [subject.timeline(self._reading, edits) for subject in self._workloads]

    def _drops_last_sync(self, current: list[Timeline], edited: list[Timeline]) -> bool:
        """After a script's last line, no answer is left to show what a sync has saved."""
        for subject, old, new in zip(self._workloads, current, edited, strict=True):
            oracle, run = subject.oracle, subject.oracle.recording
            if (
                not oracle.checker
                and run.exit_step is None
                and (asked := run.exchange.request_steps)
            ):
                before, after = old.files.last_unsafe, new.files.last_unsafe
                if ((before > asked[-1]) & (before < after)).any():
                    return True
        return False

    def _known_objection(self, timelines: list[Timeline]) -> Objection | None:
        return next((o for o in self._known if timelines[o.workload].allows(o.state)), None)

    def _try(
        self, timelines: list[Timeline], budget: int, beyond: list[Timeline] | None = None
    ) -> Objection | list[Coverage]:
        evidence = []
        for index, timeline in enumerate(timelines):
            oracle, before = self._workloads[index].oracle, beyond[index] if beyond else None
            trial = try_states(oracle, timeline, budget, self._seed, beyond=before)
            if trial.rejected is not None:
                self._known.append(Objection(index, trial.rejected))
                return self._known[-1]
            evidence.append(trial.coverage)
        return evidence


def _at_exit(timelines: list[Timeline]) -> int:
    return sum(timeline.unsafe_at_exit() for timeline in timelines)
