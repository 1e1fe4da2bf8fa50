"""What to run, and how closely to watch it."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from bento.running.events import Detail
from bento.support.errors import BentoError
from bento.support.files import StrPath

Stream = IO[Any] | int | None


class Launch(NamedTuple):
    """The arguments of execve."""

    program: str
    arguments: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Run:
    command: Sequence[StrPath]
    engine: str | None = "ptrace"  # None takes the fastest that can do the job
    pm: Sequence[str] = ()  # globs, or "all"; with none, every writable shared file mapping
    detail: Detail = Detail.FLUSHES
    aslr: bool = True
    executable: StrPath | None = None  # runs in place of command[0], which it still sees
    env: Mapping[str, str] | None = None
    cwd: StrPath | None = None
    stdin: Stream = None
    stdout: Stream = None
    stderr: Stream = None
    timeout: float | None = None
    # These two are for ptrace. The first is called before the command changes or creates a path,
    # with whether the command has that file open.
    before_change: Callable[[Path, bool], None] | None = None
    calls: Sequence[tuple[StrPath, int]] = ()  # functions to follow, as (file, address)

    def launch(self) -> Launch:
        if not self.command:
            raise BentoError("there is no command to run: give it after --")
        arguments = [os.fspath(word) for word in self.command]
        environment = dict(os.environ if self.env is None else self.env)
        name = os.fspath(self.executable or arguments[0])
        if any("\0" in text for text in (name, *arguments, *environment, *environment.values())):
            raise BentoError("a command and its environment cannot hold a NUL character")
        if self.executable:
            program = os.path.abspath(name)
        elif "/" in name:
            program = os.path.join(os.path.abspath(self.cwd or "."), name)
        elif found := shutil.which(name, path=environment.get("PATH", os.defpath)):
            program = os.path.abspath(found)
        else:
            hint = f"; for the file in this folder, write ./{name}" if os.path.isfile(name) else ""
            raise BentoError(f"cannot run {name}: command not found{hint}")
        if not os.path.exists(program):
            raise BentoError(f"cannot run {name}: no such file")
        if not (os.path.isfile(program) and os.access(program, os.X_OK)):
            raise BentoError(f"cannot run {name}: it is not an executable file")
        return Launch(program, arguments, environment)
