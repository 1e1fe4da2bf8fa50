"""Reads x86_64.txt. The build runs this too, so it imports nothing but the standard library."""

import re
from enum import IntEnum, IntFlag, auto
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Effect(IntEnum):
    """What a call does. Calls with one effect differ only in where their arguments are.

    C code names ranges of these, so each stays within its group."""

    UNKNOWN = 0  # newer than the table
    REFUSED = auto()  # obsolete, or so new that callers fall back after ENOSYS
    ASYNC = auto()  # io_uring and kernel AIO, whose work no system call shows
    MOUNT = auto()  # changes where paths lead, or reaches files by other means
    OTHER = auto()  # takes no path, and changes no file

    # Changes to contents.
    OPEN = auto()  # with no flags, it is creat
    WRITE = auto()
    COPY = auto()  # from `source` to `fd`
    VMSPLICE = auto()  # between memory and a pipe, in either direction
    TRUNCATE = auto()
    ALLOCATE = auto()
    IOCTL = auto()
    ADVISE = auto()  # MADV_REMOVE makes a hole in a mapped file
    # Changes to folders.
    MKDIR = auto()
    MKNOD = auto()
    SYMLINK = auto()
    LINK = auto()
    RENAME = auto()
    UNLINK = auto()
    RMDIR = auto()
    BIND = auto()
    # Changes to attributes, by `path` or by `fd`.
    CHMOD = auto()
    CHOWN = auto()
    UTIME = auto()
    SETXATTR = auto()
    REMOVEXATTR = auto()
    # Syncs.
    SYNC = auto()
    SYNC_ALL = auto()
    MSYNC = auto()
    WRITEBACK = auto()  # promises nothing
    # Other uses of a path or a descriptor.
    READ = auto()
    STAT = auto()
    ACCESS = auto()
    READLINK = auto()
    STATFS = auto()
    GETXATTR = auto()
    LISTXATTR = auto()
    WATCH = auto()
    HANDLE = auto()
    CHDIR = auto()
    GETCWD = auto()
    LIST = auto()
    SEEK = auto()
    LOCK = auto()
    FCNTL = auto()
    CLOSE = auto()
    DUP = auto()  # onto `fd`
    SOCKET = auto()
    CONNECT = auto()
    EXEC = auto()
    # The process.
    MAP = auto()  # changes the address space
    CLONE = auto()
    EXIT = auto()
    EXIT_GROUP = auto()
    SET_USER = auto()
    # What differs between two runs.
    RANDOM = auto()
    GETPID = auto()
    CLOCK = auto()
    WAIT = auto()
    TIMER = auto()


class Role(IntEnum):
    """What an argument is for."""

    FD = 0  # the descriptor that the call acts on
    SOURCE = auto()  # the descriptor that is copied, or copied from
    FOLDER = auto()  # the descriptor that `path` is relative to
    PATH = auto()
    FOLDER2 = auto()
    PATH2 = auto()  # the new name
    TARGET = auto()  # the text of a symbolic link
    NAME = auto()  # of an extended attribute
    AT_FLAGS = auto()
    OPEN_FLAGS = auto()
    OPEN_HOW = auto()
    WRITE_FLAGS = auto()  # RWF_*
    FLAGS = auto()  # any others
    MODE = auto()  # also a protection, or statx's mask
    DEVICE = auto()
    USER = auto()
    GROUP = auto()
    DATA = auto()
    VECTOR = auto()  # of struct iovec
    MESSAGE = auto()
    MESSAGES = auto()
    SIZE = auto()  # in bytes or in items
    OFFSET = auto()
    OFFSET_POINTER = auto()  # to the offset in `fd`
    START = auto()  # of a range of memory
    ADDRESS = auto()  # of a socket
    ADDRESS_SIZE = auto()
    REQUEST = auto()  # chooses what the call does
    PID = auto()
    PID2 = auto()
    TIMEOUT = auto()  # a pointer
    MILLISECONDS = auto()


class Trait(IntFlag):
    NOFOLLOW = 1  # a symbolic link at the end of a path is not followed, unless a flag says so
    PUBLISHES = 2  # others may learn from it how far the program has got
    INCIDENTAL = 4  # how often it is made depends on layout or scheduling, and it publishes no data


class Extent(IntEnum):
    """How much the kernel may write through an argument."""

    FIXED = 1
    SIZE = auto()
    RESULT = auto()
    BITS = auto()  # `size` bits, in whole words
    PAGES = auto()  # a byte for each page in `size` bytes
    LENGTH = auto()  # as much as the 32-bit number says that the next argument points to
    TEXT = auto()  # a word, and then as many bytes as the call returns
    REQUEST = auto()  # as the number of the ioctl says
    VECTOR = auto()  # as many bytes as the call returns, spread over `size` parts
    MESSAGE = auto()  # a struct msghdr, and what it points to
    MESSAGES = auto()  # an array of struct mmsghdr
    CLONE = auto()  # what a struct clone_args points to


class Output(NamedTuple):
    argument: int
    extent: Extent
    unit: int  # in bytes
    requests: tuple[int, ...]  # for which it holds; empty for all


class Syscall(NamedTuple):
    number: int
    name: str
    effect: Effect
    traits: Trait
    roles: dict[Role, int]  # which argument has each
    request_mask: int
    outputs: tuple[Output, ...]


_ARGUMENT = re.compile(r"-|(\w*)(?:&(\d+))?(?:>([a-z]*)\*?(\d*)(?:\?([\d,]+))?)?")


def parse_row(row: str) -> Syscall:
    number, name, effect, *words = row.split()
    traits, request_mask = Trait(0), 0xFFFFFFFF
    roles: dict[Role, int] = {}
    outputs: list[Output] = []
    for index, word in enumerate(words):
        if word.startswith("+"):
            traits |= Trait[word[1:].upper()]
            continue
        if index > 5 or not (found := _ARGUMENT.fullmatch(word)):
            raise ValueError(f"{name} has a malformed argument: {word}")
        role, mask, extent, unit, requests = found.groups("")
        if role and roles.setdefault(Role[role.upper()], index) != index:
            raise ValueError(f"{name} has two arguments with the role {role}")
        if mask:
            request_mask = int(mask)
        if extent or unit:
            chosen = tuple(map(int, requests.split(","))) if requests else ()
            outputs.append(Output(index, Extent[extent.upper() or "FIXED"], int(unit or 1), chosen))
    return Syscall(
        int(number), name, Effect[effect.upper()], traits, roles, request_mask, tuple(outputs)
    )


@cache
def syscalls() -> dict[int, Syscall]:
    """By number."""
    rows = Path(__file__).with_name("x86_64.txt").read_text().splitlines()
    calls = (parse_row(row) for row in rows if row and not row.startswith("#"))
    return {call.number: call for call in calls}


def calls_with(*wanted: Effect | Trait) -> dict[int, str]:
    """The numbers and names of the calls that have any of these effects or traits."""
    return {
        call.number: call.name
        for call in syscalls().values()
        if any(w in call.traits if isinstance(w, Trait) else w is call.effect for w in wanted)
    }
