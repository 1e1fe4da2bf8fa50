"""Why an image fails that has lost changes to ordinary files, and which sync would prevent it."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache, cached_property
from itertools import pairwise

from bento.judging.crash.diagnosis.causes import Cause, Race
from bento.judging.crash.diagnosis.origins import Origins
from bento.judging.crash.diagnosis.shrink import Trials
from bento.judging.crash.judges.rejection import Rejection
from bento.judging.crash.recording.file_events import STORE, FileEvent
from bento.judging.crash.recording.inodes import Sync
from bento.judging.crash.recording.run import Recording, State
from bento.judging.crash.storage.timeline import Timeline
from bento.judging.findings.places import Place
from bento.running.events import Kind

_USES_TRIED, _FOLLOWERS_TRIED, _NEARBY = 4, 6, 256
_MOST_UNDONE = 1 << 14

_Function = tuple[str, str]


class FileOrigins:
    """A call's origin is the user's line. But a wrapper, such as a loop round `write`, only does
    what its caller tells it to, so there the origin takes in the calling line too."""

    def __init__(self, recording: Recording, origins: Origins) -> None:
        self._recording, self._origins = recording, origins
        self.path = cache(self._find_path)
        self.places = cache(self._find_places)

    def of(self, site: int) -> Hashable:
        return tuple(place.source_line for place in self.places(site))

    def _find_path(self, site: int) -> list[Place]:
        """It starts at the first place with a line, since a library may have none."""
        path = self._origins.path(site)
        return path[next((n for n, place in enumerate(path) if place.own_frame.line), 0) :]

    def _find_places(self, site: int) -> list[Place]:
        path, (lines, callers), depth = self.path(site), self._uses, 0
        for level, place in enumerate(path[:-1]):
            if len(lines[_function_of(place)]) > 1:
                break
            if len(callers[_function_of(place)]) > 1:
                depth = level + 1
        return path[: depth + 1]

    @cached_property
    def _uses(self) -> tuple[dict[_Function, set[Hashable]], ...]:
        """Of each function: its lines that lead to a change or a sync, and those that call it."""
        lines: dict[_Function, set[Hashable]] = defaultdict(set)
        callers: dict[_Function, set[Hashable]] = defaultdict(set)
        for site in self._recording.file_sites:
            for place in self.path(site):
                lines[_function_of(place)].add(place.source_line)
            for place, caller in pairwise(self.path(site)):
                callers[_function_of(place)].add(caller.source_line)
        return lines, callers


class Syncs:
    def __init__(
        self,
        recording: Recording,
        origins: Origins,
        rejection: Callable[[State], Rejection | None],
    ) -> None:
        self._recording, self._history, self._rejection = recording, recording.files, rejection
        self._origins, self.origins = origins, FileOrigins(recording, origins)

    def cause(self, timeline: Timeline, state: State) -> Cause | State:
        """The state has been shrunk. It may turn out to stand for one that loses no change."""
        (index, mask), last = state.dropped[0], timeline.last_kept_step(state)
        change = self._history.changes[index]
        event, recording = change.event, self._recording
        if last < event.step:
            executed = recording.writes_before(step := max(last + 1, recording.first_crash))
            earlier = State(step, tuple(write for write in state.lost if write < executed))
            if self._rejection(earlier):
                return earlier
        if event.kind == Kind.FILE_CREATE and (empty := self._without_bytes(timeline, state)):
            return empty
        torn = State(event.step + 1, (), ((index, mask),))
        if mask != change.parts and torn.step >= recording.first_crash and self._rejection(torn):
            before = State(self._history.steps[index - 1] + 1 if index else 0)
            if before.step >= recording.first_crash and self._rejection(before):
                return before
            return self._cause("torn-write", torn, event, None)
        kind = "missing-directory-sync" if change.names else "missing-sync"
        tighter = self._tightest(timeline, index, mask)
        if tighter and timeline.is_only_on_btrfs(tighter) <= timeline.is_only_on_btrfs(state):
            event = self._history.changes[tighter.dropped[0][0]].event
            cause = self._cause(kind, tighter, event, tighter.step - 1)
        else:
            is_overtaken = last > event.step and not self._needs_nothing_later(state)
            cause = self._cause(kind, state, event, last if is_overtaken else None)
        if timeline.is_only_on_btrfs(shown := cause.state):
            ordered = shown._replace(
                dropped=timeline.files.as_in_a_journal(shown.step, shown.dropped)
            )
            cause.is_only_on_btrfs = timeline.is_only_on_btrfs(ordered) or not self._rejection(
                ordered
            )
        return cause

    def mending(self, cause: Cause) -> Iterator[Sync]:
        """The syncs that the report asks for, wherever the run comes to that code."""
        assert cause.change is not None
        origin, steps = self.origins.of(cause.change.site), self._overtaking(cause)
        for change in self._history.changes:
            if self.origins.of(change.event.site) == origin:
                following = bisect_right(steps, change.event.step)
                for step in steps[following : following + 1]:
                    event = change.event._replace(
                        step=step, kind=Kind.FILE_SYNC, size=0, call="fsync"
                    )
                    yield from (Sync(event, each) for each in change.folders or [change.inode])

    def _without_bytes(self, timeline: Timeline, state: State) -> State | None:
        """If a new file fails by its unsynced bytes too, they come first: their sync may well
        cover its creation."""
        changes, index = self._history.changes, state.dropped[0][0]
        unsafe = timeline.files.unsafe(state.step, since=index)
        seeds = {n: unsafe[n] for n in changes[index].inode.changes if n in unsafe}
        empty = state._replace(dropped=timeline.files.with_dependents(state.step, unsafe, seeds))
        is_harmful = seeds and self._rejection(empty) and not self._rejection(State(state.step))
        return empty if is_harmful else None

    def _tightest(self, timeline: Timeline, index: int, mask: int) -> State | None:
        """A failure just after the first change of its operation that relies on this call.

        A script's later lines may hide that at one use of the call, and show it at another.
        """
        recording, changes = self._recording, self._history.changes
        site = changes[index].event.site
        others = [n for n, change in enumerate(changes) if change.event.site == site and n != index]
        uses = [index, *others[:: -max(len(others) // _USES_TRIED, 1)][:_USES_TRIED]]
        trials, told = Trials(self._rejection), self._told
        following = {use: self._following(use, told) for use in uses}
        for rank in range(_FOLLOWERS_TRIED):
            for use, steps in following.items():
                for step in steps[rank : rank + 1]:
                    unsafe = timeline.files.unsafe(step + 1, since=use)
                    seeds = {use: mask if use == index else changes[use].parts}
                    state = State(
                        step + 1, (), timeline.files.with_dependents(step + 1, unsafe, seeds)
                    )
                    if (
                        state.dropped
                        and step >= recording.first_crash
                        and timeline.last_kept_step(state) == step
                        and trials.fails(state)
                        and not self._rejection(State(step + 1))
                        and not self._needs_nothing_later(state)
                    ):
                        return state
        return None

    def _following(self, index: int, told: list[int]) -> list[int]:
        """The steps of the first change from each other call path, up to the next answer."""
        event, *later = (each.event for each in self._history.changes[index : index + _NEARBY])
        end = told[at] if (at := bisect_right(told, event.step)) < len(told) else math.inf
        firsts = {each.site: each.step for each in reversed(later) if each.call != STORE}
        return sorted(step for site, step in firsts.items() if step < end and site != event.site)

    def _needs_nothing_later(self, state: State) -> bool:
        """Whether it fails alike with no later change or store, so that an answer is at fault."""
        recording, (index, mask) = self._recording, state.dropped[0]
        changes, executed = self._history.changes, self._history.changes_before(state.step)
        stores = range(*map(recording.writes_before, (changes[index].event.step, state.step)))
        if executed - index + len(stores) > _MOST_UNDONE:
            return False
        later = ((n, changes[n].parts) for n in range(index + 1, executed) if changes[n].parts)
        bare = State(state.step, tuple(sorted({*state.lost, *stores})), ((index, mask), *later))
        told = self._told
        is_answered = bisect_left(told, state.step) > bisect_left(told, changes[index].event.step)
        return is_answered and self._rejection(bare) is not None

    @cached_property
    def _told(self) -> list[int]:
        exchange = self._recording.exchange
        return sorted({*exchange.output_steps, *exchange.request_steps})

    def _cause(self, kind: str, state: State, event: FileEvent, overtaken: int | None) -> Cause:
        recording, overtaker, store = self._recording, None, None
        if overtaken is not None:
            at = bisect_left(self._history.steps, overtaken)
            if self._history.steps[at : at + 1] == [overtaken]:
                overtaker = self._history.changes[at].event
            elif recording.writes_before(overtaken + 1) > recording.writes_before(overtaken):
                store = recording.writes_before(overtaken)
        race = Race(max(recording.writes_before(state.step) - 1, 0), store)
        keys: set[Hashable] = {(kind, self.origins.of(event.site))}
        return Cause(kind, state, [race], False, keys, change=event, overtaking_change=overtaker)

    def _overtaking(self, cause: Cause) -> list[int]:
        recording, store = self._recording, cause.races[0].overtaker
        if cause.overtaking_change:
            origin = self.origins.of(cause.overtaking_change.site)
            events = (change.event for change in self._history.changes)
            return [event.step for event in events if self.origins.of(event.site) == origin]
        if store is not None:
            lines = self._origins.lines
            steps: list[int] = recording.writes.step[lines == lines[store]].tolist()
            return steps
        return sorted({*self._told, *recording.pool_names.steps})


def _function_of(place: Place) -> _Function:
    """With no name, nothing says where one function ends and the next begins."""
    return place.module, place.own_frame.function or hex(place.address)
