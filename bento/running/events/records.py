"""What a trace holds: events, and the tables that they index. analysis/ mirrors the numbers."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LINE = 64


class Detail(IntEnum):
    """How much was recorded. Each level includes the ones before it."""

    FLUSHES = 0
    STORES = 1  # PM stores, system calls, and locked instructions that complete a flush
    ORDER = 2  # visible stores around flushes and fences


class Kind(IntEnum):
    CLFLUSH = 0
    CLFLUSHOPT = 1
    CLWB = 2
    SFENCE = 3
    MFENCE = 4
    LOCKED = 5  # a locked instruction outside PM
    STORE = 6  # to PM; the only kind with data in a Batch
    VISIBLE_STORE = 7  # outside PM and the thread's own stack
    SYSCALL = 8  # at entry; `offset` is its number
    OUTPUT = 9  # `size` bytes reached standard output; `offset` is the total so far
    MSYNC = 10  # msync, fsync or fdatasync made `size` bytes at `offset` durable
    UNWATCHED = 11  # stepping gave up: LOCKED and VISIBLE_STORE events may be missing from here
    CALL_ENTER = 12  # of a function that the run was asked to follow; `offset` is rdi
    CALL_RETURN = 13  # `offset` is rax
    INPUT = 14  # `size` bytes were read from standard input; `offset` is the total so far
    SEND = 15  # `size` bytes went to a socket; `offset` is the size of the client's output before
    # The rest concern files. The mapping gives the file, and its path at that time. A write to a
    # pool is a STORE instead, and its sync is an MSYNC as well.
    FILE_CREATE = 16  # `offset` is its mode; before version 3, it may have existed
    FILE_WRITE = 17  # `size` bytes at `offset`
    FILE_RESIZE = 18  # to `offset` bytes
    FILE_SYNC = 19  # of `size` bytes at `offset`; with no size, of a whole file or folder
    FILE_RENAME = 20  # `offset` is the mapping of the new path
    FILE_LINK = 21  # `offset` is the mapping of a further path
    FILE_REMOVE = 22  # of any entry in a folder
    FOLDER_CREATE = 23  # `offset` is its mode
    FILE_SYMLINK = 24  # `offset` is the mapping of the link's text
    FILE_ZERO = 25  # `size` bytes at `offset` now read as zeros
    FILE_EXCHANGE = 26  # `offset` is the mapping of the other path
    NODE_CREATE = 27  # a socket, a FIFO or a device; `offset` is its mode
    # `offset` is now its user and group after a chown, 32 bits each; its time of modification in
    # nanoseconds after a utime; and its mode after any other change of attributes.
    FILE_ATTRIBUTE = 28
    FILE_UNDESCRIBED = 29  # system call `offset` may have made a change that has no event
    SYNC_ALL = 30  # of the file system that holds the mapping's file; with none, of all
    SYNC_TIME = 31  # ends each call that syncs, which took `offset` nanoseconds
    # The rest come only in a run whose loads are recorded.
    LOAD = 32  # of `size` bytes from PM
    HOLD = 33  # the thread was held from here to its next event, for the store at the site
    TRANSMIT = 34  # `size` bytes went to the pipe or socket `offset`; with none, it is being closed
    RECEIVE = 35  # `size` bytes came from the pipe or socket `offset`; with none, it has ended
    CONNECT = 36  # the Unix socket `offset` has connected to the name whose hash is `size`
    ACCEPT = 37  # the same for the other end
    WAITED = 38  # for the process `offset`


FLUSHES = (Kind.CLFLUSH, Kind.CLFLUSHOPT, Kind.CLWB)
FENCES = (Kind.SFENCE, Kind.MFENCE)
WITH_TWO_PATHS = (Kind.FILE_RENAME, Kind.FILE_LINK, Kind.FILE_SYMLINK, Kind.FILE_EXCHANGE)
WITH_PAYLOAD = (Kind.SEND, Kind.FILE_WRITE)  # their bytes are kept apart from the stores'


class Flag(IntFlag):
    NONE = 0
    UNCHANGED = 1  # a flush whose line holds what it held at its last flush
    NON_TEMPORAL = 2  # a store that bypasses the cache; a fence that follows such a store
    STRING = 4  # a `rep` string store
    LOCKED = 8  # a locked store, which is a fence too; a locked instruction's load
    KERNEL = 16  # a store or a load that a system call made
    DATA_ONLY = 32  # a sync that need not cover attributes other than the length


@dataclass(frozen=True)
class Header:
    engine: str = "synthetic"
    command: tuple[str, ...] = ()
    pm: tuple[str, ...] = ()
    detail: Detail = Detail.FLUSHES
    aslr: bool = True


@dataclass(frozen=True)
class Module:
    path: str
    sha256: str = ""  # tells whether the file has been rebuilt since


class Frame(NamedTuple):
    module: int
    address: int  # as the module's ELF file numbers it


@dataclass(frozen=True)
class Site:
    """An instruction, reached by one call path. Several sites may share an instruction."""

    module: int
    address: int
    callers: tuple[Frame, ...] = ()  # return addresses, innermost first


@dataclass(frozen=True)
class Thread:
    pid: int
    tid: int


@dataclass(frozen=True)
class Mapping:
    """What addresses point into.

    A shared file is one mapping however often it is mapped, and offsets are file offsets. Other
    memory has a mapping per process and name ("[heap]", "[stack]"), and offsets are addresses.
    The events of files have a mapping for each file and path. The path is empty if there is none.
    """

    path: str
    pm: bool = True
    shared: bool = True
    file: int = 0  # the same under all of a file's names; zero if unknown


@dataclass(frozen=True)
class Area:
    """A range of a process's address space, as it was at some time in the run."""

    pid: int
    start: int
    end: int
    path: str
    file_offset: int = 0
    mapping: int = 0


