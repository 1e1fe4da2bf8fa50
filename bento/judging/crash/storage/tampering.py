"""Telling whether a checker may have changed a file, without reading the file."""

import ctypes
import fcntl
import os
import signal
from pathlib import Path

_IN_MODIFY, _IN_CLOSE_WRITE = 0x2, 0x8
_libc = ctypes.CDLL(None)


class WriteWatch:
    """Times of modification will not do: a store through a mapping need not change them."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._descriptor = descriptor
        self._notices = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        mask = _IN_MODIFY | _IN_CLOSE_WRITE
        self._watching = _libc.inotify_add_watch(self._notices, os.fsencode(path), mask) >= 0

    def close(self) -> None:
        if self._notices >= 0:
            os.close(self._notices)

    def written(self) -> bool:
        """Whether the file was open for writing since the last call. True if that is unknown."""
        noticed = not self._watching
        try:
            while self._watching and os.read(self._notices, 1 << 16):
                noticed = True
        except BlockingIOError:
            pass
        return noticed

    def open_elsewhere(self) -> bool:
        """The kernel grants a write lease only to a file's sole user."""
        try:
            # The default notice of a broken lease, SIGIO, would end this process.
            fcntl.fcntl(self._descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(self._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
