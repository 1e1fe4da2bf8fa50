"""Going on after a failure, so as to find each bug once.

Each ordering bug that is found is mended in the timeline, by flushes that the run never had. So it
neither shows again nor hides another.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.diagnosis.causes import Cause, Diagnoser
from bento.judging.crash.exploring.sampling import Sampler
from bento.judging.crash.exploring.states import (
    FRUITLESS_DRAWS,
    every_state,
    states_at_least,
    with_unsynced_lost,
)
from bento.judging.crash.exploring.trial import Coverage, coverage_of
from bento.judging.crash.judges.oracle import Oracle, Progress
from bento.judging.crash.storage.timeline import State, Timeline
from bento.judging.crash.workload import Sampling
from bento.judging.model import WORDS_PER_LINE

_BATCH = 48
# Crashes just after a store are no longer tried once this many, and most, had a known cause.
_ENOUGH_REPEATS = 4
# No line of the program, such as a call to an allocator, gets more than this many even shares.
_MOST_SHARES = 3


class Hunt:
    def __init__(self, oracle: Oracle, sampling: Sampling) -> None:
        self._oracle, self._sampling, self._recording = oracle, sampling, oracle.recording
        self._diagnoser = Diagnoser(oracle)
        self._original = self._timeline = Timeline(oracle.recording, sampling.reading)
        self._added: list[NDArray[np.int64]] = []
        self._seen: set[Hashable] = set()
        self._draws, self._repeats = Counter[Hashable](), Counter[Hashable]()
        self._covered: set[int] = set()
        self._known: dict[Hashable, Cause] = {}
        self._overtakers: dict[int, Hashable] = {}
        self.tried: list[State] = []

    def run(self, progress: Progress | None) -> tuple[list[Cause], Coverage]:
        budget = self._sampling.budget
        everything = every_state(self._original, budget)
        states = iter(everything) if everything is not None else self._sample()
        while batch := sorted(islice(states, min(_BATCH, budget - len(self.tried)))):
            self.tried += batch
            allowed = [state for state in batch if self._is_possible(state)]
            for index in self._oracle.all_rejected(allowed):
                if self._is_possible(allowed[index]):
                    self._learn_from(allowed[index])
            if progress:
                progress(len(self.tried), len(everything or range(budget)))
        paths = Sampler(self._original, 0).paths
        if everything is not None:
            coverage = coverage_of(len(everything), len(everything), len(paths), len(paths))
        else:
            existing = states_at_least(self._original, self._original.state_count.total, self.tried)
            coverage = coverage_of(
                existing, len(self.tried), len(paths), len(paths & self._covered)
            )
        return list(self._known.values()), coverage

    def _is_possible(self, state: State) -> bool:
        return self._timeline is self._original or self._timeline.allows(state)

    def _sample(self) -> Iterator[State]:
        fruitless = 0
        while True:
            timeline = self._timeline
            sampler = Sampler(timeline, self._sampling.seed + len(self._added))
            sampler.covered = self._covered
            for state in with_unsynced_lost(timeline, sampler.draw()):
                fingerprint, place = self._recording.fingerprint(state), self._place(state)
                # With a loss, the few crashes that no known bug spoils may show another.
                part = 0.9 if state.lost else 0.3
                is_spent = self._repeats[place] >= max(_ENOUGH_REPEATS, part * self._draws[place])
                share = _BATCH + _MOST_SHARES * len(self._seen) / len(self._diagnoser.records)
                if (
                    fingerprint in self._seen
                    or is_spent
                    or (self._draws[place] > share and fruitless < FRUITLESS_DRAWS)
                ):
                    if (fruitless := fruitless + 1) > 10 * FRUITLESS_DRAWS:
                        return
                    continue
                self._seen.add(fingerprint)
                self._draws[place] += 1
                fruitless = 0
                yield state
                if self._timeline is not timeline:
                    break
            else:
                return

    def _place(self, state: State) -> Hashable:
        last = self._timeline.last_kept_write(state)
        return self._diagnoser.lines.item(last) if last >= 0 else None, bool(state.lost)

    def _learn_from(self, state: State) -> None:
        if self._repeats[self._place(state)] and not self._diagnoser.harm_of_loss(state):
            self._repeats[self._place(state)] += 1
            return
        cause = self._diagnoser.diagnose(self._timeline, state, self._known)
        if (
            cause.kind == "wrong-order"
            and cause.is_mendable
            and (later := cause.races[0].overtaker) is not None
        ):
            # All the stores that one store overtakes are one bug.
            cause.key = self._overtakers.setdefault(self._diagnoser.lines[later], cause.key)
        first = self._known.setdefault(cause.key, cause)
        if not cause.is_mendable:
            self._repeats[self._place(state)] += 1
            return
        self._added.append(self._mending(cause))
        if first is not cause and first.kind != cause.kind == "wrong-order":
            cause.races += first.races
            self._known[cause.key] = cause
        elif first is not cause:
            first.races += cause.races
        self._timeline = Timeline(
            self._recording, self._sampling.reading, added=np.concatenate(self._added, axis=1)
        )

    def _mending(self, cause: Cause) -> NDArray[np.int64]:
        """The steps and lines of flushes: at once, or just before each store that would
        overtake."""
        writes, lines, race = self._recording.writes, self._diagnoser.lines, cause.races[0]
        is_overtaken = cause.kind == "wrong-order" and race.overtaker is not None
        own = (
            self._diagnoser.record_of(race)
            if is_overtaken
            else np.flatnonzero(lines == lines[race.late])
        )
        steps = writes.step[own].astype(np.int64) + 1
        if is_overtaken:
            overtaking = writes.step[lines == lines[race.overtaker]]
            following = overtaking.searchsorted(steps)
            own, steps = (
                own[following < len(overtaking)],
                overtaking[following[following < len(overtaking)]],
            )
        return np.stack([steps, writes.word[own] // WORDS_PER_LINE])
