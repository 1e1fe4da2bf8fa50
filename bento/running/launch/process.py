"""One started command, with all that it starts."""

import os
import select
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bento.running.launch.description import PIN_NAMES, Exec, Launch
from bento.support.errors import BentoError
from bento.support.files import shipped

_LONGEST_WAIT = 1e9  # seconds; select refuses much more


class Tracer(NamedTuple):
    """A program that is started in the command's place, and starts the command itself."""

    command: list[str]
    descriptors: Sequence[int]


class Ending(NamedTuple):
    status: int  # minus the signal, if one ended it
    seconds: float
    timed_out: bool = False


class PinNoticedError(Exception):
    """The command was stopped, since it was about to notice that this is pinned."""


class Process:
    def __init__(self, launch: Launch, tracer: Tracer | None = None) -> None:
        self._launch = launch
        self._helpers = (launch.view is not None) + (tracer is not None)
        exec_ = Exec(tracer.command[0], tracer.command, {}) if tracer else launch.resolve()
        inherited = _inherited_descriptors()
        if launch.view is not None:
            exec_ = _in_view(launch, exec_, inherited, is_tracer=tracer is not None)
        self._started = time.monotonic()
        try:
            self._child = subprocess.Popen(
                exec_.arguments,
                executable=exec_.program,
                env=exec_.environment,
                cwd=launch.cwd,
                stdin=launch.stdin,
                stdout=launch.stdout,
                stderr=launch.stderr,
                pass_fds=[*inherited, *(tracer.descriptors if tracer else ())],
                start_new_session=not self._helpers,
                preexec_fn=_heeding_stop_signal(launch),
            )
        except OSError as error:
            raise BentoError(f"cannot run {launch.command[0]}: {error.strerror}") from error
        self._handle = os.pidfd_open(self._child.pid)
        self._timed_out = False

    def fileno(self) -> int:
        """Becomes readable when the command has ended."""
        return self._handle

    def has_ended(self, patience: float | None = 0) -> bool:
        patience = patience and min(patience, _LONGEST_WAIT)
        return bool(select.select([self._handle], [], [], patience)[0])

    def pids(self) -> list[int]:
        """The command's own processes, without those of bento's that stand above them."""
        is_old = time.monotonic() - self._started > 1
        children, level = _children(self._child.pid, is_old), [self._child.pid]
        for _ in range(self._helpers):
            level = [child for parent in level for child in children[parent]]
        for pid in level:
            level += children[pid]
        return level

    def wait(self) -> Ending:
        """Returns or raises only once the command and all its descendants have ended."""
        try:
            timeout = self._launch.timeout
            left = None if timeout is None else max(self._started + timeout - time.monotonic(), 0)
            self._timed_out = not self.has_ended(left)
            seconds = time.monotonic() - self._started
        finally:
            self.stop()
        return self.ending()._replace(seconds=seconds)

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Asks first, and kills only after the grace period."""
        try:
            if self._launch.grace and not self.has_ended():
                for pid in self.pids():
                    with suppress(OSError):
                        os.kill(pid, number)
                self.has_ended(self._launch.grace)
        finally:
            self.kill()
            self.has_ended(None)

    def kill(self) -> None:
        """Any thread may call this."""
        with suppress(OSError):
            if self._helpers:
                # A tracer then still ends its trace, and the view's supervisor ends with it.
                tracers = (
                    _children(self._child.pid)[self._child.pid]
                    if self._helpers == 2 and not self.has_ended()
                    else []
                )
                for pid in tracers or [self._child.pid] * (self._child.returncode is None):
                    os.kill(pid, signal.SIGTERM)
            elif self._child.returncode is None:
                os.killpg(self._child.pid, signal.SIGKILL)

    def ending(self) -> Ending:
        """Once it has been stopped."""
        seconds = time.monotonic() - self._started
        status = self._child.wait()
        os.close(self._handle)
        kind, text = self._launch.view.take_report() if self._launch.view else ("", "")
        if kind:
            raise PinNoticedError(text) if kind == "pin" else BentoError(text)
        return Ending(status, seconds, self._timed_out)


def _in_view(launch: Launch, exec_: Exec, inherited: list[int], is_tracer: bool) -> Exec:
    assert launch.view is not None
    supervisor = str(shipped("analysis/bento-view"))
    words = [supervisor, str(launch.view.folder), *["-t"] * is_tracer]
    words += (f"-w{folder}" for folder in launch.view.writable)
    words += ["-a"] * (launch.server is not None)
    # Standard input, too, may be a file that is open for writing.
    words += (f"-d{descriptor}" for descriptor in [*inherited, *[0] * (launch.stdin is None)])
    if pins := launch.pins:
        bits = sum(1 << PIN_NAMES.index(name) for name in pins.names)
        words += [f"-p{bits}", f"-r{pins.real_time}", f"-m{pins.monotonic_time}"]
    variables = [f"{name}={text}" for name, text in exec_.environment.items()]
    words += ["--", str(len(variables)), *variables, exec_.program, *exec_.arguments]
    return Exec(supervisor, words, {})


def _heeding_stop_signal(launch: Launch) -> Callable[[], object] | None:
    """A script's `&` and nohup make bento ignore signals, and a server would inherit that."""
    if launch.server is None or signal.getsignal(launch.server.stop_signal) != signal.SIG_IGN:
        return None
    return partial(signal.signal, launch.server.stop_signal, signal.SIG_DFL)


def _inherited_descriptors() -> list[int]:
    """Those that the user's shell opened for the command, as with 3<file."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def _children(root: int, is_old: bool = True) -> dict[int, list[int]]:
    """Of `root` and of younger processes. Their numbers are higher, unless those have wrapped,
    which can go unnoticed only once the root `is_old`."""
    newest = int(Path("/proc/loadavg").read_text().split()[-1])
    children = defaultdict(list)
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if pid > root or newest < root or is_old:
            with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", 0) as file:
                children[int(file.read(512).rpartition(b")")[2].split()[1])].append(pid)
    return children


def processes_holding(pipe: int) -> list[int]:
    """The descendants of this process that have the pipe as their standard input."""
    children, found = _children(0), []
    family = list(children[os.getpid()])
    for pid in family:
        family += children[pid]
        with suppress(OSError):
            if os.stat(f"/proc/{pid}/fd/0").st_ino == os.fstat(pipe).st_ino:
                found.append(pid)
    return found
