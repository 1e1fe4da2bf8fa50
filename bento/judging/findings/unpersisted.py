"""Stores that nothing had made durable when the trace ended, by the persistency model."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from bento.judging.findings.arrays import (
    Ints,
    has_flag,
    joined,
    line_key,
    lines_spanned,
    no_rows,
    run_ends,
    run_starts,
    select,
    spread,
)
from bento.judging.model import (
    FENCING,
    NEVER,
    PERSISTS_AT_FENCE,
    PERSISTS_AT_ONCE,
    WORD,
    WORDS_PER_LINE,
    BarrierColumns,
    Route,
    WriteColumns,
    durable_steps,
    routes_of,
)
from bento.judging.model.bulk import earliest_after, is_among
from bento.running.events import FLUSHES, LINE, Batch, Flag, Kind
from bento.support.sorting import stable_order

_ROWS_PER_PASS = 1 << 15
_NEARBY_EVENTS = 1024
_FIRST_BYTES = np.array([(1 << size) - 1 for size in range(LINE + 1)], np.uint64).view(np.int64)
_WORD_BYTES = _FIRST_BYTES[WORD::WORD] & ~_FIRST_BYTES[:-1:WORD]


@dataclass(frozen=True)
class StoreRows:
    """Stores, with a row for each line that they touch."""

    step: Ints
    line: Ints
    written: Ints  # a bit for each byte of the line
    site: Ints
    thread: Ints
    route: Ints
    short_flush: Ints  # the site of a flush that stopped at the line before, or 0

    def by_line(self) -> tuple[Ints, NDArray[np.uint64]]:
        """The distinct lines, and the bytes that are written in each."""
        order = stable_order(self.line)
        starts = np.flatnonzero(run_starts(self.line[order]))
        written = np.bitwise_or.reduceat(self.written[order], starts)
        return self.line[order][starts], written.view(np.uint64)

    @property
    def distinct_bytes(self) -> int:
        return int(np.unpackbits(self.by_line()[1].view(np.uint8)).sum(dtype=np.int64))


@dataclass(frozen=True)
class _Barriers:
    step: Ints
    kind: Ints
    thread: Ints
    line: Ints
    lines: Ints
    site: Ints

    @property
    def columns(self) -> BarrierColumns:
        return BarrierColumns(self.step, self.kind, self.thread, self.line, self.lines)


class UnpersistedStores:
    """Keeps only each site's latest store to each place, so the pool's size bounds memory."""

    def __init__(self, persistent_caches: bool = False) -> None:
        self._persistent_caches = persistent_caches
        self._now = 0
        self._stores = [no_rows(StoreRows)]
        self._barriers = [no_rows(_Barriers)]
        self._recent = no_rows(StoreRows)
        self._new_rows = 0

    def add(self, batch: Batch) -> None:
        self._stores.append(_store_rows(batch, self._now))
        self._barriers.append(_barrier_rows(batch, self._now))
        self._now += len(batch)
        # Waiting for as many rows as are carried over keeps the total work near linear.
        self._new_rows += len(self._stores[-1].step) + len(self._barriers[-1].step)
        carried = len(self._stores[0].step) + len(self._barriers[0].step)
        if self._new_rows >= max(_ROWS_PER_PASS, carried):
            self._settle()

    def finish(self) -> StoreRows:
        self._settle()
        return self._stores[0]

    def _settle(self) -> None:
        (stores, words), barriers = _as_words(joined(self._stores)), joined(self._barriers)
        writes = WriteColumns(stores.step, words, stores.thread, stores.route)
        durable = durable_steps(writes, barriers.columns, "px86", self._persistent_caches)
        left = select(stores, durable == NEVER)
        left = select(left, _latest(left.line, left.site, left.written, left.route, left.thread))
        if len(left.step):
            nearby = joined([self._recent, stores])
            left = _with_short_flushes(left, select(nearby, stable_order(nearby.step)), barriers)
        self._stores, since = [left], self._now - 2 * _NEARBY_EVENTS
        self._recent = select(stores, stores.step >= since)
        fences = np.flatnonzero(is_among(barriers.kind, FENCING))
        last_fence = np.full(barriers.thread.max(initial=0) + 1, -1)
        np.maximum.at(last_fence, barriers.thread[fences], barriers.step[fences])
        is_late = barriers.step >= last_fence[barriers.thread]
        unfenced = select(barriers, is_late & is_among(barriers.kind, PERSISTS_AT_FENCE))
        self._barriers = [select(unfenced, _latest(unfenced.line, unfenced.thread))]
        self._new_rows = 0


def _store_rows(batch: Batch, now: int) -> StoreRows:
    stores = np.flatnonzero(batch.kind == Kind.STORE.value)
    source, within = spread(lines_spanned(batch.offset[stores], batch.size[stores]))
    at = stores[source]
    start = (batch.offset[at] & LINE - 1).astype(np.int64) - within * LINE
    end = np.minimum(start + batch.size[at], LINE)
    return StoreRows(
        now + at,
        line_key(batch.mapping[at], batch.offset[at]) + within,
        _FIRST_BYTES[end] & ~_FIRST_BYTES[np.maximum(start, 0)],
        batch.site[at].astype(np.int64),
        batch.thread[at].astype(np.int64),
        routes_of(batch.flags[at]).astype(np.int64),
        np.zeros(len(at), np.int64),
    )


def _barrier_rows(batch: Batch, now: int) -> _Barriers:
    locks = (batch.kind == Kind.STORE.value) & has_flag(batch, Flag.LOCKED)
    kinds = np.where(locks, Kind.LOCKED.value, batch.kind).astype(np.int64)
    at = np.flatnonzero(is_among(kinds, FENCING + PERSISTS_AT_ONCE + PERSISTS_AT_FENCE))
    synced = lines_spanned(batch.offset[at], batch.size[at])
    return _Barriers(
        now + at,
        kinds[at],
        batch.thread[at].astype(np.int64),
        line_key(batch.mapping[at], batch.offset[at]),
        np.where(kinds[at] == Kind.MSYNC.value, synced, 1),
        batch.site[at].astype(np.int64),
    )


def _as_words(rows: StoreRows) -> tuple[StoreRows, Ints]:
    """The model tells a line's words apart only where a non-temporal store writes one of them."""
    streamed = rows.line[rows.route == Route.NON_TEMPORAL.value]
    if not len(streamed):
        return rows, rows.line * WORDS_PER_LINE
    is_split = np.isin(rows.line, streamed)
    source, word = spread(np.where(is_split, WORDS_PER_LINE, 1))
    written = rows.written[source] & np.where(is_split[source], _WORD_BYTES[word], -1)
    kept = written != 0
    rows = replace(select(rows, source[kept]), written=written[kept])
    return rows, rows.line * WORDS_PER_LINE + word[kept]


def _latest(*keys: Ints) -> Ints:
    """The index of the last row with each key, in the rows' order."""
    order = np.lexsort(keys[::-1])
    return np.sort(order[run_ends(*(key[order] for key in keys))])


def _with_short_flushes(left: StoreRows, stores: StoreRows, barriers: _Barriers) -> StoreRows:
    """Data runs on from the line before, which the same thread flushed soon after the store."""
    flushes = select(barriers, is_among(barriers.kind, FLUSHES))
    if not len(flushes.step):
        return left
    before, numbers = left.line - 1, np.arange(len(flushes.step))
    found = earliest_after(flushes.line, flushes.step, numbers, before, left.step)
    flush = select(flushes, np.where(found == NEVER, 0, found))
    ends = select(stores, stores.written >> LINE // 2 != 0)
    since = np.maximum(left.step - _NEARBY_EVENTS, -1)
    is_short = (
        (found != NEVER)
        & (flush.thread == left.thread)
        & (flush.step - left.step <= _NEARBY_EVENTS)
        & (earliest_after(ends.line, ends.step, ends.step, before, since) < flush.step)
    )
    return replace(left, short_flush=np.where(is_short, flush.site, left.short_flush))
