"""Writing files whole or not at all, and finding the files that ship with bento."""

import fcntl
import os
import re
import secrets
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from bento.support.errors import BentoError

StrPath = str | os.PathLike[str]

_PACKAGE = Path(__file__).resolve().parent.parent
_DRAFT = re.compile(r"\.bento-([0-9a-f]{12})\.tmp")
_FILE_LOCK = struct.Struct("hhqqi4x")  # struct flock


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """An empty, hidden file that lasts for the block. A later run removes a killed one's.

    Its name is an offset in the folder, where a lock says that it is in use, even once replaced.
    """
    _remove_abandoned_drafts(folder)
    token = secrets.token_hex(6)
    draft = folder / f".bento-{token}.tmp"
    with ExitStack() as cleanup:
        with suppress(OSError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            cleanup.callback(os.close, lock)
            _lock_byte(lock, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, token)
        draft.touch(exist_ok=False)
        cleanup.callback(draft.unlink, missing_ok=True)
        yield draft


def _lock_byte(folder: int, command: int, kind: int, token: str) -> int:
    answer = fcntl.fcntl(folder, command, _FILE_LOCK.pack(kind, os.SEEK_SET, int(token, 16), 1, 0))
    return int(_FILE_LOCK.unpack(answer)[0])


@cache
def _remove_abandoned_drafts(folder: Path) -> None:
    with suppress(OSError), ExitStack() as cleanup:
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, lock)
        for found in filter(None, map(_DRAFT.fullmatch, os.listdir(lock))):
            is_free = _lock_byte(lock, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, found[1]) == fcntl.F_UNLCK
            if is_free and (folder / found[0]).lstat().st_uid == os.geteuid():
                (folder / found[0]).unlink()


@contextmanager
def atomic_output(path: StrPath) -> Iterator[Path]:
    """Yield an empty file beside `path`, which replaces `path` if the block ends normally."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise BentoError(f"cannot write {path}: it is {kind}")
        with draft_in(target.parent) as draft:
            yield draft
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(target)
    except OSError as error:
        raise BentoError(f"cannot write {path}: {error.strerror or error}") from error


def write_atomically(path: StrPath, content: str | bytes) -> None:
    with atomic_output(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_attributes(source: Path, target: Path, *, replaces: bool) -> list[str]:
    """Give `target` the mode of `source`; if it `replaces` it, the owner and extended attributes
    too. Returns what could not be kept."""
    old, lost = source.stat(), []
    if replaces:
        with suppress(PermissionError):
            os.chown(target, old.st_uid, old.st_gid)
    new = target.stat()
    has_same_owner = (old.st_uid, old.st_gid) == (new.st_uid, new.st_gid)
    # Set-ID bits on a file with another owner would grant that owner's rights.
    target.chmod(stat.S_IMODE(old.st_mode) & (0o7777 if has_same_owner else 0o1777))
    if not replaces:
        return []
    with suppress(OSError):  # a file system without them
        for name in os.listxattr(source):
            try:
                os.setxattr(target, name, os.getxattr(source, name))
            except OSError:
                lost.append(f"extended attribute {name}")
    return [f"its {what} could not be kept" for what in lost + ["owner"] * (not has_same_owner)]


def shipped(name: str) -> Path:
    """Find `rules/...`, `analysis/...` or `pmruntime/...`, installed or in a built checkout."""
    checkout = _PACKAGE.parent
    installed = _PACKAGE / "_data"
    for root in [installed] if installed.is_dir() else [checkout, checkout / "build"]:
        if (root / name).exists():
            return root / name
    raise BentoError(f"{name} is missing from this bento: it was built without a C compiler")


def identity(path: StrPath | int) -> tuple[int, int] | None:
    """The device and inode of a path or a descriptor."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
