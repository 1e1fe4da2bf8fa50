"""Reading the arguments of a system call out of a stopped process."""

from enum import IntEnum
from pathlib import Path
from typing import NamedTuple


class Number(IntEnum):
    READ = 0
    MMAP = 9
    PWRITE = 18
    READV = 19
    MSYNC = 26
    FSYNC = 74
    FDATASYNC = 75
    PWRITEV = 296
    PWRITEV2 = 328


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

    def position_and_flags(self) -> tuple[int, int]:
        """Of the descriptor in the first argument."""
        fields = Path(self.descriptor_path().replace("/fd/", "/fdinfo/")).read_text().split()
        return int(fields[1]), int(fields[3], 8)
