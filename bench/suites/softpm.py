"""YCSB on save-window pools of several sizes, beside logs that are synced to a file."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from statistics import geometric_mean, median

from bench.harness import (
    Estimate,
    Result,
    Settings,
    built,
    estimate,
    interleave,
    paired_ratio,
    print_table,
    run_program,
)
from bench.harness.charts import chart, lines
from bench.ycsb.operations import Phase, write_phases
from bench.ycsb.workload import standard_workload
from bento import BentoError
from bento.support.timing import FEWEST_ROUNDS

NEEDS_DISK = True

LETTERS = "abcdf"
ROUNDS, HEADLINE_ROUNDS = 7, 15
RECORD_BYTES = 1000
PAGE = 4096
PERCENTS = (10, 25, 50, 100)
MODES = ("user-directed", "transparent")
# These wait for the disk so often that they get a shorter run.
SLOW_STORES = ("sync-each-write", "in-place")


@dataclass(frozen=True)
class Setup:
    store: str
    # The window, as a share of the loaded data. Without one, the whole pool fits.
    percent: int | None = None

    def __str__(self) -> str:
        if self.store.startswith("sync"):
            return self.store
        return f"{self.store}, {f'{self.percent}%' if self.percent else 'unlimited'}"


@dataclass(frozen=True)
class Sample:
    throughput: float
    digest: str
    saved_per_operation: float
    waits: int


Runs = Mapping[Setup, list[dict[str, Sample]]]

LIMITED = [Setup(store, PERCENTS[0]) for store in (*MODES, "in-place")]
FILE_LOGS = ("sync-each-write", "sync-each-second")


def _setups(percents: Sequence[int]) -> list[Setup]:
    return [
        *map(Setup, FILE_LOGS),
        *(Setup(mode, percent) for mode in MODES for percent in (*percents, None)),
        Setup("in-place", percents[0]),
        Setup("in-place"),
    ]


def run(settings: Settings) -> Result:
    records, operations = (20_000, 200_000) if settings.quick else (50_000, 600_000)
    percents = (PERCENTS[0], PERCENTS[-1]) if settings.quick else PERCENTS
    setups = _setups(percents)
    long = _phases(settings.pool / "long", records, operations)
    scripts = {
        "sync-each-write": _phases(settings.pool / "synced", records, operations // 400),
        "in-place": _phases(settings.pool / "short", records, operations // 12),
    }
    data_bytes = records * RECORD_BYTES
    runs: dict[Setup, list[dict[str, Sample]]] = {}
    # A store's windows are compared with each other, so they run close together.
    for store, windows in groupby(setups, key=attrgetter("store")):
        phases = scripts.get(store, long)
        jobs = {each: partial(_run_store, each, settings, phases, data_bytes) for each in windows}
        rounds = HEADLINE_ROUNDS if store in MODES else ROUNDS
        runs |= interleave(jobs, FEWEST_ROUNDS if settings.quick else rounds)
    _check_answers(runs)

    throughput = {
        str(setup): {letter: estimate(_rates(runs, setup, letter)) for letter in LETTERS}
        for setup in setups
    }
    slowdown = {
        setup: {
            letter: paired_ratio(
                _rates(runs, setup, letter), _rates(runs, Setup(setup.store), letter)
            )
            for letter in LETTERS
        }
        for setup in setups
        if setup.percent
    }
    header = ["", *LETTERS.upper()]
    rows = [(name, *(e.median / 1e3 for e in row.values())) for name, row in throughput.items()]
    print_table("Thousand operations a second", header, rows)
    print_table("Limited over unlimited", header, [(s, *r.values()) for s, r in slowdown.items()])
    disk = _compare_with_disk(settings, runs, data_bytes * PERCENTS[0] // 100)
    _draw(settings, percents, throughput)

    means = {s.store: geometric_mean(e.median for e in slowdown[s].values()) for s in LIMITED}
    ratios = {"limited_over_unlimited": geometric_mean(means[mode] for mode in MODES)}
    ratios |= {f"{store}_limited_over_unlimited": mean for store, mean in means.items()}
    for log in FILE_LOGS:
        ratios[f"a_limited_over_{log}"] = geometric_mean(
            throughput[str(setup)]["a"].median / throughput[log]["a"].median
            for setup in LIMITED[: len(MODES)]
        )
    details = {
        "records": records,
        "operations": operations,
        "throughput": throughput,
        "limited_over_unlimited": {str(setup): row for setup, row in slowdown.items()},
        "disk": disk,
    }
    return Result({name.replace("-", "_"): value for name, value in ratios.items()}, details)


def _phases(folder: Path, records: int, operations: int) -> list[Phase]:
    sized = partial(replace, recordcount=records, operationcount=operations, insertorder="ordered")
    return write_phases([sized(standard_workload(letter)) for letter in LETTERS], folder)


def _run_store(
    setup: Setup, settings: Settings, phases: Sequence[Phase], data_bytes: int
) -> dict[str, Sample]:
    window = data_bytes * setup.percent // 100 if setup.percent else 1 << 62
    path = settings.pool / "store"
    try:
        command = [built("bench/softpm/softpm-store"), setup.store, path, window]
        output = run_program(*command, *(phase.path for phase in phases))
    finally:
        path.unlink(missing_ok=True)
    return {
        phase.name: Sample(
            phase.operations / float(seconds), digest, int(saved) / phase.operations, int(waits)
        )
        for phase, (seconds, digest, saved, waits) in zip(
            phases, map(str.split, output.splitlines()), strict=True
        )
    }


def _rates(runs: Runs, setup: Setup, letter: str) -> list[float]:
    return [samples[letter].throughput for samples in runs[setup]]


def _check_answers(runs: Runs) -> None:
    first: dict[str | None, list[str]] = {}
    for setup, rounds in runs.items():
        script = setup.store if setup.store in SLOW_STORES else None
        for samples in rounds:
            digests = [sample.digest for sample in samples.values()]
            if first.setdefault(script, digests) != digests:
                raise BentoError(f"{setup} gave other answers than an earlier run")


def _disk_bandwidth(path: Path, batch_bytes: int, *, scattered: bool) -> float:
    """Bytes a second, in batches of the saver's size that each end in fdatasync."""
    pages, batches = batch_bytes // PAGE, 64
    piece = os.urandom(PAGE if scattered else pages * PAGE)
    offsets = list(range(0, batches * pages * PAGE, len(piece)))
    if scattered:
        random.Random(0).shuffle(offsets)
    each = len(offsets) // batches
    with path.open("xb", buffering=0) as file:
        path.unlink()
        for offset in sorted(offsets):
            os.pwrite(file.fileno(), piece, offset)
        os.fsync(file.fileno())
        start = time.perf_counter()
        for batch in range(batches):
            for offset in sorted(offsets[batch * each : (batch + 1) * each]):
                os.pwrite(file.fileno(), piece, offset)
            os.fdatasync(file.fileno())
        return len(offsets) * len(piece) / (time.perf_counter() - start)


