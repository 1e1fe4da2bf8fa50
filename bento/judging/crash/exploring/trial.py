"""The crash test of one recorded run."""

import math
from dataclasses import dataclass

from bento.judging.crash.diagnosis.shrink import shrink
from bento.judging.crash.exploring.states import select_states
from bento.judging.crash.judges.oracle import Oracle, Progress
from bento.judging.crash.storage.timeline import State, Timeline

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
    # Neighbours in time differ in few pages, and of several failures the earliest is the plainest.
    states = [
        state
        for start in range(0, len(selection.states), _BATCH)
        for state in sorted(selection.states[start : start + _BATCH])
    ]
    index = oracle.first_rejected(states, progress)
    tried = states if index is None else states[: index + 1]
    coverage = coverage_of(selection.existing, len(tried), selection.paths, selection.paths_covered)
    rejected = None if index is None else shrink(timeline, states[index], oracle.rejection)
    return Trial(coverage, tried, rejected)
