"""Running an engine's supervisor process, and answering it. See analysis/recorder/supervisor.h."""

import os
import socket
import struct
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from bento.running.tracers.run import Run

_HEADER = struct.Struct("<QQ")


class Request(IntEnum):
    EVENTS = 0
    CONTENT = 1
    THREAD = 2
    LOSS = 3
    FAILURE = 4
    END = 5
    SETTINGS = 6
    COMMAND = 7
    MAPS = 8
    PATH = 9
    BREAKPOINTS = 10
    INSTRUCTION = 11
    BEFORE_SYSCALL = 12
    AFTER_SYSCALL = 13
    DLOPEN = 14


# Takes the request's body. Those from SETTINGS on are answered, with no words if it gives None.
Handler = Callable[[bytes], Sequence[int] | None]


def words(body: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(body) // 8}Q", body)


def taking_words(function: Callable[..., Sequence[int] | None]) -> Handler:
    return lambda body: function(*words(body))


def _serve(channel: socket.socket, handlers: Mapping[Request, Handler]) -> None:
    with channel.makefile("rb") as requests, suppress(ConnectionError):
        while len(header := requests.read(_HEADER.size)) == _HEADER.size:
            request, size = _HEADER.unpack(header)
            if len(body := requests.read(size)) < size:
                return
            answer = handlers[request](body) or ()
            if request >= Request.SETTINGS:
                unsigned = (word % (1 << 64) for word in answer)
                channel.sendall(struct.pack(f"<{len(answer) + 1}Q", len(answer), *unsigned))


def _inherited_descriptors() -> list[int]:
    """Those that the user's shell opened for the command, as with 3<file."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def supervise(program: Path, run: Run, handlers: Mapping[Request, Handler]) -> None:
    """Return or raise only when the command and all its descendants have ended.

    Requests are served in a thread, so that Ctrl-C cannot cut one in half.
    """
    failures: list[BaseException] = []
    finished = threading.Event()
    ours, theirs = socket.socketpair()

    def serve() -> None:
        try:
            with ours:
                _serve(ours, handlers)
        except BaseException as failure:
            failures.append(failure)
        finally:
            finished.set()

    with theirs:
        threading.Thread(target=serve, daemon=True).start()
        supervisor = subprocess.Popen(
            [program, str(theirs.fileno())],
            pass_fds=[theirs.fileno(), *_inherited_descriptors()],
            env={},
            cwd=run.cwd,
            stdin=run.stdin,
            stdout=run.stdout,
            stderr=run.stderr,
        )
    try:
        finished.wait(run.timeout)
    finally:
        supervisor.terminate()
        finished.wait()
        supervisor.wait()
    if failures:
        raise failures[0]
