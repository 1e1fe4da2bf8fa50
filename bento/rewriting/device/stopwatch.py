"""Driving the native program that times instruction sequences (analysis/device)."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Literal

from bento.support.errors import BentoError
from bento.support.files import shipped

LINE = 64

Region = Literal["dram", "pool"]
# `hot` cycles through 16 KiB; `sequential` and `random` cover the whole region.
Pattern = Literal["same", "hot", "sequential", "random"]


@dataclass(frozen=True)
class Task:
    """Threads that each apply a kernel of analysis/device/kernels.c to block after block."""

    kernel: str
    region: Region = "pool"
    pattern: Pattern = "random"
    block_bytes: int = LINE
    threads: int = 1


class Stopwatch:
    def __init__(self, process: "subprocess.Popen[str]", milliseconds: float) -> None:
        self._process = process
        self._milliseconds = milliseconds

    def supports(self, kernel: str) -> bool:
        return self._ask(0, Task(kernel)) != "unsupported"

    def rate(self, task: Task, *beside: Task) -> float:
        """The blocks a second of `task`, while the others run too."""
        answer = self._ask(self._milliseconds, task, *beside)
        if answer == "unsupported":
            raise BentoError(f"this CPU lacks an instruction of {task.kernel}")
        return float(answer)

    def nanoseconds(self, task: Task) -> float:
        return 1e9 / self.rate(task)

    def _ask(self, milliseconds: float, *tasks: Task) -> str:
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        with suppress(BrokenPipeError):
            words = (word for task in tasks for word in astuple(task))
            print(milliseconds, *words, file=process.stdin, flush=True)
        if answer := process.stdout.readline().strip():
            return answer
        cause = process.stderr.read().strip().partition(": ")[2]
        raise BentoError(f"cannot measure: {cause or f'status {process.wait()}'}")


@contextmanager
def stopwatch(region_bytes: int, folder: Path | None, milliseconds: float) -> Iterator[Stopwatch]:
    """The pool is a nameless file in `folder`, or else DRAM. A run lasts `milliseconds`."""
    program = shipped("analysis/device/bento-stopwatch")
    command = [str(word) for word in (program, region_bytes, folder) if word is not None]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace"
    ) as process:
        try:
            yield Stopwatch(process, milliseconds)
        finally:
            process.kill()
            assert process.stdin
            # An unsent request must not hide the error of a program that gave up.
            with suppress(BrokenPipeError):
                process.stdin.close()
