"""Running the user's checker on one image."""

import os
import select
import shlex
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL
from threading import Event

from bento.judging.crash.judges.rejection import Patience, Rejection
from bento.judging.crash.workload import CheckerCommand
from bento.running.events import Outcome
from bento.running.launch import Launch, Process, View
from bento.support.errors import BentoError

PLACEHOLDER = "{}"
_MESSAGE_BYTES = 4096
_LONGEST_WAIT = 0.1


class Checker:
    def __init__(
        self, command: CheckerCommand, timeout: float, env: Mapping[str, str] | None = None
    ) -> None:
        try:
            words = shlex.split(command) if isinstance(command, str) else command
        except ValueError as error:
            raise BentoError(f"cannot split the checker into words: {error}") from error
        self._words = [os.fspath(word) for word in words]
        if not any(PLACEHOLDER in word for word in self._words[1:]):
            raise BentoError("the checker needs {} among its arguments, for the image's path")
        self.patience = Patience(timeout)
        self._env = {**os.environ, **(env or {})}
        self._program = shutil.which(self._words[0], path=self._env.get("PATH"))
        if self._program is None:
            raise BentoError(f"cannot run the checker {self._words[0]}: no such executable")

    def command_line(self, image: Path, output: Path) -> str:
        """What a user can type to run the checker as it was run here."""
        variables = [f"{name}={shlex.quote(text)}" for name, text in _variables(output).items()]
        return " ".join([*variables, shlex.join(self._arguments(image))])

    def launch(self, image: Path, output: Path, view: View) -> Launch:
        """The view must let the checker write to the image's folder."""
        environment = {**self._env, **_variables(output)}
        words, limit = self._arguments(image), self.patience.limit
        return Launch(
            words, self._program, environment, stdin=DEVNULL, timeout=limit, grace=0, view=view
        )

    def check(
        self, image: Path, output: Path, view: View, seconds: float, cancel: Event
    ) -> Rejection | None:
        reader, writer = os.pipe()
        try:
            try:
                launch = self.launch(image, output, view)
                process = Process(replace(launch, stdout=writer, stderr=writer))
            finally:
                os.close(writer)
            try:
                ended, printed = _watch(process, reader, time.monotonic() + seconds, cancel)
            finally:
                process.stop()
                status = process.ending().status
        finally:
            os.close(reader)
        message = printed.decode(errors="replace").strip()
        if not ended:
            return Rejection(f"did not end within {seconds:.3g} s", message, timed_out=True)
        return Rejection(str(Outcome(status)), message) if status else None

    def _arguments(self, image: Path) -> list[str]:
        return [
            self._words[0],
            *(word.replace(PLACEHOLDER, str(image)) for word in self._words[1:]),
        ]


def _variables(output: Path) -> dict[str, str]:
    return {"BENTO_OUTPUT": str(output), "BENTO_OUTPUT_BYTES": str(output.stat().st_size)}


def _watch(process: Process, pipe: int, deadline: float, cancel: Event) -> tuple[bool, bytes]:
    """Whether the process ended in time, and its last output."""
    events, printed = select.poll(), b""
    events.register(pipe, select.POLLIN)
    events.register(process, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0:
        if cancel.is_set():
            raise CancelledError
        ready = dict(events.poll(min(left, _LONGEST_WAIT) * 1000))
        if pipe in ready:
            if text := os.read(pipe, 1 << 20):
                printed = (printed + text)[-_MESSAGE_BYTES:]
            else:
                events.unregister(pipe)
        if process.fileno() in ready:
            return True, printed
    return False, printed
