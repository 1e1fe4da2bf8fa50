"""Which writes of a run a crash may lose at each step. The model says when each is durable."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.columns import Barriers, count_below
from bento.judging.crash.recording.inodes import Sync
from bento.judging.crash.recording.run import Recording, State
from bento.judging.crash.storage.counting import StateCount, count_states
from bento.judging.crash.storage.file_model import FileModel
from bento.judging.crash.storage.lines import LineOrder
from bento.judging.model import WORDS_PER_LINE, BarrierColumns, Reading, durable_steps
from bento.running.events import Frame, Kind

__all__ = ["Edits", "State", "Timeline"]

# What stands in place of a flush or fence: of an instruction, or of a site, which is one call path
# to it. None removes it.
Edits = Mapping[Frame, Kind | None] | Mapping[int, Kind | None] | Mapping[Frame | int, Kind | None]

_BLOCK = 1024
_REMOVED, _UNEDITED = 254, 255


class Timeline:
    def __init__(
        self,
        recording: Recording,
        reading: Reading = "px86",
        edits: Edits | None = None,
        added: NDArray[np.int64] | None = None,
        syncs: Iterable[Sync] = (),
    ) -> None:
        """`added` has a row of steps and a row of lines, for clflushes that the run lacks.

        It lacks the `syncs` too.
        """
        self.recording = recording
        self.reading = reading
        self.order = LineOrder(recording.writes, reading)
        barriers = _edited(recording, edits) if edits else recording.barriers
        columns = barriers if added is None else _with_flushes(barriers, *added)
        durable = durable_steps(recording.writes, columns, reading, recording.persistent_caches)
        # The last step at which each write can be lost.
        self.last_unsafe = np.minimum(durable, recording.steps, out=durable).astype(np.int32)
        removed = {site for site, kind in (edits or {}).items() if kind is None}
        self.files = FileModel(
            recording.files, recording.steps, recording.file_system, removed, syncs
        )

    @cached_property
    def external_steps(self) -> list[int]:
        """Events that change what a judge is given, or expects, though the pools stay the same."""
        return sorted({*self._told, *self.recording.files.steps})

    @cached_property
    def crash_points(self) -> NDArray[np.int32]:
        """The steps that matter: a crash at any other leaves nothing that one of these cannot."""
        recording = self.recording
        is_point = np.zeros(recording.steps + 1, np.bool_)
        is_point[self.last_unsafe] = is_point[recording.steps] = True
        is_point[[*recording.exchange.output_steps, *self._file_steps]] = True
        is_point[[step + 1 for step in (*self._ends, *self._file_steps)]] = True
        is_point[: recording.first_crash] = False
        for excused in recording.excused:
            is_point[excused.start : excused.stop] = False
            is_point[excused.stop] = excused.stop >= recording.first_crash
        steps = np.flatnonzero(is_point).astype(np.int32)
        external = np.array(self.external_steps, np.int32)
        progress = recording.writes.step.searchsorted(steps) + external.searchsorted(steps)
        points: NDArray[np.int32] = steps[np.diff(progress, prepend=-1) != 0]
        return points

    @cached_property
    def state_count(self) -> StateCount:
        return count_states(self)

    def points_between(self, after: int, until: int) -> range:
        """Indexes of the crash points in (after, until]."""
        points = self.crash_points
        return range(count_below(points, after + 1), count_below(points, until + 1))

    def unsafe_lines(self, step: int, latest: int | None = None) -> dict[int, list[int]]:
        """The writes that a crash at `step` may lose, or the `latest` few of them, by line."""
        executed = self.recording.writes_before(step)
        blocks = np.flatnonzero(self._block_ends[: -(-executed // _BLOCK)] >= step)
        # The last block may hold nothing but later writes.
        blocks = blocks[-(latest + 1) :] if latest else blocks
        rows = (blocks[:, None] * _BLOCK + np.arange(_BLOCK)).ravel()
        rows = rows[rows < executed]
        rows = rows[self.last_unsafe[rows] >= step][-(latest or 0) :]
        lines = defaultdict(list)
        numbers = self.recording.writes.word[rows] // WORDS_PER_LINE
        for index, line in zip(rows.tolist(), numbers.tolist(), strict=True):
            lines[line].append(index)
        return lines

    def unsafe_at_exit(self) -> int:
        dates = self.last_unsafe, self.files.last_unsafe
        return sum(int(np.count_nonzero(each == self.recording.steps)) for each in dates)

    def writes_to_line(self, line: int) -> NDArray[np.int32]:
        word, by_line = self.recording.writes.word.item, self._by_line
        start, stop = (
            bisect_left(by_line, number, key=lambda index: word(index) // WORDS_PER_LINE)
            for number in (line, line + 1)
        )
        return by_line[start:stop]

    def unsafe_in_line(self, step: int, line: int, since: int = 0) -> list[int]:
        """Those from the write `since` on."""
        own = self.writes_to_line(line)
        own = own[count_below(own, since) : count_below(own, self.recording.writes_before(step))]
        unsafe: list[int] = own[self.last_unsafe[own] >= step].tolist()
        return unsafe

    def allows(self, state: State) -> bool:
        """Whether a crash can leave this, then or as soon as its last kept write or output ran."""
        latest = self.last_kept_step(state)
        is_unsafe = (self.last_unsafe[list(state.lost)] > latest).all()
        return bool(is_unsafe) and self.files.allows(state.step, state.dropped)

    def is_only_on_btrfs(self, state: State) -> bool:
        return self.files.is_only_on_btrfs(state.step, state.dropped)

    def last_kept_change(self, state: State) -> int:
        """The index of the last change to a file of which a part is kept, or -1."""
        history, lost = self.recording.files, dict(state.dropped)
        kept = history.changes_before(state.step) - 1
        while kept in lost and lost[kept] == history.changes[kept].parts:
            kept -= 1
        return kept

    def last_kept_write(self, state: State) -> int:
        """Its index, or -1."""
        lost, kept = list(state.lost), self.recording.writes_before(state.step)
        while lost and lost[-1] == kept - 1:
            kept = lost.pop()
        return kept - 1

    def last_kept_step(self, state: State) -> int:
        """Of the last event that has left a mark on this state, or -1."""
        write, told = self.last_kept_write(state), bisect_left(self._told, state.step)
        change = self.last_kept_change(state)
        return max(
            self.recording.writes[write].step if write >= 0 else -1,
            self._told[told - 1] if told else -1,
            self.recording.files.steps[change] if change >= 0 else -1,
        )

    @cached_property
    def _told(self) -> list[int]:
        """The external steps that no crash undoes."""
        recording = self.recording
        return sorted({*recording.exchange.output_steps, *self._ends, *recording.pool_names.steps})

    @cached_property
    def _file_steps(self) -> list[int]:
        return [*self.recording.files.steps, *self.recording.pool_names.steps]

    @cached_property
    def _ends(self) -> list[int]:
        """Of the script's start-up, and of each of its operations that changes anything."""
        exchange, changes = self.recording.exchange, self.recording.changes_before
        requests, operations = exchange.request_steps, pairwise(exchange.handover_steps)
        ends = zip(requests[1:], operations, strict=True)
        return [*requests[:1], *(end for end, (a, b) in ends if changes(b) > changes(a))]

    @cached_property
    def _block_ends(self) -> NDArray[np.int32]:
        return np.maximum.reduceat(self.last_unsafe, np.arange(0, len(self.last_unsafe), _BLOCK))

    @cached_property
    def _by_line(self) -> NDArray[np.int32]:
        lines = self.recording.writes.word // WORDS_PER_LINE
        return np.argsort(lines, kind="stable").astype(np.int32)


def _edited(recording: Recording, edits: Edits) -> Barriers:
    forms: dict[object, int] = {
        where: _REMOVED if kind is None else kind for where, kind in edits.items()
    }
    by_site = [
        forms.get(site, forms.get(recording.instruction(site), _UNEDITED))
        for site in range(len(recording.trace.sites))
    ]
    barriers = recording.barriers
    kinds = np.array(by_site, np.uint8)[barriers.site]
    return replace(barriers, kind=np.where(kinds == _UNEDITED, barriers.kind, kinds))


def _with_flushes(
    barriers: Barriers, steps: NDArray[np.int64], lines: NDArray[np.int64]
) -> BarrierColumns:
    order, ones = np.argsort(np.append(barriers.step, steps), kind="stable"), np.ones_like(steps)
    old = barriers.step, barriers.kind, barriers.thread, barriers.line, barriers.lines
    new = steps, ones * Kind.CLFLUSH.value, ones, lines, ones
    return BarrierColumns(
        *(np.append(a, b.astype(a.dtype))[order] for a, b in zip(old, new, strict=True))
    )
