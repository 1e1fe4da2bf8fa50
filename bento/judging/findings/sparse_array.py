"""An array with a huge index, of which few places are ever set."""

import numpy as np

from bento.judging.findings.arrays import Ints

_GROWTH = 4


class SparseArray:
    """Sixteen bytes for each place that is set. The others hold 0.

    The places lie in sorted runs, each far shorter than the one before, so there are few to search
    and a place is seldom moved. Indexes must be given distinct and ascending.
    """

    def __init__(self) -> None:
        self._indexes: list[Ints] = []
        self._values: list[Ints] = []

    def exchange(self, indexes: Ints, values: Ints, kept_bits: Ints) -> Ints:
        """Return the old values. Each place gets its new one, joined with its old `kept_bits`."""
        old, missing = np.zeros(len(indexes), np.int64), np.arange(len(indexes))
        for known, stored in zip(self._indexes, self._values, strict=True):
            wanted = indexes[missing]
            rows = np.minimum(known.searchsorted(wanted), len(known) - 1)
            is_found = known[rows] == wanted
            found, rows, missing = missing[is_found], rows[is_found], missing[~is_found]
            old[found] = stored[rows]
            stored[rows] = values[found] | old[found] & kept_bits[found]
        if len(missing):
            self._add_run(indexes[missing], values[missing])
        return old

    def _add_run(self, indexes: Ints, values: Ints) -> None:
        while self._indexes and len(self._indexes[-1]) < _GROWTH * len(indexes):
            rows = self._indexes[-1].searchsorted(indexes)
            # One column at a time, so that only one is ever held twice.
            indexes = np.insert(self._indexes.pop(), rows, indexes)
            values = np.insert(self._values.pop(), rows, values)
        self._indexes.append(indexes)
        self._values.append(values)
