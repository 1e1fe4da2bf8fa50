"""Finding by experiment the store at fault: its persisting, or undoing, makes an image pass."""

from collections.abc import Collection, Hashable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.diagnosis.atomicity import Atomicity
from bento.judging.crash.diagnosis.causes import Cause, Race
from bento.judging.crash.diagnosis.ordering import Ordering, one_object
from bento.judging.crash.diagnosis.origins import Origins
from bento.judging.crash.diagnosis.shrink import shrink
from bento.judging.crash.diagnosis.syncs import Syncs
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.judges.rejection import Rejection
from bento.judging.crash.recording.pmdk import Pmdk
from bento.judging.crash.storage.timeline import State, Timeline

_ATTEMPTS = 3
# One call adds a whole object to a transaction, of which the program may then change a few fields.
_LOGGED_GAP = 24


class Diagnoser:
    def __init__(
        self,
        oracle: Oracle,
        origin_numbers: dict[Hashable, int] | None = None,
        earlier: Sequence[Cause] = (),
    ) -> None:
        """`earlier` are the causes in other runs, which share the `origin_numbers`."""
        self._earlier = earlier
        self._oracle, self._recording = oracle, oracle.recording
        self._writes = oracle.recording.writes
        self.origins = Origins(oracle.recording, origin_numbers)
        self._ordering = Ordering(oracle.recording, self.origins)
        self.syncs = Syncs(oracle.recording, self.origins, oracle.rejection)
        self._atomicity = Atomicity(oracle, self.origins, self.syncs.origins, earlier)
        self._pmdk = Pmdk(oracle.recording)
        self._unmended = cache(lambda reading: Timeline(oracle.recording, reading))

    def record_of(self, race: Race) -> NDArray[np.intp]:
        """All the run's writes by the late store's line and its fellows, but the overtaker's."""
        late, other = (self.origins.lines.item(race.late if n is None else n) for n in race[:2])
        return self.origins.writes_of_record(late, other)

    def harm_of_loss(self, state: State) -> Rejection | None:
        """The state's rejection, unless it fails in the same way with nothing lost."""
        harm, lossless = map(self._oracle.rejection, (state, State(state.step)))
        return None if harm and lossless and harm.answers == lossless.answers else harm

    def confirmed_cause(
        self, timeline: Timeline, state: State, known: Collection[Cause] = ()
    ) -> Cause | None:
        """None if the failure does not come again. One that does not may mislead an attempt."""
        for _ in range(_ATTEMPTS):
            if not self._oracle.rejection(state):
                return None
            cause = self.diagnose(timeline, state, known)
            is_new = not any(map(cause.is_same_bug, [*known, *self._earlier]))
            if cause in known or self._oracle.confirms(cause.state, in_full=is_new):
                return cause
            if not self._oracle.confirms(state):
                return None
        cause.state = state
        return cause

    def diagnose(self, timeline: Timeline, state: State, known: Collection[Cause] = ()) -> Cause:
        """One of the known causes, or a new one, which may yet be the same bug."""
        rejection, recording = self._oracle.rejection, self._recording
        while state.dropped and self.harm_of_loss(state):
            if not (state := shrink(timeline, state, self.harm_of_loss)).dropped:
                break
            found = self.syncs.cause(timeline, state)
            if isinstance(found, Cause):
                return found
            state = found
        if self.harm_of_loss(state):
            state = shrink(timeline, state, self.harm_of_loss)
            kept = timeline.last_kept_step(state) + 1
            if state.lost and self._writes[state.lost[0]].step < kept:
                unmended = self._unmended(timeline.reading) if known else timeline
                return self._in_transaction(self._ordering.cause(timeline, unmended, state), known)
            # It equals an earlier crash that loses nothing.
            if rejection(State(kept)):
                state = State(max(kept, recording.first_crash))
        if rejection(State(state.step)):
            return self._in_transaction(self._atomicity.cause(state.step, list(known)), known)
        if state.dropped or not self._writes:
            return self._atomicity.of_last_change(state)
        write = state.lost[0] if state.lost else max(recording.writes_before(state.step) - 1, 0)
        keys = {("late", self.origins.lines.item(write))}
        return Cause("wrong-order", state, [Race(write, None)], False, {*keys})

    def _in_transaction(self, cause: Cause, known: Collection[Cause]) -> Cause:
        """A store that a transaction has logged is rolled back before the commit, and flushed by
        it. So one that can do harm, by persisting early or by being lost, was not logged."""
        if cause in known or cause.change or not self._pmdk.has_transactions:
            return cause
        late, overtaker = cause.races[0][:2]
        if cause.state.lost and self._pmdk.is_own_work(self._writes[late].site):
            # The transaction has not committed after all.
            uncommitted = State(self._writes[late].step)
            if self._oracle.rejection(uncommitted):
                return self._in_transaction(
                    self._atomicity.cause(uncommitted.step, list(known)), known
                )
        is_flushed_by_hand = cause.kind == "missing-fence" and not self._pmdk.is_own_work(
            cause.races[0].flush_site or self._writes[late].site
        )
        for write in () if is_flushed_by_hand else (overtaker, late):
            if write is not None and (steps := self._pmdk.transaction_of(write)):
                return self._missing_log(cause.state, write, steps)
        return cause

    def _missing_log(self, state: State, write: int, steps: range) -> Cause:
        lines, before = self.origins.lines, self._recording.writes_before
        rows = np.arange(before(steps.start), before(steps.stop))
        sites = self._writes.site[rows]
        own = [site for site in np.unique(sites).tolist() if not self._pmdk.is_own_work(site)]
        near = one_object(
            self._recording, self.origins, write, rows[np.isin(sites, own)], _LOGGED_GAP
        )
        line = lines.item(write)
        cause = Cause("missing-log", state, [Race(write, None)], False, {("log", line)})
        cause.keys.add(("atomic", line))
        if not self.origins.has_one_store(write):
            cause.keys.add(self.origins.place(write).source_line)  # its function should log it
        cause.neighbours |= {("log", each) for each in lines[near].tolist()}
        return cause
