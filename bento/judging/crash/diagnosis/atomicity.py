"""Why an image fails in which everything has persisted: what broke the data, and for how long."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from bento.judging.crash.diagnosis.causes import Cause, Race
from bento.judging.crash.diagnosis.origins import Origins
from bento.judging.crash.diagnosis.shrink import Trials, last_failing
from bento.judging.crash.diagnosis.syncs import FileOrigins
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.file_events import FileEvent
from bento.judging.crash.recording.run import State

_FIRST_STORES = 12
_SWAPS_TRIED = 24
# A store has come too soon only if it waits for one record. If it waits for more, the whole update
# is at fault, from that store on.
_RECORD_LINES = 3


class Atomicity:
    def __init__(
        self, oracle: Oracle, origins: Origins, file_origins: FileOrigins, earlier: Sequence[Cause]
    ) -> None:
        self._file_origins, self._earlier = file_origins, earlier
        self._oracle, self._recording, self._origins = oracle, oracle.recording, origins
        self._writes = oracle.recording.writes

    def cause(self, step: int, known: Sequence[Cause]) -> Cause:
        """A crash at this step fails, though it loses nothing."""
        recording, trials = self._recording, Trials(self._oracle.rejection)
        by_line = {key[1]: c for c in known for key in c.keys if _is_atomic(key)}
        rejection = self._oracle.rejection(State(step))
        if cause := self._within_known_span(step, known):
            return cause
        if rejection and rejection.timed_out:
            # Images that pass are quick, so come at a hang from their side.
            if cause := self._undone(step, by_line):
                return cause
            step = self._earlier_break(step, by_line, trials)

        def fails(at: int) -> bool:
            return trials.fails(State(at))

        start = max(recording.operation_at(step - 1).start, recording.first_crash)
        step = last_failing(fails, step, min(start, step))
        if step == start:
            step = last_failing(fails, step, recording.first_crash)
        if (first := self._write_at(step - 1)) is None:
            return self._without_store(step, trials)
        lines = self._origins.lines
        if lines.item(first) not in by_line and recording.exchange.request_steps:
            if self._is_in_loop(first):
                # A long operation may break the data early on, and then again and again.
                step = self._earlier_break(step, by_line, trials)
                first = recording.writes_before(step) - 1
        if cause := by_line.get(lines.item(first)):
            return cause
        keys: set[Hashable] = {("atomic", lines.item(first))}
        end = min(recording.operation_at(step - 1).stop, recording.steps)
        cause = Cause("not-atomic", State(step), [Race(first, None)], False, keys)
        if rejection and rejection.timed_out and self._has_many_lines(first, end):
            return cause
        last = recording.writes_before(min(last_failing(fails, step, end) + 1, end)) - 1
        span = (lines.item(first), lines.item(last)) if last > first else None
        if last > first and not self._has_many_lines(first, self._writes[last].step + 1):
            if self._could_come_last(first, last):
                return Cause(
                    "wrong-order", State(step), [Race(last, first)], False, keys, span=span
                )
        cause.mended_by, cause.span = last if span else None, span
        return cause

    def _within_known_span(self, step: int, known: Sequence[Cause]) -> Cause | None:
        """A bug that has broken the data by this step, and has yet to mend it."""
        made, recording = self._in_operation(step), self._recording
        stop = recording.writes_before(min(recording.operation_at(step - 1).stop, recording.steps))
        past, coming = np.split(self._origins.lines[made.start : stop], [len(made)])
        for cause in [*known, *self._earlier]:
            if cause.span and cause.span[1] in coming and cause.span[0] in past:
                first = made[np.flatnonzero(past == cause.span[0])[-1]]
                if self._oracle.rejection(broken := State(self._writes[first].step + 1)):
                    keys: set[Hashable] = {("atomic", cause.span[0])}
                    again = Cause("not-atomic", broken, [Race(first, None)], False, keys)
                    return cause if cause in known else replace(again, span=cause.span)
        return None

    def of_change(self, state: State, change: FileEvent, kind: str) -> Cause:
        nearest = max(self._recording.writes_before(state.step) - 1, 0)
        keys: set[Hashable] = {("file", self._file_origins.of(change.site))}
        return Cause(kind, state, [Race(nearest, None)], False, keys, change=change)

    def of_last_change(self, state: State) -> Cause:
        history = self._recording.files
        last = max(history.changes_before(state.step) - 1, 0)
        return self.of_change(state, history.changes[last].event, "not-atomic")

    def _without_store(self, step: int, trials: Trials) -> Cause:
        """The failure begins with a change to a file, with the pool itself, or with an answer."""
        recording, state = self._recording, State(step)
        before = recording.writes_before(step)
        changes = [*(each.event for each in recording.files.changes), *recording.pool_names.changes]
        if not step:
            changes = list(recording.pool_names.creations.values())
        if change := next((c for c in changes if c.step == step - 1 or not step), None):
            return self.of_change(state, change, "not-atomic")
        exchange, first = recording.exchange, max(before - 1, 0)
        if step - 1 in (*exchange.output_steps, *exchange.request_steps[1:]):
            mended = last_failing(lambda at: trials.fails(State(at)), step, recording.steps)
            if change := next((c for c in changes if c.step == mended), None):
                return self.of_change(state, change, "wrong-order")
            following = recording.files.changes[recording.files.changes_before(step) :][:1]
            if following and not self._writes:
                return self.of_change(state, following[0].event, "wrong-order")
            if before < len(self._writes):
                late = self._write_at(mended) or before
                keys: set[Hashable] = {("answered", self._origins.lines.item(late))}
                return Cause("wrong-order", state, [Race(late, None)], False, keys)
        if not self._writes:
            return self.of_last_change(state)
        keys = {("atomic", self._origins.lines.item(first))}
        return Cause("not-atomic", state, [Race(first, None)], False, keys)

    def _write_at(self, step: int) -> int | None:
        last = self._recording.writes_before(step + 1) - 1
        return last if last >= 0 and self._writes[last].step == step else None

    def _in_operation(self, step: int) -> range:
        """The writes of the operation that a crash at this step interrupts, up to the crash."""
        recording = self._recording
        start = max(recording.operation_at(step - 1).start, recording.first_crash)
        return range(recording.writes_before(min(start, step)), recording.writes_before(step))

    def _undone(self, step: int, by_line: dict[int, Cause]) -> Cause | None:
        """A known bug whose latest store, if it is undone, makes the image pass."""
        writes, before = self._in_operation(step), self._recording.writes_before
        for line, cause in by_line.items():
            for row in np.flatnonzero(self._origins.lines[writes.start : writes.stop] == line)[-1:]:
                at = self._writes[writes[row]].step
                if not self._oracle.rejection(
                    State(step, tuple(range(before(at), before(at + 1))))
                ):
                    return cause
        return None

    def _earlier_break(self, step: int, by_line: dict[int, Cause], trials: Trials) -> int:
        """The first crash that fails, of those just after some line's first store."""
        writes = self._in_operation(step)
        lines, rows = np.unique(self._origins.lines[writes.start : writes.stop], return_index=True)
        firsts = sorted(zip(rows.tolist(), lines.tolist(), strict=True))
        for rank, (row, line) in enumerate(firsts):
            after = self._writes[writes[row]].step + 1
            if (rank < _FIRST_STORES or line in by_line) and trials.fails(State(after)):
                return after
        return step

    def _is_in_loop(self, write: int) -> bool:
        """Whether its line stores more than once in its operation."""
        operation, before = (
            self._recording.operation_at(self._writes[write].step),
            self._recording.writes_before,
        )
        rows = slice(before(operation.start), before(min(operation.stop, self._recording.steps)))
        steps = self._writes.step[rows][self._origins.lines[rows] == self._origins.lines[write]]
        return len(np.unique(steps)) > 1

    def _has_many_lines(self, first: int, end: int) -> bool:
        following = self._origins.lines[first + 1 : self._recording.writes_before(end)]
        return len(np.unique(following)) > _RECORD_LINES

    def _could_come_last(self, first: int, last: int) -> bool:
        """Whether the data is sound with only this store missing, wherever the run makes it."""
        writes, before, lines = self._writes, self._recording.writes_before, self._origins.lines
        is_overwritten = (writes.word[first + 1 : last + 1] == writes.word[first]).any()
        if is_overwritten or lines[first] == lines[last]:
            return False
        span, requests = (
            writes[last].step - writes[first].step,
            self._recording.exchange.request_steps,
        )
        others = np.flatnonzero(writes.site == writes.site[first])
        tried = []
        for index in [first, *others[:: max(len(others) // _SWAPS_TRIED, 1)].tolist()]:
            start = writes[index].step
            end = min(start + span, self._recording.steps - 1)
            final = before(end + 1) - 1
            is_together = bisect_right(requests, start) == bisect_right(requests, end)
            if writes.site[final] == writes.site[last] and is_together:
                tried.append(
                    State(writes[final].step + 1, tuple(range(before(start), before(start + 1))))
                )
        return self._oracle.first_rejected(tried) is None


def _is_atomic(key: Hashable) -> TypeGuard[tuple[str, int]]:
    return isinstance(key, tuple) and key[0] == "atomic"
