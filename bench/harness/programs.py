"""Building and running the programs that suites measure."""

import os
import shlex
import subprocess
from collections.abc import Mapping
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


def built(name: str) -> Path:
    """A program of the CMake build, such as `bench/wal`."""
    if not (BUILD / name).exists():
        raise BentoError(f"build/{name} is missing: run `make native`")
    return BUILD / name
