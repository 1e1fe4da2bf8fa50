"""A private view of the file system. analysis/view/view.h describes its folder."""

import os
import shutil
import struct
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType

from bento.running.launch.mounts import homes_for_copies
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.scratch import remove_tree, require_room, scratch_folder
from bento.support.sparse import copy_file


class View:
    """A command in it sees its usual paths, and its writes go to a temporary folder."""

    def __init__(self, parent: StrPath | None = None, writable: Sequence[StrPath] = ()) -> None:
        """`writable` are folders of bento's own, which a command changes in place."""
        self._cleanup = ExitStack()
        self.writable = [os.path.realpath(folder) for folder in writable]
        self.logs_writes = False  # for `take_writes`; it slows each write
        self.builds: dict[str, str] = {}  # the file that stands at each swapped path
        try:
            self.folder = self._add_store(parent, "hidden")
            homes = homes_for_copies(self.folder)
            stores = {home: self._add_store(home) for home in set(homes.values()) if home}
        except BaseException:
            self.close()
            raise
        self._stores = [self.folder, *stores.values()]
        # By mount point, outermost first.
        self._store_of = {"": self.folder} | {
            point: stores[home] if home else self.folder for point, home in homes.items()
        }

    def _add_store(self, parent: StrPath | None, *more_parts: str) -> Path:
        folder = self._cleanup.enter_context(scratch_folder(parent))
        for part in ("files", "links", *more_parts):
            try:
                (folder / part).mkdir()
            except OSError as error:
                raise BentoError(f"cannot write to {folder.parent}: {error.strerror}") from error
        return folder

    def _private(self, usual: str) -> str:
        point = next(
            each for each in reversed(self._store_of) if f"{usual}/".startswith(f"{each}/")
        )
        return f"{self._store_of[point]}/files{usual}"

    def supervisor_options(self) -> list[str]:
        stores = (word for point, store in self._store_of.items() for word in (f"-s{store}", point))
        return [*stores, *["-j"] * self.logs_writes, *(f"-w{folder}" for folder in self.writable)]

    def take_writes(self) -> dict[int, list[range]] | None:
        """By inode, the bytes that commands may have changed since the last call.

        None if that is not known.
        """
        writes: dict[int, list[range]] = {}
        with suppress(FileNotFoundError), open(self.folder / "writes", "r+b", buffering=0) as log:
            for inode, start, stop in struct.iter_unpack("<3Q", log.readall()):
                writes.setdefault(inode, []).append(range(start, stop))
            log.truncate(0)
        return writes if self.logs_writes and 0 not in writes else None

    def require_room(self) -> None:
        for store in self._stores:
            require_room(store)

    def __enter__(self) -> "View":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def withheld(self) -> list[str]:
        """The system calls that commands asked for, and that answered ENOSYS."""
        return sorted(mark.name.partition("-")[2] for mark in self.folder.glob("withheld-*"))

    def private_path(self, path: StrPath) -> Path:
        """Where the view's own entry for a path lies. The command finds a file put there."""
        private = Path(self._private(_absolute(path)))
        _make_holder(private.parent)
        return private

    def place(self, path: StrPath, source: StrPath) -> Path:
        private = self.private_path(path)
        try:
            copy_file(source, private)
            shutil.copymode(source, private)
        except OSError as error:
            raise BentoError(f"cannot copy {source} to {self.folder}: {error.strerror}") from error
        return private

    def remove(self, path: StrPath) -> None:
        """The command finds nothing there, even if the user has a file."""
        self.private_path(path).unlink(missing_ok=True)
        self.hide(path)

    def hide(self, path: StrPath) -> None:
        """The command does not find what the user has there."""
        marker = Path(f"{self.folder}/hidden{_absolute(path)}")
        with suppress(NotADirectoryError, FileExistsError):  # a folder above it is hidden already
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def current(self, path: StrPath) -> Path | None:
        """The real file that the command would now find at a path."""
        usual = _absolute(path)
        if os.path.lexists(private := self._private(usual)):
            return Path(private)
        marker = Path(f"{self.folder}/hidden{usual}")
        is_hidden = any(part.is_file() for part in (marker, *marker.parents))
        return Path(usual) if os.path.lexists(usual) and not is_hidden else None

    def written(self) -> dict[str, Path]:
        """The view's own regular files by their usual paths, without the swapped builds."""
        trees = (os.walk(store / "files") for store in self._stores)
        paths = (
            Path(folder, name) for tree in trees for folder, _, names in tree for name in names
        )
        files = {self.usual_path(str(path)): path for path in paths if not path.is_symlink()}
        return {
            usual: files[usual]
            for usual in sorted(files.keys() - self.builds.keys())
            if files[usual].is_file() and os.access(files[usual], os.R_OK)
        }

    def replaced(self) -> set[str]:
        """The user's regular files that commands have changed, moved or removed."""
        hidden = f"{self.folder}/hidden"
        marks = [os.path.join(top, name) for top, _, names in os.walk(hidden) for name in names]
        paths = {*self.written(), *(mark.removeprefix(hidden) for mark in marks)}
        trees = [os.walk(path) for path in paths if not os.path.islink(path)]
        paths |= {
            os.path.join(top, name) for tree in trees for top, _, names in tree for name in names
        }
        return {path for path in paths if os.path.isfile(path) and not os.path.islink(path)}

    def usual_path(self, real: str) -> str:
        """A path from /proc, as the command knows it."""
        for store in self._stores:
            if real.startswith(f"{store}/files/"):
                return real.removeprefix(f"{store}/files")
        return real

    def clear(self, keep: frozenset[str] = frozenset()) -> None:
        """Forget all that commands did, but the swapped builds and the files at these paths."""
        kept = set(map(self._private, (*keep, *self.builds)))
        above_kept = _folders_above(kept)
        for store in self._stores:
            _empty(f"{store}/files", kept, above_kept)
            _empty(f"{store}/links", set(), set())
        _empty(f"{self.folder}/hidden", set(), set())
        # A command may have moved a build away, and then it must be placed again.
        self.builds = {
            usual: build
            for usual, build in self.builds.items()
            if os.path.exists(self._private(usual))
        }


def _absolute(path: StrPath) -> str:
    """The last name may be a link, or may exist only in the view."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _make_holder(folder: Path) -> None:
    """It only holds entries, and the user's folder decides who may change them. The supervisor
    acts as a command that has changed its user, so it needs every permission here."""
    if not folder.is_dir():
        _make_holder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o777)


def empty_folder(folder: StrPath, keep: Iterable[str]) -> None:
    """Remove all but the files at these paths."""
    kept = set(keep)
    _empty(os.fspath(folder), kept, _folders_above(kept))


def _folders_above(paths: set[str]) -> set[str]:
    return {path[:at] for path in paths for at, mark in enumerate(path) if mark == "/"}


def _empty(folder: str, kept: set[str], above_kept: set[str]) -> None:
    for entry in list(os.scandir(folder)):
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_folder and entry.path in above_kept:
            if entry.stat().st_mode & 0o700 != 0o700:
                os.chmod(entry.path, 0o755)
            _empty(entry.path, kept, above_kept)
        elif is_folder:
            remove_tree(Path(entry.path))
        elif entry.path not in kept or entry.is_symlink():
            os.unlink(entry.path)