def _compare_with_disk(settings: Settings, runs: Runs, window: int) -> dict[str, object]:
    """What each store must save to keep its unlimited speed, beside what the disk takes."""
    probes = {
        name: partial(_disk_bandwidth, settings.pool / "probe", window // 4, scattered=scattered)
        for name, scattered in (("sequential", False), ("scattered", True))
    }
    disk = {name: median(rates) / 1e6 for name, rates in interleave(probes, 3).items()}
    print_table("The disk, synced as often as a 10% window", ["writes", "MB/s"], disk.items())
    needed, rows = {}, []
    for setup in LIMITED:
        available = disk["scattered" if setup.store == "in-place" else "sequential"]
        for letter in LETTERS:
            each = median(samples[letter].saved_per_operation for samples in runs[setup])
            speeds = (median(_rates(runs, s, letter)) for s in (Setup(setup.store), setup))
            wanted, reached = (each * speed / 1e6 for speed in speeds)
            waits = round(median(samples[letter].waits for samples in runs[setup]))
            name = f"{setup.store}, {letter.upper()}"
            needed[name] = wanted
            rows.append((name, wanted, reached, waits, "yes" if wanted > available else "no"))
    header = ["", "MB/s needed", "MB/s saved", "waits", "disk is the limit"]
    print_table("Saving at 10%", header, rows)
    return {"mb_per_s": disk, "needed_mb_per_s": needed}


def _draw(
    settings: Settings, percents: Sequence[int], throughput: Mapping[str, Mapping[str, Estimate]]
) -> None:
    with chart(settings, "softpm", "YCSB by save window", panels=len(LETTERS)) as panels:
        for panel, letter in zip(panels, LETTERS, strict=True):
            series = {log: [throughput[log][letter]] * len(percents) for log in FILE_LOGS}
            for mode in MODES:
                series[mode] = [throughput[str(Setup(mode, size))][letter] for size in percents]
                series[str(Setup(mode))] = [throughput[str(Setup(mode))][letter]] * len(percents)
            lines(panel, percents, series)
            panel.set(title=letter.upper(), xlabel="window, % of the data", xticks=percents)
        panels[0].set(ylabel="operations a second")
