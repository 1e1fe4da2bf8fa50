"""Small numbers for large, scattered keys."""

import numpy as np

from bento.judging.findings.arrays import Ints

_GROWTH = 4


class Numbering:
    """Numbers keys from 0, as they are first seen.

    They lie in sorted runs, each far shorter than the one before, so there are few runs to search
    and a key is seldom moved.
    """

    def __init__(self) -> None:
        self.count = 0
        self._runs: list[tuple[Ints, Ints]] = []

    def of(self, keys: Ints) -> Ints:
        """The keys must be distinct and ascending."""
        numbers, missing = np.empty(len(keys), np.int64), np.arange(len(keys))
        for known, known_numbers in self._runs:
            wanted = keys[missing]
            rows = np.minimum(known.searchsorted(wanted), len(known) - 1)
            numbers[missing] = known_numbers[rows]
            missing = missing[known[rows] != wanted]
        if len(missing):
            numbers[missing] = self.count + np.arange(len(missing))
            self.count += len(missing)
            self._add_run(keys[missing], numbers[missing])
        return numbers

    def _add_run(self, keys: Ints, numbers: Ints) -> None:
        while self._runs and len(self._runs[-1][0]) < _GROWTH * len(keys):
            known, known_numbers = self._runs.pop()
            rows = known.searchsorted(keys)
            keys, numbers = np.insert(known, rows, keys), np.insert(known_numbers, rows, numbers)
        self._runs.append((keys, numbers))
