"""Handing a script over a line at a time, and seeing from outside when the next is asked for."""

import fcntl
import os
import select
import struct
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from bento.running.syscalls import Effect, calls_with, syscalls

# A program that waits this long for input and for something else at once is taken to want input.
_SHARED_WAIT_SECONDS = 0.03
# And this long, if it is not known to wait for input at all.
_UNKNOWN_WAIT_SECONDS = 1.0
_PAUSE_SECONDS = 0.0003
_USUAL_SECONDS = 0.02
_READS = calls_with(Effect.READ)
_MOST_POLLED = 1024
_POLL_ENTRY = struct.Struct("ihh")


class _Wait(Enum):
    BUSY = auto()  # it runs, or waits for a reply
    SLEEP = auto()
    INPUT = auto()
    INPUT_OR_OTHER = auto()
    OTHER = auto()


def feed_by_line(pipe: int, lines: Sequence[bytes], before_line: Callable[[], None]) -> None:
    """No read gets more than one line, since a pipe of one page is writable only when empty.

    It closes the pipe at the end, or as soon as nobody reads it.
    """
    try:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1)
        empty = select.poll()
        empty.register(pipe, select.POLLOUT)
        for line in lines:
            empty.poll()
            before_line()
            os.write(pipe, line)
        empty.poll()
        before_line()
    except BrokenPipeError:
        pass
    finally:
        os.close(pipe)


def wait_for_reader(pipe: int, pids: Callable[[], list[int]], is_over: Callable[[], bool]) -> bool:
    """Returns once the program waits on the pipe, which is empty, or the run is over.

    Says whether the program slept on the way.
    """
    name, idle_since, has_slept = f"pipe:[{os.fstat(pipe).st_ino}]", time.monotonic(), False
    while not is_over():
        # In this order, a read that is seen cannot be the one that took the last line.
        (unread,) = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
        waits = {wait for pid in pids() for wait in _waits(pid, name)}
        has_slept |= _Wait.SLEEP in waits
        if _Wait.INPUT in waits and not unread:
            break
        enough = _SHARED_WAIT_SECONDS if _Wait.INPUT_OR_OTHER in waits else _UNKNOWN_WAIT_SECONDS
        if unread or not waits or waits & {_Wait.BUSY, _Wait.SLEEP}:
            idle_since = time.monotonic()
        elif time.monotonic() - idle_since > enough:
            break
        time.sleep(_PAUSE_SECONDS)
    return has_slept


def wait_until_blocked(
    pipe: int, pids: Callable[[], list[int]], is_over: Callable[[], bool]
) -> bool:
    """Returns once the program has stopped to wait for more, or False if it is not seen to.

    Some readers, such as Java's, take all that is there before they work on any of it.
    """
    name, pause = f"pipe:[{os.fstat(pipe).st_ino}]", _PAUSE_SECONDS / 16
    deadline = time.monotonic() + _UNKNOWN_WAIT_SECONDS * 2
    stopped = _Wait.INPUT, _Wait.INPUT_OR_OTHER, _Wait.SLEEP
    while not is_over() and time.monotonic() < deadline:
        if any(wait in stopped for pid in reversed(pids()) for wait in _waits(pid, name)):
            return True
        time.sleep(pause)
        pause = min(2 * pause, 10 * _PAUSE_SECONDS)
    return False


class UsualRead:
    """Most programs wait for every line in the same `read`. Seeing that again takes one system
    call, where `wait_until_blocked` would cost more than the line's own work."""

    def __init__(self, pipe: int) -> None:
        self._pipe = f"pipe:[{os.fstat(pipe).st_ino}]"
        self._file, self._call = -1, b""

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
        self._file = -1

    def learn(self, pids: list[int]) -> None:
        """The program is blocked now."""
        self.close()
        for task in (Path(f"/proc/{pid}") for pid in reversed(pids)):
            with suppress(OSError, ValueError):
                call, descriptor, *_ = (task / "syscall").read_bytes().split()
                if int(call) in _READS and _source(task, int(descriptor, 16)) == self._pipe:
                    self._call = b"%s %s " % (call, descriptor)
                    self._file = os.open(task / "syscall", os.O_RDONLY)
                    return

    def comes_soon(self) -> bool:
        start = time.monotonic()
        with suppress(OSError):
            while self._file >= 0 and (waited := time.monotonic() - start) < _USUAL_SECONDS:
                if os.pread(self._file, len(self._call), 0) == self._call:
                    return True
                if waited < _PAUSE_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(waited / 8)
        return False


def _waits(pid: int, pipe: str) -> Iterator[_Wait]:
    tasks = []
    with suppress(OSError):
        tasks = os.listdir(f"/proc/{pid}/task")
    for task in tasks:
        try:
            yield _wait_of(Path(f"/proc/{pid}/task/{task}"), pipe, is_main=task == str(pid))
        except (OSError, struct.error):
            yield _Wait.BUSY  # it has moved on


def _wait_of(task: Path, pipe: str, is_main: bool) -> _Wait:
    state = (task / "stat").read_bytes().rpartition(b") ")[2][:1]
    if state != b"S":
        return _Wait.OTHER if state == b"Z" else _Wait.BUSY
    try:
        call, *words = (task / "syscall").read_text().split()
        if not call.isdigit():
            return _Wait.BUSY
        name, arguments = _name_of(int(call)), [int(word, 16) for word in words]
        is_read = int(call) in _READS
        sources = {_source(task, arguments[0])} if is_read else _polled(task, name, arguments)
    except PermissionError:
        return _Wait.INPUT_OR_OTHER
    if pipe in sources:
        return _Wait.INPUT if len(sources) == 1 else _Wait.INPUT_OR_OTHER
    if is_main and name.endswith("nanosleep"):
        return _Wait.SLEEP
    awaits_reply = is_main and any(source.startswith("socket:") for source in sources)
    return _Wait.BUSY if awaits_reply else _Wait.OTHER


def _name_of(number: int) -> str:
    call = syscalls().get(number)
    return call.name if call else ""


def _source(task: Path, descriptor: int) -> str:
    try:
        return os.readlink(task / f"fd/{descriptor}")
    except FileNotFoundError:
        return ""


def _polled(task: Path, call: str, arguments: list[int]) -> set[str]:
    """What a call of the poll family waits on."""
    descriptors: list[int] = []
    if call.startswith("epoll_"):
        rows = (task / f"fdinfo/{arguments[0]}").read_text().splitlines()
        descriptors = [int(row.split()[1]) for row in rows if row.startswith("tfd:")]
    elif call in ("poll", "ppoll"):
        size = min(arguments[1], _MOST_POLLED) * _POLL_ENTRY.size
        entries = _POLL_ENTRY.iter_unpack(_memory(task, arguments[0], size))
        descriptors = [descriptor for descriptor, events, _ in entries if events]
    elif call in ("select", "pselect6") and arguments[1]:
        count = min(arguments[0], _MOST_POLLED)
        bits = int.from_bytes(_memory(task, arguments[1], -(-count // 8)), "little")
        descriptors = [descriptor for descriptor in range(count) if bits >> descriptor & 1]
    return {_source(task, descriptor) for descriptor in descriptors}


def _memory(task: Path, address: int, size: int) -> bytes:
    with open(task / "mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
