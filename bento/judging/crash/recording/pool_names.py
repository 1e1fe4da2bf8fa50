"""Under which name each pool exists at each step of a run."""

import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from pathlib import Path

from bento.judging.crash.recording.files import FileChange
from bento.running.events import Kind

_NAMING = (Kind.FILE_RENAME, Kind.FILE_LINK)
_MAKING = (Kind.FILE_CREATE, Kind.FILE_WRITE, Kind.FILE_RESIZE)

Names = Mapping[str, Path | None]  # by the path at which the pool was mapped


class PoolNames:
    """A pool exists from the last change to its file before it is mapped. It may then be renamed,
    as by a program that formats it under another name first."""

    def __init__(
        self, changes: Sequence[FileChange], first_stores: Mapping[str, int], first_step: int
    ) -> None:
        """`first_stores` has a step for each pool. `first_step` is that of the first store of all,
        and no pool is missing before it unless some other file changes sooner."""
        self.other_changes: list[FileChange] = []
        self.creations: dict[str, FileChange] = {}
        self._moves: list[tuple[FileChange, str, Path | None]] = []
        owners = {Path(path): path for path in first_stores}
        for change in changes:
            source = owners.get(change.path)
            target = owners.get(change.new_path or Path()) if change.kind in _NAMING else None
            if source and change.kind in _NAMING and change.new_path and source != target:
                if target:
                    self._moves.append((change, target, None))
                owners[change.new_path] = owners.pop(change.path)
                self._moves.append((change, source, change.new_path))
            elif pool := source or target:
                if (target or change.kind in _MAKING) and change.step < first_stores[pool]:
                    self.creations[pool] = change
                if not source and change.kind == Kind.FILE_RENAME:
                    self.other_changes.append(change._replace(kind=Kind.FILE_REMOVE, new_path=None))
            else:
                self.other_changes.append(change)
        self.creations = {p: change for p, change in self.creations.items() if not has_data(p)}
        self._first: dict[str, Path | None] = {path: Path(path) for path in first_stores}
        quiet_until = min([first_step, *(change.step for change in self.other_changes[:1])])
        for pool, change in self.creations.items():
            if change.step > quiet_until:
                self._first[pool] = None
                self._moves.append((change, pool, Path(pool)))
        self._moves.sort(key=lambda move: move[0].step)
        self.changes = [change for change, _, _ in self._moves]
        self.steps = [change.step for change in self.changes]
        self.final = self.at(max(self.steps, default=0) + 1)

    def changes_before(self, step: int) -> int:
        return bisect_left(self.steps, step)

    def at(self, step: int) -> Names:
        """None for a pool that is not there."""
        moves = self._moves[: self.changes_before(step)]
        return self._first | {pool: name for _, pool, name in moves}


def has_data(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0
