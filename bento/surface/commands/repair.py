"""`bento repair`."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from bento.editing.repair.repairer import Repairer, RepairResult
from bento.judging.crash import (
    DEFAULT_BUDGET_FOR_ALL,
    CheckerCommand,
    Progress,
    Sampling,
    require_usable,
)
from bento.judging.model import Reading
from bento.running.launch import command_for
from bento.support.files import StrPath, atomic_output
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.commands.crashtest import workload_of


def repair(
    binary: StrPath,
    output: StrPath,
    arguments: Sequence[StrPath] = (),
    *,
    checker: CheckerCommand | None = None,
    budget: int | None = None,
    seed: int = 0,
    reading: Reading = "px86",
    jobs: int | None = None,
    keep: StrPath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> RepairResult:
    """Add the flushes and fences that mend each ordering bug of a workload.

    `arguments` are the binary's, or the whole command if it is a library. The other options are
    those of `crashtest`.
    """
    workload = replace(
        workload_of(command_for(binary, arguments), checker, **options), stdin=DEVNULL
    )
    sampling = Sampling(DEFAULT_BUDGET_FOR_ALL if budget is None else budget, seed, reading, jobs)
    require_usable(keep)
    refuse_to_overwrite(output, filter(None, [options.get("script")]))
    result = RepairResult(Path(binary))
    with atomic_output(output) as draft, tempfile.TemporaryDirectory(prefix="bento-") as folder:
        build = Repairer(result, workload, sampling, keep, progress).repair(Path(folder))
        refuse_to_overwrite(output, result.tests[0].pools)
        shutil.copyfile(build, draft)
        shutil.copymode(binary, draft)
    result.output = Path(output)
    return result
