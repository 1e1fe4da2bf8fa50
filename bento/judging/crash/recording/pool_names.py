"""Under which name each pool exists at each step of a run."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bento.judging.crash.recording.file_events import FileEvent, Spool
from bento.judging.crash.recording.pools import Pool
from bento.running.events import Kind

_NAMING = (Kind.FILE_RENAME, Kind.FILE_LINK)
_MAKING = (Kind.FILE_CREATE, Kind.FILE_WRITE, Kind.FILE_RESIZE)
_SYNCING = (Kind.FILE_SYNC, Kind.SYNC_ALL)

Names = Mapping[Pool, Path | None]


class _Move(NamedTuple):
    change: FileEvent
    pool: Pool
    name: Path | None


class PoolNames:
    """A pool exists from the last change to its file before it is mapped. It may then be renamed,
    as by a program that formats it under another name first, or linked, removed or replaced."""

    def __init__(
        self,
        changes: Sequence[FileEvent],
        spool: Spool,
        first_stores: Mapping[Pool, int],
        first_step: int,
        resizings: Sequence[FileEvent] = (),
    ) -> None:
        """`first_stores` has a step for each pool. `first_step` is that of the first store of all,
        and no pool is missing before it unless some other file changes sooner. The `resizings` of
        pools count among its changes."""
        self.other_changes: list[FileEvent] = []
        self._first_stores, self._resized = first_stores, {each.step for each in resizings}
        self._moves: list[_Move] = []
        self._made: dict[Pool, _Move] = {}
        self._mappings = _mappings_after_writes(changes, spool, first_stores)
        # At each path: the pool that is there, if any, and then those that are still to come.
        self._queues: dict[str, list[Pool]] = defaultdict(list)
        for pool in first_stores:
            self._queues[pool.path].append(pool)
        self._arrivals = _arrivals(changes, first_stores)
        self._successors: set[Pool] = set()  # that come where another pool has been
        self._links: dict[str, Pool] = {}  # the further names that hard links give to pools
        self._links_after: list[tuple[int, dict[str, Pool]]] = [(-1, {})]
        for change in changes:
            self._follow(change)
            if self._links != self._links_after[-1][1]:
                self._links_after.append((change.step, dict(self._links)))
        self.other_changes += self._mappings.values()
        self.other_changes.sort(key=lambda change: change.step)
        self._first: dict[Pool, Path | None] = {pool: Path(pool.path) for pool in first_stores}
        self.creations = self._date_creations(first_step)
        self._moves.sort(key=lambda move: move.change.step)
        moves = dict.fromkeys(move.change for move in self._moves)
        self.changes = sorted([*moves, *resizings], key=lambda change: change.step)
        self.steps = [change.step for change in self.changes]
        self.final = self.at(max(self.steps, default=0) + 1)
        self.last = self._last_names()

    def changes_before(self, step: int) -> int:
        return bisect_left(self.steps, step)

    def unmapped(self, step: int) -> set[str]:
        """The pools that are still ordinary files then."""
        return {pool.path for pool, mapping in self._mappings.items() if step <= mapping.step}

    def at(self, step: int) -> Names:
        """None for a pool that is not there."""
        return self._first | {pool: name for _, pool, name in self._moves_before(step)}

    def links_at(self, step: int) -> Mapping[str, Pool]:
        count = bisect_left(self._links_after, step, key=lambda each: each[0])
        return self._links_after[count - 1][1]

    def vacated(self, step: int) -> set[str]:
        """The paths that a pool has left."""
        return {pool.path for _, pool, name in self._moves_before(step) if name != Path(pool.path)}

    def _moves_before(self, step: int) -> list[_Move]:
        return self._moves[: bisect_left(self._moves, step, key=lambda move: move.change.step)]

    def _last_names(self) -> dict[Pool, Path]:
        """Also of a pool that is then removed, or kept as a backup of one that takes its name."""
        taken = {name: (change.step, pool) for change, pool, name in self._moves if name}
        renamed_to = {change.new_path for change, _, _ in self._moves}
        last = {pool: Path(pool.path) for pool in self._first_stores}
        for change, pool, name in self._moves:
            step, heir = taken.get(last[pool], (-1, pool))
            is_backup = heir != pool and step >= change.step and str(last[pool]) in renamed_to
            if name and not is_backup:
                last[pool] = name
        return last

    def _follow(self, change: FileEvent) -> None:
        if change.kind in (*_NAMING, Kind.FILE_REMOVE) and change.path in self._links:
            self._go_by_link(change.path)
        if change.kind == Kind.FILE_RENAME:
            self._links.pop(change.new_path, None)
        is_naming = change.kind in _NAMING and bool(change.new_path)
        source = self._next_at(change.path) if change.kind != Kind.SYNC_ALL else None
        target = self._next_at(change.new_path) if is_naming else None
        is_own = source is not None and self._is_there(source, change)
        if source in self._mappings and change.step < self._mappings[source].step:
            self.other_changes.append(change)
            return
        if target and target != source and self._arrivals.get(target, -1) < change.step:
            self._leave(change.new_path, change)
            target = self._next_at(change.new_path)
        if source and is_own and is_naming and change.kind == Kind.FILE_LINK:
            self._links[change.new_path] = source
            self._moves.append(_Move(change, source, Path(change.path)))
        elif source and is_own and is_naming and source != target:
            self._leave(change.path, None)
            self._enter(change.new_path, source)
            self._moves.append(_Move(change, source, Path(change.new_path)))
        elif is_own and change.kind == Kind.FILE_REMOVE:
            self._leave(change.path, change)
        elif pool := target or (None if is_naming else source):
            is_making = target or (change.kind in _MAKING and change.step not in self._resized)
            if is_making and change.step < self._first_stores[pool]:
                name = change.new_path if target else change.path
                self._made[pool] = _Move(change, pool, Path(name))
            if not source and change.kind == Kind.FILE_RENAME:
                self.other_changes.append(_removal(change, change.step))
        else:
            self.other_changes.append(change)

    def _next_at(self, path: str) -> Pool | None:
        return next(iter(self._queues.get(path, ())), None)

    def _is_there(self, pool: Pool, change: FileEvent) -> bool:
        """Or else the change is to a file that had the pool's name before it."""
        return self._arrivals.get(pool, -1) <= change.step and change.file in (0, pool.file)

    def _leave(self, path: str, removal: FileEvent | None) -> None:
        pool = self._queues[path].pop(0)
        self._successors.update(self._queues[path])
        if not removal:
            return
        if link := next((name for name, each in self._links.items() if each == pool), None):
            self._enter(link, self._links.pop(link))
        self._moves.append(_Move(removal, pool, Path(link) if link else None))

    def _enter(self, path: str, pool: Pool) -> None:
        self._successors.update(self._queues[path])
        self._queues[path].insert(0, pool)

    def _go_by_link(self, link: str) -> None:
        """The pool's own name and this one change places."""
        pool = self._links.pop(link)
        path = next(path for path, queue in self._queues.items() if queue[:1] == [pool])
        self._leave(path, None)
        self._enter(link, pool)
        self._links[path] = pool

    def _date_creations(self, first_step: int) -> dict[Pool, FileEvent]:
        others = (each.step for each in self.other_changes if each.kind not in _SYNCING)
        quiet_until = min(first_step, next(others, first_step))
        for pool, mapping in self._mappings.items():
            self._made.pop(pool, None)
            self._first[pool] = None
            self._moves.append(_Move(mapping, pool, Path(pool.path)))
        new = [p for p in self._made if p in self._successors or not has_data(p.path)]
        for pool in new:
            if pool in self._successors or self._made[pool].change.step > quiet_until:
                self._first[pool] = None
                self._moves.append(self._made[pool])
        return {pool: self._made[pool].change for pool in new}


