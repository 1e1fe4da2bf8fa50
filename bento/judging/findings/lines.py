"""What last happened to each line of PM, in a trace with stores."""

import numpy as np

from bento.judging.findings.arrays import (
    Ints,
    Mask,
    line_key,
    lines_spanned,
    run_starts,
    spread,
)
from bento.judging.findings.numbering import Numbering
from bento.running.events import Batch, Kind
from bento.support.sorting import stable_order

_PAGE_LINES = 256


class LineHistory:
    """A few bytes for each line of each page that the run touches."""

    def __init__(self, sites: int, threads: int) -> None:
        self._pages = Numbering()
        # The site of the last store, and who has flushed since and how, or else 0.
        self._store_site = np.zeros(0, np.min_scalar_type(sites))
        self._flusher = np.zeros(0, np.min_scalar_type(2 * threads + 1))

    def add(self, batch: Batch, flushes: Ints) -> tuple[Mask, Ints]:
        """For each of these flushes: whether it only repeats one, and its line's last store site.

        A flush does not repeat another thread's, which may not have completed. Nor does a clflush
        repeat a clwb, since the program may count on it to need no fence.
        """
        counts = np.zeros(len(batch), np.int64)
        stores = np.flatnonzero(batch.kind == Kind.STORE.value)
        counts[flushes], counts[stores] = 1, lines_spanned(batch.offset[stores], batch.size[stores])
        events = np.flatnonzero(counts)
        source, within = spread(counts[events])
        events = events[source]
        lines = line_key(batch.mapping, batch.offset)[events] + within
        order = stable_order(lines)
        events, lines = events[order], lines[order]
        kinds, starts = batch.kind[events], run_starts(lines)
        is_store, first = kinds == Kind.STORE.value, np.flatnonzero(starts)
        last, cells = np.flatnonzero(np.roll(starts, -1)), self._cells(lines[first])

        threads = batch.thread[events].astype(self._flusher.dtype)
        flusher = (2 * threads + 2 + (kinds == Kind.CLFLUSH.value)) * ~is_store
        earlier, sites = np.roll(flusher, 1), batch.site[events]
        earlier[first] = self._flusher[cells]
        sites[first] = np.where(is_store[first], sites[first], self._store_site[cells])
        sites = sites[np.maximum.accumulate(np.arange(len(lines)) * (is_store | starts))]
        self._flusher[cells], self._store_site[cells] = flusher[last], sites[last]

        rows = np.empty(len(batch), np.int64)
        rows[events] = np.arange(len(events))
        rows = rows[flushes]
        earlier, flusher = earlier[rows], flusher[rows]
        return (earlier // 2 == flusher // 2) & (earlier >= flusher), sites[rows].astype(np.int64)

    def _cells(self, ascending: Ints) -> Ints:
        pages = ascending // _PAGE_LINES
        starts = run_starts(pages)
        numbers = self._pages.of(pages[starts])[np.cumsum(starts) - 1]
        if (size := self._pages.count * _PAGE_LINES) > len(self._flusher):
            # In place, so that the old array and the new are never both held.
            self._flusher.resize(size + size // 8, refcheck=False)
            self._store_site.resize(size + size // 8, refcheck=False)
        cells: Ints = ascending + (numbers - pages) * _PAGE_LINES
        return cells
