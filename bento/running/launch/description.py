"""The one description of a command to run."""

import os
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from bento.running.launch.view import View
from bento.support.errors import BentoError
from bento.support.files import StrPath

Stream = IO[Any] | int | None
# In the order of their bits in analysis/view/view.h.
PIN_NAMES = ("random", "time", "pid")


class Exec(NamedTuple):
    """The arguments of execve."""

    program: str
    arguments: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Server:
    """Says that the command is a server. `client` and `ready` are shell commands."""

    client: str
    ready: str | None = None
    stop_signal: int = signal.SIGTERM


@dataclass(frozen=True)
class Pins:
    """What is the same in every run that shares this object. It needs a view."""

    names: tuple[str, ...] = PIN_NAMES
    real_time: int = field(default_factory=time.time_ns)
    monotonic_time: int = field(default_factory=time.monotonic_ns)


@dataclass(frozen=True)
class Launch:
    """With a server, `stdin` and `stdout` are the client's, and the server prints to `stderr`."""

    command: Sequence[StrPath]
    executable: StrPath | None = None  # runs in place of command[0], which it still sees
    env: Mapping[str, str] | None = None
    cwd: StrPath | None = None
    stdin: Stream = None
    stdout: Stream = None
    stderr: Stream = None
    timeout: float | None = None
    idle_timeout: float | None = None  # for how long it may neither end nor use the CPU
    grace: float = 5.0  # seconds from the stop signal to SIGKILL
    server: Server | None = None
    view: View | None = None
    pins: Pins | None = None

    def resolve(self) -> Exec:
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
        return Exec(program, arguments, environment)
