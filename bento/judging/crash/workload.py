"""What is crash-tested: a command, its input, and who judges its images."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from bento.judging.crash.script import Script
from bento.judging.model import Reading
from bento.running.launch import Launch, Server, View, swapped
from bento.running.tracers.holds import Holds
from bento.support.errors import BentoError
from bento.support.files import StrPath

CheckerCommand = str | Sequence[StrPath]
FileSystem = Literal["linux", "posix"]
Promise = Literal["durable", "prefix"]
DEFAULT_TIMEOUT = 10.0


@dataclass(frozen=True)
class Sampling:
    budget: int
    seed: int
    reading: Reading
    jobs: int | None

    def __post_init__(self) -> None:
        if self.budget < 1 or (self.jobs is not None and self.jobs < 1):
            raise BentoError("the budget and the number of jobs must be at least 1")
        if self.reading not in get_args(Reading):
            raise BentoError(f"unknown reading {self.reading!r}: use px86 or per-word")


@dataclass(frozen=True)
class RaceRun:
    """Says that a run is searched for races: its loads are recorded, and it needs no judge."""

    holds: Holds | None = None
    limit: float | None = None  # seconds
    stderr: int | None = None
    copied: Sequence[str] = ()  # pools that are in the view from the start


@dataclass(frozen=True)
class Workload:
    command: Sequence[str]
    checker: CheckerCommand | None
    script: Script | None = None
    pm: Sequence[str] = ()
    timeout: float = DEFAULT_TIMEOUT
    env: Mapping[str, str] = field(default_factory=dict)  # added to this process's
    server: Server | None = None
    builds: Mapping[Path, Path] = field(default_factory=dict)  # to run in place of their originals
    stdin: int | None = None
    start_from: StrPath | None = None
    lose_unsynced: bool = True
    persistent_caches: bool = False
    file_system: FileSystem = "linux"
    promise: Promise = "durable"
    observer: str | None = None  # a shell command
    races: RaceRun | None = None

    @property
    def has_judge(self) -> bool:
        return not (self.checker is None and self.script is None and self.observer is None)

    is_paced: bool = True  # a line waits until the program has blocked, which takes time to see

    def __post_init__(self) -> None:
        if not (self.has_judge or self.races):
            raise BentoError(
                "nothing would judge the images: give --script, --checker or --observe"
            )
        if self.observer is not None and not self.observer.strip():
            raise BentoError("--observe needs a command")
        if self.file_system not in get_args(FileSystem):
            raise BentoError(f"unknown file system {self.file_system!r}: use linux or posix")
        if self.promise not in get_args(Promise):
            raise BentoError(f"unknown promise {self.promise!r}: use durable or prefix")
        if self.promise == "prefix" and self.script is None and self.observer is None:
            raise BentoError("--promise prefix needs --script or --observe: a checker has its own")
        if "all" in self.pm:
            raise BentoError("crash testing needs a pool file, so it cannot use --pm all")
        if not self.timeout > 0:
            raise BentoError("the time-out must be above zero")
        if (image := self.start_from) is None:
            return
        if len(self.pm) != 1 or (set(self.pm[0]) & set("*?[") and not os.path.exists(self.pm[0])):
            raise BentoError("--from needs one --pm, with the pool's exact path")
        if not os.path.isfile(image):
            raise BentoError(f"cannot start from {image}: it is not a file")

    def prepare(self, view: View) -> None:
        if self.start_from is not None:
            view.place(os.path.realpath(self.pm[0]), self.start_from)
        for path in self.races.copied if self.races else ():
            view.place(path, path)

    @contextmanager
    def launch(self, view: View) -> Iterator[Launch]:
        launch = Launch(
            self.command,
            env={**os.environ, **self.env},
            stdin=self.stdin,
            server=self.server,
            view=view,
        )
        with swapped(launch, self.builds) as ready:
            yield ready
