"""Histograms of a range that is not known in advance."""

import numpy as np

from bento.judging.findings.arrays import Ints


class Histogram:
    """A fixed number of cells, which double in width whenever a position falls outside them."""

    def __init__(self, cells: int, series: int, width: int = 1) -> None:
        self.width = width
        self._cells = cells
        self._first = 0
        self._used = 0
        self._counts = np.zeros((cells, series), np.int64)

    @property
    def start(self) -> int:
        return self._first * self.width

    @property
    def rows(self) -> list[list[int]]:
        """Each cell's count for each series, from `start` to the last position seen."""
        return list(self._counts[: self._used].tolist())

    def add(self, positions: Ints, series: Ints) -> None:
        if not len(positions):
            return
        self._cover(int(positions.min()), int(positions.max()))
        slots = (positions // self.width - self._first) * self._counts.shape[1] + series
        self._counts += np.bincount(slots, minlength=self._counts.size).reshape(self._cells, -1)

    def _cover(self, low: int, high: int) -> None:
        old_starts = (self._first + np.arange(self._used)) * self.width
        if self._used:
            low, high = min(low, self.start), max(high, int(old_starts[-1]))
        while high // self.width - low // self.width >= self._cells:
            self.width *= 2
        self._first = low // self.width
        counts = np.zeros_like(self._counts)
        np.add.at(counts, old_starts // self.width - self._first, self._counts[: self._used])
        self._counts, self._used = counts, high // self.width - self._first + 1
