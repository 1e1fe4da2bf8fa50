"""A process's address space, as /proc shows it."""

import mmap
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from bento.binary.elf import Image, abi

_DELETED = " (deleted)"
_PROTECTIONS = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}
# Shared memory that /proc shows under a file's name.
_NOT_FILES = ("/dev/zero", "/SYSV", "/anon_hugepage", "/[")
# Where a JVM publishes its counters, in a shared mapping that is no part of the program's data.
JVM_COUNTERS = re.compile(r"/hsperfdata_[^/]+(/\d+)?$")


class Region(NamedTuple):
    start: int
    end: int
    protection: int
    shared: bool
    offset: int
    identity: tuple[int, int]  # device and inode
    path: str

    @property
    def is_file(self) -> bool:
        return self.path.startswith("/") and not self.path.startswith(_NOT_FILES)

    @property
    def is_code(self) -> bool:
        return bool(self.protection & mmap.PROT_EXEC)


def read_regions(tid: int) -> list[Region]:
    """Empty once the thread has ended."""
    try:
        text = os.fsdecode(Path(f"/proc/{tid}/maps").read_bytes())
    except OSError:
        return []
    return [parse_region(line) for line in text.split("\n")[:-1]]


@lru_cache(maxsize=4096)
def parse_region(line: str) -> Region:
    span, rights, offset, device, inode, *name = line.split(maxsplit=5)
    start, end = (int(address, 16) for address in span.split("-"))
    protection = sum(_PROTECTIONS.get(right, 0) for right in rights)
    path = name[0].removesuffix(_DELETED).replace("\\012", "\n") if name else ""
    identity = os.makedev(*(int(number, 16) for number in device.split(":"))), int(inode)
    return Region(start, end, protection, "s" in rights, int(offset, 16), identity, path)


def read_memory(tid: int, address: int, size: int) -> bytes:
    """As much as is mapped."""
    try:
        with open(f"/proc/{tid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def load_bias(image: Image, code: Region, regions: Sequence[Region]) -> int | None:
    """What was added to the file's addresses. None if it was not mapped as a program is."""
    if not image.is_position_independent:
        return 0
    own = [region for region in regions if region.identity == code.identity]
    first = image.loads[0]
    # File offsets alone do not tell: e9patch maps one page at many addresses.
    biases = [
        region.start - first.address // abi.PAGE * abi.PAGE
        for region in own
        if region.offset == first.offset // abi.PAGE * abi.PAGE
    ]
    fitting = [
        bias
        for bias in biases
        if image.segment_at(code.start - bias)
        or image.segment_at(code.end - 1 - bias)
        or any(code.start <= bias + load.address < code.end for load in image.loads)
        if any(r.start <= bias + load.address < r.end for r in own for load in image.loads[-1:])
    ]
    return next(iter(fitting), None)


def matches(path: str, globs: Sequence[str], folder: str) -> bool:
    """A glob with no slash is matched against the file's name, and others against its path."""
    return any(
        fnmatchcase(path if "/" in glob else os.path.basename(path), glob)
        or path == (absolute := os.path.realpath(os.path.join(folder, glob)))
        or fnmatchcase(path, absolute)
        for glob in globs
    )
