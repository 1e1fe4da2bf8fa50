"""Why an image fails that lacks a store: which flush or fence is missing, or comes too late."""

from bisect import bisect_left
from collections.abc import Hashable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.diagnosis.causes import Cause, Race
from bento.judging.crash.diagnosis.origins import Origins
from bento.judging.crash.recording.columns import count_below
from bento.judging.crash.recording.run import Recording, State
from bento.judging.crash.storage.timeline import Timeline
from bento.judging.model import FENCING, PERSISTS_AT_FENCE, WORDS_PER_LINE, Route
from bento.judging.model.bulk import next_of_thread
from bento.running.events import FLUSHES, Kind

# Stores are taken for parts of one object if they lie this many words apart, or less. Two functions
# that fill in one object, as a constructor and a copy do, may leave more between them.
_FIELD_GAP, _OBJECT_GAP = 5, 64
_MOST_NEIGHBOURS = 4096


class Ordering:
    def __init__(self, recording: Recording, origins: Origins) -> None:
        self._recording, self._origins, self._writes = recording, origins, recording.writes

    def cause(self, timeline: Timeline, original: Timeline, state: State) -> Cause:
        """`state` is shrunk, so it passes if its first lost write persists. `original` is the
        timeline with no bug mended."""
        late, last = self._writes[state.lost[0]], timeline.last_kept_write(state)
        moment = timeline.last_kept_step(state)
        overtaker = last if last >= 0 and self._writes[last].step == moment else None
        race = Race(state.lost[0], overtaker)
        if moment == late.step:
            keys: set[Hashable] = {("torn", self._origins.lines.item(race.late))}
            return Cause("not-atomic", state, [race], False, keys)
        kind, race = self._classify(race, moment)
        cause = Cause(kind, state, [race], True, set())
        self._add_keys(cause, original, moment)
        return cause

    def _classify(self, race: Race, moment: int) -> tuple[str, Race]:
        late, barriers, exchange = (
            self._writes[race.late],
            self._recording.barriers,
            self._recording.exchange,
        )
        after = slice(count_below(barriers.step, late.step), None)
        fence = next_of_thread(barriers, FENCING, np.array([late.thread]), np.array([late.step]))[0]
        told = sorted({*exchange.request_steps, *exchange.output_steps})
        is_together = bisect_left(told, late.step) == bisect_left(told, moment)
        race = race._replace(is_fenced=bool(fence < moment), is_in_one_operation=is_together)
        covers = (barriers.line[after] <= late.line) & (
            late.line < (barriers.line + barriers.lines)[after]
        )
        flushes = np.flatnonzero(covers & np.isin(barriers.kind[after], (*FLUSHES, Kind.MSYNC)))
        flush = barriers[after.start + int(flushes[0])] if len(flushes) else None
        if flush and flush.step < moment and flush.kind in PERSISTS_AT_FENCE:
            return "missing-fence", race._replace(flush_site=flush.site)
        if late.route == Route.NON_TEMPORAL:
            return "missing-fence", race
        if flush and self._is_same_operation(race, moment, flush.step):
            return "wrong-order", race
        return "missing-flush", race

    def _is_same_operation(self, race: Race, moment: int, flush: int) -> bool:
        """Otherwise the flush was meant for some later store to the line."""
        exchange, before = self._recording.exchange, self._recording.writes_before
        requests, outputs = exchange.request_steps, exchange.output_steps
        overtaker, stored = race.overtaker, self._writes[race.late].step
        if bisect_left(requests, stored) != bisect_left(requests, flush):
            return False
        between = slice(before(moment + 1), before(flush))
        if overtaker is None:
            return between.start == between.stop
        repeats = (self._writes.site[between] == self._writes.site[overtaker]).any()
        return not repeats and bisect_left(outputs, moment) == bisect_left(outputs, flush)

    def _add_keys(self, cause: Cause, original: Timeline, moment: int) -> None:
        """Bugs are one if one flush or one fence would mend both."""
        origins, lines, kind = self._origins, self._origins.lines, cause.kind
        late, overtaker = cause.races[0][:2]
        line, source = lines.item(late), origins.place(late).source_line
        later = None if overtaker is None else lines.item(overtaker)
        cause.keys |= {("record", origins.records[line]), (kind, later, line), (later, line)}
        if origins.persists_itself(late):
            cause.keys.add(source)  # the bug is that function's own, whoever calls it
        if later is not None:
            cause.keys.add((kind, later, source if kind == "missing-flush" else "any store"))
        recording = self._recording
        first = max(
            recording.writes_before(recording.operation_at(self._writes[late].step).start),
            late - _MOST_NEIGHBOURS,
        )
        stop = min(recording.writes_before(moment + (later is None)), late + _MOST_NEIGHBOURS)
        unsafe = first + np.flatnonzero(original.last_unsafe[first:stop] > moment)
        in_line = self._writes.word[unsafe] // WORDS_PER_LINE == self._writes[late].line
        cause.neighbours |= {(later, each) for each in lines[unsafe[in_line]].tolist()}
        if kind != "missing-fence":
            unsafe = one_object(self._recording, origins, late, unsafe, _FIELD_GAP)
        cause.neighbours |= {(kind, later, each) for each in lines[unsafe].tolist()}


def one_object(
    recording: Recording, origins: Origins, write: int, others: NDArray[np.intp], gap: int
) -> NDArray[np.intp]:
    """Those of the other writes that are joined to this one by short gaps in memory."""
    rows = np.union1d(others, [write])
    rows = rows[np.argsort(recording.writes.word[rows], kind="stable")]
    words = recording.writes.word[rows].tolist()
    is_apart = [
        b - a > (gap if origins.function(first) == origins.function(second) else _OBJECT_GAP)
        and a // WORDS_PER_LINE != b // WORDS_PER_LINE
        for (first, second), (a, b) in zip(pairwise(rows.tolist()), pairwise(words), strict=True)
    ]
    objects = np.cumsum([False, *is_apart])
    joined: NDArray[np.intp] = rows[objects == objects[rows == write]]
    return joined