def _arrivals(changes: Sequence[FileEvent], first_stores: Mapping[Pool, int]) -> dict[Pool, int]:
    """The step at which each pool's file gets the pool's name, unless it had that all along."""
    pools, steps = {(pool.file, pool.path): pool for pool in first_stores}, {}
    for change in reversed(changes):
        name = change.path if change.kind == Kind.FILE_CREATE else change.new_path
        pool = pools.get((change.file, name))
        if (
            pool
            and change.kind in (Kind.FILE_CREATE, *_NAMING)
            and change.step < first_stores[pool]
        ):
            steps[pool] = change.step
    return steps


def _mappings_after_writes(
    changes: Sequence[FileEvent], spool: Spool, first_stores: Mapping[Pool, int]
) -> dict[Pool, FileEvent]:
    """A file that is given data by `write`, and mapped later, is an ordinary one until then. This
    gives the event that ends that."""
    pools = {(pool.file, pool.path): pool for pool in first_stores}
    last, written = {}, set()
    for change in changes:
        pool = pools.get((change.file, change.path))
        if pool and change.kind in _MAKING and change.step < first_stores[pool]:
            last[pool] = change
            if change.kind == Kind.FILE_WRITE and any(spool.read(change.source, change.size)):
                written.add(pool)
    return {pool: _removal(last[pool], last[pool].step + 1) for pool in sorted(written)}


def _removal(change: FileEvent, step: int) -> FileEvent:
    return change._replace(step=step, kind=Kind.FILE_REMOVE, new_path="", size=0, call="")


def has_data(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0
