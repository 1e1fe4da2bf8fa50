"""`bento minimize`."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from bento.binary.elf import load_image
from bento.judging.crash.capture import Settings
from bento.judging.crash.checker import DEFAULT_TIMEOUT, Checker
from bento.judging.crash.keeping import require_usable
from bento.judging.crash.minimized import MinimizeResult
from bento.judging.crash.minimizer import CrashTestFailed, Job, Minimizer
from bento.judging.crash.oracle import Progress
from bento.judging.crash.tester import DEFAULT_BUDGET
from bento.judging.model import Reading
from bento.judging.verification.runs import is_library
from bento.rewriting.rewriter.results import PatchResult
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output
from bento.support.standin import stand_in
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.commands.patch import patch

NO_RULES = "none"

CheckerCommand = str | Sequence[StrPath]


def minimize(
    binary: StrPath,
    output: StrPath,
    checker: CheckerCommand | None = None,
    workloads: Sequence[Sequence[StrPath]] = ((),),
    *,
    checkers: Sequence[CheckerCommand] = (),
    pm: Sequence[StrPath] = (),
    rules: StrPath = "safe",
    assume: Sequence[str] = (),
    force: bool = False,
    budget: int = DEFAULT_BUDGET,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    reading: Reading = "px86",
    jobs: int | None = None,
    keep: StrPath | None = None,
    env: dict[str, str] | None = None,
    progress: Progress | None = None,
) -> MinimizeResult:
    """Patch `binary`, then remove each flush and fence whose loss the checker does not mind.

    A workload is the binary's arguments, or a whole command if it is a library. Give one `checker`
    for all workloads, or `checkers`, one for each.
    """
    binary, library = Path(binary), is_library(load_image(binary))
    judges = [Checker(each, timeout, env) for each in ([checker] if checker else checkers)]
    if not workloads or len(judges) not in (1, len(workloads)):
        raise BentoError("give at least one workload, and one checker for all or one for each")
    if library and not all(workloads):
        raise BentoError(f"{binary} is a library: give the whole command after --")
    program = [] if library else [str(binary)]
    work = [
        Job(program + [os.fspath(word) for word in words], judges[n % len(judges)])
        for n, words in enumerate(workloads)
    ]
    settings = Settings([os.fspath(word) for word in pm], budget, seed, reading, jobs)
    require_usable(keep)
    result = MinimizeResult(binary, os.fspath(rules), sorted(assume))
    minimizer = Minimizer(result, work, settings, library, env or {}, keep, progress)

    with suppress(CrashTestFailed), ExitStack() as stack:
        draft = stack.enter_context(atomic_output(output))
        start, minimized = (stack.enter_context(stand_in(binary, library)) for _ in range(2))
        # Even with no rules, this refuses a false assumption, and finds flushes that invalidate.
        rule_set = "safe" if rules == NO_RULES else rules
        patched = patch(binary, start, rules=rule_set, assume=assume, force=force)
        minimizer.test_afresh(binary, "original", seed)
        refuse_to_overwrite(output, [pool for test in result.tests for pool in test.pools])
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
