"""What last happened to each line of PM, in a trace with stores."""

import numpy as np

from bento.judging.findings.arrays import (
    Ints,
    Mask,
    line_key,
    lines_spanned,
    run_ends,
    run_starts,
    spread,
)
from bento.running.events import Batch, Kind

_PAGE_LINES = 64
_DIRTY = 0  # or never flushed


class LineHistory:
    """Eight bytes for each line of each page that the run touches."""

    def __init__(self) -> None:
        self._pages: dict[int, int] = {}
        # The site of the last store, and `_DIRTY` or who has flushed since, and how.
        self._store_site = np.zeros(0, np.int32)
        self._flusher = np.zeros(0, np.int32)

    def add(self, batch: Batch, flushes: Ints) -> tuple[Mask, Ints]:
        """For each of these flushes: whether it only repeats one, and its line's last store site.

        A flush does not repeat another thread's, which may not have completed. Nor does a clflush
        repeat a clwb, since the program may count on it to need no fence.
        """
        stores = np.flatnonzero(batch.kind == Kind.STORE.value)
        source, within = spread(lines_spanned(batch.offset[stores], batch.size[stores]))
        events = np.concatenate([flushes, stores[source]])
        lines = line_key(batch.mapping[events], batch.offset[events])
        lines[len(flushes) :] += within
        order = np.lexsort((events, lines))
        events, cells, is_store = events[order], self._cells(lines[order]), order >= len(flushes)
        first, last = run_starts(cells), run_ends(cells)

        is_strong = batch.kind[events] == Kind.CLFLUSH.value
        flusher = np.where(is_store, _DIRTY, 2 * (batch.thread[events] + np.int64(1)) + is_strong)
        earlier = np.where(first, self._flusher[cells], np.roll(flusher, 1))
        is_repeat = (earlier // 2 == flusher // 2) & (earlier >= flusher)
        known = np.maximum.accumulate(np.where(is_store | first, np.arange(len(cells)), 0))
        sites = np.where(is_store, batch.site[events], self._store_site[cells])[known]
        self._flusher[cells[last]], self._store_site[cells[last]] = flusher[last], sites[last]

        rows = np.empty_like(order)
        rows[order] = np.arange(len(order))
        return is_repeat[rows[: len(flushes)]], sites[rows[: len(flushes)]].astype(np.int64)

    def _cells(self, ascending: Ints) -> Ints:
        pages, within = np.divmod(ascending, _PAGE_LINES)
        starts, known = run_starts(pages), self._pages
        numbers = [known.setdefault(page, len(known)) for page in pages[starts].tolist()]
        if len(known) * _PAGE_LINES > len(self._flusher):
            more = len(known) * _PAGE_LINES * 3 // 2 - len(self._flusher)
            self._flusher = np.pad(self._flusher, (0, more))
            self._store_site = np.pad(self._store_site, (0, more))
        cells: Ints = np.array(numbers, np.int64)[np.cumsum(starts) - 1] * _PAGE_LINES + within
        return cells
