"""Reading the arguments of a system call out of a stopped process."""

import os
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from bento.running.tracers.maps import read_memory, read_regions
from bento.support.files import identity

_PATH_MAX = 4096
_CURRENT_FOLDER = -100 % (1 << 32)
_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Number(IntEnum):
    READ = 0
    WRITE = 1
    OPEN = 2
    MMAP = 9
    MPROTECT = 10
    MUNMAP = 11
    PWRITE = 18
    READV = 19
    WRITEV = 20
    MREMAP = 25
    MSYNC = 26
    EXECVE = 59
    EXIT = 60
    FSYNC = 74
    FDATASYNC = 75
    TRUNCATE = 76
    RENAME = 82
    MKDIR = 83
    CREAT = 85
    LINK = 86
    UNLINK = 87
    SYMLINK = 88
    SETUID = 105
    SETREUID = 113
    SETRESUID = 117
    EXIT_GROUP = 231
    OPENAT = 257
    MKDIRAT = 258
    UNLINKAT = 263
    RENAMEAT = 264
    LINKAT = 265
    SYMLINKAT = 266
    PWRITEV = 296
    RENAMEAT2 = 316
    EXECVEAT = 322
    PWRITEV2 = 328
    OPENAT2 = 437


class Syscall(NamedTuple):
    pid: int
    tid: int
    number: int
    arguments: tuple[int, ...]
    result: int
    thread: int
    site: int

    @classmethod
    def parse(cls, words: tuple[int, ...]) -> "Syscall":
        return cls(words[0], words[1], words[2], words[3:9], words[9], words[10], words[11])

    def descriptor_path(self, argument: int = 0) -> str:
        return f"/proc/{self.tid}/fd/{self.arguments[argument] % (1 << 32)}"

    def changed_paths(self) -> list[Path]:
        """Those that the call may create, replace, remove or open for writing."""
        number, arguments = self.number, self.arguments
        if number == Number.OPENAT2:
            flags = int.from_bytes(read_memory(self.tid, arguments[2], 8), "little")
        else:
            flags = {Number.OPEN.value: arguments[1], Number.OPENAT.value: arguments[2]}.get(
                number, _CHANGING
            )
        if not flags & _CHANGING:
            return []
        # A hard link's source counts, since the file can be written through its new name.
        if number in (Number.RENAMEAT, Number.RENAMEAT2, Number.LINKAT):
            places = [(arguments[0], arguments[1]), (arguments[2], arguments[3])]
        elif number in (Number.RENAME, Number.LINK):
            places = [(_CURRENT_FOLDER, arguments[0]), (_CURRENT_FOLDER, arguments[1])]
        elif number == Number.SYMLINK:
            places = [(_CURRENT_FOLDER, arguments[1])]
        elif number == Number.SYMLINKAT:
            places = [(arguments[1], arguments[2])]
        elif number >= Number.OPENAT:
            places = [(arguments[0], arguments[1])]
        else:
            places = [(_CURRENT_FOLDER, arguments[0])]
        return [path for place in places if (path := self._path(*place))]

    def has_open(self, path: Path) -> bool:
        """Through a descriptor or a mapping."""
        if (file := identity(path)) is None:
            return False
        mapped = {Path(region.path) for region in read_regions(self.tid) if region.is_file}
        return file in map(identity, [*Path(f"/proc/{self.tid}/fd").glob("*"), *mapped])

    def _path(self, folder: int, address: int) -> Path | None:
        name = os.fsdecode(read_memory(self.tid, address, _PATH_MAX).partition(b"\0")[0])
        folder %= 1 << 32
        link = "cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}"
        try:
            start = "" if name.startswith("/") else os.readlink(f"/proc/{self.tid}/{link}")
        except OSError:
            return None
        return Path(start, name) if name else None

    def position_and_flags(self) -> tuple[int, int]:
        """Of the descriptor in the first argument."""
        fields = Path(self.descriptor_path().replace("/fd/", "/fdinfo/")).read_text().split()
        return int(fields[1]), int(fields[3], 8)
