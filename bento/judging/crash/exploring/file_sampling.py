"""Drawing crash states that lose changes to ordinary files, spread over the code."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import chain, cycle

from bento.judging.crash.recording.file_events import STORE
from bento.judging.crash.recording.inodes import Change
from bento.judging.crash.storage.timeline import State, Timeline

# A state keeps all but this many of the latest changes, unless it is about an earlier one.
_LATEST_CHANGES = 256
_MOST_CHANGES = 4096
_FOCUSED_DRAWS = 3

_Picker = Callable[[int, Change], int]  # the parts to lose of a change, given its index


class FileSampler:
    """Goes round the groups of changes that are alike, and makes a state about one of each."""

    def __init__(
        self,
        timeline: Timeline,
        rng: random.Random,
        beyond: Timeline | None = None,
        focus: Collection[int] = (),
    ) -> None:
        self._timeline, self._model, self._rng = timeline, timeline.files, rng
        history = timeline.recording.files
        self._changes, self._focus = history.changes, frozenset(focus)
        self.safe_until: list[int] = beyond.files.last_unsafe.tolist() if beyond else history.steps
        self._groups = self._grouped(is_narrowed=beyond is not None)
        self.paths = {site for group in self._groups for site in group[:2] if site}
        self.covered: set[int] = set()
        moves = [
            *(self._lose_it_late, self._keep_only_it, self._keep_all, self._lose_all_late),
            *(self._tear_it, self._lose_it, self._zero_it, self._lose_bytes, self._tear_it_later),
            *(self._lose_names, self._lose_at_random),
        ]
        self._turns = {
            group: zip(cycle(moves), self._in_turn(members))
            for group, members in self._groups.items()
        }

    def __bool__(self) -> bool:
        return bool(self._groups)

    def round(self) -> Iterator[State]:
        for group, turns in self._turns.items():
            self.covered.update(filter(None, group[:2]))
            for _ in range(1 if self._focus.isdisjoint(group[:2]) else _FOCUSED_DRAWS):
                move, index = next(turns)
                yield self._with_stores_lost(move(index))

    def _grouped(self, is_narrowed: bool) -> dict[tuple[int, ...], list[int]]:
        recording = self._timeline.recording
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        told = sorted({*recording.exchange.output_steps, *recording.exchange.request_steps})
        numbers = {inode: number for number, inode in enumerate(recording.files.inodes)}
        for index, until in enumerate(self._model.last_unsafe.tolist()):
            event, inode = self._changes[index][:2]
            if until + 1 < recording.first_crash or (is_narrowed and not self._window(index)):
                continue
            synced_by = self._model.synced_by[index]
            outlives = bisect_right(told, until - 1) > bisect_right(told, event.step)
            # A mapping that is never synced, such as a table of locks, has very many sites.
            if event.call == STORE and not synced_by:
                groups[0, 0, numbers[inode]].append(index)
            else:
                groups[event.site, synced_by, event.kind, outlives].append(index)
        return dict(self._rng.sample(list(groups.items()), len(groups)))

    def _in_turn(self, members: list[int]) -> Iterator[int]:
        while True:
            yield from self._rng.sample(members, min(len(members), _MOST_CHANGES))

    def _window(self, index: int) -> range:
        return self._timeline.points_between(
            self.safe_until[index], self._model.last_unsafe.item(index)
        )

    def _step(self, index: int, which: int | None = None) -> int:
        """One of the crash points that can lose it, short of those where very much may go."""
        recording, window = self._timeline.recording, self._window(index)
        if not window:
            return max(self._changes[index].event.step + 1, recording.first_crash)
        if far := recording.files.steps[index + _MOST_CHANGES : index + _MOST_CHANGES + 1]:
            near = self._timeline.points_between(-1, far[0])
            window = window[: max(near.stop - window.start, 1)]
        if which is None:
            soon = min(int(self._rng.expovariate(0.4)), len(window) - 1)
            which = self._rng.choice([soon, self._rng.randrange(len(window))])
        return self._timeline.crash_points.item(window[which])

    def _late_step(self, index: int) -> int:
        """With a script, by the end of its operation: the rest must be left to show the loss."""
        step, requests = self._step(index, -1), self._timeline.recording.exchange.request_steps
        following = max(bisect_right(requests, self.safe_until[index]), 1)
        return min(step, requests[following] + 1) if following < len(requests) else step

    def _losing(self, step: int, index: int, pick: _Picker, is_alone: bool = False) -> State:
        executed = self._timeline.recording.files.changes_before(step)
        since = index if is_alone else min(index, max(executed - _LATEST_CHANGES, 0))
        unsafe = self._model.unsafe(step, since=since)
        seeds = {n: pick(n, self._changes[n]) for n in ([index] if is_alone else unsafe)}
        return State(step, (), self._model.with_dependents(step, unsafe, seeds))

    def _with_stores_lost(self, state: State) -> State:
        if not self._timeline.recording.writes or self._rng.random() < 0.5:
            return state
        lines = self._timeline.unsafe_lines(state.step, _LATEST_CHANGES).values()
        return state._replace(lost=tuple(sorted(chain(*lines))))

    def _keep_all(self, index: int) -> State:
        return State(max(self._changes[index].event.step + 1, self._timeline.recording.first_crash))

    def _lose_it(self, index: int) -> State:
        return self._losing(self._step(index), index, _whole, is_alone=True)

    def _lose_it_late(self, index: int) -> State:
        return self._losing(self._late_step(index), index, _whole, is_alone=True)

    def _lose_all_late(self, index: int) -> State:
        return self._losing(self._late_step(index), index, _whole)

    def _lose_bytes(self, index: int) -> State:
        return self._losing(self._step(index), index, lambda _, c: c.parts * (not c.is_metadata))

    def _lose_names(self, index: int) -> State:
        return self._losing(self._step(index), index, lambda _, c: c.parts * c.is_metadata)

    def _zero_it(self, index: int) -> State:
        return self._losing(self._step(index), index, lambda _, c: c.sector_parts, is_alone=True)

    def _tear_it(self, index: int) -> State:
        return self._losing(self._step(index, 0), index, self._some_parts, is_alone=True)

    def _tear_it_later(self, index: int) -> State:
        return self._losing(self._step(index), index, self._some_parts, is_alone=True)

    def _lose_at_random(self, index: int) -> State:
        rng, share = self._rng, self._rng.random()

        def pick(number: int, change: Change) -> int:
            if number != index and rng.random() > share:
                return 0
            return rng.choice([_whole, self._some_parts])(number, change)

        return self._losing(self._step(index), index, pick)

    def _keep_only_it(self, index: int) -> State:
        step = self._step(index, 0)
        unsafe = self._model.unsafe(step, _MOST_CHANGES)
        kept = self._model.with_predecessors(step, unsafe, {index: self._changes[index].parts})
        seeds = {number: parts & ~kept.get(number, 0) for number, parts in unsafe.items()}
        return State(step, (), self._model.with_dependents(step, unsafe, seeds))

    def _some_parts(self, _: int, change: Change) -> int:
        """Its end, its start, one sector or any, and perhaps some of the length that it adds."""
        rng, sectors = self._rng, change.sectors
        if not sectors:
            return change.parts
        at = rng.randrange(sectors)
        choices = [-1 << at, (2 << at) - 1, 1 << at, rng.getrandbits(sectors) or 1]
        if change.stages:
            stages = 1 << sectors + rng.randrange(change.stages)
            if rng.random() < 0.4:
                return stages | rng.choice([0, 0, *choices]) & change.sector_parts
        return rng.choice(choices) & change.sector_parts


def _whole(_: int, change: Change) -> int:
    return change.parts
