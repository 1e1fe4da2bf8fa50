"""The ordinary files that a run writes, as they stand at any crash."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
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
    Kind.FILE_SYMLINK,
    Kind.FILE_ZERO,
    Kind.FILE_EXCHANGE,
    Kind.SYNC_ALL,
)
_CHANGES_BYTES = (Kind.FILE_WRITE, Kind.FILE_RESIZE)
Content = bytes | bytearray | Path  # a path is the text of a symbolic link


class FileChange(NamedTuple):
    step: int
    kind: Kind
    thread: int
    site: int
    path: Path
    offset: int = 0  # or the new size
    content: bytes = b""
    new_path: Path | None = None  # or a symbolic link's text

    def apply(self, content: bytearray) -> None:
        content += bytes(max(self.offset - len(content), 0))
        end = None if self.kind == Kind.FILE_RESIZE else self.offset + len(self.content)
        content[self.offset : end] = self.content


@dataclass(eq=False)
class _File:
    written: bytearray = field(default_factory=bytearray)
    synced: bytearray = field(default_factory=bytearray)
    unsynced: list[FileChange] = field(default_factory=list)
    target: Path | None = None  # of a symbolic link

    def content(self, lose_unsynced: bool) -> Content:
        return self.target or (self.synced if lose_unsynced else self.written)


class FileHistory:
    """The changes to files that are not pools. A file starts as the user has it."""

    def __init__(self, changes: Iterable[FileChange]) -> None:
        self.changes = list(changes)
        self.paths = {
            path
            for c in self.changes
            if c.kind != Kind.FILE_SYNC
            for path in (c.path, c.kind != Kind.FILE_SYMLINK and c.new_path)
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

    def contents(self, step: int, lose_unsynced: bool) -> Mapping[Path, Content | None]:
        """Each path that the run has changed by then. None stands for one that is gone."""
        self._move_to(step)
        return {
            path: None if file is None else file.content(lose_unsynced)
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
            is_all = path == Path("/")
            for file in filter(None, self._files.values() if is_all else [self._files.get(path)]):
                for earlier in file.unsynced:
                    earlier.apply(file.synced)
                file.unsynced.clear()
        elif change.kind == Kind.FILE_SYMLINK:
            self._files[path] = _File(target=change.new_path)
        elif change.new_path and (path in self._folders or self._is_users_folder(path)):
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
            found = None if self._is_replaced(path) else users_content(path)
            content, target = (b"", found) if isinstance(found, Path) else (found or b"", None)
            file = self._files[path] = _File(bytearray(content), bytearray(content), [], target)
        return file

    def _is_replaced(self, path: Path) -> bool:
        return any(part in self._files for part in (path, *path.parents))

    def _is_users_folder(self, path: Path) -> bool:
        return path.is_dir() and not path.is_symlink() and not self._is_replaced(path)

    def _rename_folder(self, old: Path, new: Path) -> None:
        def moved(path: Path) -> Path:
            return new / path.relative_to(old) if path.is_relative_to(old) else path

        is_the_users = self._is_users_folder(old)
        for path in [old, *old.rglob("*")] if is_the_users else ():
            if self._is_users_folder(path):
                self._folders.add(path)
            elif not self._is_replaced(path):
                self._file(path)
        self._folders = set(map(moved, self._folders))
        self._files = {moved(path): file for path, file in self._files.items()}
        if is_the_users:
            self._files[old] = None


def users_content(path: Path) -> Content | None:
    return path.readlink() if path.is_symlink() else path.read_bytes() if path.is_file() else None


def write_contents(contents: Mapping[Path, Content]) -> None:
    """Every folder is made before any link, so that no write can follow a link out of the image."""
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content)
