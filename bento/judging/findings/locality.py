"""Write patterns that PM devices handle badly (van Renen et al., "Building blocks", section 2).

Time is counted in lines written back, and only the recent ones are remembered.
"""

from dataclasses import dataclass

import numpy as np

from bento.judging.findings.arrays import Ints, joined, no_rows, run_ends, run_starts, select
from bento.support.sorting import stable_order

REPEATS, REPEAT_WINDOW = 8, 512
BLOCK_LINES, BLOCK_WINDOW = 4, 64
_MISSING_LINES = np.array([BLOCK_LINES - mask.bit_count() for mask in range(1 << BLOCK_LINES)])


class RepeatedLines:
    """Flushes of a line that REPEATS of the last REPEAT_WINDOW flushes wrote back too."""

    def __init__(self, slots: int) -> None:
        self.flushes = np.zeros(slots, np.int64)
        self.example = np.zeros(slots, np.int64)
        self._recent: Ints = np.empty(0, np.int64)

    def add(self, lines: Ints, slots: Ints) -> None:
        known = len(self._recent)
        every = np.concatenate([self._recent, lines])
        order = stable_order(every)
        ordered, later, earlier = every[order], order[REPEATS:], order[:-REPEATS]
        again = (ordered[REPEATS:] == ordered[:-REPEATS]) & (later - earlier <= REPEAT_WINDOW)
        found = later[again & (later >= known)] - known
        np.add.at(self.flushes, slots[found], 1)
        self.example[slots[found]] = lines[found]
        self._recent = every[-REPEAT_WINDOW:]


@dataclass(frozen=True)
class _Visits:
    block: Ints
    lines: Ints  # a bit for each line of the block
    time: Ints
    slot: Ints


class PartialBlocks:
    """Visits to a 256-byte block that leave lines out. BLOCK_WINDOW other writes end a visit."""

    def __init__(self, slots: int) -> None:
        self.visits = np.zeros(slots, np.int64)
        self.missing_lines = np.zeros(slots, np.int64)
        self._open = no_rows(_Visits)
        self._now = 0

    def add(self, lines: Ints, slots: Ints) -> None:
        if not len(lines):
            return
        times = self._now + np.arange(len(lines))
        self._now += len(lines)
        new = _Visits(lines // BLOCK_LINES, 1 << (lines & BLOCK_LINES - 1), times, slots)
        rows = joined([self._open, new])
        rows = select(rows, stable_order(rows.block))
        starts = run_starts(rows.block)
        starts[1:] |= np.diff(rows.time) > BLOCK_WINDOW
        first = np.flatnonzero(starts)
        written = np.bitwise_or.reduceat(rows.lines, first)
        last_time = rows.time[run_ends(np.cumsum(starts))]
        visits = _Visits(rows.block[first], written, last_time, rows.slot[first])
        is_open = self._now - visits.time <= BLOCK_WINDOW
        self._open = select(visits, is_open)
        self._close(select(visits, ~is_open))

    def finish(self) -> None:
        self._close(self._open)
        self._open = no_rows(_Visits)

    def _close(self, visits: _Visits) -> None:
        missing = _MISSING_LINES[visits.lines]
        np.add.at(self.visits, visits.slot[missing > 0], 1)
        np.add.at(self.missing_lines, visits.slot, missing)
