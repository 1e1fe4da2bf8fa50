"""Going on after a failure, so as to find each bug once.

Each ordering bug that is found is mended in the timeline, by flushes or syncs that the run never
had. So it neither shows again nor hides another.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.diagnosis.causes import Cause
from bento.judging.crash.diagnosis.diagnoser import Diagnoser
from bento.judging.crash.exploring.earlier import Earlier, Mend
from bento.judging.crash.exploring.sampling import Sampler
from bento.judging.crash.exploring.states import (
    FRUITLESS_DRAWS,
    every_state,
    states_at_least,
)
from bento.judging.crash.exploring.trial import Coverage, coverage_of, in_order
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.inodes import Sync
from bento.judging.crash.storage.timeline import State, Timeline
from bento.judging.crash.workload import Sampling
from bento.judging.model import WORDS_PER_LINE
from bento.support.progress import Progress

_BATCH = 48
# Crashes just after a store are no longer tried once this many, and most, had a known cause.
_ENOUGH_REPEATS = 4
# No line of the program, such as a call to an allocator, gets more than this many even shares.
_MOST_SHARES = 3


class Hunt:
    def __init__(
        self,
        oracle: Oracle,
        sampling: Sampling,
        focus: Collection[int] = (),
        earlier: Earlier | None = None,
    ) -> None:
        self._focus, self._earlier = focus, earlier or Earlier()
        self._oracle, self._sampling, self._recording = oracle, sampling, oracle.recording
        self.diagnoser = Diagnoser(oracle, self._earlier.origins, self._earlier.causes)
        self._original = self._timeline = Timeline(oracle.recording, sampling.reading)
        self._added = list(map(self._flushes, self._earlier.mends))
        self._syncs: list[Sync] = []
        self._tearing: set[Hashable] = set()  # the origins of the known torn writes
        self._timelines = 0  # how many mended ones there have been
        self._seen: set[Hashable] = set()
        self._draws, self._repeats = Counter[Hashable](), Counter[Hashable]()
        self._covered: set[int] = set()
        self._everything = every_state(self._original, sampling.budget)
        self._suspect: State | None = None
        self.causes: list[Cause] = []
        self.mends: list[Mend] = []
        self.tried: list[State] = []
        if self._added:
            self._use_mends()

    def run(self, progress: Progress | None) -> None:
        budget, everything = self._sampling.budget, self._everything
        states = iter(everything) if everything is not None else self._sample()
        while batch := list(islice(states, min(_BATCH, budget - len(self.tried)))):
            batch = in_order(self._original, batch)
            # One failure at a time, since what is learnt from it may rule out the next.
            while batch:
                allowed = [state for state in batch if self._is_possible(state)]
                index = self._oracle.first_rejected(allowed)
                done = len(batch) if index is None else batch.index(allowed[index]) + 1
                self.tried += batch[:done]
                del batch[:done]
                if index is not None:
                    self._learn_from(allowed[index])
            if progress:
                progress(len(self.tried), len(everything or range(budget)))

    def conclude(self) -> None:
        """Diagnose the state that has failed, if that is not done."""
        if self._suspect is not None:
            self._learn_from(self._suspect)

    @property
    def coverage(self) -> Coverage:
        paths, tried = Sampler(self._original, 0).paths, len(self.tried)
        if self._everything is not None:
            return coverage_of(len(self._everything), tried, len(paths), len(paths))
        existing = states_at_least(self._original, self._original.state_count.total, self.tried)
        return coverage_of(existing, tried, len(paths), len(paths & self._covered))

    def _is_possible(self, state: State) -> bool:
        return not self._has_known_tear(state) and (
            self._timeline is self._original or self._timeline.allows(state)
        )

    def _has_known_tear(self, state: State) -> bool:
        origin, torn = self.diagnoser.syncs.origins.of, self._original.files.torn(state.dropped)
        return bool(self._tearing) and any(origin(c.event.site) in self._tearing for c in torn)

    def _sample(self) -> Iterator[State]:
        fruitless = 0
        places = len(np.unique(self.diagnoser.origins.lines)) + len(self._recording.file_sites)
        while True:
            timeline = self._timeline
            sampler = Sampler(timeline, self._sampling.seed + self._timelines, None, self._focus)
            sampler.covered = self._covered
            for state in sampler.draw():
                fingerprint, place = self._recording.fingerprint(state), self._place(state)
                # With a loss, the few crashes that no known bug spoils may show another.
                part = 0.9 if state.lost or state.dropped else 0.3
                is_spent = self._repeats[place] >= max(_ENOUGH_REPEATS, part * self._draws[place])
                share = _BATCH + _MOST_SHARES * len(self._seen) / places
                if (
                    fingerprint in self._seen
                    or is_spent
                    or self._has_known_tear(state)
                    or self._recording.is_excused(state.step)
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
        last, history = self._timeline.last_kept_write(state), self._recording.files
        change = state.dropped[0][0] if state.dropped else self._timeline.last_kept_change(state)
        if change >= 0 and not state.lost:
            event = history.changes[change].event
            if state.dropped or last < 0 or self._recording.writes[last].step < event.step:
                return "file", event.site, bool(state.dropped)
        return self.diagnoser.origins.lines.item(last) if last >= 0 else None, bool(state.lost)

    def _learn_from(self, state: State) -> None:
        if self._repeats[self._place(state)] and not self.diagnoser.harm_of_loss(state):
            self._repeats[self._place(state)] += 1
            return
        is_first = not self.causes and not self._earlier.causes
        if is_first and self._oracle.confirms(state, in_full=False):
            self._suspect = state
        cause = self.diagnoser.confirmed_cause(self._timeline, state, self.causes)
        self._suspect = None
        if cause is None:
            return
        is_new = cause not in self.causes
        if not (cause.is_mendable or cause.lacks_sync):
            self._repeats[self._place(state)] += 1
        # A flush keeps a store that was not logged from being lost, if not from persisting early.
        is_mended = is_new and (cause.is_mendable or cause.kind == "missing-log")
        if is_mended:
            self.mends.append(self._mend(cause))
            self._added.append(self._flushes(self.mends[-1]))
        elif is_mended := cause.lacks_sync:
            self._syncs += self.diagnoser.syncs.mending(cause)
        elif cause.kind == "torn-write" and cause.change:
            self._tearing.add(self.diagnoser.syncs.origins.of(cause.change.site))
        if is_new:
            self._add(cause)
        if is_mended:
            self._use_mends()

    def _add(self, cause: Cause) -> None:
        same = [*filter(cause.is_same_bug, self.causes), cause]
        # Where a flush comes late, that says the most about the bug.
        first = next((each for each in same if each.kind == "wrong-order"), same[0])
        if first is cause and len(same) > 1 and not self._oracle.confirms(cause.state):
            first = same[0]
        for other in same:
            if other is not first:
                first.absorb(other)
        causes = (first if each is same[0] else each for each in [*self.causes, cause])
        self.causes = list(dict.fromkeys(c for c in causes if c is first or c not in same))

    def _mend(self, cause: Cause) -> Mend:
        origin, (late, overtaker, *_) = self.diagnoser.origins.lines.item, cause.races[0]
        if cause.kind == "wrong-order" and overtaker is not None:
            return Mend(origin(late), origin(overtaker))
        return Mend(origin(late), None)

    def _flushes(self, mend: Mend) -> NDArray[np.int64]:
        """Their steps and lines."""
        writes, origins = self._recording.writes, self.diagnoser.origins
        if mend.overtaker is None:
            own = np.flatnonzero(origins.lines == mend.late)
            steps = writes.step[own].astype(np.int64) + 1
        else:
            own = origins.writes_of_record(mend.late, mend.overtaker)
            overtaking = writes.step[origins.lines == mend.overtaker]
            following = overtaking.searchsorted(writes.step[own] + 1)
            is_followed = following < len(overtaking)
            own, steps = own[is_followed], overtaking[following[is_followed]]
        return np.stack([steps, writes.word[own] // WORDS_PER_LINE])

    def _use_mends(self) -> None:
        self._timelines += 1
        added = np.concatenate(self._added, axis=1) if self._added else None
        self._timeline = Timeline(
            self._recording, self._sampling.reading, added=added, syncs=self._syncs
        )
