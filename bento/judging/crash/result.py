"""The crash test of a recorded run, and its result."""

from dataclasses import asdict, dataclass
from typing import Any

from bento.judging.crash.capture import Settings, caveats
from bento.judging.crash.failure import Failure, explain, store_places
from bento.judging.crash.images import save_image
from bento.judging.crash.keeping import DEFAULT_FOLDER, new_folder
from bento.judging.crash.oracle import Oracle, Progress
from bento.judging.crash.tester import Coverage, try_states
from bento.judging.crash.timeline import Timeline
from bento.support.files import StrPath


@dataclass(frozen=True)
class CrashTestResult(Coverage):
    command: list[str]
    pools: list[str]
    seed: int
    reading: str
    warnings: list[str]
    failure: Failure | None

    @property
    def passed(self) -> bool:
        return self.failure is None

    def to_json(self) -> dict[str, Any]:
        failure = self.failure and self.failure.to_json()
        return {"schema": 1, "passed": self.passed, **vars(self), "failure": failure}


def crash_test(
    oracle: Oracle,
    settings: Settings,
    keep: StrPath | None,
    keep_all: StrPath | None = None,
    progress: Progress | None = None,
) -> CrashTestResult:
    recording = oracle.recording
    timeline = Timeline(recording, settings.reading)
    trial = try_states(oracle, timeline, settings.budget, settings.seed, progress=progress)
    if keep_all is not None:
        for number, state in enumerate(trial.tried, 1):
            save_image(recording, state, new_folder(keep_all, number))
    failure = None
    if trial.rejected is not None:
        folder = new_folder(keep or DEFAULT_FOLDER)
        failure = explain(oracle, trial.rejected, store_places(recording), folder)
    return CrashTestResult(
        **asdict(trial.coverage),
        command=list(recording.trace.header.command),
        pools=[pool.path for pool in recording.pools.all],
        seed=settings.seed,
        reading=settings.reading,
        warnings=caveats(recording),
        failure=failure,
    )
