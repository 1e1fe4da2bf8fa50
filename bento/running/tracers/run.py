"""A launch, and how closely to watch it."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from bento.running.events import Detail
from bento.running.launch import Launch, ServingError
from bento.running.tracers.holds import Holds
from bento.support.errors import BentoError
from bento.support.files import StrPath


class Marks:
    """Lets another thread put INPUT events into the trace of one run under the probe."""

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair()

    def mark(self) -> None:
        """What the command did before the call precedes the event, and what it does after the
        return follows it. Does nothing once the run is over."""
        with suppress(OSError):
            self._ours.send(b"m", socket.MSG_NOSIGNAL)
            self._ours.recv(1)

    def close(self) -> None:
        self._ours.shutdown(socket.SHUT_RDWR)
        self._ours.close()
        self.theirs.close()


@dataclass(frozen=True)
class Run(Launch):
    engine: str = "probe"
    pm: Sequence[str] = ()  # globs, or "all"; with none, every writable shared file mapping
    detail: Detail = Detail.FLUSHES
    files: bool = False  # the events of files and output even without stores, but not their bytes
    aslr: bool = True
    calls: Sequence[tuple[StrPath, int]] = ()  # for ptrace: functions to follow, as (file, address)
    marks: Marks | None = None  # `record` closes it
    most_stored_words: int | None = None  # that are not zero; past this, `record` raises
    loads: bool = False  # from PM, and what passes between processes; it needs the probe and stores
    holds: Holds | None = None  # it needs loads


class UnrecordableStoresError(BentoError):
    """The run could have been traced without its stores."""


class SplitPoolError(BentoError):
    """In a view, one process has mapped the user's file for reading, and another its copy."""

    def __init__(self, path: str) -> None:
        super().__init__(f"a reader of {path} cannot see what is written to its private copy")
        self.path = path


class TooManyStoresError(BentoError):
    """The run passed `most_stored_words`."""


class FailedWithoutAsyncError(ServingError):
    """A server or its client failed, after the server had been denied io_uring or kernel AIO."""
