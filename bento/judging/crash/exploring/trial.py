"""The crash test of one recorded run."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from bento.judging.crash.diagnosis.causes import Cause
from bento.judging.crash.diagnosis.diagnoser import Diagnoser
from bento.judging.crash.diagnosis.shrink import shrink
from bento.judging.crash.exploring.states import select_states
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.storage.timeline import State, Timeline
from bento.judging.crash.workload import Sampling
from bento.support.progress import Progress

# The largest count that every JSON reader holds exactly.
MAX_COUNT = 2**53
_BATCH = 256
DEFAULT_BUDGET = 2000
DEFAULT_BUDGET_FOR_ALL = 4000


@dataclass(frozen=True)
class Coverage:
    states: int  # that exist, up to MAX_COUNT
    states_log10: float
    tried: int
    exhaustive: bool
    call_paths: int
    call_paths_covered: int


@dataclass(frozen=True)
class Trial:
    coverage: Coverage
    tried: list[State]
    rejected: State | None  # shrunk


def coverage_of(existing: int, tried: int, paths: int, covered: int) -> Coverage:
    magnitude = round(math.log10(max(existing, 1)), 2)
    return Coverage(min(existing, MAX_COUNT), magnitude, tried, tried == existing, paths, covered)


def try_states(
    oracle: Oracle,
    timeline: Timeline,
    budget: int,
    seed: int,
    *,
    beyond: Timeline | None = None,
    progress: Progress | None = None,
) -> Trial:
    """Check up to `budget` states, and stop at the first that is rejected."""
    selection = select_states(timeline, budget, seed, beyond)
    states = in_order(timeline, selection.states)
    index = _first_repeated(oracle, states, 0, progress)
    tried = states if index is None else states[: index + 1]
    coverage = coverage_of(selection.existing, len(tried), selection.paths, selection.paths_covered)
    rejected = None if index is None else shrink(timeline, states[index], oracle.rejection)
    return Trial(coverage, tried, rejected)


class FirstBug:
    """Stops at the first bug. What it has found can be read after an interruption too."""

    def __init__(self, oracle: Oracle, sampling: Sampling, focus: Collection[int] = ()) -> None:
        self._oracle, self.diagnoser = oracle, Diagnoser(oracle)
        self._timeline = Timeline(oracle.recording, sampling.reading)
        self._selection = select_states(self._timeline, sampling.budget, sampling.seed, None, focus)
        self._states = in_order(self._timeline, self._selection.states)
        self._suspect: int | None = None
        self.causes: list[Cause] = []

    def run(self, progress: Progress | None) -> None:
        start = 0
        while (index := _first_repeated(self._oracle, self._states, start, progress)) is not None:
            self._suspect = index
            if self.conclude():
                return
            self._suspect, start = None, index + 1

    def conclude(self) -> bool:
        """Diagnose the state that has failed, if that is not done."""
        if self._suspect is not None and not self.causes:
            cause = self.diagnoser.confirmed_cause(self._timeline, self._states[self._suspect])
            self.causes += filter(None, [cause])
        return bool(self.causes)

    @property
    def tried(self) -> list[State]:
        states = self._states if self._suspect is None else self._states[: self._suspect + 1]
        return list(filter(self._oracle.has_judged, states)) if self._oracle.is_frozen else states

    @property
    def coverage(self) -> Coverage:
        chosen = self._selection
        return coverage_of(chosen.existing, len(self.tried), chosen.paths, chosen.paths_covered)


def in_order(timeline: Timeline, states: list[State]) -> list[State]:
    """Neighbours in time differ in few pages, and of several failures the earliest is plainest.
    A whole write that is lost is plainer than a torn one, and that than what only btrfs does."""

    def rank(state: State) -> tuple[bool, bool, State]:
        return timeline.is_only_on_btrfs(state), any(timeline.files.torn(state.dropped)), state

    starts = range(0, len(states), _BATCH)
    return [state for at in starts for state in sorted(states[at : at + _BATCH], key=rank)]


def _first_repeated(
    oracle: Oracle, states: list[State], start: int, progress: Progress | None
) -> int | None:
    """The first state from `start` on that is rejected, and is so again."""
    while (index := oracle.first_rejected(states[start:], progress)) is not None:
        if oracle.confirms(states[start + index], in_full=False):
            return start + index
        start += index + 1
    return None
