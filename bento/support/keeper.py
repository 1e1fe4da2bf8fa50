"""Letting a program run on the user's files without changing them."""

import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.sparse import copy_file

_INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@contextmanager
def files_kept() -> Iterator[Callable[[StrPath], None]]:
    """Yield `before_change(path)`. Every path that it is given is put back when the block ends.

    The program gets a copy, while the user's file waits untouched under the hidden name
    .NAME.bento-original. So not even a SIGKILL of bento loses data.
    """
    keeper = _Keeper()
    try:
        yield keeper.before_change
    finally:
        with _uninterrupted():
            keeper.undo.close()


class _Keeper:
    def __init__(self) -> None:
        self.undo = ExitStack()
        self._seen: set[Path] = set()
        self._folders: dict[tuple[int, int], Path] = {}

    def before_change(self, name: StrPath) -> None:
        path = Path(name)
        if _is_system_path(path):
            return
        # An open follows a final symbolic link, while an unlink or a rename does not.
        for entry in (Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))):
            if entry not in self._seen and not _is_system_path(entry):
                self._seen.add(entry)
                self._keep(entry)

    def _keep(self, path: Path) -> None:
        try:
            status = path.lstat()
        except FileNotFoundError:
            self.undo.callback(self._remove_created, path)
            return
        except OSError:
            return  # The program cannot reach it either.
        if stat.S_ISLNK(status.st_mode):
            self.undo.callback(_restore_link, path, os.readlink(path))
        elif stat.S_ISDIR(status.st_mode):
            self._folders[status.st_dev, status.st_ino] = path
            self.undo.callback(path.mkdir, stat.S_IMODE(status.st_mode), exist_ok=True)
        elif stat.S_ISREG(status.st_mode):
            try:
                self._keep_file(path)
            except OSError as error:
                raise BentoError(f"cannot make a copy of {path}: {error.strerror}") from error

    def _keep_file(self, path: Path) -> None:
        aside = path.with_name(f".{path.name}.bento-original")
        if os.path.lexists(aside):
            raise BentoError(
                f"another bento is using {path}, or one was killed: "
                f"if none is running, move {aside} back over it"
            )
        with _uninterrupted():
            try:
                path.rename(aside)
            except OSError:
                moved = False
            else:
                moved = True
                self.undo.callback(aside.replace, path)
        if moved:
            copy_file(aside, path)
            shutil.copystat(aside, path)
        elif os.access(path, os.W_OK):
            self._keep_in_place(path)

    def _keep_in_place(self, path: Path) -> None:
        """For a file that cannot be renamed, such as a bind mount or one in a read-only folder."""
        backup = Path(self.undo.enter_context(tempfile.TemporaryDirectory(prefix="bento-")), "pool")
        status = path.stat()
        copy_file(path, backup)

        def restore() -> None:
            copy_file(backup, path)
            with suppress(PermissionError):
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

        self.undo.callback(restore)

    def _remove_created(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode):
            path.unlink()
        elif former := self._folders.get((status.st_dev, status.st_ino)):
            path.rename(former)
        else:
            with suppress(OSError):  # What someone else has put in it must stay.
                path.rmdir()


def _restore_link(path: Path, target: str) -> None:
    if not path.is_symlink() or os.readlink(path) != target:
        path.unlink(missing_ok=True)
        path.symlink_to(target)


def _is_system_path(path: Path) -> bool:
    if str(path).startswith(("/dev/dax", "/dev/pmem")):
        raise BentoError(f"{path} is a device, which bento cannot copy: use a pool in a file")
    return str(path).startswith(("/proc/", "/sys/", "/dev/fd/", "/dev/std"))


@contextmanager
def _uninterrupted() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
