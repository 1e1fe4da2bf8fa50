"""Running an engine's supervisor process, and answering it. See analysis/recorder/supervisor.h."""

import socket
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from bento.running.launch import Ending, Tracer, start
from bento.running.tracers.run import Run

_HEADER = struct.Struct("<QQ")


class MessageKind(IntEnum):
    EVENTS = 0
    CONTENT = 1
    THREAD = 2
    LOSS = 3
    FAILURE = 4
    END = 5
    PAYLOAD = 6
    WITHHELD = 7
    ESCAPE = 8
    REFUSAL = 9
    MAPPED = 10
    SETTINGS = 11
    COMMAND = 12
    MAPS = 13
    PATH = 14
    BREAKPOINTS = 15
    INSTRUCTION = 16
    FILE = 17
    POOLS = 18
    REGION = 19
    FRAME = 20
    SITE = 21
    SHAPE = 22
    HOLDS = 23
    HOLD_PLAN = 24


# Takes the request's body. Those from SETTINGS on are answered, with no words if it gives None.
Handler = Callable[[bytes], Sequence[int] | None]


def words(body: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(body) // 8}Q", body)


def taking_words(function: Callable[..., Sequence[int] | None]) -> Handler:
    return lambda body: function(*words(body))


def _serve(channel: socket.socket, handlers: Mapping[MessageKind, Handler]) -> None:
    with channel.makefile("rb") as requests, suppress(ConnectionError):
        while len(header := requests.read(_HEADER.size)) == _HEADER.size:
            request, size = _HEADER.unpack(header)
            if len(body := requests.read(size)) < size:
                return
            answer = handlers[request](body) or ()
            if request >= MessageKind.SETTINGS:
                unsigned = (word % (1 << 64) for word in answer)
                channel.sendall(struct.pack(f"<{len(answer) + 1}Q", len(answer), *unsigned))


def supervise(
    program: Path, run: Run, handlers: Mapping[MessageKind, Handler], descriptors: Sequence[int]
) -> Ending:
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
        tracer = Tracer([str(program), str(theirs.fileno())], [theirs.fileno(), *descriptors])
        process = start(run, tracer)
    try:
        return process.wait()
    finally:
        finished.wait()
        if failures:
            raise failures[0]
