"""`bento repair`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

from bento.editing.repair.repairer import Repairer, RepairResult
from bento.judging.crash import (
    DEFAULT_TIMEOUT,
    CheckerCommand,
    FileSystem,
    Promise,
    Sampling,
    require_usable,
)
from bento.judging.crash.growing import grow, ungrown
from bento.judging.model import Reading
from bento.running.launch import Server, command_for
from bento.support.files import StrPath, atomic_output
from bento.support.progress import Progress
from bento.support.scratch import scratch_folder
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.commands.crashtest import budget_of, workload_of


def repair(
    binary: StrPath,
    output: StrPath,
    arguments: Sequence[StrPath] = (),
    *,
    checker: CheckerCommand | None = None,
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
) -> RepairResult:
    """Add the flushes and fences that mend each ordering bug of a workload.

    `arguments` are the binary's, or the whole command if it is a library. The other options are
    those of `crashtest`.
    """
    workload = workload_of(
        command_for(binary, arguments),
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
    workload = replace(workload, stdin=DEVNULL)
    sampling = Sampling(budget_of(budget, True, explore), seed, reading, jobs)
    require_usable(keep)
    refuse_to_overwrite(output, filter(None, [script]))
    result = RepairResult(Path(binary))
    with atomic_output(output) as draft, scratch_folder() as folder:
        repairer = Repairer(result, sampling, keep, progress)
        growth = grow(workload, seed, progress) if explore else ungrown(workload)
        build = repairer.repair(growth, folder)
        refuse_to_overwrite(output, result.tests[0].pools)
        shutil.copyfile(build, draft)
        shutil.copymode(binary, draft)
    result.output = Path(output)
    return result
