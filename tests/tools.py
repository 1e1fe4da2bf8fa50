"""Building and running programs, for all tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def run(*command, status=0, env=None, **options):
    """Run a command and check its status, unless `status` is None. `env` adds variables."""
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        **{"capture_output": True, "text": True, "timeout": 300, **options},
    )
    assert status is None or done.returncode == status, (command, done.stdout, done.stderr)
    return done


def bento(*arguments, **options):
    return run(sys.executable, "-m", "bento", *arguments, **options)


def run_page(page, folder):
    """Runs the `sh` blocks of a page of the manual, and returns what they print."""
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return run("bash", "-ec", script, cwd=folder, env={"PATH": path}, input="").stdout


def compile_program(output, *arguments, compiler="gcc"):
    run(compiler, *WARNINGS, *arguments, "-o", output)
    return output


def external(variable, what):
    """The path in an environment variable, for an input that bento does not ship."""
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to {what}")
    return Path(os.environ[variable])
