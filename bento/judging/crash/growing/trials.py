"""Running a new script once, to learn what it reaches and which of its lines write."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from time import monotonic
from typing import NamedTuple

import numpy as np

from bento.judging.crash.recording.capture import captured
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.session import fastest_folder
from bento.judging.crash.workload import Workload
from bento.judging.findings.libraries import is_library_file
from bento.running.launch import Launch, View
from bento.support.errors import BentoError

# The user's own frames of a store, a flush, a fence or a file call: each a file and an address.
CodePath = tuple[tuple[str, int], ...]
# Deeper frames mostly tell the levels of a recursion apart.
_FRAMES = 3
# Only short runs are asked which line made a write.
_MOST_PACED_LINES = 200
_ROOM = 8 << 30


class Trial(NamedTuple):
    lines: Sequence[bytes]
    paths: frozenset[CodePath]
    writes: list[int]  # how many changes each line made
    seconds: float


def paths_by_site(recording: Recording) -> dict[int, CodePath]:
    """What a library does below one call counts once, since its bugs are not the user's."""
    trace = recording.trace
    is_own = [not is_library_file(module.path) for module in trace.modules]
    paths = {}
    stores = np.union1d(recording.writes.site, recording.barriers.site).tolist()
    for index in {*stores, *recording.file_sites}:
        site = trace.sites[index]
        frames = [(site.module, site.address), *site.callers]
        own = [frame for frame in frames if is_own[frame[0]]] or frames
        distinct = dict.fromkeys((trace.modules[module].path, at) for module, at in own)
        paths[index] = tuple(distinct)[:_FRAMES]
    return paths


@dataclass(frozen=True)
class _Limited(Workload):
    """A made-up script may send the program into an endless loop."""

    seconds: float | None = None

    @contextmanager
    def launch(self, view: View) -> Iterator[Launch]:
        with super().launch(view) as launch:
            yield replace(launch, timeout=self.seconds)


def run_once(workload: Workload, lines: Sequence[bytes], seconds: float | None = None) -> Trial:
    """Raises BentoError if the program fails, overruns, or does not read every line."""
    assert workload.script is not None
    start, script = monotonic(), workload.script.with_lines(lines)
    parent = fastest_folder(_ROOM)  # where a sync costs nothing
    trial = replace(workload, script=script, is_paced=len(lines) <= _MOST_PACED_LINES)
    with captured(_Limited(**vars(trial), seconds=seconds), parent) as recording:
        handovers = recording.exchange.handover_steps
        if len(handovers) < len(lines):
            raise BentoError(f"the program stopped reading after line {len(handovers):,}")
        changes = map(recording.changes_before, [*handovers, recording.steps][: len(lines) + 1])
        writes = [after - before for before, after in pairwise(changes)]
        paths = frozenset(paths_by_site(recording).values())
        return Trial(lines, paths, writes, monotonic() - start)
