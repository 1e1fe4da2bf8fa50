"""Running the user's checker on one image."""

import os
import select
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from bento.running.events import Outcome
from bento.support.errors import BentoError
from bento.support.files import StrPath

PLACEHOLDER = "{}"
_MESSAGE_BYTES = 4096
_LONGEST_WAIT = 0.1


@dataclass(frozen=True)
class Rejection:
    reason: str  # such as "exited with status 1"
    message: str  # the end of what the checker printed
    timed_out: bool = False
    subject: str = "checker"  # who did what `reason` says
    answers: int | None = None  # a hash of a restarted program's wrong output


class Checker:
    def __init__(
        self, command: str | Sequence[StrPath], timeout: float, env: Mapping[str, str] | None = None
    ) -> None:
        try:
            words = shlex.split(command) if isinstance(command, str) else command
        except ValueError as error:
            raise BentoError(f"cannot split the checker into words: {error}") from error
        self._words = [os.fspath(word) for word in words]
        if not any(PLACEHOLDER in word for word in self._words[1:]):
            raise BentoError("the checker needs {} among its arguments, for the image's path")
        if not timeout > 0:
            raise BentoError("the checker's time-out must be above zero")
        self._timeout = timeout
        self._env = {**os.environ, **(env or {})}
        self._program = shutil.which(self._words[0], path=self._env.get("PATH"))
        if self._program is None:
            raise BentoError(f"cannot run the checker {self._words[0]}: no such executable")

    def command_line(self, image: Path, output: Path) -> str:
        """What a user can type to run the checker as it was run here."""
        variables = [f"{name}={shlex.quote(text)}" for name, text in _variables(output).items()]
        return " ".join([*variables, shlex.join(self._arguments(image))])

    def check(self, image: Path, output: Path, cancel: Event | None = None) -> Rejection | None:
        try:
            process = subprocess.Popen(
                self._arguments(image),
                executable=self._program,
                env={**self._env, **_variables(output)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise BentoError(
                f"cannot run the checker {self._words[0]}: {error.strerror}"
            ) from error
        with process:
            try:
                ended, printed = _watch(process, time.monotonic() + self._timeout, cancel)
            finally:
                # It is not reaped yet, so its number still names its own process group.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        message = printed.decode(errors="replace").strip()
        if not ended:
            return Rejection(f"did not end within {self._timeout:g} s", message, timed_out=True)
        return Rejection(str(Outcome(process.returncode)), message) if process.returncode else None

    def _arguments(self, image: Path) -> list[str]:
        return [
            self._words[0],
            *(word.replace(PLACEHOLDER, str(image)) for word in self._words[1:]),
        ]


def _variables(output: Path) -> dict[str, str]:
    return {"BENTO_OUTPUT": str(output), "BENTO_OUTPUT_BYTES": str(output.stat().st_size)}


def _watch(
    process: subprocess.Popen[bytes], deadline: float, cancel: Event | None
) -> tuple[bool, bytes]:
    """Whether the process ended in time, and its last output. A child may hold the pipe open."""
    assert process.stdout is not None
    pipe, printed = process.stdout.fileno(), b""
    exit_notice = os.pidfd_open(process.pid)
    try:
        events = select.poll()
        events.register(pipe, select.POLLIN)
        events.register(exit_notice, select.POLLIN)
        while (left := deadline - time.monotonic()) > 0:
            if cancel and cancel.is_set():
                raise CancelledError
            ready = dict(events.poll(min(left, _LONGEST_WAIT) * 1000))
            if pipe in ready:
                if text := os.read(pipe, 1 << 20):
                    printed = (printed + text)[-_MESSAGE_BYTES:]
                else:
                    events.unregister(pipe)
            if exit_notice in ready:
                return True, printed
        return False, printed
    finally:
        os.close(exit_notice)
