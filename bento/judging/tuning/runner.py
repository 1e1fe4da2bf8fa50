"""Timing one run of a program, or of a command that uses a library."""

import hashlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from bento.judging.tuning.contest import Observation
from bento.running.events import Outcome
from bento.support.errors import BentoError

# A run has hung when it takes this much longer than the first one did.
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 50, 30
_MESSAGE_BYTES = 300


class Runner:
    def __init__(
        self, command: Sequence[str], preload: bool, prepare: Sequence[str], stdin: Path | None
    ) -> None:
        self._command = command
        self._preload = preload
        self._prepare = prepare
        self._stdin = stdin or Path(os.devnull)
        self._patience: float | None = None

    def run(self, build: Path) -> Observation:
        if self._prepare:
            failure = _observe(self._prepare, None, stdin=subprocess.DEVNULL).failure
            if failure:
                raise BentoError(f"{shlex.join(self._prepare)} {failure}")
        options: dict[str, Any] = {"executable": build}
        if self._preload:
            preloads = f"{build} {os.environ.get('LD_PRELOAD', '')}"
            options = {"env": {**os.environ, "LD_PRELOAD": preloads}}
        with self._stdin.open("rb") as stdin:
            seen = _observe(self._command, self._patience, stdin=stdin, **options)
        self._patience = self._patience or _PATIENCE_FACTOR * seen.seconds + _PATIENCE_SECONDS
        return seen


def _observe(command: Sequence[str], patience: float | None, **options: Any) -> Observation:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        try:
            process = subprocess.Popen(
                command, stdout=output, stderr=errors, start_new_session=True, **options
            )
        except OSError as error:
            raise BentoError(f"cannot run {command[0]}: {error.strerror}") from error
        seconds = _wait(process, patience) - start
        failure = None
        if patience and seconds >= patience:
            failure = f"did not end within {patience:.0f} s"
        elif process.returncode:
            failure = f"{Outcome(process.returncode)}{_last_words(errors)}"
        return Observation(seconds, failure, _digest(output))


def _wait(process: subprocess.Popen[bytes], patience: float | None) -> float:
    """Returns the time of the end. Popen's own time-out polls, which would blur it."""

    def kill_group() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    watchdog = threading.Timer(patience or threading.TIMEOUT_MAX, kill_group)
    try:
        watchdog.start()
        # Not reaping it yet keeps its number from passing to another process.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        return time.perf_counter()
    finally:
        watchdog.cancel()
        kill_group()
        process.wait()


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - _MESSAGE_BYTES, 0))
    line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f" ({line})" if line else ""


def _digest(output: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    output.seek(0)
    while block := output.read(1 << 20):
        digest.update(block)
    return digest.digest()
