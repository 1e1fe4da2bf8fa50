"""Generating operations ahead of time, so that a timed run pays only for the index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.harness import run_program
from bench.ycsb.distributions import Numbers, choose_records, fnv_hash, scan_lengths
from bench.ycsb.workload import Workload

LOAD = "load"
_WARMED_RECORDS = 1_000_000

# As in targets/driver.
MAGIC = b"KVOPS001"
OPERATION = np.dtype([("key", "<u8"), ("argument", "<u8"), ("action", "<u8")])


class Action(IntEnum):
    READ = 0
    UPDATE = 1
    INSERT = 2
    SCAN = 3
    READ_MODIFY_WRITE = 4


@dataclass(frozen=True)
class Phase:
    """A file of operations for a target's `time` command."""

    name: str
    path: Path
    operations: int
    scans: bool


@dataclass(frozen=True)
class Timing:
    throughput: float  # operations a second
    cpu_throughput: float  # without the time that the thread was not running
    digest: str  # of every answer


def generate(workloads: Sequence[Workload], seed: int = 0) -> Iterator[NDArray[np.void]]:
    """The first workload's load, then each workload on the records that the earlier ones left."""
    random = np.random.default_rng(seed)
    first, records = workloads[0], workloads[0].loaded
    yield _operations(random, first, np.arange(records), np.full(records, Action.INSERT))
    for workload in workloads:
        weights = np.array(workload.proportions)
        actions = random.choice(len(weights), workload.operationcount, p=weights / weights.sum())
        inserts, scans = actions == Action.INSERT, actions == Action.SCAN
        existing = records + np.cumsum(inserts) - inserts
        chosen = choose_records(random, workload.loading(records), existing)
        operations = _operations(random, first, np.where(inserts, existing, chosen), actions)
        operations["argument"][scans] = scan_lengths(random, workload, int(scans.sum()))
        records += int(inserts.sum())
        yield operations


def _operations(
    random: np.random.Generator, load: Workload, records: Numbers, actions: Numbers
) -> NDArray[np.void]:
    # As in YCSB, the records that a workload inserts are numbered from recordcount on.
    gap = max(load.recordcount - load.insertstart - load.loaded, 0)
    numbers = records + load.insertstart + gap * (records >= load.loaded)
    operations = np.empty(len(records), OPERATION)
    # The indexes reserve key 0.
    operations["key"] = (fnv_hash(numbers) if load.insertorder == "hashed" else numbers) + 1
    operations["argument"] = random.integers(0, 1 << 63, len(records))
    operations["action"] = actions
    return operations


def write_phases(workloads: Sequence[Workload], folder: Path) -> list[Phase]:
    folder.mkdir(exist_ok=True)
    names = [LOAD, *(workload.name for workload in workloads)]
    return [
        _write_phase(name, folder / f"{number}.operations", operations)
        for number, (name, operations) in enumerate(zip(names, generate(workloads), strict=True))
    ]


def write_warm_up(load: Workload, folder: Path) -> Phase:
    """Reads of the first records, so that no phase is charged for what the last one evicted."""
    records = np.arange(min(load.loaded, _WARMED_RECORDS))
    reads = _operations(np.random.default_rng(0), load, records, np.full_like(records, Action.READ))
    return _write_phase("", folder / "warm-up.operations", reads)


def _write_phase(name: str, path: Path, operations: NDArray[np.void]) -> Phase:
    with path.open("wb") as file:
        file.write(MAGIC)
        file.write(operations.data)
    return Phase(name, path, len(operations), bool((operations["action"] == Action.SCAN).any()))


def time_phases(program: Path, pool: Path, phases: Sequence[Phase]) -> dict[str, Timing]:
    """Run the phases in one process on a new pool, which is then removed."""
    try:
        output = run_program(program, "time", pool, *(phase.path for phase in phases))
    finally:
        pool.unlink(missing_ok=True)
    lines = (line.split() for line in output.splitlines())
    return {
        phase.name: Timing(phase.operations / float(wall), phase.operations / float(cpu), digest)
        for phase, (wall, cpu, digest) in zip(phases, lines, strict=True)
    }
