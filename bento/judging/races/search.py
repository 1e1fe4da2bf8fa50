"""The search: one run finds the pairs, and each later one holds many writers at once."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from time import monotonic
from typing import Any

import numpy as np

from bento.judging.crash import (
    Oracle,
    Recording,
    Timeline,
    default_folder,
    explain,
    new_folder,
)
from bento.judging.crash.result import TIME_LIMIT
from bento.judging.findings.suppression import Suppression, is_suppressed
from bento.judging.model.bulk import Column
from bento.judging.races.accesses import Accesses
from bento.judging.races.confirming import Confirmer
from bento.judging.races.describing import Describer, Pair
from bento.judging.races.hosts import Hosts
from bento.judging.races.messages import Messages
from bento.judging.races.pairs import Pairs
from bento.judging.races.result import Memory, Race, RacesResult
from bento.judging.races.runs import HeldRunError, Runs
from bento.judging.races.schedule import ROUND, Schedule, executions, held_writes, holdable_writes
from bento.judging.races.sources import NO_LINE, RunSources, Sources
from bento.judging.races.unpersisted import UnpersistedRead, UnpersistedReads
from bento.running.tracers.holds import Holds, PathKey
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.progress import Progress

DEFAULT_RUNS = 24
DEFAULT_SECONDS = 360

_FEW_PATHS = 16
_MOST_HANGS, _MOST_FAILURES_IN_A_ROW = 2, 4
_CHECKS_A_RUN, _MOST_CHECKS = 3, 24  # of one pair's races
_LOCKED_NOTE = "locked instructions are taken as coherent"
_OTHER_FAULT = "the checker also rejects an image that has lost nothing: run bento crashtest"


@dataclass(frozen=True)
class Settings:
    memory: Memory = "coherent"
    seed: int = 0
    budget: int | None = None
    deadline: float | None = None  # a time of `monotonic`
    keep: StrPath | None = None
    suppress: Sequence[Suppression] = ()


class Search:
    def __init__(self, runs: Runs, settings: Settings) -> None:
        self._runs, self._settings = runs, settings
        self._has_checker = runs.workload.checker is not None
        self._is_coherent = settings.memory == "coherent"
        self._party = "thread" if self._is_coherent else "process"
        self._sources = Sources()
        self._schedule: Schedule | None = None
        self._pairs: dict[Pair, set[PathKey]] = defaultdict(set)  # with the stores' paths
        self._sharing: set[PathKey] = set()  # of the stores to lines that several hosts write
        self._races: dict[tuple[str, Pair], Race] = {}
        self._checks: Counter[Pair] = Counter()
        self._held_runs = self._loads = self._most_parties = 0
        self.failures: list[HeldRunError] = []
        self._warnings: dict[str, None] = {}
        self._pools: dict[str, None] = {}

    def run(
        self, progress: Progress | None = None, on_files: Callable[[list[str]], None] | None = None
    ) -> RacesResult:
        """`on_files` gets the paths that the command changes, as soon as those are known."""
        started = monotonic()
        self._first_run(on_files)
        stopped = self._hold_runs(monotonic() - started, progress)
        if self._most_parties < 2 and not self.failures:
            raise BentoError(f"only one {self._party} used PM, so nothing can race")
        return self.result(stopped)

    @property
    def has_begun(self) -> bool:
        return self._schedule is not None

    def result(self, stopped: str | None) -> RacesResult:
        races = sorted(self._races.values(), key=_rank)
        confirmed = {pair for _, pair in self._races}
        return RacesResult(
            command=list(self._runs.workload.command),
            memory=self._settings.memory,
            seed=self._settings.seed,
            pools=list(self._pools),
            runs=self._held_runs,
            loads=self._loads,
            pairs=len(self._pairs),
            pairs_tried=self._tried(),
            races=[race for race in races if not self._is_suppressed(race)],
            suppressed=[race for race in races if self._is_suppressed(race)],
            unconfirmed=len(self._checks.keys() - confirmed) if self._has_checker else None,
            warnings=[*self._sources.warnings, *self._warnings],
            notes=[] if self._is_coherent else [_LOCKED_NOTE],
            stopped=stopped,
        )

    def _first_run(self, on_files: Callable[[list[str]], None] | None) -> None:
        with self._runs.record(with_oracle=self._has_checker) as (recording, oracle):
            if on_files:
                on_files([*(pool.path for pool in recording.pools.all), *recording.file_paths])
            self._require_company(recording)
            self._analyse(recording, oracle)

    def _held_run(self) -> None:
        gc.collect()  # the last recording is large, and refers to itself
        with self._runs.record(self._next_holds(), with_oracle=self._has_checker) as run:
            self._analyse(*run)

    def _require_company(self, recording: Recording) -> None:
        name, threads = self._runs.workload.command[0], recording.trace.threads
        if not recording.writes:
            raise BentoError(f"{name} changed no PM, so nothing can race: a pool is a shared file")
        if len(threads) == 1:
            raise BentoError(f"{name} ran one thread in one process, so nothing can race")
        if not self._is_coherent and len({thread.pid for thread in threads}) == 1:
            raise BentoError(f"{name} ran one process, which is one host, so nothing can be stale")

    def _hold_runs(self, seconds: float, progress: Progress | None) -> str | None:
        """Until runs show nothing new. Returns why it stopped sooner, if it did."""
        budget, deadline = self._settings.budget or DEFAULT_RUNS, self._settings.deadline
        quiet_runs = failures_in_a_row = 0
        while self._held_runs < budget and quiet_runs < self._patience():
            started, before = monotonic(), self._findings()
            if deadline and started + seconds > deadline:
                return TIME_LIMIT
            if progress:
                progress(self._held_runs, budget)
            self._held_runs += 1
            try:
                self._held_run()
            except HeldRunError as error:
                self.failures.append(error)
                self._warnings[str(error)] = None
                failures_in_a_row += 1
                hangs = sum(each.has_hung for each in self.failures)
                if hangs == _MOST_HANGS or failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
                    return "failed-runs"
            else:
                quiet_runs = quiet_runs + 1 if self._findings() == before else 0
                failures_in_a_row, seconds = 0, monotonic() - started
        return None

    def _patience(self) -> int:
        wanted = len(self._wanted())
        usual = ROUND * (1 if wanted <= _FEW_PATHS else 2)
        # With no pair left, only a reader that no run has met yet could show more.
        if not wanted and (self._races or not self._is_coherent):
            usual = 1
        return max(usual, (self._settings.budget or 0) // 2)

    def _findings(self) -> tuple[int, ...]:
        return len(self._races), len(self._checks), self._tried()

    def _wanted(self) -> set[PathKey]:
        """The paths whose holds may still show something."""
        if not self._is_coherent:
            return self._sharing
        return {key for pair, keys in self._pairs.items() if self._is_open(pair) for key in keys}

    def _is_open(self, pair: Pair) -> bool:
        return ("unpersisted-read", pair) not in self._races and self._checks[pair] < _MOST_CHECKS

    def _next_holds(self) -> Holds:
        assert self._schedule is not None
        holds, deadline = self._schedule.next_holds(self._wanted()), self._settings.deadline
        spare = deadline - monotonic() - self._runs.seconds if deadline else holds.seconds
        return replace(holds, seconds=min(holds.seconds, max(spare, 1)))

    def _tried(self) -> int:
        """A pair has been tried once its store has been held, or if that needs no hold."""
        if (schedule := self._schedule) is None or not self._is_coherent:
            return len(self._pairs)
        return sum(
            any(schedule.held[key] for key in keys)
            or not any(schedule.counts[key] for key in keys)
            or pair in self._checks
            or not self._is_open(pair)
            for pair, keys in self._pairs.items()
        )

    def _analyse(self, recording: Recording, oracle: Oracle | None) -> None:
        accesses, timeline = Accesses(recording), Timeline(recording)
        self._loads += accesses.load_count
        self._pools |= {pool.path: None for pool in recording.pools.all}
        self._warnings |= {gap.message: None for gap in recording.trace.gaps}
        if self._is_coherent:
            sources = self._sources.of(accesses)
            reads = UnpersistedReads(accesses, sources, timeline)
            self._scan(accesses, sources, timeline, np.arange(len(accesses.hosts)), reads)
            describer = Describer(accesses, sources, self._held_runs)
            self._add_reads(describer, timeline, oracle, reads.finish())
            return
        messages = Messages(recording)
        sources = self._sources.of(accesses, (each.sent.site for each in messages.handovers))
        hosts = Hosts(accesses, sources, messages)
        self._scan(accesses, sources, timeline, accesses.hosts, hosts)
        self._sharing |= {sources.keys[site] for site in executions(accesses, hosts.sharing_writes)}
        describer = Describer(accesses, sources, self._held_runs)
        for read in hosts.finish():
            lines = describer.pair(read.write, read.site)
            pair = (min(lines), max(lines)) if read.kind == "shared-line" else lines
            self._races.setdefault((read.kind, pair), describer.stale_read(read))

    def _scan(
        self,
        accesses: Accesses,
        sources: RunSources,
        timeline: Timeline,
        parties: Column,
        finder: UnpersistedReads | Hosts,
    ) -> None:
        """One pass over the loads serves the finder, and the plans for later runs."""
        recording = accesses.recording
        pairs, durable = Pairs(accesses, sources, parties), timeline.last_unsafe
        for loads in accesses.loads():
            pairs.add(loads)
            finder.add(loads)
        self._most_parties = max(self._most_parties, len(set(parties[accesses.threads_in_pm])))
        self._schedule = self._schedule or Schedule(self._settings.seed, accesses)
        counts = executions(accesses, holdable_writes(accesses, durable))
        own = {sources.keys[s]: counts[s] for s in np.unique(recording.writes.site).tolist()}
        # A hold in a library's own work would only let the readers use up theirs.
        spared = (site for site in accesses.store_sites if sources.store_lines[site] == NO_LINE)
        self._schedule.note(
            own | {sources.keys[site]: 0 for site in spared},
            {sources.keys[site] for site in executions(accesses, held_writes(accesses, durable))},
        )
        for site, line in pairs.found:
            self._pairs[sources.store_lines.item(site), line].add(sources.keys[site])

    def _add_reads(
        self,
        describer: Describer,
        timeline: Timeline,
        oracle: Oracle | None,
        reads: Iterable[UnpersistedRead],
    ) -> None:
        recording, confirmer = timeline.recording, Confirmer(oracle, timeline) if oracle else None
        by_pair: dict[Pair, dict[Any, list[UnpersistedRead]]] = defaultdict(dict)
        for read in reads:
            paths = by_pair[describer.pair(read.write, read.load_site)]
            paths.setdefault((recording.writes[read.write].site, read.load_site), []).append(read)
        for pair, paths in by_pair.items():
            # The call paths take turns.
            turns = [*filter(None, chain.from_iterable(zip_longest(*paths.values())))]
            first = self._checks[pair] % len(turns)
            for read in (turns[first:] + turns[:first])[:_CHECKS_A_RUN]:
                if self._is_open(pair) and not (self._checks[pair] and self._is_overdue()):
                    race = describer.unpersisted_read(read, timeline)
                    self._add_read(pair, read, race, confirmer)
        if confirmer and confirmer.has_other_fault:
            self._warnings[_OTHER_FAULT] = None

    def _add_read(
        self, pair: Pair, read: UnpersistedRead, race: Race, confirmer: Confirmer | None
    ) -> None:
        if confirmer and not self._is_suppressed(race):
            self._checks[pair] += 1
            if not (cause := confirmer.cause(read, race.persisted_at is not None)):
                return
            folder = new_folder(self._settings.keep or default_folder())
            race = replace(race, failure=explain(confirmer.oracle, cause, folder))
        self._races[race.kind, pair] = race

    def _is_overdue(self) -> bool:
        return self._settings.deadline is not None and monotonic() > self._settings.deadline

    def _is_suppressed(self, race: Race) -> bool:
        places = race.store, race.load
        return any(is_suppressed(self._settings.suppress, race.kind, p.owner) for p in places)


def _rank(race: Race) -> tuple[Any, ...]:
    """A value that the writer does persist was surely meant to be durable, so those come first."""
    places = ((each.own_frame.file, each.own_frame.line) for each in (race.store, race.load))
    return race.persisted_at is None, *places, race.kind
