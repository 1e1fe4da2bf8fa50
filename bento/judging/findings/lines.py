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
from bento.judging.findings.sparse_array import SparseArray
from bento.running.events import Batch, Kind

_DIRTY = 0  # or never flushed
_SITE_BITS = 32
_SITE_MASK = (1 << _SITE_BITS) - 1


class LineHistory:
    def __init__(self) -> None:
        # `_DIRTY` or who has flushed the line and how, above the site of its last store.
        self._lines = SparseArray()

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
        events, lines, is_store = events[order], lines[order], order >= len(flushes)
        first, last = run_starts(lines), run_ends(lines)

        is_strong = batch.kind[events] == Kind.CLFLUSH.value
        flusher = np.where(is_store, _DIRTY, 2 * (batch.thread[events] + np.int64(1)) + is_strong)
        known = np.maximum.accumulate(np.where(is_store | first, np.arange(len(lines)), 0))
        sites = np.where(is_store, batch.site[events], np.int64(0))
        latest = known[last]
        before = self._lines.exchange(
            lines[last],
            flusher[last] << _SITE_BITS | sites[latest],
            kept_bits=np.where(is_store[latest], 0, _SITE_MASK),
        )
        earlier = np.roll(flusher, 1)
        earlier[first] = before >> _SITE_BITS
        is_repeat = (earlier // 2 == flusher // 2) & (earlier >= flusher)
        sites[first] = np.where(is_store[first], sites[first], before & _SITE_MASK)

        rows = np.empty_like(order)
        rows[order] = np.arange(len(order))
        return is_repeat[rows[: len(flushes)]], sites[known[rows[: len(flushes)]]]