@dataclass(frozen=True)
class Gap:
    """Something that the engine could not see."""

    kind: str
    message: str


@dataclass(frozen=True)
class Outcome:
    status: int  # as in subprocess: minus the signal, if one ended the command
    seconds: float = 0.0

    def __str__(self) -> str:
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-self.status, f'signal {-self.status}')}"


class Event(NamedTuple):
    kind: Kind
    thread: int = 0
    site: int = 0
    mapping: int = 0
    offset: int = 0
    size: int = 0
    flags: Flag = Flag.NONE
    data: bytes = b""


@dataclass(frozen=True)
class Batch:
    """Consecutive events, as columns. `data` joins the bytes of the STORE events."""

    kind: NDArray[np.uint8]
    thread: NDArray[np.uint32]
    site: NDArray[np.uint32]
    mapping: NDArray[np.uint32]
    offset: NDArray[np.uint64]
    size: NDArray[np.uint32]
    flags: NDArray[np.uint8]
    data: bytes = b""

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Batch":
        return cls(
            np.array([event.kind for event in events], np.uint8),
            np.array([event.thread for event in events], np.uint32),
            np.array([event.site for event in events], np.uint32),
            np.array([event.mapping for event in events], np.uint32),
            np.array([event.offset for event in events], np.uint64),
            np.array([len(event.data) or event.size for event in events], np.uint32),
            np.array([event.flags for event in events], np.uint8),
            b"".join(event.data for event in events if event.kind == Kind.STORE),
        )

    def __len__(self) -> int:
        return len(self.kind)

    def __iter__(self) -> Iterator[Event]:
        columns = self.kind, self.thread, self.site, self.mapping, self.offset, self.size
        rows = zip(*(column.tolist() for column in (*columns, self.flags)), strict=True)
        start = 0
        for kind, thread, site, mapping, offset, size, flags in rows:
            end = start + size if kind == Kind.STORE else start
            data = self.data[start:end]
            yield Event(Kind(kind), thread, site, mapping, offset, size, Flag(flags), data)
            start = end
