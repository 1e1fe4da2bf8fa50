"""Letting a program run on the user's files without changing them."""

import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bento.support.errors import BentoError
from bento.support.files import StrPath, identity
from bento.support.sparse import copy_file

_INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@contextmanager
def files_kept() -> Iterator["Keeper"]:
    """Every path that is given to `before_change` is put back when the block ends.

    Meanwhile the user's data waits under the hidden name .NAME.bento-original, so not even a
    SIGKILL of bento loses it.
    """
    with ExitStack() as resources:
        keeper = Keeper(resources)
        try:
            yield keeper
        finally:
            with _uninterrupted():
                keeper.put_back()


class _Folder(NamedTuple):
    home: Path
    handle: Path
    mode: int


class Keeper:
    """Names a file through a descriptor of its folder, since the program may rename the folder."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._handles: dict[tuple[int, int] | None, Path] = {}
        self._seen: set[Path] = set()
        self._created: list[Path] = []
        self._folders: dict[tuple[int, int] | None, _Folder] = {}
        self._restorations = ExitStack()

    def before_change(self, name: StrPath, is_open: bool = False) -> None:
        """A file that the program has open already must stay the same file."""
        path = Path(name)
        if _is_system_path(path):
            return
        # An open follows a final symbolic link, while an unlink or a rename does not.
        for real in (Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))):
            if not _is_system_path(real) and os.path.isdir(real.parent):
                entry = self._handle(real.parent) / real.name
                if entry not in self._seen:
                    self._seen.add(entry)
                    self._keep(entry, real, is_open)

    def put_back(self) -> None:
        for entry in self._created:
            if entry.is_symlink() or not entry.is_dir():
                entry.unlink(missing_ok=True)
        with self._restorations:
            self._remove_created_folders()
            for folder in sorted(self._folders.values()):
                self._bring_home(folder)
        self._remove_created_folders()

    def _handle(self, folder: Path) -> Path:
        if (key := identity(folder)) not in self._handles:
            descriptor = os.open(folder, os.O_PATH)
            self._resources.callback(os.close, descriptor)
            self._handles[key] = Path(f"/proc/self/fd/{descriptor}")
        return self._handles[key]

    def _keep(self, entry: Path, shown: Path, is_open: bool) -> None:
        try:
            mode = entry.lstat().st_mode
        except FileNotFoundError:
            self._created.append(entry)
            return
        except OSError:
            return  # The program cannot reach it either.
        if stat.S_ISLNK(mode):
            self._restorations.callback(_restore_link, entry, os.readlink(entry))
        elif stat.S_ISDIR(mode):
            folder = _Folder(self._at_start(shown), self._handle(entry), stat.S_IMODE(mode))
            self._folders.setdefault(identity(entry), folder)
        elif stat.S_ISREG(mode):
            try:
                self._keep_file(entry, shown, is_open)
            except OSError as error:
                raise BentoError(f"cannot make a copy of {shown}: {error.strerror}") from error

    def _at_start(self, path: Path) -> Path:
        for parent in path.parents:
            if folder := self._folders.get(identity(parent)):
                return folder.home / path.relative_to(parent)
        return path

    def _keep_file(self, entry: Path, shown: Path, is_open: bool) -> None:
        aside = entry.with_name(f".{entry.name}.bento-original")
        if os.path.lexists(aside):
            raise BentoError(
                f"another bento is using {shown}, or one was killed: "
                f"if none is running, move {shown.with_name(aside.name)} back over it"
            )
        if not is_open and self._move_aside(entry, aside):
            _duplicate(aside, entry)
        elif os.access(entry.parent, os.W_OK):
            self._keep_in_place(entry, aside)
        elif os.access(entry, os.W_OK):
            spare = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="bento-"))
            self._keep_in_place(entry, Path(spare, "pool"))

    def _move_aside(self, entry: Path, aside: Path) -> bool:
        """False for a file that cannot be renamed, such as a bind mount."""
        with _uninterrupted(), suppress(OSError):
            entry.rename(aside)
            self._restorations.callback(aside.replace, entry)
            return True
        return False

    def _keep_in_place(self, entry: Path, backup: Path) -> None:
        original, status = identity(entry), entry.stat()
        # A backup gets its name only once it is whole, since a user may move it back.
        partial = backup.with_suffix(".partial")
        try:
            _duplicate(entry, partial)
            partial.replace(backup)
        finally:
            partial.unlink(missing_ok=True)

        def restore() -> None:
            if identity(entry) != original or not os.access(entry, os.W_OK):
                shutil.move(backup, entry)
                return
            copy_file(backup, entry)
            with suppress(PermissionError):
                os.utime(entry, ns=(status.st_atime_ns, status.st_mtime_ns))
            backup.unlink()

        self._restorations.callback(restore)

    def _remove_created_folders(self) -> None:
        places = [Path(os.path.realpath(entry.parent), entry.name) for entry in self._seen]
        for place in sorted(places, reverse=True):
            if identity(place) not in self._folders:
                with suppress(OSError):  # What someone else has put in it must stay.
                    place.rmdir()

    def _bring_home(self, folder: _Folder) -> None:
        home = folder.home
        if identity(home) == identity(folder.handle):
            return
        if home.is_dir() and not home.is_symlink():
            # It is another of the user's, whose turn will come, or it holds one.
            displaced = Path(tempfile.mkdtemp(prefix=f".{home.name}.bento-", dir=home.parent))
            self._seen.add(home.replace(displaced))
        home.unlink(missing_ok=True)
        now = Path(os.readlink(folder.handle))
        if identity(now) == identity(folder.handle):
            now.rename(home)
        else:
            home.mkdir(folder.mode)
            self._folders[identity(home)] = folder


def _duplicate(source: Path, target: Path) -> None:
    copy_file(source, target)
    shutil.copystat(source, target)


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
