"""The crash test of a recorded run, and its result."""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from bento.judging.crash.caveats import notes_of, warnings_of
from bento.judging.crash.diagnosis.causes import Cause
from bento.judging.crash.diagnosis.failure import Failure, explain
from bento.judging.crash.diagnosis.keeping import default_folder, new_folder
from bento.judging.crash.exploring.earlier import Earlier
from bento.judging.crash.exploring.hunt import Hunt
from bento.judging.crash.exploring.trial import Coverage, FirstBug
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.unreached import Unreached, unreached
from bento.judging.crash.storage.images import save_image
from bento.judging.crash.workload import Sampling
from bento.support.files import StrPath
from bento.support.progress import Progress

INTERRUPTED, TIME_LIMIT = "interrupted", "time-limit"


@dataclass(frozen=True)
class CrashTestResult(Coverage):
    command: list[str]
    pools: list[str]
    seed: int
    reading: str
    warnings: list[str]
    failures: list[Failure]
    assume: list[str]
    notes: list[str] = field(default_factory=list)  # on what was not tested
    unreached: list[Unreached] = field(default_factory=list)
    stopped: str | None = None  # why it ended early
    explored: dict[str, Any] | None = None
    fs: str | None = None  # the model of ordinary files, or None if a crash keeps what is unsynced
    promise: str = "durable"
    files: list[str] = field(default_factory=list)  # the ordinary ones that the run changes

    @property
    def failure(self) -> Failure | None:
        return next(iter(self.failures), None)

    @property
    def passed(self) -> bool:
        is_cut_short = self.stopped == INTERRUPTED or not self.tried
        return not is_cut_short and all(failure.known for failure in self.failures)

    def to_json(self) -> dict[str, Any]:
        failures = [failure.to_json() for failure in self.failures]
        first = next(iter(failures), None)
        return {
            "schema": 1,
            "passed": self.passed,
            **vars(self),
            "failure": first,
            "failures": failures,
            "unreached": [site.to_json() for site in self.unreached],
        }


def crash_test(
    oracle: Oracle,
    sampling: Sampling,
    keep: StrPath | None,
    keep_all: StrPath | None = None,
    progress: Progress | None = None,
    find_all: bool = False,
    *,
    focus: Collection[int] = (),
    earlier: Earlier | None = None,
    deadline: float | None = None,
    on_interrupt: Callable[[CrashTestResult], object] | None = None,
) -> tuple[CrashTestResult, list[Cause]]:
    """`focus` has sites that get most of the budget; with it, start-up is not tested.

    With `find_all`, the bugs that `earlier` has are left out, and new ones are added to it.
    It stops at `deadline`, a time of `monotonic`. After Ctrl-C or a signal to end, `on_interrupt`
    gets what was found so far, and then the exception goes on.
    """
    recording = oracle.recording
    if focus and (requests := recording.exchange.request_steps):
        recording.first_crash = requests[0] + 1
    before = earlier or Earlier()
    if oracle.restarts:
        oracle.restarts.patience.has_hung |= before.has_hung
    search = (
        Hunt(oracle, sampling, focus, before) if find_all else FirstBug(oracle, sampling, focus)
    )
    failures: list[Failure] = []
    folders: list[Path] = []

    def finish(stopped: str | None) -> CrashTestResult:
        oracle.is_frozen = stopped is not None
        search.conclude()
        new = [cause for cause in search.causes if not before.has_shown(cause)]
        for cause in new[len(failures) :]:
            if len(folders) == len(failures):
                folders.append(new_folder(keep or default_folder()))
            failures.append(explain(oracle, cause, folders[-1], search.diagnoser.origins))
        return CrashTestResult(
            **asdict(search.coverage),
            command=list(recording.trace.header.command),
            pools=[pool.path for pool in recording.pools.all],
            seed=sampling.seed,
            reading=sampling.reading,
            warnings=list(warnings_of(oracle)),
            failures=failures,
            assume=["persistent-caches"] * recording.persistent_caches,
            notes=list(notes_of(oracle)),
            unreached=unreached(recording),
            stopped=stopped,
            fs=recording.file_system,
            promise=oracle.promise,
            files=sorted({path for change in recording.files.changes for path in change.paths}),
        )

    try:
        try:
            with _cancelled_at(deadline, oracle.cancel):
                search.run(progress)
                result = finish(None)
        except CancelledError:
            result = finish(TIME_LIMIT)
    except (KeyboardInterrupt, SystemExit):
        if on_interrupt:
            on_interrupt(finish(INTERRUPTED))
        raise
    causes = [cause for cause in search.causes if not before.has_shown(cause)]
    if isinstance(search, Hunt):
        before.causes += search.causes
        before.mends += search.mends
        before.has_hung = bool(oracle.restarts and oracle.restarts.patience.has_hung)
    for number, state in enumerate(search.tried if keep_all is not None else (), 1):
        save_image(recording, state, new_folder(keep_all or "", number))
    return result, causes


@contextmanager
def _cancelled_at(deadline: float | None, cancel: threading.Event) -> Iterator[None]:
    if deadline is None:
        yield
        return
    timer = threading.Timer(min(deadline - monotonic(), threading.TIMEOUT_MAX), cancel.set)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
