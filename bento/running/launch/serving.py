"""Running a command to its end. A server is waited for, given its client, and then stopped."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bento.running.events import Outcome
from bento.running.launch.description import Launch
from bento.running.launch.process import Ending, Process, Tracer
from bento.running.syscalls import syscalls
from bento.support.errors import BentoError

_READY_SECONDS = 60
# A server that has no socket by then, but waits for input, is reached in some other way.
_LISTENING_SECONDS = 5
_INPUT_CALLS = {"read", "readv", "open", "openat", "pause", "rt_sigsuspend", "rt_sigtimedwait"}
_INPUT_CALLS |= {
    "recvfrom",
    "recvmsg",
    "recvmmsg",
    "msgrcv",
    "semop",
    "semtimedop",
    "mq_timedreceive",
}
_SLEEPING_CALLS = {"nanosleep", "clock_nanosleep", "restart_syscall"}
_TCP_LISTEN, _ACCEPTS_CONNECTIONS = "0A", 0x10000


class ServingError(BentoError):
    def __init__(self, message: str, role: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.role = role  # "client" or "server"
        self.timed_out = timed_out


class Serving:
    """A server and its client, with the methods of a `Process`."""

    def __init__(self, launch: Launch, tracer: Tracer | None) -> None:
        self._launch = launch
        log = sys.stderr.fileno() if launch.stderr is None else launch.stderr
        self._server = Process(replace(launch, stdin=subprocess.DEVNULL, stdout=log), tracer)
        self._client: Process | None = None
        self._started = time.monotonic()
        self._is_cancelled = False

    def pids(self) -> list[int]:
        """Those that have the launch's standard input: the client's."""
        return self._client.pids() if self._client else []

    def kill(self) -> None:
        self._is_cancelled = True
        for process in filter(None, (self._client, self._server)):
            process.kill()

    def wait(self) -> Ending:
        """The time is the client's."""
        assert self._launch.server is not None
        failure = None
        try:
            self._wait_until_ready()
            seconds = self._run_client()
        except ServingError as error:
            failure = error
        finally:
            has_died = self._server.has_ended(0.02 if failure else 0)
            self._server.stop(self._launch.server.stop_signal)
        ending = self._server.ending()
        if failure and has_died:
            when = "before it was ready" if self._client is None else "while the client ran"
            raise ServingError(f"the server ended {when}", "server")
        if failure:
            raise failure
        return Ending(ending.status if has_died else 0, seconds)

    def _shell(self, command: str, **changes: object) -> Launch:
        shared = (self._launch.env, self._launch.cwd, self._launch.view)
        launch = Launch(["/bin/sh", "-c", command], env=shared[0], cwd=shared[1], view=shared[2])
        return replace(launch, grace=self._launch.grace, **changes)  # type: ignore[arg-type]

    def _time_left(self, otherwise: float | None) -> float | None:
        limit = self._launch.timeout or otherwise
        return None if limit is None else max(self._started + limit - time.monotonic(), 0)

    def _wait_until_ready(self) -> None:
        assert self._launch.server is not None
        command, pause = self._launch.server.ready, 0.002
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        patience = self._launch.timeout or max(_READY_SECONDS, self._launch.idle_timeout or 0)
        while left := self._time_left(patience):
            if command is None:
                is_late = time.monotonic() - self._started > min(_LISTENING_SECONDS, patience / 2)
                pids = self._server.pids()
                if _listens(pids) or (is_late and _awaits_input(pids)):
                    return
            elif not Process(self._shell(command, timeout=left, **quiet)).wait().status:
                return
            if self._server.has_ended(pause) or self._is_cancelled:
                raise ServingError("the server ended before it was ready", "server")
            pause = min(pause * 1.3, 0.2)
        cause = (
            f"--ready {command!r} never succeeded"
            if command
            else "it listens on no socket; if it needs none, say with --ready when it is ready"
        )
        raise ServingError(
            f"the server was not ready after {patience:g} s: {cause}", "server", timed_out=True
        )

    def _run_client(self) -> float:
        launch = self._launch
        assert launch.server is not None
        streams = {"stdin": launch.stdin, "stdout": launch.stdout, "stderr": launch.stderr}
        self._client = Process(
            self._shell(launch.server.client, timeout=self._time_left(None), **streams)
        )
        if self._is_cancelled:
            self._client.kill()
        ending = self._client.wait()
        if ending.timed_out:
            raise ServingError(
                f"the client had not finished after {launch.timeout:g} s", "client", timed_out=True
            )
        if ending.status:
            raise ServingError(f"the client {Outcome(ending.status)}", "client")
        return ending.seconds


def start(launch: Launch, tracer: Tracer | None = None) -> Process | Serving:
    """The caller must go on to `wait` for it."""
    return Serving(launch, tracer) if launch.server else Process(launch, tracer)


def run(launch: Launch) -> Ending:
    return start(launch).wait()


def _awaits_input(pids: list[int]) -> bool:
    """A FIFO or a UDP port is open, or a thread waits for input while none runs or sleeps."""
    calls, has_channel = set(), False
    for pid in pids:
        with suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                number = (thread / "syscall").read_text().split()[0]
                call = syscalls().get(int(number)) if number.isdigit() else None
                calls.add(call.name if call else "running")
            for entry in Path(f"/proc/{pid}/fd").iterdir():
                has_channel |= entry.is_fifo() and os.readlink(entry).startswith("/")
    is_blocked = bool(calls & _INPUT_CALLS) and not calls & {*_SLEEPING_CALLS, "running"}
    return has_channel or is_blocked or _listens(pids, ("udp", "udp6"))


def _listens(pids: list[int], tables: tuple[str, ...] = ("tcp", "tcp6", "unix")) -> bool:
    sockets = set()
    for pid in pids:
        with suppress(OSError):
            sockets |= {os.readlink(entry) for entry in Path(f"/proc/{pid}/fd").iterdir()}
    listening = []
    for table in tables if any(s.startswith("socket:") for s in sockets) else ():
        with suppress(OSError):
            rows = [
                line.split()
                for line in Path("/proc/net", table).read_text(errors="replace").splitlines()[1:]
            ]
            if table == "unix":
                listening += [
                    row[6]
                    for row in rows
                    if len(row) > 6 and int(row[3], 16) & _ACCEPTS_CONNECTIONS
                ]
            else:
                listening += [row[9] for row in rows if row[3] == _TCP_LISTEN or "udp" in table]
    return any(f"socket:[{inode}]" in sockets for inode in listening)
