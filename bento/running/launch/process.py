"""One started command, with all that it starts."""

import os
import resource
import select
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bento.running.launch.description import PIN_NAMES, Exec, Launch
from bento.support.errors import BentoError
from bento.support.files import shipped

_LONGEST_WAIT = 1e6  # seconds; poll refuses much more
_IDLE_CHECKS = 10
# Of the fields of /proc/PID/stat after the name: its own CPU time, and its ended children's.
_CPU_TIMES = slice(11, 15)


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


class IdleError(BentoError):
    """The command was stopped, since it neither ended nor used the CPU."""


class Process:
    """It runs under analysis/view's supervisor, with or without a view, so it ends with bento."""

    def __init__(
        self, launch: Launch, tracer: Tracer | None = None, requests: int | None = None
    ) -> None:
        """With `requests`, a socket, the command runs once for each message there."""
        self._launch = launch
        self._helpers = 1 + (tracer is not None)
        exec_ = Exec(tracer.command[0], tracer.command, {}) if tracer else launch.resolve()
        inherited = _inherited_descriptors()
        words = [str(shipped("analysis/bento-view"))]
        options = [f"-n{_raise_descriptor_limit()}", *["-t"] * (tracer is not None)]
        options += _options(launch, inherited)
        self._report, report = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        own = {"e": report, "b": os.pidfd_open(os.getpid())}
        passed = {**own, **({} if requests is None else {"l": requests})}
        words += (f"-{letter}{descriptor}" for letter, descriptor in passed.items())
        self._started = time.monotonic()
        try:
            self._child = subprocess.Popen(
                [*words, *options, "--", exec_.program, *exec_.arguments],
                # The supervisor takes the prefix off, so LD_PRELOAD and its like spare it.
                env={f"+{name}": text for name, text in exec_.environment.items()},
                cwd=launch.cwd,
                stdin=launch.stdin,
                stdout=launch.stdout,
                stderr=launch.stderr,
                pass_fds=[*inherited, *passed.values(), *(tracer.descriptors if tracer else ())],
                # A mere group could not read the terminal, but a session escapes `nice`.
                start_new_session=tracer is None and launch.stdin is None and os.isatty(0),
            )
        except OSError as error:
            os.close(self._report)
            raise BentoError(f"cannot run {launch.command[0]}: {error.strerror}") from error
        finally:
            for descriptor in own.values():
                os.close(descriptor)
        self._handle = os.pidfd_open(self._child.pid)
        self._timed_out = False

    def fileno(self) -> int:
        """Becomes readable when the command has ended."""
        return self._handle

    def has_ended(self, patience: float | None = 0) -> bool:
        ending = select.poll()
        ending.register(self._handle, select.POLLIN)
        return bool(ending.poll(patience and min(patience, _LONGEST_WAIT) * 1000))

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
            is_idle = self._wait_while_busy()
            seconds = time.monotonic() - self._started
        finally:
            self.stop()
        ending = self.ending()
        if is_idle:
            raise IdleError(
                f"{self._launch.command[0]} did not exit, and did nothing for "
                f"{self._launch.idle_timeout:g} s, so bento stopped it: "
                "for a server, give --client; if it only waits that long, raise --timeout"
            )
        return ending._replace(seconds=seconds)

    def _wait_while_busy(self) -> bool:
        """Until it ends or its time is up. True if it has been idle for too long instead."""
        timeout, patience = self._launch.timeout, self._launch.idle_timeout
        deadline = self._started + (float("inf") if timeout is None else timeout)
        pause = patience / _IDLE_CHECKS if patience else _LONGEST_WAIT
        work, idle_checks = None, 0
        while not self.has_ended(max(min(deadline - time.monotonic(), pause), 0)):
            if time.monotonic() >= deadline:
                self._timed_out = True
                break
            before, work = work, {pid: _status_fields(pid)[_CPU_TIMES] for pid in self.pids()}
            idle_checks = idle_checks + 1 if patience and work == before else 0
            if idle_checks == _IDLE_CHECKS:
                return True
        return False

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
        if self._child.returncode is None:
            with suppress(OSError):
                os.kill(self._child.pid, signal.SIGTERM)

    def ending(self) -> Ending:
        """Once it has been stopped."""
        seconds = time.monotonic() - self._started
        status = self._child.wait()
        os.close(self._handle)
        with open(self._report, "rb", buffering=0) as file:
            report = os.fsdecode((file.read() or b"").partition(b"\0")[0])
        kind, _, text = report.partition(" ")
        if kind:
            raise PinNoticedError(text) if kind == "pin" else BentoError(text)
        # A tracer's own status does not tell how the command fared.
        if self._launch.view and (status or self._helpers > 1):
            self._launch.view.require_room()
        return Ending(status, seconds, self._timed_out)


def _options(launch: Launch, inherited: list[int]) -> list[str]:
    words = [f"-a{int(launch.server.stop_signal)}"] if launch.server else []
    if launch.view is None:
        return words
    words += launch.view.supervisor_options()
    # Standard input, too, may be a file that is open for writing.
    words += (f"-d{descriptor}" for descriptor in [*inherited, *[0] * (launch.stdin is None)])
    if pins := launch.pins:
        bits = sum(1 << PIN_NAMES.index(name) for name in pins.names)
        words += [f"-p{bits}", f"-r{pins.real_time}", f"-m{pins.monotonic_time}"]
    return words


@cache
def _raise_descriptor_limit() -> int:
    """bento opens each pool several times. Returns the user's limit, which commands get."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return soft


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
        if (pid > root or newest < root or is_old) and (fields := _status_fields(pid)):
            children[int(fields[1])].append(pid)
    return children


def _status_fields(pid: int) -> list[bytes]:
    """Those of /proc/PID/stat after the name, or none."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", 0) as file:
        return file.read(512).rpartition(b")")[2].split()
    return []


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
