"""A private view of the file system. analysis/view/view.h describes its folder."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType

from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.scratch import remove_tree, scratch_folder
from bento.support.sparse import copy_file

_PARTS = ("files", "hidden", "links")
_REPORT_SIZE = 8192


class View:
    """A command in it sees its usual paths, and its writes go to a temporary folder."""

    def __init__(self, parent: StrPath | None = None, writable: Sequence[StrPath] = ()) -> None:
        """`writable` are folders of bento's own, which a command changes in place."""
        self._cleanup = ExitStack()
        self.folder = self._cleanup.enter_context(scratch_folder(parent))
        self.writable = [os.path.realpath(folder) for folder in writable]
        self.builds: dict[str, str] = {}  # the file that stands at each swapped path
        self._files = f"{self.folder}/files"
        self._prepare()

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
        private = Path(self._files + _absolute(path))
        private.parent.mkdir(parents=True, exist_ok=True)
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
        if os.path.lexists(self._files + usual):
            return Path(self._files + usual)
        marker = Path(f"{self.folder}/hidden{usual}")
        is_hidden = any(part.is_file() for part in (marker, *marker.parents))
        return Path(usual) if os.path.lexists(usual) and not is_hidden else None

    def written(self) -> dict[str, Path]:
        """The view's own regular files by their usual paths, without the swapped builds."""
        paths = (Path(folder, name) for folder, _, names in os.walk(self._files) for name in names)
        files = {self.usual_path(str(path)): path for path in paths if not path.is_symlink()}
        return {
            usual: files[usual]
            for usual in sorted(files.keys() - self.builds.keys())
            if files[usual].is_file() and os.access(files[usual], os.R_OK)
        }

    def usual_path(self, real: str) -> str:
        """A path from /proc, as the command knows it."""
        return real.removeprefix(self._files) if real.startswith(self._files + "/") else real

    def clear(self, keep: frozenset[str] = frozenset()) -> None:
        """Forget all that commands did, but the swapped builds and the files at these paths."""
        kept = {self._files + path for path in (*keep, *self.builds)}
        _empty(self._files, kept, {str(folder) for path in kept for folder in Path(path).parents})
        for part in _PARTS[1:]:
            _empty(f"{self.folder}/{part}", set(), set())
        # A command may have moved a build away, and then it must be placed again.
        self.builds = {
            usual: build
            for usual, build in self.builds.items()
            if os.path.exists(self._files + usual)
        }

    def take_report(self) -> tuple[str, str]:
        """Why a command was stopped, as a kind and a text; both are empty if none was."""
        with open(self.folder / "stopped", "r+b", buffering=0) as file:
            report = os.fsdecode(file.read().partition(b"\0")[0])
            if report:
                os.pwrite(file.fileno(), b"\0", 0)
        kind, _, text = report.partition(" ")
        return kind, text

    def _prepare(self) -> None:
        try:
            for part in _PARTS:
                (self.folder / part).mkdir()
            (self.folder / "stopped").write_bytes(bytes(_REPORT_SIZE))
        except OSError as error:
            self.close()
            raise BentoError(f"cannot write to {self.folder.parent}: {error.strerror}") from error


def _absolute(path: StrPath) -> str:
    """The last name may be a link, or may exist only in the view."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(folder), name)


def _empty(folder: str, kept: set[str], above_kept: set[str]) -> None:
    for entry in list(os.scandir(folder)):
        is_folder = entry.is_dir(follow_symlinks=False)
        if is_folder and entry.path in above_kept:
            _empty(entry.path, kept, above_kept)
        elif is_folder:
            remove_tree(Path(entry.path))
        elif entry.path not in kept or entry.is_symlink():
            os.unlink(entry.path)
