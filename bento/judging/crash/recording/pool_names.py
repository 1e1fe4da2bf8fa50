"""Under which name each pool exists at each step of a run."""

import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from pathlib import Path

from bento.judging.crash.recording.file_events import FileEvent, Spool
from bento.running.events import Kind

_NAMING = (Kind.FILE_RENAME, Kind.FILE_LINK)
_MAKING = (Kind.FILE_CREATE, Kind.FILE_WRITE, Kind.FILE_RESIZE)
_SYNCING = (Kind.FILE_SYNC, Kind.SYNC_ALL)

Names = Mapping[str, Path | None]  # by the path at which the pool was mapped


class PoolNames:
    """A pool exists from the last change to its file before it is mapped. It may then be renamed,
    as by a program that formats it under another name first."""

    def __init__(
        self,
        changes: Sequence[FileEvent],
        spool: Spool,
        first_stores: Mapping[str, int],
        first_step: int,
        resizings: Sequence[FileEvent] = (),
    ) -> None:
        """`first_stores` has a step for each pool. `first_step` is that of the first store of all,
        and no pool is missing before it unless some other file changes sooner. The `resizings` of
        pools count among its changes."""
        self.other_changes: list[FileEvent] = []
        self.creations: dict[str, FileEvent] = {}
        self._moves: list[tuple[FileEvent, str, Path | None]] = []
        self._mappings = _mappings_after_writes(changes, spool, first_stores)
        owners, resized = {path: path for path in first_stores}, {each.step for each in resizings}
        for change in changes:
            source = owners.get(change.path) if change.kind != Kind.SYNC_ALL else None
            target = owners.get(change.new_path) if change.kind in _NAMING else None
            if source in self._mappings and change.step < self._mappings[source].step:
                self.other_changes.append(change)
            elif source and change.kind in _NAMING and change.new_path and source != target:
                if target:
                    self._moves.append((change, target, None))
                owners[change.new_path] = owners.pop(change.path)
                self._moves.append((change, source, Path(change.new_path)))
            elif pool := source or target:
                is_making = target or (change.kind in _MAKING and change.step not in resized)
                if is_making and change.step < first_stores[pool]:
                    self.creations[pool] = change
                if not source and change.kind == Kind.FILE_RENAME:
                    self.other_changes.append(_removal(change, change.step))
            else:
                self.other_changes.append(change)
        self.other_changes += self._mappings.values()
        self.other_changes.sort(key=lambda change: change.step)
        self.creations = {p: change for p, change in self.creations.items() if not has_data(p)}
        self._first: dict[str, Path | None] = {path: Path(path) for path in first_stores}
        others = (each.step for each in self.other_changes if each.kind not in _SYNCING)
        quiet_until = min(first_step, next(others, first_step))
        for pool, mapping in self._mappings.items():
            self.creations.pop(pool, None)
            self._first[pool] = None
            self._moves.append((mapping, pool, Path(pool)))
        for pool, change in self.creations.items():
            if change.step > quiet_until:
                self._first[pool] = None
                self._moves.append((change, pool, Path(pool)))
        self._moves.sort(key=lambda move: move[0].step)
        moves = (change for change, _, _ in self._moves)
        self.changes = sorted([*moves, *resizings], key=lambda change: change.step)
        self.steps = [change.step for change in self.changes]
        self.final = self.at(max(self.steps, default=0) + 1)

    def changes_before(self, step: int) -> int:
        return bisect_left(self.steps, step)

    def unmapped(self, step: int) -> set[str]:
        """The pools that are still ordinary files then."""
        return {pool for pool, mapping in self._mappings.items() if step <= mapping.step}

    def at(self, step: int) -> Names:
        """None for a pool that is not there."""
        moves = self._moves[: bisect_left(self._moves, step, key=lambda move: move[0].step)]
        return self._first | {pool: name for _, pool, name in moves}


def _mappings_after_writes(
    changes: Sequence[FileEvent], spool: Spool, first_stores: Mapping[str, int]
) -> dict[str, FileEvent]:
    """A file that is given data by `write`, and mapped later, is an ordinary one until then. This
    gives the event that ends that."""
    last, written = {}, set()
    for change in changes:
        if change.kind in _MAKING and change.step < first_stores.get(change.path, 0):
            last[change.path] = change
            if change.kind == Kind.FILE_WRITE and any(spool.read(change.source, change.size)):
                written.add(change.path)
    return {path: _removal(last[path], last[path].step + 1) for path in sorted(written)}


def _removal(change: FileEvent, step: int) -> FileEvent:
    return change._replace(step=step, kind=Kind.FILE_REMOVE, new_path="", size=0, call="")


def has_data(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0
