"""Loads of another thread's value, after which the reader acts while that is still not durable."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash import Timeline
from bento.judging.model import WORD, WORDS_PER_LINE
from bento.judging.model.bulk import NEVER, Column, Steps, is_among
from bento.judging.races.accesses import WHOLE_WORD, Accesses, Loads, Masks, Rows, differing_bytes
from bento.judging.races.sources import NO_LINE, RunSources
from bento.running.events import FLUSHES
from bento.support.sorting import stable_order

_KEPT_FOR_TWO_PATHS = 4
_LATER_EFFECT = 3  # by then most operations are over, and have been acknowledged


class UnpersistedRead(NamedTuple):
    write: int
    load_site: int
    load_step: int
    effect_site: int
    effect_write: int | None  # None if the reader gave output
    crash_steps: tuple[int, ...]  # at which the effect has happened and the value can be lost


class _Effects:
    """Each thread's outputs, and the stores that it makes durable, in the order of that."""

    def __init__(self, accesses: Accesses, durable: Column) -> None:
        writes, outputs = accesses.recording.writes, accesses.outputs
        own = np.flatnonzero(accesses.persists_itself(durable) & (accesses.masks != 0))
        self._span = accesses.recording.steps + 1
        threads = np.append(writes.thread[own], outputs.thread)
        done = np.append(durable[own], outputs.step)
        order = stable_order(threads * self._span + done)
        keys = (threads * self._span + np.append(writes.step[own], outputs.step))[order]
        # One that began before an earlier one is never the first to follow a load.
        is_kept = np.diff(np.maximum.accumulate(keys), prepend=-1) > 0
        order, self._keys = order[is_kept], keys[is_kept]
        # A last row stands for no effect.
        self.thread = np.append(threads[order], -1).astype(np.int32)
        self.done = np.append(done[order], self._span).astype(np.int32)
        self.begun = np.append(self._keys % self._span, self._span).astype(np.int32)
        self.site = np.append(writes.site[own], outputs.site)[order].astype(np.int32)
        self.write = np.append(own, np.full(len(outputs.step), -1))[order].astype(np.int32)
        lines = np.append(writes.word[own] // WORDS_PER_LINE, np.full(len(outputs.step), -1))
        self._lines = np.append(lines[order], -2)
        self._line_starts = np.flatnonzero(np.diff(self._lines, prepend=-3))

    def first_after(self, threads: Column, steps: Column, lines: Column) -> Rows:
        """A store to the value's own line is none, since it cannot persist without the value."""
        rows = self._keys.searchsorted(threads.astype(np.int64) * self._span + steps, "right")
        same = np.flatnonzero(self._lines[rows] == lines)
        rows[same] = self._line_starts[self._line_starts.searchsorted(rows[same], "right")]
        return np.where(self.thread[rows] == threads, rows, len(self._keys))


class _Values:
    """What each word holds at a step. Rows number the writes as `Accesses.by_word` orders them."""

    def __init__(self, accesses: Accesses, durable: Column) -> None:
        self._writes, self.order = accesses.recording.writes, accesses.by_word
        self._span = accesses.recording.steps + 1
        bases = accesses.slots[self.order].astype(np.int64) * self._span
        # A word's writes become durable in their order, so both of these ascend.
        self._stored = bases + self._writes.step[self.order]
        self._durable = bases + durable[self.order]
        masks = accesses.masks[self.order]
        is_whole = masks == WHOLE_WORD
        groups = [is_whole, *(~is_whole & (masks >> byte & 1 != 0) for byte in range(WORD))]
        self._whole, *self._partial = (np.append(-1, np.flatnonzero(each)) for each in groups)

    def at(self, loads: Loads) -> tuple[Rows, Rows]:
        """The word's first write that is not durable, and its last. It has none if they cross."""
        keys = loads.slot.astype(np.int64) * self._span + loads.step
        order = np.argsort(keys)  # searching is far faster in ascending order
        first, last = np.empty((2, len(keys)), np.intp)
        first[order] = self._durable.searchsorted(keys[order], "right")
        last[order] = self._stored.searchsorted(keys[order], "right") - 1
        return first, last

    def changed_bytes(self, first: Rows, last: Rows) -> Masks:
        """A value that is back to what is durable, as a lock's or a count's is, cannot be lost."""
        old, new = self._writes.old[self.order[first]], self._writes.new[self.order[last]]
        return differing_bytes(old, new)

    def writers(self, last: Rows, masks: Masks) -> tuple[Rows, Rows]:
        """Indexes of the arguments, each beside a write that gave one of those bytes its value."""
        whole = _latest(self._whole, last)
        previous, found = np.full(len(last), -1), []
        for byte, partial in enumerate(self._partial):
            rows = np.flatnonzero(masks >> byte & 1)
            writers = np.maximum(whole[rows], _latest(partial, last[rows]))
            is_new = writers != previous[rows]
            previous[rows] = writers
            found.append(np.stack([rows[is_new], self.order[writers[is_new]]]))
        rows, writers = np.hstack(found)
        return rows, writers


class UnpersistedReads:
    """Give it all the loads, in order."""

    def __init__(self, accesses: Accesses, sources: RunSources, timeline: Timeline) -> None:
        self._writes, self._sources = accesses.recording.writes, sources
        self._word_count, self._durable = len(accesses.words), timeline.last_unsafe
        self._effects = _Effects(accesses, self._durable)
        self._values = _Values(accesses, self._durable)
        barriers, self._span = accesses.recording.barriers, accesses.recording.steps + 1
        flushes = np.flatnonzero(is_among(barriers.kind, FLUSHES) & (barriers.lines > 0))
        keys = barriers.line[flushes].astype(np.int64) * self._span + barriers.step[flushes]
        self._flushes = np.append(np.sort(keys), NEVER)
        self._open: list[Loads] = []  # their readers may yet load again before they act
        self._found: dict[tuple[int, int], list[UnpersistedRead]] = defaultdict(list)

    def add(self, loads: Loads) -> None:
        horizon = int(loads.step[-1])
        own = loads[self._sources.load_lines[loads.site] != NO_LINE]
        self._judge(Loads.joined([*self._open, own]), horizon)

    def finish(self) -> list[UnpersistedRead]:
        """A few for each pair of call paths."""
        if self._open:
            self._judge(Loads.joined(self._open), np.iinfo(np.int32).max)
        return [read for reads in self._found.values() for read in reads]

    def _judge(self, loads: Loads, horizon: int) -> None:
        values, effects = self._values, self._effects
        first, last = values.at(loads)
        unsafe = np.flatnonzero(first <= last)
        masks = values.changed_bytes(first[unsafe], last[unsafe]) & loads.mask[unsafe]
        numbers, writes = values.writers(last[unsafe], masks)
        rows = unsafe[numbers]
        is_foreign = self._writes.thread[writes] != loads.thread[rows]
        is_foreign &= self._sources.store_lines[self._writes.site[writes]] != NO_LINE
        rows, writes = rows[is_foreign], writes[is_foreign]
        lines, durable = self._writes.word[writes] // WORDS_PER_LINE, self._durable[writes]
        acts = effects.first_after(loads.thread[rows], loads.step[rows], lines)
        is_early = effects.done[acts] < durable
        # One fence may complete both. The reader has persisted the value first only if it had
        # flushed that before it stored.
        tied = np.flatnonzero(effects.done[acts] == durable)
        flushed = self._next_flush(lines[tied], loads.step[rows[tied]])
        is_early[tied] = (effects.begun[acts[tied]] < flushed) & (flushed < durable[tied])
        rows, writes, acts = rows[is_early], writes[is_early], acts[is_early]
        reloads, is_latest = self._reloads(loads, last, rows)
        is_used = reloads[rows] >= effects.begun[acts]
        is_open = is_used & (effects.begun[acts] > horizon)
        self._open = [loads[np.unique(rows[is_open & is_latest[rows]])]]
        is_race = is_used & ~is_open
        self._keep(loads[rows[is_race]], writes[is_race], acts[is_race])

    def _next_flush(self, lines: Column, steps: Column) -> Steps:
        bases = lines.astype(np.int64) * self._span
        found: Steps = self._flushes[self._flushes.searchsorted(bases + steps, "right")] - bases
        return found

    def _reloads(self, loads: Loads, last: Rows, rows: Rows) -> tuple[Steps, NDArray[np.bool_]]:
        """For these rows: the step at which the same line of the same thread next loads the word
        and finds that another has changed it, and whether it loads it again at all. A reader that
        does so before it acts was only waiting, or has tried again."""
        is_wanted = np.zeros(self._word_count, np.bool_)
        is_wanted[loads.slot[rows]] = True
        own = np.flatnonzero(is_wanted[loads.slot])
        lines = self._sources.load_lines[loads.site[own]]
        groups = np.stack([loads.slot[own], loads.thread[own], lines])
        order = np.lexsort(groups)
        own, groups = own[order], groups[:, order]
        ends_group = np.any(np.diff(groups, append=-1), axis=0)
        values = self._writes.new[self._values.order[last[own]]]
        changes = differing_bytes(values, np.roll(values, -1)) & loads.mask[own]
        ends = np.flatnonzero(ends_group | (changes != 0))
        ends = np.repeat(ends, np.diff(ends, prepend=-1))
        following = own[np.minimum(ends + 1, len(own) - 1)]
        writers = self._writes.thread[self._values.order[last[following]]]
        is_changed = ~ends_group[ends] & (writers != loads.thread[own])
        steps = np.full(len(loads), np.iinfo(np.int64).max)
        steps[own[is_changed]] = loads.step[following[is_changed]]
        is_latest = np.zeros(len(loads), np.bool_)
        is_latest[own[ends_group]] = True
        return steps, is_latest

    def _keep(self, loads: Loads, writes: Rows, acts: Rows) -> None:
        sites = self._writes.site[writes].astype(np.int64) << 32 | loads.site
        order = np.lexsort((loads.step, sites))
        for group in (
            np.split(order, np.flatnonzero(np.diff(sites[order])) + 1) if len(order) else ()
        ):
            kept = self._found[divmod(int(sites[group[0]]), 1 << 32)]
            room = min(_KEPT_FOR_TWO_PATHS - len(kept), len(group))
            for row in group[np.linspace(0, len(group) - 1, room).astype(int)].tolist():
                kept.append(
                    self._read(*(int(each[row]) for each in (writes, loads.site, loads.step, acts)))
                )

    def _read(self, write: int, load_site: int, load_step: int, act: int) -> UnpersistedRead:
        effects, last = self._effects, int(self._durable[write])
        reader, later = int(effects.thread[act]), min(act + _LATER_EFFECT, len(effects.done) - 1)
        acts = (act, later) if effects.thread[later] == reader else (act,)
        steps = {min(int(effects.done[each]) + 1, last) for each in acts}
        own = int(effects.write[act])
        return UnpersistedRead(
            write,
            load_site,
            load_step,
            int(effects.site[act]),
            None if own < 0 else own,
            tuple(sorted({*steps, last})),
        )


def _latest(ascending: Rows, limits: Rows) -> Rows:
    return ascending[ascending.searchsorted(limits, "right") - 1]
