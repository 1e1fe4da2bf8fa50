"""A script of operations, and feeding it to a program a line at a time."""

import fcntl
import os
import re
import select
import struct
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.userfiles import read_user_text

MAX_LINES = 200_000
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
# A program that sleeps this long in some other call than `read` is taken to wait for input.
_IDLE_SECONDS = 0.03
_PAUSE_SECONDS = 0.0003
_READS = ("0", "19", "45", "47")  # read, readv, recvfrom and recvmsg
_SLEEPS = ("35", "230")


class Script:
    def __init__(self, path: StrPath, ignore_lines: Sequence[str] = ()) -> None:
        text = read_user_text(Path(path))
        if not text.strip():
            raise BentoError(f"the script {path} is empty: write one operation a line")
        if found := _CONTROL.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise BentoError(f"the script {path} is not text: line {line:,} holds binary data")
        self.lines = [f"{line}\n".encode() for line in text.removesuffix("\n").split("\n")]
        if len(self.lines) > MAX_LINES:
            raise BentoError(
                f"the script {path} has {len(self.lines):,} lines, and the limit is {MAX_LINES:,}"
            )
        try:
            self._ignored = [re.compile(os.fsencode(pattern)) for pattern in ignore_lines]
        except re.error as error:
            raise BentoError(f"--ignore-lines is no regular expression: {error}") from error

    def operation(self, index: int) -> str | None:
        return self.lines[index].decode().rstrip("\n") if index < len(self.lines) else None

    def compared(self, output: bytes) -> bytes:
        if not self._ignored:
            return output
        lines = output.splitlines(keepends=True)
        return b"".join(
            line for line in lines if not any(p.search(line.rstrip(b"\r\n")) for p in self._ignored)
        )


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


def wait_for_reader(pipe: int, pids: Callable[[], list[int]], is_over: Callable[[], bool]) -> None:
    """Returns once the program waits on the pipe, which is empty, or the run is over."""
    idle_since = time.monotonic()
    while not is_over():
        waits = [wait for pid in pids() for wait in _waits(pid, os.fstat(pipe).st_ino)]
        (unread,) = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
        if "input" in waits and not unread:
            return
        if unread or "busy" in waits or not waits:
            idle_since = time.monotonic()
        elif time.monotonic() - idle_since > _IDLE_SECONDS:
            return
        time.sleep(_PAUSE_SECONDS)


def _waits(pid: int, inode: int) -> Iterator[str]:
    """For each thread: whether it is `busy`, reads the `input`, or is `idle`."""
    with suppress(OSError):
        for task in list(os.scandir(f"/proc/{pid}/task")):
            state = Path(task.path, "stat").read_bytes().rpartition(b") ")[2][:1]
            number, *arguments = _system_call(task.path) or [""]
            source = (
                os.readlink(f"{task.path}/fd/{int(arguments[0], 16)}") if number in _READS else ""
            )
            awaits_an_end = task.name == str(pid) and (
                number in _SLEEPS or source.startswith("socket:")
            )
            if source == f"pipe:[{inode}]":
                yield "input"
            else:
                yield "busy" if state not in b"SZ" or awaits_an_end else "idle"


def _system_call(task: str) -> list[str]:
    """Its number and arguments, where the kernel lets bento see them."""
    try:
        return Path(task, "syscall").read_text().split()
    except OSError:
        return []
