"""The ordinary files that a run writes, as they stand at any crash."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from bento.running.events import Kind

FILE_KINDS = (
    Kind.FILE_CREATE,
    Kind.FILE_WRITE,
    Kind.FILE_RESIZE,
    Kind.FILE_SYNC,
    Kind.FILE_RENAME,
    Kind.FILE_LINK,
    Kind.FILE_REMOVE,
    Kind.FOLDER_CREATE,
)
_CHANGES_BYTES = (Kind.FILE_WRITE, Kind.FILE_RESIZE)


class FileChange(NamedTuple):
    step: int
    kind: Kind
    thread: int
    site: int
    path: Path
    offset: int = 0  # or the new size
    content: bytes = b""
    new_path: Path | None = None

    def apply(self, content: bytearray) -> None:
        content += bytes(max(self.offset - len(content), 0))
        end = None if self.kind == Kind.FILE_RESIZE else self.offset + len(self.content)
        content[self.offset : end] = self.content


@dataclass(eq=False)
class _File:
    written: bytearray = field(default_factory=bytearray)
    synced: bytearray = field(default_factory=bytearray)
    unsynced: list[FileChange] = field(default_factory=list)


class FileHistory:
    """The changes to files that are not pools. A file starts as the user has it."""

    def __init__(self, changes: Iterable[FileChange], pools: Collection[str]) -> None:
        self.changes: list[FileChange] = []
        # Where each pool ends up: a program may rename one once it has formatted it.
        self.pool_paths = {path: Path(path) for path in pools}
        owners = {Path(path): path for path in pools}
        for change in changes:
            if change.path in owners:
                if change.kind == Kind.FILE_RENAME and change.new_path:
                    owners[change.new_path] = owners.pop(change.path)
                    self.pool_paths[owners[change.new_path]] = change.new_path
            elif change.new_path not in owners:
                self.changes.append(change)
            elif change.kind == Kind.FILE_RENAME:
                self.changes.append(change._replace(kind=Kind.FILE_REMOVE, new_path=None))
        self.paths = {
            path
            for c in self.changes
            if c.kind != Kind.FILE_SYNC
            for path in (c.path, c.new_path)
            if path
        }
        self.steps = [change.step for change in self.changes]

    def changes_before(self, step: int) -> int:
        return bisect_left(self.steps, step)

    def last_unsynced(self, step: int) -> FileChange | None:
        return self._unsynced[self.changes_before(step)]

    @cached_property
    def _unsynced(self) -> list[FileChange | None]:
        return [None, *FileReplay(self).unsynced_so_far()]


class FileReplay:
    """Moves through a history. Going forwards costs only the changes that are passed."""

    def __init__(self, history: FileHistory) -> None:
        self._changes = history.changes
        self._rewind()

    def contents(self, step: int, lose_unsynced: bool) -> Mapping[Path, bytearray | None]:
        """Each path that the run has changed by then. None stands for one that is gone."""
        self._move_to(step)
        return {
            path: None if file is None else file.synced if lose_unsynced else file.written
            for path, file in self._files.items()
        }

    def folders(self, step: int) -> list[Path]:
        """Those that the run has made by then."""
        self._move_to(step)
        return sorted(self._folders)

    def unsynced_so_far(self) -> Iterator[FileChange | None]:
        """After each change of the history: the latest whose bytes no fsync has covered."""
        for change in self._changes:
            self._move_to(change.step + 1)
            files = filter(None, self._files.values())
            yield max((file.unsynced[-1] for file in files if file.unsynced), default=None)

    def _rewind(self) -> None:
        self._done = 0
        self._files: dict[Path, _File | None] = {}
        self._folders: set[Path] = set()

    def _move_to(self, step: int) -> None:
        count = bisect_left(self._changes, step, key=lambda change: change.step)
        if count < self._done:
            self._rewind()
        for change in self._changes[self._done : count]:
            self._apply(change)
        self._done = count

    def _apply(self, change: FileChange) -> None:
        path = change.path
        if change.kind == Kind.FOLDER_CREATE:
            self._folders.add(path)
        elif change.kind == Kind.FILE_REMOVE:
            self._folders.discard(path)
            self._files[path] = None
        elif change.kind == Kind.FILE_SYNC:
            if file := self._files.get(path):
                for earlier in file.unsynced:
                    earlier.apply(file.synced)
                file.unsynced.clear()
        elif change.new_path and path in self._folders:
            self._rename_folder(path, change.new_path)
        elif change.new_path:
            self._files[change.new_path] = self._file(path)
            if change.kind == Kind.FILE_RENAME and path != change.new_path:
                self._files[path] = None
        else:
            file = self._file(path)
            if change.kind in _CHANGES_BYTES:
                change.apply(file.written)
                file.unsynced.append(change)

    def _file(self, path: Path) -> _File:
        file = self._files.get(path)
        if file is None:
            is_the_users = path not in self._files and path.is_file()
            content = path.read_bytes() if is_the_users else b""
            file = self._files[path] = _File(bytearray(content), bytearray(content))
        return file

    def _rename_folder(self, old: Path, new: Path) -> None:
        def moved(path: Path) -> Path:
            return new / path.relative_to(old) if path.is_relative_to(old) else path

        self._folders = set(map(moved, self._folders))
        self._files = {moved(path): file for path, file in self._files.items()}
