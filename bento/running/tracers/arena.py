"""What the probe and Pin engines share: the collector, and the memory that it reads events from."""

import ctypes
import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bento.running.events import Gap
from bento.running.tracers.channel import Handler, Request, words
from bento.running.tracers.run import Launch
from bento.running.tracers.session import Session
from bento.running.tracers.syscalls import Number
from bento.support.errors import BentoError
from bento.support.files import shipped

# At least sizeof(struct arena). Only the pages that are touched take memory.
_ARENA_BYTES = (2 << 30) + (16 << 20)
_SHM_NORESERVE, _IPC_RMID = 0o10000, 0
_USER_CHANGES = (Number.SETUID, Number.SETREUID, Number.SETRESUID)


@contextmanager
def _shared_memory() -> Iterator[int]:
    """System V memory needs no path or descriptor in the program, and goes with its last user."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.shmat.restype = ctypes.c_long
    arena = libc.shmget(0, ctypes.c_size_t(_ARENA_BYTES), _SHM_NORESERVE | 0o600)
    address = libc.shmat(arena, None, 0) if arena >= 0 else -1
    cause = os.strerror(ctypes.get_errno()).lower()
    libc.shmctl(arena, _IPC_RMID, None)
    if address == -1:
        raise BentoError(f"cannot reserve 2 GiB of shared memory ({cause}): use --engine ptrace")
    try:
        yield arena
    finally:
        libc.shmdt(ctypes.c_void_p(address))


def parse_call(body: bytes) -> tuple[int, int, str]:
    """The process, the system call's number, and the path that it names."""
    pid, number = words(body[:16])
    return pid, number, os.fsdecode(body[16:].partition(b"\0")[0])


class ArenaSession(Session):
    @abstractmethod
    def prepare(self, folder: Path, arena: int) -> Launch:
        """Make in `folder` whatever the command needs to write to the arena."""

    def trace(self) -> None:
        collector = shipped("analysis/bento-collector")
        with TemporaryDirectory(prefix="bento-") as folder, _shared_memory() as arena:
            # A search path for libraries has no way to quote its separators.
            if os.statvfs(folder).f_flag & os.ST_NOEXEC or {*folder} & {*":;"}:
                parent = os.path.dirname(folder)
                raise BentoError(f"programs cannot run from {parent}: set TMPDIR to another folder")
            self.launch = self.prepare(Path(folder).resolve(), arena)
            self.supervise(collector, [arena])

    def handlers(self) -> dict[Request, Handler]:
        return {
            **super().handlers(),
            Request.BEFORE_SYSCALL: lambda body: self.notice_syscall(*parse_call(body)),
        }

    def notice_syscall(self, pid: int, number: int, path: str) -> None:
        if number in _USER_CHANGES:
            message = "the program changed its user, so later flushes may be missing"
            self.add_gap(Gap("user", f"{message}; --engine ptrace sees them"))
        # A search along PATH tries files that do not exist.
        is_real = os.access(os.path.join(f"/proc/{pid}/cwd", path), os.X_OK)
        if number == Number.EXECVEAT or (number == Number.EXECVE and is_real):
            message = f"the exec of {self.original_of(path) or 'a program'} was not followed"
            self.add_gap(Gap("exec", f"{message}; --engine ptrace follows it"))
