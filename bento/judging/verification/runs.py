"""Running a build under the observer, from the user's files and without changing them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from bento.binary.elf import Image, abi
from bento.judging.findings.tally import Tally
from bento.judging.verification.addresses import AddressSpace
from bento.running.events import Detail, Trace
from bento.running.tracers import Run, record
from bento.support.errors import BentoError
from bento.support.keeper import files_kept
from bento.support.sparse import copy_file

_DF_1_PIE = 0x08000000
_DT_FLAGS_1 = 0x6FFFFFFB
_DT_SONAME = 14


@dataclass
class Observation:
    trace: Trace
    subject: str
    streams: dict[str, Path]
    pools: dict[int, Path] = field(default_factory=dict)
    """A copy of each PM file as the run left it, by mapping."""

    @cached_property
    def space(self) -> AddressSpace:
        return AddressSpace(self.trace, self.subject)

    @cached_property
    def tally(self) -> Tally:
        return Tally(self.trace)

    def file_of(self, site: int) -> str:
        return self._files[self.trace.sites[site].module]

    @cached_property
    def _files(self) -> list[str]:
        return [module.path and os.path.realpath(module.path) for module in self.trace.modules]


@dataclass(frozen=True)
class Workload:
    """All that the runs share. Each finds its build at the same path, through a link."""

    original: Image
    arguments: Sequence[str]
    pm: tuple[str, ...]
    stdin: Path
    timeout: float | None
    folder: Path

    def __post_init__(self) -> None:
        if is_library(self.original) and not self.arguments:
            raise BentoError(f"{self.original.path} is a library: give the whole command after --")
        if is_library(self.original) and set(str(self.folder)) & set(" :"):
            raise BentoError("LD_PRELOAD cannot hold a space or a colon: choose another TMPDIR")

    def observe(self, build: Path, name: str, calls: Sequence[int]) -> Observation:
        """`calls` are the entries of the functions that are compared only at entry and return."""
        subject = os.path.realpath(build)
        link = self.folder / "subject" / self._file_name()
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(subject)
        streams = {stream: self.folder / f"{name}.{stream}" for stream in ("output", "error")}
        library = is_library(self.original)
        with (
            files_kept() as keeper,
            self.stdin.open("rb") as stdin,
            streams["output"].open("wb") as stdout,
            streams["error"].open("wb") as stderr,
        ):
            run = Run(
                self.arguments if library else [str(self.original.path), *self.arguments],
                engine="ptrace",
                pm=self.pm,
                detail=Detail.ORDER,
                aslr=False,
                executable=None if library else link,
                env=_preloading(link) if library else None,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                timeout=self.timeout,
                before_change=keeper.before_change,
                calls=[(subject, address) for address in calls],
            )
            seen = Observation(record(run, self.folder / f"{name}.trace"), subject, streams)
            for mapping in seen.space.pools:
                if os.path.isfile(path := seen.trace.mappings[mapping].path):
                    seen.pools[mapping] = self.folder / f"{name}.pool{mapping}"
                    copy_file(path, seen.pools[mapping])
        return seen

    def _file_name(self) -> str:
        sonames = self.original.dynamic_strings(_DT_SONAME)
        return os.path.basename(sonames[0] if sonames else "") or self.original.path.name


def is_library(image: Image) -> bool:
    if image.header.type != abi.ET_DYN or image.dynamic_value(_DT_FLAGS_1) & _DF_1_PIE:
        return False
    return image.interpreter is None or _DT_SONAME in image.dynamic


def _preloading(link: Path) -> dict[str, str]:
    """The search path serves a library with no soname, and preloading overrides an rpath."""
    environment = dict(os.environ)
    for variable, first in (("LD_LIBRARY_PATH", link.parent), ("LD_PRELOAD", link)):
        environment[variable] = ":".join(filter(None, [str(first), environment.get(variable)]))
    return environment
