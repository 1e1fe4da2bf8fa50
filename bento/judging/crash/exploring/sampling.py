"""Drawing crash states so that they spread over the code, and not over the run's common paths."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.exploring.file_sampling import FileSampler
from bento.judging.crash.recording.columns import count_below
from bento.judging.crash.storage.timeline import State, Timeline

# A state costs as much as it has unsafe writes. Once a sample has handled this many, its further
# states keep all but the latest few.
_EFFORT = 1_000_000
_LATEST_WRITES = 256
_LONG_WINDOW = 6
_FOCUSED_DRAWS, _OTHER_DRAWS = 9, 3
_ROWS_PER_PASS = 1 << 20

_Move = Callable[[int], State]


class _Group(NamedTuple):
    """Writes that are alike. A rare miss, such as an entry across two lines, is a group apart."""

    site: int
    persisted_by: int  # a site, or 0
    outlives_operation: bool  # it is still unsafe when output is given, or the operation ends
    window: int  # how many crash points can lose it, up to _LONG_WINDOW


class Sampler:
    """Draws states about one write at a time, going round the groups of writes."""

    def __init__(
        self,
        timeline: Timeline,
        seed: int,
        beyond: Timeline | None = None,
        focus: Collection[int] = (),
    ) -> None:
        """With `beyond`, it draws about the steps at which only `timeline` can lose a write.

        Most draws are about the writes that a site in `focus` makes, or makes durable.
        """
        self._focus = frozenset(focus)
        self._timeline, self._rng, self._effort = timeline, random.Random(seed), _EFFORT
        self._writes = timeline.recording.writes
        self._safe_until = beyond.last_unsafe if beyond else self._writes.step
        self._groups = self._grouped()
        self._turns = {group: self._in_turn(members) for group, members in self._groups.items()}
        self.paths = {site for group in self._groups for site in group[:2] if site}
        self._files = FileSampler(timeline, self._rng, beyond, focus)
        self.paths |= self._files.paths
        self.covered: set[int] = set()
        self._moves: list[_Move] = [self._lose_it_late, self._lose_all]
        if beyond:
            self._moves += [self._lose_it, self._keep_one_other, self._lose_at_random]
        else:
            self._moves.insert(1, self._keep_only_it)
            self._moves += [self._keep_all, self._lose_it, self._lose_at_random]

    def points(self) -> list[int]:
        """Indexes of the crash points at which some write of a group can be lost."""
        points = self._timeline.crash_points
        edges = np.zeros(len(points) + 1, np.int64)
        np.add.at(edges, points.searchsorted(self._safe_until, "right"), 1)
        np.subtract.at(edges, points.searchsorted(self._timeline.last_unsafe, "right"), 1)
        np.add.at(edges, points.searchsorted(self._files.safe_until, "right"), 1)
        np.subtract.at(edges, points.searchsorted(self._timeline.files.last_unsafe, "right"), 1)
        found: list[int] = np.flatnonzero(edges.cumsum() > 0).tolist()
        return found

    def draw(self) -> Iterator[State]:
        groups = self._new_code_first()
        focused = [group for group in groups if not self._focus.isdisjoint(group[:2])]
        others = self._rounds([g for g in groups if self._focus.isdisjoint(g[:2])], True)
        chosen = self._rounds(focused, False)
        while focused:
            yield from islice(chosen, _FOCUSED_DRAWS)
            yield from islice(others, _OTHER_DRAWS)
        yield from others

    def _rounds(self, groups: list[_Group], with_files: bool) -> Iterator[State]:
        renamings = self._renaming_steps() if with_files else []
        # The states of one operation share their reference runs, so a script's come together.
        is_scripted = bool(self._timeline.recording.exchange.request_steps)
        rounds = [self._moves[:3], self._moves[3:]] if is_scripted else [[m] for m in self._moves]
        while groups or renamings or (with_files and self._files):
            for moves in rounds:
                for group in groups:
                    self.covered.update(filter(None, group[:2]))
                    write = next(self._turns[group])
                    yield from (move(write) for move in moves)
                yield from (self._after_renaming(self._rng.choice(steps)) for steps in renamings)
                for _ in moves if with_files else ():
                    for state in self._files.round():
                        self.covered |= self._files.covered
                        yield state

    def _grouped(self) -> dict[_Group, NDArray[np.int32]]:
        timeline, writes = self._timeline, self._writes
        recording, points = timeline.recording, timeline.crash_points
        exchange, barriers = recording.exchange, recording.barriers
        told = np.array(sorted({*exchange.output_steps, *exchange.request_steps}), np.int32)
        site_at = np.zeros(recording.steps + 1, np.uint32)
        site_at[barriers.step] = barriers.site
        shape = len(recording.trace.sites), len(recording.trace.sites), 2, _LONG_WINDOW + 1
        parts: dict[int, list[NDArray[np.int32]]] = defaultdict(list)
        for start in range(0, len(writes), _ROWS_PER_PASS):
            rows = slice(start, start + _ROWS_PER_PASS)
            until = timeline.last_unsafe[rows]
            first, stop = (points.searchsorted(s, "right") for s in (self._safe_until[rows], until))
            outlives = told.searchsorted(until) > told.searchsorted(writes.step[rows])
            window = (stop - first).clip(0, _LONG_WINDOW)
            keys = np.ravel_multi_index(
                (writes.site[rows], site_at[until], outlives, window), shape
            )
            order = np.argsort(keys, kind="stable").astype(np.int32)
            distinct, starts = np.unique(keys[order], return_index=True)
            for key, members in zip(distinct, np.split(order + start, starts[1:]), strict=True):
                parts[key].append(members)
        groups = {}
        for key in sorted(parts):
            site, persisted_by, outlives_operation, length = map(int, np.unravel_index(key, shape))
            if length:
                group = _Group(site, persisted_by, bool(outlives_operation), length)
                groups[group] = np.concatenate(parts.pop(key))
        return groups

    def _in_turn(self, members: NDArray[np.int32]) -> Iterator[int]:
        """A small group's writes all get their turn, since only one may show a bug."""
        while True:
            count = min(len(members), _LATEST_WRITES)
            yield from map(members.item, self._rng.sample(range(len(members)), count))

    def _new_code_first(self) -> list[_Group]:
        """Groups with an instruction not met before, then those with a new path, then the rest."""
        instruction = self._timeline.recording.instruction
        groups = list(self._groups)
        self._rng.shuffle(groups)
        seen: set[Hashable] = set()
        ranks = {}
        for group in groups:
            instructions, paths = set(map(instruction, group[:2])), set(group[:2])
            ranks[group] = instructions <= seen, paths <= seen
            seen |= instructions | paths
        return sorted(groups, key=ranks.__getitem__)

    def _renaming_steps(self) -> list[list[int]]:
        """The changes to the names of pools, by call path."""
        recording = self._timeline.recording
        steps = defaultdict(list)
        for change in recording.pool_names.changes:
            if change.step >= recording.first_crash:
                steps[change.site].append(change.step)
        return list(steps.values())

    def _after_renaming(self, step: int) -> State:
        points = self._timeline.crash_points
        point = count_below(points, step + 1) + int(self._rng.expovariate(0.4))
        step = max(points.item(min(point, len(points) - 1)), step + 1)
        lines = self._timeline.unsafe_lines(step, _LATEST_WRITES).values()
        return State(step, tuple(sorted(chain(*lines))) if self._rng.random() < 0.5 else ())

    def _window(self, write: int) -> range:
        """The crash points that can lose it, short of those where very much goes with it."""
        timeline = self._timeline
        window = timeline.points_between(self._safe_until.item(write), timeline.last_unsafe[write])
        own = timeline.writes_to_line(self._writes[write].line)
        if len(far := own[count_below(own, write) + _LATEST_WRITES :]):
            near = timeline.points_between(-1, self._writes[far[0]].step)
            return range(window.start, min(window.stop, max(near.stop, window.start + 1)))
        return window

    def _step(self, write: int, which: int | None = None) -> int:
        window = self._window(write)
        if which is None:
            # The harm of a lost write shows soonest, and later stores may well mend it.
            near = min(int(self._rng.expovariate(0.4)), len(window) - 1)
            which = self._rng.choice([near, self._rng.randrange(len(window))])
        return self._timeline.crash_points.item(window[which])

    def _lines(self, step: int, write: int) -> tuple[list[int], list[list[int]]]:
        """The unsafe writes of this write's line, and of the other lines."""
        timeline, own = self._timeline, self._writes[write].line
        is_thorough = self._effort > 0 and timeline.unsafe_at_exit() < _EFFORT
        lines = timeline.unsafe_lines(step, None if is_thorough else _LATEST_WRITES)
        self._effort -= max(0, sum(map(len, lines.values())) - _LATEST_WRITES)
        since = min([write, *lines.pop(own, ())])
        return timeline.unsafe_in_line(step, own, since), list(lines.values())

    def _losing(
        self, step: int, write: int, seeds: Callable[[list[int]], Iterable[int]] | None = None
    ) -> State:
        """Lose a write, and from each line what `seeds` picks."""
        order = self._timeline.order
        if seeds is None:
            own = self._timeline.unsafe_in_line(step, self._writes[write].line, write)
            return State(step, tuple(order.with_dependents(own, {write})))
        own, others = self._lines(step, write)
        lost = order.with_dependents(own, {write, *seeds(own)})
        for line in others:
            if picked := set(seeds(line)):
                lost += order.with_dependents(line, picked)
        return State(step, tuple(sorted(lost)))

    def _lose_it_late(self, write: int) -> State:
        """With a script, by the end of its operation: the rest must be left to show the loss."""
        step, requests = self._step(write, -1), self._timeline.recording.exchange.request_steps
        following = bisect_right(requests, self._safe_until.item(write))
        if following < len(requests):
            step = min(step, requests[following] + 1)
        return self._losing(step, write)

    def _lose_it(self, write: int) -> State:
        return self._losing(self._step(write), write)

    def _lose_all(self, write: int) -> State:
        return self._losing(self._step(write), write, lambda line: line)

    def _keep_all(self, write: int) -> State:
        return State(max(self._writes[write].step + 1, self._timeline.recording.first_crash))

    def _lose_at_random(self, write: int) -> State:
        rng, share = self._rng, self._rng.random()

        def some(line: list[int]) -> list[int]:
            return rng.choices(line, k=rng.randint(1, 3)) if rng.random() < share else []

        return self._losing(self._step(write), write, some)

    def _keep_only_it(self, write: int) -> State:
        step = self._step(write, 0)
        own, others = self._lines(step, write)
        kept = self._timeline.order.with_predecessors(own, {write})
        return State(step, tuple(sorted(set(own).difference(kept).union(*others))))

    def _keep_one_other(self, write: int) -> State:
        step = self._step(write)
        own, others = self._lines(step, write)
        if others:
            others.pop(self._rng.randrange(len(others)))
        return State(step, tuple(sorted(chain(own, *others))))
