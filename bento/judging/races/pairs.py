"""Pairs of a store and another party's load of the same bytes, in whichever order they ran."""

import numpy as np

from bento.judging.model.bulk import Column
from bento.judging.races.accesses import Accesses, Loads, expanded, sole
from bento.judging.races.sources import NO_LINE, RunSources


class Pairs:
    """A party is a thread or a host. Give it all the loads."""

    def __init__(self, accesses: Accesses, sources: RunSources, parties: Column) -> None:
        writes = accesses.recording.writes
        self._lines, self._parties = sources.load_lines, parties
        self._span = max(len(self._lines), int(self._lines.max()) + 1)
        self._found: set[int] = set()
        # An entry for each site that stores to a word.
        rows = np.flatnonzero(sources.store_lines[writes.site] != NO_LINE)
        keys = accesses.slots[rows].astype(np.int64) * self._span + writes.site[rows]
        keys, entries = np.unique(keys, return_inverse=True)
        slots, self._sites = np.divmod(keys, self._span)
        self._firsts = slots.searchsorted(np.arange(len(accesses.words) + 1))
        self._writers = sole(entries, parties[writes.thread[rows]], len(keys))
        self._masks = np.zeros(len(keys), np.uint8)
        np.bitwise_or.at(self._masks, entries, accesses.masks[rows])
        self._word_writers = sole(slots, self._writers, len(accesses.words))

    @property
    def found(self) -> list[tuple[int, int]]:
        """Each store's site, and its load's line."""
        return [divmod(key, self._span) for key in sorted(self._found)]

    def add(self, loads: Loads) -> None:
        lines, parties = self._lines[loads.site], self._parties[loads.thread]
        rows = np.flatnonzero((lines != NO_LINE) & (self._word_writers[loads.slot] != parties))
        firsts = self._firsts[loads.slot[rows]]
        for numbers, entries in expanded(firsts, self._firsts[loads.slot[rows] + 1] - firsts):
            own = rows[numbers]
            meets = self._masks[entries] & loads.mask[own] != 0
            meets &= self._writers[entries] != parties[own]
            keys = np.sort(self._sites[entries[meets]] * self._span + lines[own[meets]])
            self._found.update(keys[np.diff(keys, prepend=-1) != 0].tolist())
