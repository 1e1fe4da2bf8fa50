"""Running one command many times, under a supervisor that stays."""

import os
import select
import socket
import sys
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import replace
from threading import Event

from bento.running.launch.description import Launch
from bento.running.launch.process import Ending, Process
from bento.support.errors import BentoError

_LONGEST_WAIT = 0.1


class Repeater:
    """The launch's time-out is for each run. One thread at a time may use it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._supervised: tuple[Process, socket.socket] | None = None

    def run(
        self,
        variables: Mapping[str, str] = {},
        cancel: Event | None = None,
        timeout: float | None = None,
    ) -> Ending:
        """Returns or raises only once the command and all its descendants have ended.

        Every run sets the same `variables`, each to a value of its own. `timeout` replaces the
        launch's.
        """
        _, channel = self._supervised or self._start(variables)
        started = time.monotonic()
        try:
            request = "".join(f"{name}={text}\0" for name, text in variables.items())
            answer = self._ask(channel, os.fsencode(request + "\0"), cancel, timeout)
        except BaseException:
            self.close()
            raise
        seconds = time.monotonic() - started
        if not answer:
            ending = self._end()
            if answer is not None and ending.status >= 0:
                raise BentoError(f"the supervisor of {self._launch.command[0]} ended unexpectedly")
            return Ending(ending.status, seconds, timed_out=answer is None)
        status = os.waitstatus_to_exitcode(int.from_bytes(answer, sys.byteorder))
        if status and self._launch.view:
            self._launch.view.require_room()
        return Ending(status, seconds)

    def close(self) -> None:
        if self._supervised:
            self._end()

    def _start(self, variables: Mapping[str, str]) -> tuple[Process, socket.socket]:
        given = os.environ if self._launch.env is None else self._launch.env
        env = {name: text for name, text in given.items() if name not in variables}
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = Process(replace(self._launch, env=env, grace=0), requests=theirs.fileno())
        self._supervised = process, ours
        return self._supervised

    def _ask(
        self, channel: socket.socket, request: bytes, cancel: Event | None, timeout: float | None
    ) -> bytes | None:
        """Empty if the supervisor has ended, and None if time has run out."""
        deadline = time.monotonic() + (timeout or self._launch.timeout or float("inf"))
        answers = select.poll()
        answers.register(channel, select.POLLIN)
        try:
            channel.send(request)
            while (left := deadline - time.monotonic()) > 0:
                if cancel and cancel.is_set():
                    raise CancelledError
                if answers.poll(min(left, _LONGEST_WAIT) * 1000):
                    return channel.recv(4)
        except ConnectionError:
            return b""
        return None

    def _end(self) -> Ending:
        assert self._supervised is not None
        (process, channel), self._supervised = self._supervised, None
        with channel:
            process.stop()
        return process.ending()
