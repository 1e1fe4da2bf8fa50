"""`bento crashtest`."""

import os
from collections.abc import Mapping, Sequence

from bento.judging.crash.capture import Launch, Settings, recorded
from bento.judging.crash.checker import DEFAULT_TIMEOUT, Checker
from bento.judging.crash.keeping import require_usable
from bento.judging.crash.oracle import Progress
from bento.judging.crash.result import CrashTestResult, crash_test
from bento.judging.crash.tester import DEFAULT_BUDGET
from bento.judging.model import Reading
from bento.support.files import StrPath


def crashtest(
    command: Sequence[StrPath],
    checker: str | Sequence[StrPath],
    *,
    pm: Sequence[StrPath] = (),
    budget: int = DEFAULT_BUDGET,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    reading: Reading = "px86",
    jobs: int | None = None,
    keep: StrPath | None = None,
    keep_all: StrPath | None = None,
    start_from: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> CrashTestResult:
    """Run `command`, then `checker` on the pool images that a power cut could have left.

    `{}` in the checker stands for an image's path. `env` adds variables for both programs.
    """
    settings = Settings([os.fspath(word) for word in pm], budget, seed, reading, jobs)
    require_usable(keep)
    require_usable(keep_all)
    launch = Launch([os.fspath(word) for word in command], env or {}, start_from=start_from)
    with recorded(launch, Checker(checker, timeout, env), settings) as oracle:
        return crash_test(oracle, settings, keep, keep_all, progress)
