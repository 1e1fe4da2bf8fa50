"""A recorded run's loads beside its writes. Loads are streamed, so any number fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash import Recording
from bento.judging.model import WORD
from bento.judging.model.bulk import Column, Steps
from bento.running.events import Batch, Flag, Kind
from bento.support.sorting import stable_order

Masks = NDArray[np.uint8]  # a bit for each byte of a word
Rows = NDArray[np.intp]
WHOLE_WORD = 0xFF
SEVERAL = -1  # in place of a thread or a host

_ROWS_PER_PASS = 1 << 18


@dataclass(frozen=True)
class Loads:
    """In the order of the run, with a row for each word of a load."""

    index: Column  # of the event in the trace
    step: Column  # the last before it
    slot: Column  # of its word, among `Accesses.words`
    mask: Masks
    thread: Column
    site: Column
    is_locked: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, rows: Rows | NDArray[np.bool_]) -> "Loads":
        return Loads(*(getattr(self, column.name)[rows] for column in fields(self)))

    @staticmethod
    def joined(parts: Sequence["Loads"]) -> "Loads":
        names = (column.name for column in fields(Loads))
        return Loads(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))


@dataclass(frozen=True)
class Moments:
    step: Steps
    thread: Steps
    site: Steps


class Accesses:
    def __init__(self, recording: Recording) -> None:
        self.recording, writes = recording, recording.writes
        # The writes, with those of each word together and in their order.
        self.by_word: Column = stable_order(writes.word).astype(np.int32)
        is_first = np.diff(writes.word[self.by_word], prepend=-1) != 0
        self.words = writes.word[self.by_word[is_first]]
        self.slots = np.empty(len(writes), np.int32)  # of each write's word, among those
        self.slots[self.by_word] = is_first.cumsum(dtype=np.int32) - 1
        self.masks: Masks = np.zeros(len(writes), np.uint8)  # the bytes that each write stores
        self.is_locked = np.zeros(len(writes), np.bool_)
        self.load_count = 0
        self.shared_from = recording.steps  # the step at which a second thread appears
        self.shared_events = 0  # from then on
        self._has_loads = np.zeros(len(recording.trace.sites), np.bool_)
        self._has_stores = np.zeros(len(recording.trace.sites), np.bool_)
        self._uses_pm = np.zeros(len(recording.trace.threads), np.bool_)
        outputs, holds, file_writes = [], [], []
        last_syncs = np.full(len(recording.trace.mappings), -1)  # of each file
        for batch, steps in recording.numbered_batches():
            self._survey(batch, steps)
            table = np.stack([steps, batch.thread, batch.site])
            is_output = (batch.kind == Kind.OUTPUT.value) | (batch.kind == Kind.SEND.value)
            outputs.append(table[:, is_output])
            holds.append(table[:, batch.kind == Kind.HOLD.value])
            is_write, is_sync = (batch.kind == k.value for k in (Kind.FILE_WRITE, Kind.FILE_SYNC))
            file_writes.append(np.vstack([table[:, is_write], batch.mapping[is_write]]))
            np.maximum.at(last_syncs, batch.mapping[is_sync], steps[is_sync])
        # A write that is synced later is meant to last, and may reach the disk at once.
        outputs += (each[:3, each[0] <= last_syncs[each[3]]] for each in file_writes)
        # A compare-and-swap that fails writes back what it has read, which is no value of its own.
        self.masks[self.is_locked & (writes.old == writes.new)] = 0
        self.outputs, self.holds = (Moments(*np.hstack(each)) for each in (outputs, holds))

    @property
    def load_sites(self) -> list[int]:
        sites: list[int] = np.flatnonzero(self._has_loads).tolist()
        return sites

    @property
    def store_sites(self) -> list[int]:
        """Also those whose stores change nothing, and so make no write."""
        sites: list[int] = np.flatnonzero(self._has_stores).tolist()
        return sites

    @property
    def threads_in_pm(self) -> Rows:
        return np.flatnonzero(self._uses_pm)

    @cached_property
    def hosts(self) -> Rows:
        """Each thread's process, numbered from zero."""
        pids = [thread.pid for thread in self.recording.trace.threads]
        return np.unique(pids, return_inverse=True)[1]

    def loads(self) -> Iterator[Loads]:
        """Those of words that the run changes."""
        parts: list[Loads] = []
        first = 0
        for batch, steps in self.recording.numbered_batches() if len(self.words) else ():
            for part in self._split(batch, steps, first):
                parts.append(part)
                if sum(map(len, parts)) >= _ROWS_PER_PASS:
                    yield Loads.joined(parts)
                    parts = []
            first += len(batch)
        if sum(map(len, parts)):
            yield Loads.joined(parts)

    def barrier_at(self, steps: Column) -> Rows:
        """The row of the barrier at each step, or -1."""
        own = self.recording.barriers.step
        rows = own.searchsorted(steps.astype(own.dtype))
        return np.where(np.append(own, -1)[rows] == steps, rows, -1)

    def persists_itself(self, durable: Column) -> NDArray[np.bool_]:
        """Whether it is each write's own thread that makes it durable, at these steps."""
        threads = np.append(self.recording.barriers.thread.astype(np.int32), -1)
        same: NDArray[np.bool_] = threads[self.barrier_at(durable)] == self.recording.writes.thread
        return same

    def _spans(self, batch: Batch, rows: Rows) -> tuple[Steps, Steps]:
        sizes = batch.size[rows].astype(np.int64)
        return self.recording.pools.spans(batch.mapping[rows], batch.offset[rows], sizes)

    def _survey(self, batch: Batch, steps: Steps) -> None:
        is_load = batch.kind == Kind.LOAD.value
        stores = np.flatnonzero(batch.kind == Kind.STORE.value)
        self.load_count += int(np.count_nonzero(is_load))
        self._has_loads[batch.site[is_load]] = self._has_stores[batch.site[stores]] = True
        self._uses_pm[batch.thread[is_load]] = self._uses_pm[batch.thread[stores]] = True
        if self.shared_events:
            self.shared_events += len(batch)
        elif len(others := np.flatnonzero(batch.thread)):
            self.shared_from, self.shared_events = (
                int(steps[others[0]]),
                len(batch) - int(others[0]),
            )
        if len(stores):
            recording = self.recording
            own = slice(*map(recording.writes_before, (steps[stores[0]], steps[stores[-1]] + 1)))
            events = stores[steps[stores].searchsorted(recording.writes.step[own])]
            self.masks[own] = _masks(recording.writes.word[own], *self._spans(batch, events))
            self.is_locked[own] = batch.flags[events] & Flag.LOCKED.value != 0

    def _split(self, batch: Batch, steps: Steps, first: int) -> Iterator[Loads]:
        rows = np.flatnonzero(batch.kind == Kind.LOAD.value)
        start, stop = self._spans(batch, rows)
        lowest = self.words.searchsorted(start // WORD)
        counts = np.where(stop > start, self.words.searchsorted(-(-stop // WORD)) - lowest, 0)
        for load, slots in expanded(lowest, counts):
            events = rows[load]
            yield Loads(
                first + events,
                steps[events].astype(np.int32),
                slots.astype(np.int32),
                _masks(self.words[slots], start[load], stop[load]),
                batch.thread[events].astype(np.int32),
                batch.site[events],
                batch.flags[events] & Flag.LOCKED.value != 0,
            )


def expanded(starts: Column, counts: Column) -> Iterator[tuple[Rows, Rows]]:
    """Each range's number beside each of its members, a bounded number at a time."""
    ends = counts.cumsum()
    cuts = ends.searchsorted(np.arange(_ROWS_PER_PASS, int(counts.sum()), _ROWS_PER_PASS))
    for ranges in np.split(np.arange(len(counts)), np.unique(cuts)):
        sizes = counts[ranges]
        offsets = np.repeat(starts[ranges] - sizes.cumsum() + sizes, sizes)
        yield np.repeat(ranges, sizes), np.arange(len(offsets)) + offsets


def differing_bytes(one: NDArray[np.uint64], other: NDArray[np.uint64]) -> Masks:
    return np.packbits((one ^ other).view(np.uint8), bitorder="little")


def sole(groups: Column, values: Column, count: int) -> Steps:
    """The one value that each group has, or SEVERAL."""
    found = np.zeros(count, np.int64)
    found[groups] = values
    found[groups[found[groups] != values]] = SEVERAL
    return found


def _masks(words: Column, start: Steps, stop: Steps) -> Masks:
    low, high = ((edge - words * WORD).clip(0, WORD) for edge in (start, stop))
    masks: Masks = ((1 << high) - (1 << low)).astype(np.uint8)
    return masks
