"""Why a crash state fails: which store is at fault, and what overtook it."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.diagnosis.shrink import Trials, last_failing, shrink
from bento.judging.crash.judges.checker import Rejection
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.columns import count_below
from bento.judging.crash.storage.timeline import State, Timeline
from bento.judging.model import FENCING, PERSISTS_AT_FENCE, Route
from bento.judging.model.bulk import next_of_thread
from bento.running.events import FLUSHES, Kind

KINDS = {
    "missing-flush": "A store is not flushed before something that relies on it.",
    "missing-fence": (
        "A store is flushed, but no fence completes that before something that relies on it."
    ),
    "wrong-order": "A store is persisted only after a later one that relies on it.",
    "not-atomic": "A crash between two stores breaks the data, in whichever order they persist.",
}
_FIRST_STORES = 12
_SWAPS_TRIED = 24


class Race(NamedTuple):
    """Indexes of writes. With no overtaker, an acknowledgement or an operation's end overtook
    it."""

    late: int
    overtaker: int | None
    flush_site: int = 0  # of the flush that lacks its fence
    is_fenced: bool = False  # a fence lies between the two
    is_in_one_operation: bool = True


@dataclass
class Cause:
    kind: str
    state: State
    races: list[Race]  # the first is the state's own
    is_mendable: bool  # by flushes and fences
    key: Hashable = field(repr=False)


class Diagnoser:
    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self._recording = oracle, oracle.recording
        self._writes = oracle.recording.writes

    @cached_property
    def lines(self) -> NDArray[np.int32]:
        """For each write, a number for the line of the user's own source that made it."""
        numbers: dict[Hashable, int] = {}
        by_site = np.zeros(len(self._recording.trace.sites), np.int32)
        for site in np.unique(self._writes.site).tolist():
            line = self._recording.places.call_path(site).origin.source_line
            by_site[site] = numbers.setdefault(line, len(numbers))
        return by_site[self._writes.site]

    @cached_property
    def records(self) -> list[int]:
        """For each of those lines, a number that it shares with the lines that fill in the same
        record: those whose stores follow each other at once, in time and in memory."""
        writes, lines = self._writes, self.lines
        follows = (
            (np.diff(writes.step) == 1) & (abs(np.diff(writes.word)) <= 2) & (np.diff(lines) != 0)
        )
        pairs = Counter(zip(lines[:-1][follows].tolist(), lines[1:][follows].tolist(), strict=True))
        entered = np.bincount(lines[np.diff(lines, prepend=-1) != 0])
        records = list(range(len(entered)))
        for (first, second), count in pairs.items():
            if 2 * count > entered[second]:
                records = [records[first] if each == records[second] else each for each in records]
        return records

    def record_of(self, race: Race) -> NDArray[np.intp]:
        """All the run's writes by the late store's line and its fellows, but the overtaker's."""
        late, other = (self.lines[race.late if n is None else n] for n in race[:2])
        fellows = np.array(self.records)[self.lines] == self.records[late]
        return np.flatnonzero(fellows & ((self.lines != other) | (self.lines == late)))

    def harm_of_loss(self, state: State) -> Rejection | None:
        """The state's rejection, unless it fails in the same way with nothing lost."""
        harm, lossless = map(self._oracle.rejection, (state, state._replace(lost=())))
        return None if harm and lossless and harm.answers == lossless.answers else harm

    def diagnose(self, timeline: Timeline, state: State, known: dict[Hashable, Cause]) -> Cause:
        rejection = self._oracle.rejection
        if self.harm_of_loss(state):
            state = shrink(timeline, state, self.harm_of_loss)
            kept = timeline.last_kept_step(state) + 1
            if state.lost and self._writes[state.lost[0]].step < kept:
                return self._ordering(timeline, state)
            # It equals an earlier crash that loses nothing.
            state = (
                state._replace(step=max(kept, self._recording.first_crash))
                if rejection(State(kept))
                else state
            )
        return self._atomicity(
            state._replace(lost=()) if rejection(state._replace(lost=())) else state, known
        )

    def _ordering(self, timeline: Timeline, state: State) -> Cause:
        late, last = self._writes[state.lost[0]], timeline.last_kept_write(state)
        moment = timeline.last_kept_step(state)
        overtaker = last if last >= 0 and self._writes[last].step == moment else None
        race, line = Race(state.lost[0], overtaker), int(self.lines[state.lost[0]])
        if moment == late.step:
            return Cause("not-atomic", state, [race], False, ("torn", line))
        key, barriers = ("record", self.records[line]), self._recording.barriers
        after = slice(count_below(barriers.step, late.step), None)
        fence = next_of_thread(barriers, FENCING, np.array([late.thread]), np.array([late.step]))[0]
        told = sorted(
            {*self._recording.exchange.request_steps, *self._recording.exchange.output_steps}
        )
        is_together = bisect_left(told, late.step) == bisect_left(told, moment)
        race = race._replace(is_fenced=bool(fence < moment), is_in_one_operation=is_together)
        covers = (barriers.line[after] <= late.line) & (
            late.line < (barriers.line + barriers.lines)[after]
        )
        flushes = np.flatnonzero(covers & np.isin(barriers.kind[after], (*FLUSHES, Kind.MSYNC)))
        flush = barriers[after.start + int(flushes[0])] if len(flushes) else None
        if flush and flush.step < moment and flush.kind in PERSISTS_AT_FENCE:
            return Cause(
                "missing-fence",
                state,
                [race._replace(flush_site=flush.site)],
                True,
                key,
            )
        if late.route == Route.NON_TEMPORAL:
            return Cause("missing-fence", state, [race], True, key)
        if flush and self._is_same_operation(overtaker, moment, flush.step):
            return Cause("wrong-order", state, [race], True, key)
        return Cause("missing-flush", state, [race], True, key)

    def _is_same_operation(self, overtaker: int | None, moment: int, flush: int) -> bool:
        """Otherwise the flush was meant for some later store to the line."""
        exchange, before = self._recording.exchange, self._recording.writes_before
        requests, outputs = exchange.request_steps, exchange.output_steps
        if bisect_left(requests, moment) != bisect_left(requests, flush):
            return False
        between = slice(before(moment + 1), before(flush))
        if overtaker is None:
            return between.start == between.stop
        repeats = (self._writes.site[between] == self._writes.site[overtaker]).any()
        return not repeats and bisect_left(outputs, moment) == bisect_left(outputs, flush)

    def _atomicity(self, state: State, known: dict[Hashable, Cause]) -> Cause:
        recording, trials = self._recording, Trials(self._oracle.rejection)
        if state.lost or state.loses_unsynced:
            write = state.lost[0] if state.lost else max(recording.writes_before(state.step) - 1, 0)
            return Cause(
                "wrong-order", state, [Race(write, None)], False, ("files", int(self.lines[write]))
            )
        requests = recording.exchange.request_steps
        begun = bisect_left(requests, state.step)
        floor = max(recording.first_crash, requests[begun - 1] + 1 if begun else 0)
        step = last_failing(lambda step: trials.fails(State(step)), state.step, floor)
        first = max(recording.writes_before(step) - 1, 0)
        if cause := known.get(("atomic", int(self.lines[first]))):
            return cause
        if requests:
            # A long operation may break the data early on, and then again and again.
            earlier = range(recording.writes_before(floor), first)
            starts = {int(self.lines[index]): index for index in reversed(earlier)}
            suspects = sorted(
                i
                for line, i in starts.items()
                if ("atomic", line) in known or i < earlier.start + _FIRST_STORES
            )
            first = next(
                (i for i in suspects if trials.fails(State(self._writes[i].step + 1))), first
            )
            step = min(step, self._writes[first].step + 1) if first in suspects else step
        key = ("atomic", int(self.lines[first]))
        if key in known:
            return known[key]
        ceiling = requests[begun] + 1 if begun < len(requests) else recording.steps
        mended = last_failing(lambda step: trials.fails(State(step)), step, ceiling) + 1
        last = recording.writes_before(min(mended, recording.steps)) - 1
        is_acknowledgement = (
            recording.writes_before(step) == 0 or self._writes[first].step + 1 < step
        )
        if (
            is_acknowledgement
            and last > first
            and recording.output_before(step) > recording.output_before(step - 1)
        ):
            return Cause("wrong-order", State(step), [Race(last, None)], False, key)
        if last > first and not is_acknowledgement and self._could_come_last(first, last):
            return Cause("wrong-order", State(step), [Race(last, first)], False, key)
        return Cause("not-atomic", State(step), [Race(first, None)], False, key)

    def _could_come_last(self, first: int, last: int) -> bool:
        """Whether the data is sound with only this store missing, wherever the run makes it."""
        writes, before = self._writes, self._recording.writes_before
        if (writes.word[first + 1 : last + 1] == writes.word[first]).any() or self.lines[
            first
        ] == self.lines[last]:
            return False
        span, requests = (
            writes[last].step - writes[first].step,
            self._recording.exchange.request_steps,
        )
        others = np.flatnonzero(writes.site == writes.site[first])
        tried = []
        for index in [first, *others[:: max(len(others) // _SWAPS_TRIED, 1)].tolist()]:
            start, end = (
                writes[index].step,
                min(writes[index].step + span, self._recording.steps - 1),
            )
            final = before(end + 1) - 1
            if writes.site[final] == writes.site[last] and bisect_right(
                requests, start
            ) == bisect_right(requests, end):
                tried.append(
                    State(writes[final].step + 1, tuple(range(before(start), before(start + 1))))
                )
        return self._oracle.first_rejected(tried) is None
