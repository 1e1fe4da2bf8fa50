"""Temporary folders. Each is locked while in use, so a later run knows what a killed one left."""

import errno
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from bento.support.errors import BentoError
from bento.support.files import StrPath, identity

MEMORY_FOLDER = "/dev/shm"
# analysis/view/folders.c leaves these out of a command's listings.
SCRATCH_PREFIX = "bento-scratch-"
_NAME = re.compile(SCRATCH_PREFIX + "[0-9a-f]{12}")
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LEAST_ROOM = 1 << 20


@contextmanager
def scratch_folder(parent: StrPath | None = None) -> Iterator[Path]:
    """A new folder in `parent` or TMPDIR, by its real path, that only this user can enter."""
    usual = os.path.realpath(tempfile.gettempdir())
    home = usual if parent is None else os.path.realpath(parent)
    for place in (home, usual, MEMORY_FOLDER):
        _remove_abandoned(place)
    try:
        folder, lock = _make_locked(home)
    except OSError as error:
        raise BentoError(f"cannot make a folder in {home}: {error.strerror}") from error
    try:
        yield folder
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            require_room(folder)
            if error.filename is None:
                # Another thread may have freed the room by now.
                message = f"a disk ran out of space; bento's temporary files are in {home}"
                raise BentoError(message) from error
        raise
    finally:
        try:
            remove_tree(folder)
        except (KeyboardInterrupt, SystemExit):
            remove_tree(folder)
            raise
        finally:
            os.close(lock)


def free_bytes(folder: StrPath) -> int:
    room = os.statvfs(folder)
    if room.f_files and not room.f_favail:
        return 0
    # A file system with no set size, such as ramfs, counts no blocks.
    return room.f_bavail * room.f_frsize if room.f_blocks else 1 << 62


def require_room(folder: Path) -> None:
    """Call this after a failure that a full disk would explain."""
    if free_bytes(folder) < _LEAST_ROOM:
        home = str(folder).partition(f"/{SCRATCH_PREFIX}")[0]
        raise BentoError(
            f"no space is left in {home}, which holds bento's temporary files: "
            "make room there, or set TMPDIR to a folder with room"
        )


def remove_tree(folder: Path) -> None:
    """A command may have left folders that cannot be entered."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        folder.chmod(0o700)
        for parent, children, _ in os.walk(folder):
            for child in (Path(parent, name) for name in children):
                if not child.is_symlink():
                    child.chmod(0o700)
        shutil.rmtree(folder)


def _make_locked(parent: str) -> tuple[Path, int]:
    """Another run may take the folder for abandoned until it is locked."""
    while True:
        folder = Path(parent, SCRATCH_PREFIX + secrets.token_hex(6))
        folder.mkdir(0o700)
        with suppress(FileNotFoundError):
            lock = os.open(folder, _OPEN_FOLDER)
            with suppress(OSError):  # with no locks here, no run can take one to remove it
                fcntl.flock(lock, fcntl.LOCK_EX)
            if identity(folder) == identity(lock):
                return folder, lock
            os.close(lock)


@cache
def _remove_abandoned(parent: str) -> None:
    names: list[str] = []
    with suppress(OSError):
        names = os.listdir(parent)
    for folder in (Path(parent, name) for name in names if _NAME.fullmatch(name)):
        with suppress(OSError):
            lock = os.open(folder, _OPEN_FOLDER)
            try:
                if os.fstat(lock).st_uid == os.geteuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(folder)
            finally:
                os.close(lock)
