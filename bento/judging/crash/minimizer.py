"""The steps of `minimize`: test, record, search, write, and test again."""

import os
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, NoReturn

from bento.binary.elf import load_image, read_record
from bento.binary.flow import Program, Site
from bento.judging.crash.capture import Launch, Settings, recorded
from bento.judging.crash.checker import Checker
from bento.judging.crash.editing import kind_of, orders_threads, write_edited
from bento.judging.crash.failure import Failure, explain, store_places
from bento.judging.crash.keeping import DEFAULT_FOLDER, new_folder
from bento.judging.crash.minimized import MinimizedSite, MinimizeResult
from bento.judging.crash.oracle import Oracle, Progress
from bento.judging.crash.result import crash_test
from bento.judging.crash.search import Candidate, Decisions, Search, Workload
from bento.judging.findings.binaries import Binary
from bento.judging.findings.places import Place
from bento.running.events import FLUSHES, Frame, Kind
from bento.support.errors import BentoError
from bento.support.files import StrPath


class Job(NamedTuple):
    command: list[str]
    checker: Checker


class CrashTestFailed(Exception):
    """The result says which binary failed, and how."""


@dataclass
class Minimizer:
    result: MinimizeResult
    jobs: Sequence[Job]
    settings: Settings
    library: bool
    env: Mapping[str, str]
    keep: StrPath | None
    progress: Progress | None

    def test_afresh(self, build: Path, name: str, seed: int) -> Counter[Kind]:
        """Run and crash-test every workload. Return how often the build flushed and fenced."""
        settings = replace(self.settings, seed=seed)
        executed: Counter[Kind] = Counter()
        self.result.tests = []
        for job in self.jobs:
            with self._recorded(job, build) as oracle:
                test = crash_test(oracle, settings, self.keep, progress=self.progress)
                run, module = oracle.recording, oracle.recording.module_of(build)
                own = (b for b in run.barriers if run.instruction(b.site).module == module)
                executed.update(barrier.kind for barrier in own)
            self.result.tests.append(test)
            self.result.warnings += [w for w in test.warnings if w not in self.result.warnings]
            if test.failure:
                self._fail(name, test.failure)
        return executed

    def minimize(self, start: Path, output: Path, skipped: Mapping[int, str]) -> None:
        """`skipped` gives the sites that `patch` would not touch, by their original address."""
        result, program = self.result, Program(load_image(start))
        with ExitStack() as stack:
            oracles = [stack.enter_context(self._recorded(job, start)) for job in self.jobs]
            workloads = [Workload(oracle, oracle.recording.module_of(start)) for oracle in oracles]
            executed: Counter[int] = Counter()
            for oracle, module in workloads:
                counts = oracle.recording.executed().items()
                executed.update({at.address: n for at, n in counts if at.module == module})
            if not executed:
                raise BentoError(
                    f"no workload executed a flush or fence of {result.binary} itself: "
                    "if a library holds them, minimize that library"
                )
            fixed = self._fixed_sites(program, workloads, executed, skipped)
            decisions = self._search_and_write(program, workloads, executed, fixed, output)
            result.sites = self._report(program, oracles, executed, fixed, decisions)
        before: Counter[Kind] = Counter()
        for site in program.sites:
            before[kind_of(site)] += executed[site.address]
        result.executed_flushes_before, result.executed_fences_before = _totals(before)
        after = self.test_afresh(output, "minimized", self.settings.seed + 1)
        result.executed_flushes_after, result.executed_fences_after = _totals(after)

    def _fixed_sites(
        self,
        program: Program,
        workloads: list[Workload],
        executed: Counter[int],
        skipped: Mapping[int, str],
    ) -> dict[int, str]:
        """The sites that the oracle is not asked about, with the reasons."""
        record, fixed = read_record(program.image), {}
        for site in program.sites:
            origin = record.origin_of(site.address) if record else site.address
            if not executed[site.address]:
                fixed[site.address] = "no workload executed it"
            elif origin in skipped:
                fixed[site.address] = f"patch skips it: {skipped[origin]}"
            elif orders_threads(program, site) and "single-threaded" not in self.result.assume:
                fixed[site.address] = "it orders threads; see --assume single-threaded"
            elif "single-threaded" not in self.result.assume and any(
                Frame(module, site.address) in oracle.recording.after_streaming
                for oracle, module in workloads
            ):
                fixed[site.address] = "it orders non-temporal stores; see --assume single-threaded"
            elif any(
                Frame(module, site.address) in oracle.recording.serving_other_memory
                for oracle, module in workloads
            ):
                fixed[site.address] = "it also serves memory that the checker does not see"
        return fixed

    def _search_and_write(
        self,
        program: Program,
        workloads: list[Workload],
        executed: Counter[int],
        fixed: dict[int, str],
        output: Path,
    ) -> Decisions:
        settings = self.settings
        search = Search(workloads, settings.reading, settings.budget, settings.seed)
        basis = {"workloads": len(self.jobs), "budget": settings.budget, "seed": settings.seed}
        while True:
            candidates = [
                Candidate(site.address, kind_of(site), executed[site.address])
                for site in program.sites
                if site.address not in fixed
            ]
            decisions = search.run(candidates, self.progress)
            if decisions.inherent:
                oracle = workloads[decisions.inherent.workload].oracle
                folder = new_folder(self.keep or DEFAULT_FOLDER)
                places = store_places(oracle.recording)
                self._fail("patched", explain(oracle, decisions.inherent.state, places, folder))
            failed = write_edited(program, decisions.edits, output, self.result.assume, basis)
            if not failed:
                return decisions
            # Other sites were kept on the grounds that these would change, so decide again.
            fixed.update({at: f"it cannot be edited: {reason}" for at, reason in failed.items()})

    def _report(
        self,
        program: Program,
        oracles: list[Oracle],
        executed: Counter[int],
        fixed: dict[int, str],
        decisions: Decisions,
    ) -> list[MinimizedSite]:
        binary = Binary(program.image, [site.address for site in program.sites])
        places = [store_places(oracle.recording) for oracle in oracles]

        def report(site: Site) -> MinimizedSite:
            place, *callers = (
                Place(str(self.result.binary), address, *binary.describe(address))
                for address in binary.inlined_path(site.address)
            )
            workload = needed_by = None
            if objection := decisions.objections.get(site.address):
                workload, folder = objection.workload, new_folder(self.keep) if self.keep else None
                needed_by = explain(oracles[workload], objection.state, places[workload], folder)
            evidence = decisions.evidence.get(site.address, [])
            action, reason = decisions.outcome(site.address, kind_of(site))
            return MinimizedSite(
                str(site.kind),
                place,
                callers[0] if callers else None,
                executed[site.address],
                action,
                fixed.get(site.address, reason),
                evidence,
                needed_by,
                workload,
            )

        return [*map(report, program.sites)]

    @contextmanager
    def _recorded(self, job: Job, build: Path) -> Iterator[Oracle]:
        env = dict(self.env)
        if self.library:
            others = env.get("LD_PRELOAD", os.environ.get("LD_PRELOAD", ""))
            env["LD_PRELOAD"] = f"{build.resolve()} {others}".strip()
        launch = Launch(job.command, env, None if self.library else build, subprocess.DEVNULL)
        with recorded(launch, job.checker, self.settings) as oracle:
            oracle.recording.aliases[str(build.resolve())] = str(self.result.binary)
            yield oracle

    def _fail(self, name: str, failure: Failure) -> NoReturn:
        self.result.failed, self.result.failure = name, failure
        raise CrashTestFailed


def _totals(executed: Counter[Kind]) -> tuple[int, int]:
    return sum(executed[kind] for kind in FLUSHES), executed[Kind.SFENCE] + executed[Kind.MFENCE]
