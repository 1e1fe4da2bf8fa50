"""Writing files whole or not at all, and finding the files that ship with bento."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bento.support.errors import BentoError

StrPath = str | os.PathLike[str]

_PACKAGE = Path(__file__).resolve().parent.parent


@contextmanager
def atomic_output(path: StrPath) -> Iterator[Path]:
    """Yield an empty file beside `path`, which replaces `path` if the block ends normally."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".bento-{secrets.token_hex(6)}.tmp"
    try:
        if target.exists() and not target.is_file():
            kind = "a folder" if target.is_dir() else "not a regular file"
            raise BentoError(f"cannot write {path}: it is {kind}")
        draft.touch(exist_ok=False)
        try:
            yield draft
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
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
