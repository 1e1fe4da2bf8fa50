"""`bento crashtest`."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bento.judging.crash import (
    DEFAULT_BUDGET,
    DEFAULT_BUDGET_FOR_ALL,
    DEFAULT_TIMEOUT,
    CheckerCommand,
    CrashTestResult,
    FileSystem,
    Promise,
    Sampling,
    Script,
    Workload,
    crash_test,
    require_usable,
)
from bento.judging.crash.diagnosis.known_bugs import (
    read_known_bugs,
    which_are_known,
    write_known_bugs,
)
from bento.judging.crash.growing import Series, grow, ungrown
from bento.judging.crash.judges.references import UnfitScriptError
from bento.judging.crash.result import INTERRUPTED, TIME_LIMIT
from bento.judging.model import Reading
from bento.running.launch import Server
from bento.support.assumptions import PERSISTENT_CACHES, parse_assumptions
from bento.support.errors import BentoError
from bento.support.files import StrPath, write_atomically
from bento.support.progress import Progress
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.reporting import crashes

# Under a time limit, a script may take this many times its share of what is left.
_TIME_SHARES = 1.5


def crashtest(
    command: Sequence[StrPath],
    checker: CheckerCommand | None = None,
    *,
    script: StrPath | None = None,
    ignore_lines: Sequence[str] | str = (),
    pm: Sequence[StrPath] = (),
    timeout: float = DEFAULT_TIMEOUT,
    start_from: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    server: Server | None = None,
    lose_unsynced: bool = True,
    fs: FileSystem = "linux",
    promise: Promise = "durable",
    observe: str | None = None,
    explore: bool = False,
    budget: int | None = None,
    seed: int = 0,
    reading: Reading = "px86",
    jobs: int | None = None,
    keep: StrPath | None = None,
    keep_all: StrPath | None = None,
    progress: Progress | None = None,
    all: bool = False,
    assume: Sequence[str] = (),
    baseline: StrPath | None = None,
    update: bool = False,
    sarif: StrPath | None = None,
    junit: StrPath | None = None,
    html: StrPath | None = None,
    time_limit: float | None = None,
    on_interrupt: Callable[[CrashTestResult], None] | None = None,
) -> CrashTestResult:
    """Run `command`, and judge the pools and files that a power cut could have left.

    The options are those of `bento crashtest`. `{}` in the checker stands for an image's path, and
    `env` adds variables for every program. After Ctrl-C, the reports are written and `on_interrupt`
    gets what was found so far, before KeyboardInterrupt is raised.
    """
    if time_limit is not None and not time_limit > 0:
        raise BentoError("the time limit must be above zero")
    deadline = time_limit and time.monotonic() + time_limit
    assumed = parse_assumptions(assume, [PERSISTENT_CACHES])
    if update and baseline is None:
        raise BentoError("--update needs --baseline FILE")
    find_all = all or baseline is not None
    sampling = Sampling(budget_of(budget, find_all, explore), seed, reading, jobs)
    workload = workload_of(
        command,
        checker,
        script=script,
        ignore_lines=ignore_lines,
        pm=pm,
        timeout=timeout,
        start_from=start_from,
        env=env,
        server=server,
        lose_unsynced=lose_unsynced,
        fs=fs,
        promise=promise,
        observe=observe,
    )
    workload = replace(workload, persistent_caches=bool(assumed))
    reports = {sarif: crashes.as_sarif, junit: crashes.as_junit, html: crashes.as_html}
    require_usable(keep)
    require_usable(keep_all)
    bugs = read_known_bugs(Path(baseline), to_replace=update) if baseline else []

    def conclude(result: CrashTestResult) -> CrashTestResult:
        is_updated = update and not result.stopped
        if baseline and is_updated:
            write_known_bugs(Path(baseline), result.failures)
        elif update:
            unchanged = f"{baseline} is unchanged, since the test did not finish"
            result = replace(result, warnings=[*result.warnings, unchanged])
        known = zip(result.failures, which_are_known(result.failures, bugs), strict=True)
        failures = [replace(each, known=is_updated or is_known) for each, is_known in known]
        result = replace(result, failures=failures)
        for path, render in reports.items():
            if path:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, render(result))
        return result

    def shown(done: int, _total: int) -> None:
        if progress:
            progress(series.tried + done, sampling.budget)

    # Most of a time limit is left for the images.
    growing = time_limit and time.monotonic() + time_limit / 3
    series = Series(
        grow(workload, seed, progress, growing) if explore else ungrown(workload), sampling
    )

    def test_next_script() -> CrashTestResult:
        now = time.monotonic()
        until = deadline and now + (deadline - now) * min(_TIME_SHARES * series.share, 1)
        with series.next_turn() as (oracle, share, focus):
            inputs = [baseline, script, *(pool.path for pool in oracle.recording.pools.all)]
            inputs += oracle.recording.file_paths
            for report in filter(None, reports):
                refuse_to_overwrite(report, filter(None, inputs))
            test, _ = crash_test(
                oracle,
                share,
                keep,
                keep_all,
                shown if explore else progress,
                find_all,
                focus=focus,
                earlier=series.earlier,
                deadline=until,
                on_interrupt=series.add,
            )
            series.add(test)
        return test

    try:
        while series and not (series.has_result and deadline and time.monotonic() > deadline):
            try:
                if test_next_script().failures and not find_all:
                    break
            except UnfitScriptError as error:
                if not series.has_result:  # it is the user's own
                    raise
                series.give_up(str(error))
    except (KeyboardInterrupt, SystemExit):
        if series.has_result:
            result = conclude(replace(series.result, stopped=INTERRUPTED))
            if on_interrupt:
                on_interrupt(result)
        raise
    result = series.result
    if series and (find_all or not result.failures):
        result = replace(result, stopped=TIME_LIMIT)
    if not result.tried and not result.failures:
        raise BentoError("the time limit had passed before any image was tried")
    return conclude(result)


def budget_of(given: int | None, find_all: bool, explore: bool) -> int:
    usual = DEFAULT_BUDGET_FOR_ALL if find_all or explore else DEFAULT_BUDGET
    return usual if given is None else given


def workload_of(
    command: Sequence[StrPath],
    checker: CheckerCommand | None,
    *,
    script: StrPath | None = None,
    ignore_lines: Sequence[str] | str = (),
    pm: Sequence[StrPath] = (),
    timeout: float = DEFAULT_TIMEOUT,
    start_from: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    server: Server | None = None,
    lose_unsynced: bool = True,
    fs: FileSystem = "linux",
    promise: Promise = "durable",
    observe: str | None = None,
) -> Workload:
    """`{}` in the checker stands for an image's path. `env` adds variables for every program."""
    patterns = [ignore_lines] if isinstance(ignore_lines, str) else ignore_lines
    if patterns and script is None:
        raise BentoError("--ignore-lines needs --script")
    return Workload(
        [os.fspath(word) for word in command],
        checker,
        None if script is None else Script(script, patterns),
        [os.fspath(word) for word in pm],
        timeout,
        env or {},
        server,
        start_from=start_from,
        lose_unsynced=lose_unsynced,
        file_system=fs,
        promise=promise,
        observer=observe,
    )
