"""The steps of `minimize`: test, record, search, write, and test again."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from bento.binary.elf import load_image, read_record
from bento.binary.flow import Program
from bento.editing.minimize.library_calls import REPLICATES, PmdkCall, library_calls
from bento.editing.minimize.racing import RaceGuard
from bento.editing.minimize.result import MinimizedSite, MinimizeResult
from bento.editing.minimize.search import Candidate, Choices, Decisions, Search, Subject
from bento.editing.minimize.sites import kind_of, mfences_for_flushes, orders_threads, write_edited
from bento.judging.crash import (
    Diagnoser,
    Failure,
    Oracle,
    Sampling,
    State,
    Workload,
    crash_test,
    default_folder,
    explain,
    new_folder,
    recorded,
)
from bento.judging.crash.growing import with_script
from bento.judging.findings.binaries import Binary
from bento.judging.findings.places import Place
from bento.running.events import FENCES, FLUSHES, Kind
from bento.support.assumptions import FENCES_FOR_FLUSHES, SINGLE_THREADED
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.progress import Progress


class CrashTestFailed(Exception):
    """The result says which binary failed, and how."""


@dataclass
class Minimizer:
    result: MinimizeResult
    jobs: Sequence[Workload]
    settings: Sampling
    keep: StrPath | None
    progress: Progress | None
    first_grown: int  # the jobs from here on have scripts that the user has not seen

    def test_afresh(self, build: Path, name: str, seed: int) -> Counter[Kind]:
        """Run and crash-test every workload. Return how often the build flushed and fenced."""
        settings = replace(self.settings, seed=seed)
        executed: Counter[Kind] = Counter()
        self.result.tests = []
        for number, job in enumerate(self.jobs):
            with self._recorded(job, build) as oracle:
                test, _ = crash_test(oracle, settings, self.keep, progress=self.progress)
                run, module = oracle.recording, oracle.recording.module_of(build)
                _, under = library_calls(Program(load_image(build)), run, module)
                called = {each for sites in under.values() for each in sites}
                for (site, kind), count in run.executed().items():
                    executed[kind] += count * (
                        run.instruction(site).module == module or (site, kind) in called
                    )
            self.result.tests.append(test)
            self.result.warnings += [w for w in test.warnings if w not in self.result.warnings]
            if test.failure:
                self._fail(name, self._with_script(test.failure, number))
        return executed

    def minimize(self, start: Path, output: Path, skipped: Mapping[int, str]) -> None:
        """`skipped` gives the sites that `patch` would not touch, by their original address."""
        result, program = self.result, Program(load_image(start))
        with ExitStack() as stack:
            oracles = [stack.enter_context(self._recorded(job, start)) for job in self.jobs]
            workloads, calls = [], dict[int, PmdkCall]()
            executed, before = Counter[int](), Counter[Kind]()
            for oracle in oracles:
                run, module = oracle.recording, oracle.recording.module_of(start)
                found, under = library_calls(program, run, module)
                calls |= found
                workloads.append(Subject(oracle, module, under))
                counts = run.executed()
                for address, sites in _sites_by_address(workloads[-1]).items():
                    flushes, fences = (
                        sum(counts[s] for s in sites if (s[1] in FENCES) == is_fence)
                        for is_fence in (False, True)
                    )
                    executed[address] += (
                        (fences or flushes) if address in under else flushes + fences
                    )
                    before += Counter(
                        {kind: sum(counts[s] for s in sites if s[1] == kind) for _, kind in sites}
                    )
            if not executed:
                raise BentoError(
                    f"no workload executed a flush or fence of {result.binary} itself, "
                    "nor a call to "
                    "PMDK's or to fsync: if a library holds them, minimize that library"
                )
            fixed = self._fixed_sites(program, workloads, executed, skipped)
            for at, call in calls.items():
                if call.replicates and call.kind != Kind.CLFLUSH:
                    fixed.setdefault(at, REPLICATES)
            guard = RaceGuard(program, start, self.settings.seed, stack)
            for job, oracle in zip(self.jobs, oracles, strict=True):
                if oracle.recording.writes and len(oracle.recording.trace.threads) > 1:
                    guard.add(replace(job, builds={result.binary: start}))
            result.warnings += guard.warnings
            decisions = self._search_and_write(
                program, calls, workloads, executed, fixed, output, guard
            )
            result.sites = self._report(program, calls, workloads, executed, fixed, decisions)
        result.executed_flushes_before, result.executed_fences_before = _totals(before)
        after = self.test_afresh(output, "minimized", self.settings.seed + 1)
        result.executed_syncs_before = before[Kind.FILE_SYNC]
        result.executed_syncs_after = after[Kind.FILE_SYNC]
        result.executed_flushes_after, result.executed_fences_after = _totals(after)

    def _fixed_sites(
        self,
        program: Program,
        workloads: list[Subject],
        executed: Counter[int],
        skipped: Mapping[int, str],
    ) -> dict[int, str]:
        """The sites that the oracle is not asked about, with the reasons."""
        record, fixed = read_record(program.image), {}
        # The rules have weakened these already, unless there are none.
        is_assumed = FENCES_FOR_FLUSHES in self.result.assume and record is None
        for_flushes = mfences_for_flushes(program) if is_assumed else set()
        for site in program.sites:
            origin = record.origin_of(site.address) if record else site.address
            if not executed[site.address]:
                fixed[site.address] = "no workload executed it"
            elif origin in skipped:
                fixed[site.address] = f"patch skips it: {skipped[origin]}"
            elif (
                site.address not in for_flushes
                and orders_threads(site)
                and SINGLE_THREADED not in self.result.assume
            ):
                fixed[site.address] = "it orders threads; see --assume single-threaded"
        for subject in workloads:
            run = subject.oracle.recording
            for address, sites in _sites_by_address(subject).items():
                numbers = {site for site, _ in sites}
                if numbers & run.after_streaming and SINGLE_THREADED not in self.result.assume:
                    fixed.setdefault(
                        address, "it orders non-temporal stores; see --assume single-threaded"
                    )
                elif numbers & run.untested_syncs:
                    fixed.setdefault(address, "it also syncs what no image loses")
                elif numbers & run.serving_other_memory:
                    fixed.setdefault(address, "it also serves memory that no image holds")
        return fixed

    def _search_and_write(
        self,
        program: Program,
        calls: dict[int, PmdkCall],
        workloads: list[Subject],
        executed: Counter[int],
        fixed: dict[int, str],
        output: Path,
        guard: RaceGuard,
    ) -> Decisions:
        settings = self.settings
        search = Search(
            workloads, settings.reading, settings.budget, settings.seed, guard.added_race
        )
        basis = {"workloads": len(self.jobs), "budget": settings.budget, "seed": settings.seed}
        while True:
            kinds = _kinds(program, calls).items()
            candidates = [
                Candidate(at, kind, executed[at], not (at in calls and calls[at].replicates))
                for at, kind in kinds
                if at not in fixed
            ]
            decisions = search.run(candidates, self.progress)
            if decisions.inherent:
                index, state, _ = decisions.inherent
                folder = new_folder(self.keep or default_folder())
                self._fail(
                    "patched",
                    self._with_script(self._explain(workloads[index], {}, state, folder), index),
                )
            failed = write_edited(
                program, decisions.edits, output, self.result.assume, basis, calls.values()
            )
            if not failed:
                return decisions
            # Other sites were kept on the grounds that these would change, so decide again.
            fixed.update({at: f"it cannot be edited: {reason}" for at, reason in failed.items()})

    def _report(
        self,
        program: Program,
        calls: dict[int, PmdkCall],
        workloads: list[Subject],
        executed: Counter[int],
        fixed: dict[int, str],
        decisions: Decisions,
    ) -> list[MinimizedSite]:
        kinds = _kinds(program, calls)
        record = program.layout.record
        runs = {address: record and record.moved_at(address) for address in kinds}
        paths = {at: [at, run.caller] if run and run.caller else [at] for at, run in runs.items()}
        binary = Binary(program.image, [at for path in paths.values() for at in path])

        def report(address: int) -> MinimizedSite:
            place, *callers = (
                Place(str(self.result.binary), at, *binary.describe(at)) for at in paths[address]
            )
            workload = needed_by = None
            if objection := decisions.objections.get(address):
                workload, folder = objection.workload, new_folder(self.keep) if self.keep else None
                choices = {**decisions.edits, address: objection.form}
                needed_by = self._explain(workloads[workload], choices, objection.state, folder)
                needed_by = self._with_script(needed_by, workload)
            action, reason = decisions.outcome(address, kinds[address], address in calls)
            if action == "weakened" and address in calls and calls[address].replicates:
                reason = f"a flush is enough, and must stay: {REPLICATES}"
            return MinimizedSite(
                calls[address].name if address in calls else kinds[address].name.lower(),
                place,
                callers[0] if callers else None,
                executed[address],
                action,
                fixed.get(address, reason),
                decisions.evidence.get(address, []),
                needed_by,
                workload,
                decisions.races.get(address),
            )

        return [*map(report, sorted(kinds))]

    def _explain(
        self, subject: Subject, choices: Choices, state: State, folder: Path | None
    ) -> Failure:
        oracle, timeline = subject.oracle, subject.timeline(self.settings.reading, choices)
        cause = Diagnoser(oracle).diagnose(timeline, state, {})
        return explain(oracle, cause, folder)

    def _with_script(self, failure: Failure, job: int) -> Failure:
        return with_script(failure, self.jobs[job]) if job >= self.first_grown else failure

    def _recorded(self, job: Workload, build: Path) -> AbstractContextManager[Oracle]:
        return recorded(replace(job, builds={self.result.binary: build}), self.settings.jobs)

    def _fail(self, name: str, failure: Failure) -> NoReturn:
        self.result.failed, self.result.failure = name, failure
        raise CrashTestFailed


def _kinds(program: Program, calls: dict[int, PmdkCall]) -> dict[int, Kind]:
    return {site.address: kind_of(site) for site in program.sites} | {
        at: call.kind for at, call in calls.items()
    }


def _sites_by_address(subject: Subject) -> dict[int, Sequence[tuple[int, Kind]]]:
    """What each of the binary's own instructions, and each of its calls to PMDK, ran as."""
    run, own = subject.oracle.recording, defaultdict(list)
    for site, kind in run.executed():
        if run.instruction(site).module == subject.module and kind not in (
            Kind.MSYNC,
            Kind.FILE_SYNC,
        ):
            own[run.instruction(site).address].append((site, kind))
    return {**own, **subject.calls}


def _totals(executed: Counter[Kind]) -> tuple[int, int]:
    return sum(executed[kind] for kind in FLUSHES), executed[Kind.SFENCE] + executed[Kind.MFENCE]
