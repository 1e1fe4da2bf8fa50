"""One pass over a trace's events, as arrays, in memory that does not grow with their number."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from bento.judging.findings.arrays import (
    Ints,
    Mask,
    has_flag,
    is_fence,
    is_flush,
    line_key,
    no_rows,
    run_ends,
    run_starts,
)
from bento.judging.findings.counts import Counts, site_counts
from bento.judging.findings.histogram import Histogram
from bento.judging.findings.lines import LineHistory
from bento.judging.findings.locality import PartialBlocks, RepeatedLines
from bento.judging.findings.patches import Patches
from bento.judging.findings.sync_tally import SyncTally
from bento.judging.findings.unpersisted import StoreRows, UnpersistedStores
from bento.running.events import FENCES, FLUSHES, LINE, Batch, Detail, Flag, Kind, Trace
from bento.support.sorting import stable_order

SLOTS_PER_SITE = Kind.STORE + 1
TIMELINE_SERIES = ("flushes", "redundant flushes", "fences", "redundant fences")
_TIMELINE_CELLS = 200
_HEAT_CELLS = 1024
_NO_LINE = _NO_SLOT = -1


class Tally:
    """The arrays are indexed by slot: site * SLOTS_PER_SITE + kind."""

    def __init__(self, trace: Trace) -> None:
        slots = len(trace.sites) * SLOTS_PER_SITE
        self.events = 0
        self.syncs = 0
        self.stores = np.zeros(len(trace.sites), np.int64)
        """How often each site stored to PM."""
        self.executed = np.zeros(slots, np.int64)
        self.redundant = np.zeros(slots, np.int64)
        self.back_to_back = np.zeros(slots, np.int64)
        """The redundant ones that came straight after a flush of their line, or after a fence."""
        self.repeats = np.zeros(slots, np.int64)
        """The slot that one of those came after."""
        self.outside_pm = np.zeros(slots, np.int64)
        self.redundant_outside_pm = np.zeros(slots, np.int64)
        self.outside_mapping = np.zeros(slots, np.int64)
        self.leading = np.zeros(slots, np.int64)
        """Fences of `bento patch` that complete no flush. They are not redundant."""
        self.dirtied_by = np.zeros(slots, np.int64)
        """The site of a store that last wrote a line which this slot flushed."""
        self.unpersisted = no_rows(StoreRows)
        self.patches = Patches(trace)
        self.files = SyncTally(trace)
        self.repeated = RepeatedLines(slots)
        self.partial = PartialBlocks(slots)
        self.timeline = Histogram(_TIMELINE_CELLS, len(TIMELINE_SERIES))
        self.heat: dict[int, Histogram] = defaultdict(lambda: Histogram(_HEAT_CELLS, 2, LINE))
        """Each PM mapping's useful and redundant flushes, by offset."""

        self.is_added = np.zeros(slots, np.bool_)
        """Whether `bento patch` added the instruction, in place of none of its sort."""
        self._is_bentos = np.zeros(slots, np.bool_)
        for site, kind, is_added in self.patches.written():
            self._is_bentos[site * SLOTS_PER_SITE + kind] = True
            self.is_added[site * SLOTS_PER_SITE + kind] = is_added
        self._is_pm = np.array([mapping.pm for mapping in trace.mappings])
        self._latest = np.repeat([[_NO_LINE], [_NO_SLOT]], len(trace.threads), axis=1)
        self._clock = 0
        self._writes_back_early = False
        self._is_in_patch = np.array([self.patches.covers(site) for site in trace.sites])
        has_stores = trace.header.detail >= Detail.STORES
        self._history = LineHistory(len(trace.sites), len(trace.threads)) if has_stores else None
        stores = UnpersistedStores(self.patches.persistent_caches) if has_stores else None
        for batch in trace.batches():
            self._add(batch)
            if stores:
                stores.add(batch)
        self.partial.finish()
        self.files.finish()
        if stores:
            self.unpersisted = stores.finish()

    @property
    def totals(self) -> Counts:
        totals: Counts = Counter()
        for kind in (*FLUSHES, *FENCES):
            columns = self.executed, self.redundant, self.outside_pm
            sums = (int(column[kind::SLOTS_PER_SITE].sum()) for column in columns)
            totals += site_counts(kind.name.lower(), *sums)
        return totals

    def executed_sites(self, kinds: Sequence[Kind] = (*FLUSHES, *FENCES)) -> list[int]:
        by_site = self.executed.reshape(-1, SLOTS_PER_SITE)[:, list(kinds)].sum(axis=1)
        return list(np.flatnonzero(by_site).tolist())

    def _add(self, batch: Batch) -> None:
        self.events += len(batch)
        self.files.add(batch)
        self.syncs += int(np.count_nonzero(batch.kind == Kind.MSYNC.value))
        slots = batch.site.astype(np.int64) * SLOTS_PER_SITE + batch.kind
        np.add.at(self.stores, batch.site[batch.kind == Kind.STORE.value], 1)
        flushes, fences, in_pm = is_flush(batch), is_fence(batch), self._is_pm[batch.mapping]
        counted = np.flatnonzero(flushes | fences)
        bypassing = has_flag(batch, Flag.NON_TEMPORAL)
        lines = line_key(batch.mapping, batch.offset)
        redundant = self._find_redundant(batch, slots, lines, counted)

        outside = np.flatnonzero(flushes & ~in_pm)
        np.add.at(self.executed, slots[counted], 1)
        np.add.at(self.redundant, slots[redundant], 1)
        np.add.at(self.outside_pm, slots[outside], 1)
        np.add.at(self.redundant_outside_pm, slots[outside[redundant[outside]]], 1)
        self.outside_mapping[slots[outside]] = batch.mapping[outside]

        useful = flushes & in_pm & ~redundant & ~self.is_added[slots * flushes]
        self.repeated.add(lines[useful], slots[useful])
        written = useful | (bypassing & (batch.kind == Kind.STORE.value))
        self.partial.add(lines[written], slots[written])

        series = 2 * fences[counted].astype(np.int64) + redundant[counted]
        self.timeline.add(self._clock + np.arange(len(counted)), series)
        self._clock += len(counted)
        self._add_heat(batch, np.flatnonzero(flushes & in_pm), redundant)

    def _find_redundant(self, batch: Batch, slots: Ints, lines: Ints, counted: Ints) -> Mask:
        """What `bento patch` added is never redundant, and makes nothing else so."""
        flushes, fences = is_flush(batch), is_fence(batch)
        added = self.is_added[slots[counted]]
        own = counted[~added]
        redundant = np.zeros(len(batch), np.bool_)
        redundant[own] = (flushes & has_flag(batch, Flag.UNCHANGED))[own]
        if self._history:
            of_pm = own[flushes[own] & self._is_pm[batch.mapping[own]]]
            is_repeat, store_sites = self._history.add(batch, of_pm)
            redundant[of_pm] &= is_repeat
            self.dirtied_by[slots[of_pm[store_sites > 0]]] = store_sites[store_sites > 0]
        else:
            # After an early write-back, the program's own flush finds its line unchanged.
            self._writes_back_early |= bool((added & flushes[counted]).any())
            if self._writes_back_early:
                redundant[own] &= ~self._is_in_patch[batch.site[own]]

        targets = np.where(flushes, lines, _NO_LINE)[counted]
        threads, own_slots = batch.thread[counted].astype(np.int64), slots[counted]
        previous_targets, previous_slots = self._previous(threads, targets, own_slots)
        drains = has_flag(batch, Flag.NON_TEMPORAL)[counted]
        idle = fences[counted] & (previous_targets == _NO_LINE) & ~drains
        is_bentos = self._is_bentos[own_slots]
        np.add.at(self.leading, own_slots[idle & is_bentos], 1)
        follows_added = (previous_slots != _NO_SLOT) & self.is_added[previous_slots]
        # With persistent caches, the flush that a fence served is gone from the trace.
        if not self.patches.persistent_caches:
            redundant[counted] |= idle & ~is_bentos & ~follows_added
        twice = redundant[counted] & (targets == previous_targets) & (previous_slots != _NO_SLOT)
        np.add.at(self.back_to_back, own_slots[twice], 1)
        self.repeats[own_slots[twice]] = previous_slots[twice]
        return redundant

    def _previous(self, threads: Ints, *columns: Ints) -> list[Ints]:
        """For each flush or fence, the columns' values at its thread's previous one."""
        order = stable_order(threads)
        ascending, earlier = threads[order], np.empty_like(order)
        earlier[order] = np.roll(order, 1)
        first, last = order[run_starts(ascending)], order[run_ends(ascending)]
        previous = [column[earlier] for column in columns]
        for column, shifted, latest in zip(columns, previous, self._latest, strict=True):
            shifted[first] = latest[threads[first]]
            latest[threads[last]] = column[last]
        return previous

    def _add_heat(self, batch: Batch, flushes: Ints, redundant: Mask) -> None:
        mappings = batch.mapping[flushes]
        for mapping in np.flatnonzero(np.bincount(mappings)).tolist():
            own = flushes[mappings == mapping]
            offsets = np.minimum(batch.offset[own], 1 << 62).astype(np.int64)
            self.heat[mapping].add(offsets, redundant[own].astype(np.int64))
