"""Building and running the programs that suites measure."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bento import BentoError

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"


def run_program(*command: object, env: Mapping[str, str] | None = None) -> str:
    """Run a command that must succeed, and return its output. `env` adds variables."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env={**os.environ, **(env or {})}, capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        raise BentoError(f"{shlex.join(words)} ended with status {done.returncode}: {last_line}")
    return done.stdout


@contextmanager
def one_core() -> Iterator[None]:
    """Keep the programs started here on one core: cores differ in speed from moment to moment."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def time_bento(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak megabytes of a whole bento command, which must succeed."""
    words = [str(word) for word in arguments]
    quiet = subprocess.DEVNULL
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "bento", *words], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise BentoError(f"bento {shlex.join(words)} ended with status {child.returncode}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def built(name: str) -> Path:
    """A program of the CMake build, such as `bench/wal`."""
    if not (BUILD / name).exists():
        raise BentoError(f"build/{name} is missing: run `make native`")
    return BUILD / name
