"""When each write becomes durable, and which of the others a power cut may lose.

clflush makes its line durable before anything later is stored. clwb, clflushopt and non-temporal
stores wait for their thread's next fence. Until then, a line keeps a prefix of its ordinary
stores, and each word keeps a prefix of its own.
"""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from bento.judging.crash.recording import Barrier, Recording, Route
from bento.judging.model import Reading
from bento.running.events import FLUSHES, Frame, Kind

# What stands in place of a flush or fence instruction. None removes it.
Edits = Mapping[Frame, Kind | None]


class State(NamedTuple):
    """A crash before event `step`, which loses these writes and keeps all other earlier ones."""

    step: int
    lost: tuple[int, ...] = ()


class Timeline:
    def __init__(
        self, recording: Recording, reading: Reading = "px86", edits: Edits | None = None
    ) -> None:
        self.recording = recording
        self.reading = reading
        self._writes = recording.writes
        self._lines: list[int] = recording.lines.tolist()
        self._in_order = [reading == "px86" and w.route is Route.CACHED for w in self._writes]
        # The last step at which each write can be lost, and the site that ends that.
        self.last_unsafe = [recording.steps] * len(self._writes)
        self.persisted_by = [0] * len(self._writes)
        self._replay(edits or {})
        self._last_unsafe = np.array(self.last_unsafe, np.int64)

    @cached_property
    def crash_points(self) -> list[int]:
        """The steps that matter: a crash at any other leaves nothing that one of these cannot."""
        recording = self.recording
        points: list[int] = []
        seen = None
        for step in sorted({*self.last_unsafe, *recording.output_steps, recording.steps}):
            progress = recording.writes_before(step), recording.output_before(step)
            if progress != seen:
                points.append(step)
                seen = progress
        return points

    def points_between(self, after: int, until: int) -> range:
        """Indexes of the crash points in (after, until]."""
        points = self.crash_points
        return range(bisect_right(points, after), bisect_right(points, until))

    def unsafe_lines(self, step: int, latest: int | None = None) -> dict[int, list[int]]:
        """The writes that a crash at `step` may lose, or the `latest` few of them, by line."""
        executed = self._last_unsafe[: self.recording.writes_before(step)]
        lines = defaultdict(list)
        for index in np.flatnonzero(executed >= step)[-(latest or 0) :].tolist():
            lines[self._lines[index]].append(index)
        return lines

    def unsafe_at_exit(self) -> int:
        return self.last_unsafe.count(self.recording.steps)

    def unsafe_in_line(self, step: int, line: int) -> list[int]:
        executed = self.recording.writes_before(step)
        in_line = np.flatnonzero(self.recording.lines[:executed] == line)
        unsafe: list[int] = in_line[self._last_unsafe[in_line] >= step].tolist()
        return unsafe

    def allows(self, state: State) -> bool:
        """Whether a crash can leave this, then or as soon as its last kept write or output ran."""
        lost, kept = list(state.lost), self.recording.writes_before(state.step)
        while lost and lost[-1] == kept - 1:
            kept = lost.pop()
        outputs = self.recording.output_steps
        printed = bisect_left(outputs, state.step)
        latest = max(
            self._writes[kept - 1].step if kept else -1, outputs[printed - 1] if printed else -1
        )
        return all(self.last_unsafe[index] > latest for index in state.lost)

    def with_dependents(self, line: Sequence[int], lost: Collection[int]) -> list[int]:
        """The writes of a line that are lost if these are."""
        return self._closure(line, lost)

    def with_predecessors(self, line: Sequence[int], kept: Collection[int]) -> list[int]:
        """The writes of a line that have persisted if these have."""
        return self._closure(reversed(line), kept)

    def losses(self, line: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Every set of a line's writes that a crash can lose."""
        runs = self._runs(line)
        ordinary = [index for index in line if self._in_order[index]]
        lost = list(ordinary)
        for word_runs in runs.values():
            lost += chain.from_iterable(word_runs[:-1])
        for index in [*ordinary, None]:
            tails = ([own[-1][at:] for at in range(len(own[-1]) + 1)] for own in runs.values())
            for choice in product(*tails):
                yield *lost, *chain.from_iterable(choice)
            if index is not None:
                own = runs[self._writes[index].word]
                own.pop()
                for decided in (index, *own[-1]):
                    lost.remove(decided)

    @cached_property
    def census(self) -> tuple[int, list[float]]:
        """How many crash states there are in all, and the logarithm of that at each crash point."""
        recording = self.recording
        by_durability = sorted(range(len(self._writes)), key=self.last_unsafe.__getitem__)
        lines: dict[int, list[int]] = defaultdict(list)
        counts: dict[int, int] = {}
        current, total, sizes = 1, 0, []
        executed = durable = 0
        output = None

        def recount(changed: set[int]) -> int:
            before = math.prod(counts.get(line, 1) for line in changed)
            counts.update((line, self._count(lines[line])) for line in changed)
            return current // before * math.prod(counts[line] for line in changed)

        for step in self.crash_points:
            first = durable
            durable = bisect_left(by_durability, step, key=self.last_unsafe.__getitem__)
            changed = {self._lines[index] for index in by_durability[first:durable]}
            for line in changed:
                lines[line] = [index for index in lines[line] if self.last_unsafe[index] >= step]
            current = recount(changed)
            # Those that keep none of the new writes were counted at the point before.
            counted = current if output == recording.output_before(step) else 0
            fresh = range(executed, recording.writes_before(step))
            for index in fresh:
                lines[self._lines[index]].append(index)
            current = recount({self._lines[index] for index in fresh})
            total += current - counted
            sizes.append(math.log10(current))
            executed, output = fresh.stop, recording.output_before(step)
        return total, sizes

    def _count(self, line: Sequence[int]) -> int:
        if all(map(self._in_order.__getitem__, line)):
            return len(line) + 1
        runs = self._runs(line)
        total = choices = math.prod(len(own[-1]) + 1 for own in runs.values())
        for index in filter(self._in_order.__getitem__, line):
            own = runs[self._writes[index].word]
            choices = choices // (len(own.pop()) + 1) * (len(own[-1]) + 1)
            total += choices
        return total

    def _runs(self, line: Sequence[int]) -> dict[int, list[list[int]]]:
        """Each word's unordered writes, split at its ordinary ones, with the oldest run last.

        Given a prefix of the line's ordinary stores, a word keeps any prefix of the run that
        follows its own last one in it.
        """
        runs: dict[int, list[list[int]]] = defaultdict(lambda: [[]])
        for index in line:
            own = runs[self._writes[index].word]
            if self._in_order[index]:
                own.append([])
            else:
                own[-1].append(index)
        return {word: own[::-1] for word, own in runs.items()}

    def _closure(self, line: Iterator[int] | Sequence[int], seeds: Collection[int]) -> list[int]:
        found, words, ordinary = [], set(), False
        for index in line:
            word = self._writes[index].word
            if index in seeds or word in words or (ordinary and self._in_order[index]):
                found.append(index)
                words.add(word)
                ordinary |= self._in_order[index]
        return found

    def _replay(self, edits: Edits) -> None:
        unsafe: dict[int, list[int]] = defaultdict(list)
        awaiting_fence: dict[int, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        sites = range(len(self.recording.trace.sites))
        edited = {n: edits[at] for n in sites if (at := self.recording.instruction(n)) in edits}
        executed = 0

        def persist(line: int, chosen: Collection[int], barrier: Barrier) -> None:
            durable = set(unsafe[line])
            if not durable.issubset(chosen):
                durable = set(self.with_predecessors(unsafe[line], chosen))
            for index in durable:
                self.last_unsafe[index], self.persisted_by[index] = barrier.step, barrier.site
            unsafe[line] = [index for index in unsafe[line] if index not in durable]
            if not unsafe[line]:
                del unsafe[line]

        for barrier in self.recording.barriers:
            fresh = range(executed, self.recording.writes_before(barrier.step))
            for index in fresh:
                unsafe[self._lines[index]].append(index)
                if self._writes[index].route is Route.NON_TEMPORAL:
                    awaiting_fence[self._writes[index].thread][self._lines[index]].add(index)
            executed = fresh.stop
            kind = edited.get(barrier.site, barrier.kind)
            if kind in (Kind.CLFLUSH, Kind.MSYNC):
                few, many = sorted((barrier.lines, unsafe), key=len)
                for line in [line for line in few if line in many]:
                    persist(line, set(unsafe[line]), barrier)
            elif kind in FLUSHES:
                for line in barrier.lines:
                    awaiting_fence[barrier.thread][line].update(unsafe.get(line, ()))
            elif kind is not None:
                for line, chosen in awaiting_fence.pop(barrier.thread, {}).items():
                    persist(line, chosen, barrier)
