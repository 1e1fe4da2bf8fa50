"""Recording a run of some builds, each time in a fresh private view."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from bento.judging.findings.tally import Tally
from bento.judging.verification.addresses import AddressSpace, Name
from bento.judging.verification.clearing import cleared_pages
from bento.judging.verification.history import History
from bento.running.events import Trace
from bento.running.launch import View, swapped
from bento.running.tracers import Run, record


@dataclass
class RecordedRun:
    trace: Trace
    subjects: list[str]
    streams: dict[str, Path]
    pools: dict[int, Path] = field(default_factory=dict)
    """Each PM file as the run left it, by mapping."""
    files: dict[str, Path] = field(default_factory=dict)
    """The ordinary files that it wrote, by their usual paths."""
    replays: dict[bool, list[History]] = field(default_factory=dict)
    """Its threads' histories, once they are made, by whether every lock counts as a fence."""

    @property
    def outputs(self) -> dict[str, Path]:
        return {**self.streams, **self.files}

    @cached_property
    def cleared(self) -> dict[Name, int]:
        return cleared_pages(self.trace, self.space)

    @cached_property
    def space(self) -> AddressSpace:
        return AddressSpace(self.trace, self.subjects)

    @cached_property
    def tally(self) -> Tally:
        return Tally(self.trace)

    def file_of(self, site: int) -> str:
        return self._files[self.trace.sites[site].module]

    @cached_property
    def _files(self) -> list[str]:
        return [module.path and os.path.realpath(module.path) for module in self.trace.modules]


def observe(
    run: Run, builds: Mapping[Path, Path], stdin: Path, calls: Sequence[int], cleanup: ExitStack
) -> RecordedRun:
    """`calls` are functions of the first build that are compared only at entry and return."""
    view = cleanup.enter_context(View())
    subjects = [os.path.realpath(build) for build in builds.values()]
    streams = {stream: view.folder / stream for stream in ("output", "error")}
    with (
        stdin.open("rb") as source,
        streams["output"].open("wb") as stdout,
        streams["error"].open("wb") as stderr,
        swapped(
            replace(run, view=view, stdin=source, stdout=stdout, stderr=stderr), builds
        ) as ready,
    ):
        ready = replace(ready, calls=[(subjects[0], address) for address in calls])
        seen = RecordedRun(record(ready, view.folder / "trace"), subjects, streams)
    for mapping in seen.space.pools:
        if (path := view.current(seen.trace.mappings[mapping].path)) and path.is_file():
            seen.pools[mapping] = path
    seen.files = {
        usual: file for usual, file in view.written().items() if file not in seen.pools.values()
    }
    return seen
