"""Where private files must lie, to answer a program as its own would: on tmpfs, or with DAX."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from bento.support.scratch import MEMORY_FOLDER, SCRATCH_PREFIX, free_bytes

MOUNT_TABLE = Path("/proc/self/mountinfo")
# A container's small /dev/shm has no room for several copies of a pool.
_LEAST_MEMORY = 512 << 20
_KERNELS = re.compile(r"/(proc|sys)(/.*)?|/dev|/")


class _Mount(NamedTuple):
    point: str
    kind: str
    is_dax: bool


def homes_for_copies(usual: Path) -> dict[str, str | None]:
    """By mount point, outermost first: the folder for private copies of its files.

    None stands for `usual`, as does a mount point that is left out.
    """
    homes: dict[str, str | None] = {}
    for mount in sorted({mount.point: mount for mount in _mounts()}.values()):
        if _KERNELS.fullmatch(mount.point):
            continue
        home = None
        with suppress(OSError):
            if mount.is_dax or mount.kind == "tmpfs":
                home = _home_on(mount, usual)
        if home or any(mount.point.startswith(outer + "/") for outer in homes):
            homes[mount.point] = home
    return homes


def _home_on(mount: _Mount, usual: Path) -> str | None:
    device, own = os.stat(mount.point).st_dev, usual.stat().st_dev
    if device == own or not os.path.isdir(mount.point):
        return None
    if not mount.is_dax:
        is_usable = os.access(MEMORY_FOLDER, os.W_OK) and free_bytes(MEMORY_FOLDER) >= _LEAST_MEMORY
        return MEMORY_FOLDER if is_usable and os.stat(MEMORY_FOLDER).st_dev != own else None
    top = Path(mount.point)
    for folder in chain([top, Path.cwd()], top.glob("*/"), top.glob("*/*/")):
        is_usable = os.access(folder, os.W_OK | os.X_OK) and SCRATCH_PREFIX not in str(
            folder
        ).removeprefix(mount.point)
        if is_usable and folder.is_dir() and folder.stat().st_dev == device:
            return str(folder)
    return None


def _mounts() -> Iterator[_Mount]:
    for line in MOUNT_TABLE.read_bytes().splitlines():
        own, _, shared = line.partition(b" - ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), own.split()[4])
        kind, source, options = os.fsdecode(shared).split(" ")[:3]
        may_be_dax = source.startswith("/dev/pmem") and "dax=never" not in options
        is_dax = may_be_dax or bool({"dax", "dax=always", "dax=inode"} & set(options.split(",")))
        yield _Mount(os.fsdecode(point), kind, is_dax)
