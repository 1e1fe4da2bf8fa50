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
from bento.running.launch import Launch, ServingError, View, run, swapped
from bento.support.errors import BentoError

# A run has hung when it takes this much longer than the first one did.
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 50, 30
_MESSAGE_BYTES = 300

# Opening a file for writing copies it into the view.
_COPY_IN = 'while IFS= read -r path; do [ ! -f "$path" ] || true >> "$path"; done'


class Runner:
    """If the launch has a view, every run starts from the user's files."""

    def __init__(
        self, launch: Launch, binary: Path, prepare: Sequence[str], stdin: Path | None
    ) -> None:
        self._launch, self._binary, self._prepare = launch, binary, prepare
        self._stdin = stdin or Path(os.devnull)
        self._patience: float | None = None
        self._changed_files: set[str] = set()  # learnt in the warm-up

    def run(self, build: Path) -> Observation:
        view = self._launch.view
        if view:
            self._changed_files |= view.replaced()
            view.clear()
        if self._prepare and (
            failure := _observe(Launch(self._prepare, stdin=subprocess.DEVNULL, view=view)).failure
        ):
            raise BentoError(f"{shlex.join(self._prepare)} {failure}")
        if view:
            _copy_in(view, self._changed_files)
        with (
            self._stdin.open("rb") as stdin,
            swapped(self._launch, {self._binary: build}) as launch,
        ):
            seen = _observe(replace(launch, stdin=stdin, timeout=self._patience))
        self._patience = self._patience or _PATIENCE_FACTOR * seen.seconds + _PATIENCE_SECONDS
        return seen


def _copy_in(view: View, paths: set[str]) -> None:
    """Before the clock starts, and all the way to the disk, so that no timed sync pays for it."""
    with tempfile.TemporaryFile() as names:
        names.writelines(os.fsencode(path) + b"\n" for path in paths if "\n" not in path)
        names.seek(0)
        run(Launch(["/bin/sh", "-c", _COPY_IN], stdin=names, stderr=subprocess.DEVNULL, view=view))
    for copy in view.written().values():
        with copy.open("rb") as file:
            os.fsync(file.fileno())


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
