"""`bento minimize`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

from bento.editing.minimize.minimizer import CrashTestFailed, Minimizer
from bento.editing.minimize.result import MinimizeResult
from bento.judging.crash import (
    DEFAULT_TIMEOUT,
    CheckerCommand,
    FileSystem,
    Promise,
    Sampling,
    require_usable,
)
from bento.judging.crash.growing import grow
from bento.judging.model import Reading
from bento.rewriting.rewriter.results import PatchResult
from bento.running.launch import Server, command_for
from bento.support.assumptions import (
    FENCES_FOR_FLUSHES,
    LINE_ORDER,
    SINGLE_THREADED,
    names_of,
    parse_assumptions,
)
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output
from bento.support.progress import Progress
from bento.support.scratch import scratch_folder
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.commands.crashtest import budget_of, workload_of
from bento.surface.commands.patch import patch

NO_RULES = "none"
ASSUMPTIONS = (SINGLE_THREADED, LINE_ORDER, FENCES_FOR_FLUSHES)


def minimize(
    binary: StrPath,
    output: StrPath,
    checker: CheckerCommand | None = None,
    workloads: Sequence[Sequence[StrPath]] = ((),),
    *,
    checkers: Sequence[CheckerCommand] = (),
    rules: StrPath = "safe",
    assume: Sequence[str] = (),
    force: bool = False,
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
    progress: Progress | None = None,
) -> MinimizeResult:
    """Patch `binary`, then remove each flush and fence whose loss no judge minds.

    A workload is the binary's arguments, or a whole command if it is a library. Give one `checker`
    for all workloads, or `checkers`, one for each. The other options are those of `crashtest`.
    """
    binary = Path(binary)
    judges: Sequence[CheckerCommand | None] = [checker] if checker or not checkers else checkers
    if not workloads or len(judges) not in (1, len(workloads)):
        raise BentoError("give at least one workload, and one checker for all or one for each")
    given = [
        workload_of(
            command_for(binary, words),
            judges[n % len(judges)],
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
        for n, words in enumerate(workloads)
    ]
    work = [replace(each, stdin=DEVNULL) for each in given]
    assumed = parse_assumptions(assume, ASSUMPTIONS)
    settings = Sampling(budget_of(budget, False, False), seed, reading, jobs)
    require_usable(keep)
    result = MinimizeResult(binary, os.fspath(rules), sorted(names_of(assumed)))

    with suppress(CrashTestFailed), ExitStack() as stack:
        draft = stack.enter_context(atomic_output(output))
        folder = stack.enter_context(scratch_folder())
        start, minimized = folder / "patched", folder / "minimized"
        # Even with no rules, this refuses a false assumption, and finds flushes that invalidate.
        rule_set = "safe" if rules == NO_RULES else rules
        # Every flush is converted, since it is the search that decides which of them go.
        patched = patch(binary, start, rules=rule_set, assume=assume, cpu="intel", force=force)
        if explore:
            work += [more for each in work for more in grow(each, seed, progress).workloads[1:]]
        minimizer = Minimizer(result, work, settings, keep, progress, first_grown=len(given))
        minimizer.test_afresh(binary, "original", seed)
        refuse_to_overwrite(
            output, [pool for test in result.tests for pool in (*test.pools, *test.files)]
        )
        minimizer.minimize(binary if rules == NO_RULES else start, minimized, _skipped(patched))
        shutil.copyfile(minimized, draft)
        shutil.copymode(binary, draft)
        result.output = Path(output)
    return result


def _skipped(patched: PatchResult) -> dict[int, str]:
    if patched.record is not None:
        earlier = patched.record.sites
        return {s["address"]: "see its report" for s in earlier if s["action"] == "skipped"}
    return {site.address: site.reason for site in patched.sites if site.action == "skipped"}
