"""The crash test of a recorded run, and its result."""

from dataclasses import asdict, dataclass
from typing import Any

from bento.judging.crash.diagnosis.causes import Cause, Diagnoser
from bento.judging.crash.diagnosis.failure import Failure, explain
from bento.judging.crash.diagnosis.keeping import default_folder, new_folder
from bento.judging.crash.exploring.hunt import Hunt
from bento.judging.crash.exploring.trial import Coverage, try_states
from bento.judging.crash.judges.oracle import Oracle, Progress
from bento.judging.crash.session import caveats
from bento.judging.crash.storage.images import save_image
from bento.judging.crash.storage.timeline import Timeline
from bento.judging.crash.workload import Sampling
from bento.support.files import StrPath


@dataclass(frozen=True)
class CrashTestResult(Coverage):
    command: list[str]
    pools: list[str]
    seed: int
    reading: str
    warnings: list[str]
    failures: list[Failure]
    assume: list[str]

    @property
    def failure(self) -> Failure | None:
        return next(iter(self.failures), None)

    @property
    def passed(self) -> bool:
        return all(failure.known for failure in self.failures)

    def to_json(self) -> dict[str, Any]:
        failures = [failure.to_json() for failure in self.failures]
        first = next(iter(failures), None)
        return {
            "schema": 1,
            "passed": self.passed,
            **vars(self),
            "failure": first,
            "failures": failures,
        }


def crash_test(
    oracle: Oracle,
    sampling: Sampling,
    keep: StrPath | None,
    keep_all: StrPath | None = None,
    progress: Progress | None = None,
    find_all: bool = False,
) -> tuple[CrashTestResult, list[Cause]]:
    recording, causes, failures = oracle.recording, list[Cause](), []
    if find_all:
        hunt = Hunt(oracle, sampling)
        (causes, coverage), tried = hunt.run(progress), hunt.tried
    else:
        timeline = Timeline(recording, sampling.reading)
        trial = try_states(oracle, timeline, sampling.budget, sampling.seed, progress=progress)
        coverage, tried = trial.coverage, trial.tried
        if trial.rejected is not None:
            causes = [Diagnoser(oracle).diagnose(timeline, trial.rejected, {})]
    for number, state in enumerate(tried if keep_all is not None else (), 1):
        save_image(recording, state, new_folder(keep_all or "", number))
    for cause in causes:
        failures.append(explain(oracle, cause, new_folder(keep or default_folder())))
    result = CrashTestResult(
        **asdict(coverage),
        command=list(recording.trace.header.command),
        pools=[pool.path for pool in recording.pools.all],
        seed=sampling.seed,
        reading=sampling.reading,
        warnings=caveats(recording),
        failures=failures,
        assume=["persistent-caches"] * recording.persistent_caches,
    )
    return result, causes
