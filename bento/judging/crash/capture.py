"""Recording a command with its PM stores, and leaving its pools as they were."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from bento.judging.crash.checker import Checker
from bento.judging.crash.oracle import Oracle
from bento.judging.crash.pools import Pools
from bento.judging.crash.recording import Recording
from bento.judging.crash.timeline import State
from bento.judging.model import Reading
from bento.running.events import Detail, Trace
from bento.running.tracers import Run, record
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.keeper import files_kept
from bento.support.sparse import copy_file

_MEMORY_FOLDER = "/dev/shm"
_SPARE_BYTES = 1 << 28


@dataclass(frozen=True)
class Settings:
    pm: Sequence[str]
    budget: int
    seed: int
    reading: Reading
    jobs: int | None

    def __post_init__(self) -> None:
        if "all" in self.pm:
            raise BentoError("crash testing needs a pool file, so it cannot use --pm all")
        if self.budget < 1 or (self.jobs is not None and self.jobs < 1):
            raise BentoError("the budget and the number of jobs must be at least 1")
        if self.reading not in get_args(Reading):
            raise BentoError(f"unknown reading {self.reading!r}: use px86 or per-word")


@dataclass(frozen=True)
class Launch:
    command: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)  # added to this process's
    executable: Path | None = None
    stdin: int | None = None
    start_from: StrPath | None = None


@contextmanager
def recorded(launch: Launch, checker: Checker, settings: Settings) -> Iterator[Oracle]:
    """Run the command once, and yield an oracle for the crash states of that run."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bento-")))
        trace, sizes = _trace(launch, settings.pm, folder)
        jobs = settings.jobs or len(os.sched_getaffinity(0))
        parent = _fastest_folder(sum(sizes.values()) * (jobs + 1))
        images = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bento-", dir=parent)))
        recording = Recording(trace, (folder / "output").read_bytes(), Pools(trace, images, sizes))
        if not recording.writes:
            raise BentoError("the command changed nothing in PM, so there is no crash to test")
        oracle = stack.enter_context(closing(Oracle(recording, checker, images, jobs)))
        if rejection := oracle.rejection(State(recording.steps)):
            said = f": {rejection.message.splitlines()[-1]}" if rejection.message else ""
            raise BentoError(
                f"the checker rejects the clean final image: it {rejection.reason}{said}"
            )
        yield oracle


def caveats(recording: Recording) -> list[str]:
    """What limits the worth of a pass."""
    found = [gap.message for gap in recording.trace.gaps]
    for path, alias in recording.aliases.items():
        found = [message.replace(path, alias) for message in found]
    if recording.has_unwatched_window:
        found.append(
            "a flush or non-temporal store stayed unfenced for too long to follow: if a locked "
            "instruction completed it, that was missed, and a failure may be a false alarm"
        )
    if recording.output and not recording.output_before(recording.writes[-1].step):
        found.append(
            "all output came after the last PM store: if it acknowledges earlier operations, "
            "flush it after each, or the checker cannot hold the program to it"
        )
    return found


def _trace(launch: Launch, pm: Sequence[str], folder: Path) -> tuple[Trace, dict[str, int]]:
    with files_kept() as keeper, (folder / "output").open("wb") as output:
        if launch.start_from is not None:
            pool = _named_pool(pm, launch.start_from)
            keeper.before_change(pool)
            copy_file(launch.start_from, pool)
        run = Run(
            launch.command,
            engine="ptrace",
            pm=tuple(pm),
            detail=Detail.STORES,
            aslr=False,
            executable=launch.executable,
            env={**os.environ, **launch.env},
            stdin=launch.stdin,
            stdout=output,
            before_change=keeper.before_change,
        )
        trace = record(run, folder / "trace")
        paths = [mapping.path for mapping in trace.mappings if mapping.pm]
        sizes = {path: os.path.getsize(path) for path in paths if os.path.isfile(path)}
    if trace.outcome is not None and trace.outcome.status:
        raise BentoError(f"{launch.command[0]} {trace.outcome}, with no crash: it must succeed")
    if missed := next((gap for gap in trace.gaps if gap.kind == "stores"), None):
        raise BentoError(f"the images would not be the pool's: {missed.message}")
    return trace, sizes


def _named_pool(pm: Sequence[str], image: StrPath) -> Path:
    if len(pm) != 1 or (set(pm[0]) & set("*?[") and not os.path.exists(pm[0])):
        raise BentoError("--from needs one --pm, with the pool's exact path")
    if not os.path.isfile(image):
        raise BentoError(f"cannot start from {image}: it is not a file")
    if os.path.exists(pm[0]) and (not os.path.isfile(pm[0]) or os.path.samefile(pm[0], image)):
        raise BentoError(f"--from needs a pool that is a file other than the image: {pm[0]}")
    return Path(os.path.realpath(pm[0]))


def _fastest_folder(needed: int) -> str | None:
    """Memory, where a checker's msync costs nothing, unless TMPDIR is set or there is no room."""
    if os.environ.get("TMPDIR") or not os.access(_MEMORY_FOLDER, os.W_OK):
        return None
    return (
        _MEMORY_FOLDER if shutil.disk_usage(_MEMORY_FOLDER).free > needed + _SPARE_BYTES else None
    )
