"""Timing one run of a program, or of a command that uses a library."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from bento.judging.tuning.contest import Observation
from bento.running.events import Outcome
from bento.running.launch import Launch, ServingError, run, swapped
from bento.support.errors import BentoError

# A run has hung when it takes this much longer than the first one did.
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 50, 30
_MESSAGE_BYTES = 300


class Runner:
    """Runs have no private view, which would slow the system calls that are being timed."""

    def __init__(
        self, launch: Launch, binary: Path, prepare: Sequence[str], stdin: Path | None
    ) -> None:
        self._launch, self._binary, self._prepare = launch, binary, prepare
        self._stdin = stdin or Path(os.devnull)
        self._patience: float | None = None

    def run(self, build: Path) -> Observation:
        if self._prepare and (
            failure := _observe(Launch(self._prepare, stdin=subprocess.DEVNULL)).failure
        ):
            raise BentoError(f"{shlex.join(self._prepare)} {failure}")
        with (
            self._stdin.open("rb") as stdin,
            swapped(self._launch, {self._binary: build}) as launch,
        ):
            seen = _observe(replace(launch, stdin=stdin, timeout=self._patience))
        self._patience = self._patience or _PATIENCE_FACTOR * seen.seconds + _PATIENCE_SECONDS
        return seen


def _observe(launch: Launch) -> Observation:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            ending = run(replace(launch, stdout=output, stderr=errors))
        except ServingError as error:
            return Observation(0.0, f"failed: {error}{_last_words(errors)}", b"")
        failure = None
        if ending.timed_out:
            failure = f"did not end within {launch.timeout:.0f} s"
        elif ending.status:
            failure = f"{Outcome(ending.status)}{_last_words(errors)}"
        output.seek(0)
        return Observation(ending.seconds, failure, hashlib.sha256(output.read()).digest())


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - _MESSAGE_BYTES, 0))
    line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f" ({line})" if line else ""
