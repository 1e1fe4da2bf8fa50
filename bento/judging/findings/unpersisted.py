"""Stores that nothing had made durable when the trace ended."""

from dataclasses import dataclass

import numpy as np

from bento.judging.findings.arrays import (
    Ints,
    Mask,
    has_flag,
    is_fence,
    is_flush,
    joined,
    line_key,
    no_rows,
    run_ends,
    select,
)
from bento.running.events import LINE, Batch, Flag, Kind

_ROWS_PER_PASS = 1 << 18
_NO_THREAD = -1


@dataclass(frozen=True)
class Writes:
    """Stores or flushes, a row for each line that they touch."""

    line: Ints
    time: Ints
    site: Ints
    awaits: Ints  # the thread whose next fence completes it, or _NO_THREAD


class UnpersistedStores:
    """Keeps one row for each line and site that is not durable yet, so the pool bounds memory."""

    def __init__(self, threads: int) -> None:
        self._now = 0
        self._last_fence = np.full(threads, -1, np.int64)
        self._stores = [no_rows(Writes)]
        self._flushes = [no_rows(Writes)]
        self._synced: dict[tuple[int, int], int] = {}
        self._new_rows = 0

    def add(self, batch: Batch) -> None:
        times = self._now + np.arange(len(batch))
        self._now += len(batch)
        threads, sites = batch.thread.astype(np.int64), batch.site.astype(np.int64)
        lines = line_key(batch.mapping, batch.offset)
        spans = ((batch.offset % LINE).astype(np.int64) + batch.size + LINE - 1) // LINE
        stores = batch.kind == Kind.STORE.value

        locked = (batch.kind == Kind.LOCKED.value) | (stores & has_flag(batch, Flag.LOCKED))
        fences = is_fence(batch) | locked
        np.maximum.at(self._last_fence, threads[fences], times[fences])

        weak = np.where(
            stores, has_flag(batch, Flag.NON_TEMPORAL), batch.kind != Kind.CLFLUSH.value
        )
        rows = Writes(lines, times, sites, np.where(weak, threads, _NO_THREAD))
        self._flushes.append(select(rows, is_flush(batch)))
        self._stores.append(_each_line(select(rows, stores), spans[stores]))
        for at in np.flatnonzero(batch.kind == Kind.MSYNC.value):
            self._synced[int(lines[at]), int(lines[at] + spans[at])] = int(times[at])

        # Waiting for as many rows as are carried over keeps the total work near linear.
        self._new_rows += len(batch) + len(self._stores[-1].line)
        carried = len(self._stores[0].line) + len(self._flushes[0].line)
        if self._new_rows >= max(_ROWS_PER_PASS, carried):
            self._settle()

    def finish(self) -> Writes:
        self._settle()
        left = self._stores[0]
        return select(left, run_ends(left.line, left.site))

    def _settle(self) -> None:
        stores, flushes = joined(self._stores), joined(self._flushes)
        stores = select(stores, ~self._is_fenced(stores))
        stores = select(stores, np.argsort(stores.line))
        is_done = (flushes.awaits == _NO_THREAD) | self._is_fenced(flushes)
        is_open = stores.time > self._last_written_back(stores.line, select(flushes, is_done))
        # Only a fence completes a non-temporal store.
        self._stores = [_latest(select(stores, is_open | (stores.awaits != _NO_THREAD)))]
        self._flushes = [_latest(select(flushes, ~is_done))]
        self._synced, self._new_rows = {}, 0

    def _is_fenced(self, rows: Writes) -> Mask:
        waiting = np.flatnonzero(rows.awaits != _NO_THREAD)
        fenced = np.zeros(len(rows.line), np.bool_)
        fenced[waiting] = self._last_fence[rows.awaits[waiting]] > rows.time[waiting]
        return fenced

    def _last_written_back(self, sorted_lines: Ints, flushes: Writes) -> Ints:
        latest = np.full(len(sorted_lines), -1, np.int64)
        if not len(sorted_lines):
            return latest
        flushes = select(flushes, np.argsort(flushes.line))
        first = np.minimum(sorted_lines.searchsorted(flushes.line), len(sorted_lines) - 1)
        hit = sorted_lines[first] == flushes.line
        np.maximum.at(latest, first[hit], flushes.time[hit])
        latest = latest[sorted_lines.searchsorted(sorted_lines)]
        for bounds, time in self._synced.items():
            inside = latest[slice(*sorted_lines.searchsorted(bounds))]
            np.maximum(inside, time, out=inside)
        return latest


def _each_line(rows: Writes, spans: Ints) -> Writes:
    if (spans == 1).all():
        return rows
    source = np.repeat(np.arange(len(spans)), spans)
    rows = select(rows, source)
    rows.line[:] += np.arange(len(source)) - (np.cumsum(spans) - spans)[source]
    return rows


def _latest(rows: Writes) -> Writes:
    rows = select(rows, np.lexsort((rows.time, rows.awaits, rows.site, rows.line)))
    return select(rows, run_ends(rows.line, rows.site, rows.awaits))
