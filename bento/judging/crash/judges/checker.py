"""Running the user's checker on one image."""

import os
import select
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL
from threading import Event, Lock, Thread

from bento.judging.crash.judges.rejection import Patience, Rejection
from bento.judging.crash.workload import CheckerCommand
from bento.running.events import Outcome
from bento.running.launch import Launch, Repeater, View
from bento.support.errors import BentoError

PLACEHOLDER = "{}"
_MESSAGE_BYTES = 4096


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

    def start(self, image: Path, output: Path, view: View) -> "Checking":
        return Checking(self.launch(image, output, view), output)

    def _arguments(self, image: Path) -> list[str]:
        return [
            self._words[0],
            *(word.replace(PLACEHOLDER, str(image)) for word in self._words[1:]),
        ]


def _variables(output: Path) -> dict[str, str]:
    return {"BENTO_OUTPUT": str(output), "BENTO_OUTPUT_BYTES": str(output.stat().st_size)}


class Checking:
    """Runs the checker on whatever its image's path holds at the time. One thread may use it."""

    def __init__(self, launch: Launch, output: Path) -> None:
        self._output, self._printed = output, _Tail()
        pipe = self._printed.writer
        self._repeater = Repeater(replace(launch, stdout=pipe, stderr=pipe))

    def check(self, seconds: float, cancel: Event) -> Rejection | None:
        ending = self._repeater.run(_variables(self._output), cancel, seconds)
        message = self._printed.take().decode(errors="replace").strip()
        if ending.timed_out:
            return Rejection(f"did not end within {seconds:.3g} s", message, timed_out=True)
        return Rejection(str(Outcome(ending.status)), message) if ending.status else None

    def close(self) -> None:
        self._repeater.close()
        self._printed.close()


class _Tail:
    """A pipe that keeps only the end of what is written to it, so that a flood fills no disk."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._text, self._lock = b"", Lock()
        self._thread = Thread(target=self._drain, daemon=True)
        self._thread.start()

    def take(self) -> bytes:
        """Once the writers have ended."""
        with self._lock:
            self._read()
            text, self._text = self._text, b""
        return text

    def close(self) -> None:
        os.close(self.writer)
        self._thread.join()
        os.close(self._reader)

    def _drain(self) -> None:
        ready = select.poll()
        ready.register(self._reader, select.POLLIN)
        while ready.poll()[0][1] & select.POLLIN:
            with self._lock:
                self._read()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            self._text = (self._text + os.read(self._reader, 1 << 20))[-_MESSAGE_BYTES:]
