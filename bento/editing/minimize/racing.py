"""The races that an edit would add. A crash test sees one schedule, and so would miss them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from bento.binary.flow import Program
from bento.editing.minimize.library_calls import library_calls
from bento.editing.minimize.search import Choices, edits_of
from bento.judging.crash import Recording, Timeline, Workload
from bento.judging.races.accesses import Accesses
from bento.judging.races.describing import Describer, Pair
from bento.judging.races.result import Race
from bento.judging.races.runs import HeldRunError, Runs
from bento.judging.races.schedule import ROUND, Schedule
from bento.judging.races.sources import Sources
from bento.judging.races.unpersisted import UnpersistedReads


class RaceGuard:
    """Keeps a few runs of each workload, in which threads were held before flushes and fences.
    Whichever of those an edit leaves to persist a store, some run has waited there."""

    def __init__(self, program: Program, build: Path, seed: int, cleanup: ExitStack) -> None:
        self.warnings: list[str] = []
        self._program, self._build, self._seed, self._cleanup = program, build, seed, cleanup
        self._sources = Sources()
        self._runs: list[Describer] = []
        self._unedited: set[Pair] = set()

    def add(self, workload: Workload) -> None:
        runs = Runs(workload)
        first = self._keep(self._cleanup.enter_context(runs.record())[0], 0)
        if len(first.accesses.threads_in_pm) < 2:
            self._runs.pop()
            return
        schedule, keys = Schedule(self._seed, first.accesses), first.sources.keys
        sites = Counter(first.accesses.recording.barriers.site.tolist())
        schedule.note({keys[site]: count for site, count in sites.items()})
        for number in range(1, ROUND + 1):
            try:
                held = runs.record(schedule.next_holds(schedule.counts))
                self._keep(self._cleanup.enter_context(held)[0], number)
            except HeldRunError as error:
                self.warnings.append(f"{error}; fewer schedules were searched for races")
                break
        self._unedited = {pair for pair, _ in self._races({})}

    def added_race(self, choices: Choices) -> Race | None:
        return next((race for p, race in self._races(choices) if p not in self._unedited), None)

    def _keep(self, recording: Recording, number: int) -> Describer:
        accesses = Accesses(recording)
        self._runs.append(Describer(accesses, self._sources.of(accesses), number))
        return self._runs[-1]

    def _races(self, choices: Choices) -> Iterator[tuple[Pair, Race]]:
        for run in self._runs:
            recording = run.accesses.recording
            module = recording.module_of(self._build)
            _, calls = library_calls(self._program, recording, module)
            timeline = Timeline(recording, edits=edits_of(choices, module, calls))
            reads = UnpersistedReads(run.accesses, run.sources, timeline)
            for loads in run.accesses.loads():
                reads.add(loads)
            for read in reads.finish():
                yield run.pair(read.write, read.load_site), run.unpersisted_read(read, timeline)
