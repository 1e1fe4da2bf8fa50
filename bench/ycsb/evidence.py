"""What each build really executes, and whether it keeps the original's guarantees."""

import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import bento
from bench.ycsb.builds import PATCHES
from bench.ycsb.crash_script import crash_steps, write_script
from bench.ycsb.operations import Phase, write_phases
from bench.ycsb.results import ORIGINAL
from bench.ycsb.workload import Workload
from bento import BentoError
from bento.running.events import FENCES, FLUSHES
from bento.running.tracers import Run, record

_TRACED_OPERATIONS = 1000


@dataclass(frozen=True)
class PerOperation:
    flushes: float
    fences: float

    def __str__(self) -> str:
        return f"{self.flushes:.2f} / {self.fences:.2f}"


@dataclass(frozen=True)
class Evidence:
    per_operation: dict[str, PerOperation]  # by phase
    check: str | None  # what the build passed, if bento made it


def traced_phases(workload: Workload, folder: Path, quick: bool = False) -> list[Phase]:
    """A short load and a short run of the workload."""
    count = _TRACED_OPERATIONS // 4 if quick else _TRACED_OPERATIONS
    short = replace(workload.loading(count), operationcount=count)
    return write_phases([short], folder / "traced")


def gather(
    programs: Mapping[str, Path], phases: Sequence[Phase], folder: Path, quick: bool
) -> dict[str, Evidence]:
    script = write_script(folder / "verify.script", crash_steps(4 if quick else 40))
    return {
        build: Evidence(_count(program, phases, folder), _check(build, programs, script))
        for build, program in programs.items()
    }


def _count(program: Path, phases: Sequence[Phase], folder: Path) -> dict[str, PerOperation]:
    pool, counts = folder / "traced.pool", {}
    for phase in phases:
        words = [program, "time", "--keys", 2 * _TRACED_OPERATIONS, pool, phase.path]
        command = [str(word) for word in words]
        trace = record(Run(command, stdout=subprocess.DEVNULL), folder / "trace")
        if trace.gaps or not trace.outcome or trace.outcome.status:
            cause = trace.gaps[0].message if trace.gaps else f"it {trace.outcome}"
            raise BentoError(f"could not trace the whole run of {program.name}: {cause}")
        kinds = np.concatenate([[], *(batch.kind for batch in trace.batches())])
        flushes, fences = (int(np.isin(kinds, list(family)).sum()) for family in (FLUSHES, FENCES))
        counts[phase.name] = PerOperation(flushes / phase.operations, fences / phase.operations)
    pool.unlink()
    return counts


def _check(build: str, programs: Mapping[str, Path], script: Path) -> str | None:
    if build not in PATCHES:
        # It drops guarantees on purpose, and `bento minimize` has crash-tested it.
        return "crash-tested" if build == "minimized" else None
    pool = script.with_suffix(".pool")
    assume = ["single-threaded"] if build == "paper" else []
    result = bento.verify(programs[ORIGINAL], programs[build], ["run", pool, script], assume=assume)
    pool.unlink(missing_ok=True)
    if not result.passed:
        cause = result.cause or result.violations[0].message
        raise BentoError(f"{programs[build].name} does not verify: {cause}")
    return "verified, 1 thread" if result.assume else "verified"
