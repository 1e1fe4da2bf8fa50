"""`bento races`."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from bento.judging.crash import DEFAULT_TIMEOUT, CheckerCommand, Workload, require_usable
from bento.judging.crash.result import INTERRUPTED, TIME_LIMIT
from bento.judging.crash.workload import RaceRun
from bento.judging.gate.settings import find_settings, read_settings
from bento.judging.races.known_races import KNOWN_RACES, entry_of, which_are_known
from bento.judging.races.result import Memory, RacesResult
from bento.judging.races.runs import Runs
from bento.judging.races.search import DEFAULT_SECONDS, Search, Settings
from bento.running.launch import Server
from bento.support.errors import BentoError
from bento.support.files import StrPath, write_atomically
from bento.support.progress import Progress
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.reporting import races as reporting

# On an ordinary file PMDK would call msync, which persists a whole page and so hides most races.
_AS_ON_PM = {"PMEM_IS_PMEM_FORCE": "1", "PMEM2_FORCE_GRANULARITY": "CACHE_LINE"}


def races(
    command: Sequence[StrPath],
    checker: CheckerCommand | None = None,
    *,
    memory: Memory = "coherent",
    pm: Sequence[StrPath] = (),
    server: Server | None = None,
    stdin: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    seed: int = 0,
    budget: int | None = None,
    timeout: float | None = None,
    time_limit: float | None = None,
    keep: StrPath | None = None,
    config: StrPath | None = None,
    baseline: StrPath | None = None,
    update: bool = False,
    sarif: StrPath | None = None,
    junit: StrPath | None = None,
    html: StrPath | None = None,
    progress: Progress | None = None,
    on_interrupt: Callable[[RacesResult], None] | None = None,
) -> RacesResult:
    """Run `command` several times, and find loads of data that is not durable, or may be stale.

    The options are those of `bento races`. `{}` in the checker stands for an image's path, and
    `env` adds variables for every program. After Ctrl-C, the reports are written and `on_interrupt`
    gets what was found so far, before KeyboardInterrupt is raised.
    """
    if memory not in get_args(Memory):
        raise BentoError(f"unknown memory {memory!r}: use coherent or non-coherent")
    if checker is not None and memory != "coherent":
        raise BentoError("--checker judges crash images, and --memory non-coherent has no crash")
    if budget is not None and budget < 1:
        raise BentoError("the budget must be at least 1")
    if time_limit is not None and not time_limit > 0:
        raise BentoError("the time limit must be above zero")
    if update and baseline is None:
        raise BentoError("--update needs --baseline FILE")
    if stdin is not None and not os.path.isfile(stdin):
        raise BentoError(f"{stdin} is not a regular file, which each run could read again")
    if "all" in pm:
        raise BentoError("bento races needs a pool file, so it cannot use --pm all")
    workload = Workload(
        [os.fspath(word) for word in command],
        checker,
        pm=[os.fspath(word) for word in pm],
        timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
        env={name: os.environ.get(name, text) for name, text in _AS_ON_PM.items()}
        | dict(env or {}),
        server=server,
        lose_unsynced=False,
        races=RaceRun(),
    )
    project = read_settings(Path(config)) if config else find_settings(Path.cwd())
    known = KNOWN_RACES.read(Path(baseline), to_replace=update) if baseline else []
    require_usable(keep)
    reports = {sarif: reporting.as_sarif, junit: reporting.as_junit, html: reporting.as_html}

    def protect(changed: list[str]) -> None:
        program = os.fspath(command[0]) if command else None
        for report in filter(None, reports):
            refuse_to_overwrite(report, filter(None, [baseline, stdin, config, program, *changed]))

    def conclude(result: RacesResult) -> RacesResult:
        is_updated = update and result.stopped != INTERRUPTED
        flags = zip(result.races, which_are_known(result.races, known), strict=True)
        marked = [replace(race, known=is_updated or is_known) for race, is_known in flags]
        result = replace(result, races=marked)
        if search.failures and result.passed and not is_updated:
            raise BentoError(f"{search.failures[0]}; the other runs showed no new race")
        if result.passed:
            _require_trial(result)
        if baseline and is_updated:
            KNOWN_RACES.write(Path(baseline), map(entry_of, result.races))
        for path, render in reports.items():
            if path:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, render(result))
        return result

    seconds = time_limit or (None if budget else DEFAULT_SECONDS)
    deadline = seconds and time.monotonic() + seconds
    search = Search(
        Runs(workload, stdin, timeout),
        Settings(memory, seed, budget, deadline, keep, project.suppress),
    )
    protect([])
    try:
        result = search.run(progress, protect)
    except (KeyboardInterrupt, SystemExit):
        if search.has_begun:
            partial = conclude(search.result(INTERRUPTED))
            if on_interrupt:
                on_interrupt(partial)
        raise
    return conclude(result)


def _require_trial(result: RacesResult) -> None:
    """A search that could not have found a race is no pass."""
    if result.stopped == TIME_LIMIT and not result.runs:
        raise BentoError("the time limit left no time for a run with holds: raise --time-limit")
    if result.pairs_tried or result.races or result.suppressed:
        return
    if result.pairs:
        raise BentoError(
            "no store that another thread loads was held, so no pair was tried: "
            "raise --budget or --time-limit, or use a longer workload"
        )
    raise BentoError(
        "nobody loaded what another had stored, so no pair was tried: "
        "use a workload that shares data"
    )
