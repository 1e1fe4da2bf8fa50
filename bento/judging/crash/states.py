"""Choosing the crash states to try: all of them, or a seeded sample that spreads over the code."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product

from bento.judging.crash.timeline import State, Timeline

# Enumeration meets the same image many times, so it may look at this many states for each one kept.
_ENUMERATION_SLACK = 20
_FRUITLESS_DRAWS = 500
# A state costs as much as it has unsafe writes. Once a sample has handled this many, its further
# states keep all but the latest few, and the line that they are about.
_EFFORT = 1_000_000
_LATEST_WRITES = 256
_LONG_WINDOW = 6

_Kind = tuple[int, int, bool, int]


@dataclass(frozen=True)
class Selection:
    states: list[State]  # distinct images, the most telling first
    existing: int  # with equal images counted apart, unless all could be listed
    paths: int  # call paths that store to PM, flush it or fence it
    paths_covered: int

    @property
    def exhaustive(self) -> bool:
        return len(self.states) == self.existing


def select_states(
    timeline: Timeline, budget: int, seed: int, beyond: Timeline | None = None
) -> Selection:
    """With `beyond`, choose only among the states that it does not allow."""
    sampler = _Sampler(timeline, random.Random(seed), beyond)
    paths = len(sampler.paths)
    if (everything := _enumerate(timeline, budget, sampler.points, beyond)) is not None:
        return Selection(everything, len(everything), paths, paths)
    existing = timeline.census[0] - (beyond.census[0] if beyond else 0)
    states = _distinct(timeline, sampler.draw(), beyond, min(budget, existing), _FRUITLESS_DRAWS)
    return Selection(states, existing, paths, len(sampler.covered))


def _enumerate(
    timeline: Timeline, budget: int, points: Iterable[int], beyond: Timeline | None
) -> list[State] | None:
    if not (points := list(points)):
        return []
    _, sizes = timeline.census
    counts = [10 ** min(sizes[point], 18) for point in points]
    if max(counts) > 2 * budget or sum(counts) > _ENUMERATION_SLACK * budget:
        return None
    states = (
        State(step, tuple(sorted(chain.from_iterable(losses))))
        for step in (timeline.crash_points[point] for point in points)
        for losses in product(*map(timeline.losses, timeline.unsafe_lines(step).values()))
    )
    found = _distinct(timeline, states, beyond, budget + 1)
    return found if len(found) <= budget else None


def _distinct(
    timeline: Timeline,
    states: Iterable[State],
    beyond: Timeline | None,
    limit: int,
    patience: int | None = None,
) -> list[State]:
    found: dict[Hashable, State] = {}
    repeats = 0
    for state in states:
        known = len(found)
        if not (beyond and beyond.allows(state)):
            found.setdefault(timeline.recording.fingerprint(*state), state)
        repeats = repeats + 1 if len(found) == known else 0
        if len(found) >= limit or repeats == patience:
            break
    return list(found.values())


class _Sampler:
    """Draws states about one write at a time, going round the kinds of write.

    A kind is a call path, the call path that makes the write durable, how long that takes, and
    whether output comes first. So a rare miss, such as an entry that straddles two lines, is a kind
    of its own.
    """

    def __init__(self, timeline: Timeline, rng: random.Random, beyond: Timeline | None) -> None:
        self._timeline, self._rng, self._effort = timeline, rng, _EFFORT
        recording = timeline.recording
        self._windows: dict[int, range] = {}
        self._kinds: dict[_Kind, list[int]] = defaultdict(list)
        for index, write in enumerate(recording.writes):
            start = beyond.last_unsafe[index] if beyond else write.step
            end = timeline.last_unsafe[index]
            if start < end and (window := timeline.points_between(start, end)):
                self._windows[index] = window
                acknowledged = recording.output_before(end) > recording.output_before(write.step)
                span = min(len(window), _LONG_WINDOW)
                kind = write.site, timeline.persisted_by[index], acknowledged, span
                self._kinds[kind].append(index)
        self.paths = {site for kind in self._kinds for site in kind[:2] if site}
        self.covered: set[int] = set()
        self.points: Iterable[int] = range(len(timeline.crash_points))
        self._moves: list[Callable[[int], State]] = [self._lose_it_late, self._lose_all]
        if beyond:
            self.points = _union(self._windows.values())
            self._moves += [self._lose_it, self._keep_one_other, self._lose_at_random]
        else:
            self._moves.insert(1, self._keep_only_it)
            self._moves += [self._keep_all, self._lose_it, self._lose_at_random]

    def draw(self) -> Iterator[State]:
        kinds = self._new_code_first()
        while kinds:
            for move in self._moves:
                for kind in kinds:
                    self.covered.update(filter(None, kind[:2]))
                    yield move(self._rng.choice(self._kinds[kind]))

    def _new_code_first(self) -> list[_Kind]:
        """Kinds with an instruction not met before, then those with a new path, then the rest."""
        instruction = self._timeline.recording.instruction
        kinds = list(self._kinds)
        self._rng.shuffle(kinds)
        seen: set[Hashable] = set()
        ranks = {}
        for kind in kinds:
            instructions, paths = set(map(instruction, kind[:2])), set(kind[:2])
            ranks[kind] = instructions <= seen, paths <= seen
            seen |= instructions | paths
        return sorted(kinds, key=ranks.__getitem__)

    def _step(self, write: int, which: int | None = None) -> int:
        window = self._windows[write]
        if which is None:
            # The harm of a lost write shows soonest, and later stores may well mend it.
            near = min(int(self._rng.expovariate(0.4)), len(window) - 1)
            which = self._rng.choice([near, self._rng.randrange(len(window))])
        return self._timeline.crash_points[window[which]]

    def _lines(self, step: int, write: int) -> tuple[list[int], list[list[int]]]:
        """The unsafe writes of this write's line, and of the other lines."""
        own = self._timeline.recording.writes[write].line
        lines = self._timeline.unsafe_lines(step, None if self._effort > 0 else _LATEST_WRITES)
        self._effort -= max(0, sum(map(len, lines.values())) - _LATEST_WRITES)
        lines.pop(own, None)
        return self._timeline.unsafe_in_line(step, own), list(lines.values())

    def _losing(
        self, step: int, write: int, seeds: Callable[[list[int]], Iterable[int]] | None = None
    ) -> State:
        """Lose a write, and from each line what `seeds` picks."""
        timeline = self._timeline
        if seeds is None:
            own = timeline.unsafe_in_line(step, timeline.recording.writes[write].line)
            return State(step, tuple(timeline.with_dependents(own, {write})))
        own, others = self._lines(step, write)
        lost = timeline.with_dependents(own, {write, *seeds(own)})
        for line in others:
            if picked := set(seeds(line)):
                lost += timeline.with_dependents(line, picked)
        return State(step, tuple(sorted(lost)))

    def _lose_it_late(self, write: int) -> State:
        return self._losing(self._step(write, -1), write)

    def _lose_it(self, write: int) -> State:
        return self._losing(self._step(write), write)

    def _lose_all(self, write: int) -> State:
        return self._losing(self._step(write), write, lambda line: line)

    def _keep_all(self, write: int) -> State:
        return State(self._timeline.recording.writes[write].step + 1)

    def _lose_at_random(self, write: int) -> State:
        rng, share = self._rng, self._rng.random()

        def some(line: list[int]) -> list[int]:
            return rng.choices(line, k=rng.randint(1, 3)) if rng.random() < share else []

        return self._losing(self._step(write), write, some)

    def _keep_only_it(self, write: int) -> State:
        step = self._step(write, 0)
        own, others = self._lines(step, write)
        kept = self._timeline.with_predecessors(own, {write})
        return State(step, tuple(sorted(set(own).difference(kept).union(*others))))

    def _keep_one_other(self, write: int) -> State:
        step = self._step(write)
        own, others = self._lines(step, write)
        if others:
            others.pop(self._rng.randrange(len(others)))
        return State(step, tuple(sorted(chain(own, *others))))


def _union(windows: Iterable[range]) -> list[int]:
    points: list[int] = []
    for window in sorted(windows, key=lambda window: window.start):
        points += range(max(window.start, points[-1] + 1 if points else 0), window.stop)
    return points
