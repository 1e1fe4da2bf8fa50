"""Latency, bandwidth and interference of the memory behind the pool, beside DRAM."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from bench.harness import (
    Estimate,
    Result,
    Settings,
    estimate,
    interleave,
    paired_ratio,
    print_table,
)
from bench.harness.charts import bars, chart, lines
from bento.rewriting.device.payoffs import REWRITES, measure_payoffs
from bento.rewriting.device.stopwatch import Pattern, Region, Stopwatch, Task, stopwatch

Column = TypeVar("Column")
Table = dict[str, dict[Column, Estimate]]

ROUNDS = 7
REGIONS: tuple[Region, ...] = ("dram", "pool")
PATTERNS: tuple[Pattern, ...] = ("same", "sequential", "random")
PERSISTS = {
    "clflush": "clflush_sfence",
    "clflushopt": "clflushopt_sfence",
    "clwb": "clwb_sfence",
    "non-temporal": "stream",
}
ACCESSES = {
    "load": "load",
    "store": "store",
    "store, clwb": "clwb_sfence",
    "non-temporal": "stream",
}
# 256 bytes is Optane's internal block; the sizes around it show whether a device has one.
ACCESS_SIZES = (64, 128, 192, 256, 320, 384, 512, 1024, 4096, 16384)
SCALING_SIZES = (256, 1 << 20)
DATABASE_TASKS = {
    "scan, dram": Task("load", "dram", "sequential", 4096),
    "scan, pool": Task("load", "pool", "sequential", 4096),
    "look-up, dram": Task("chase", "dram"),
    "look-up, pool": Task("chase", "pool"),
    "logging": Task("stream", "pool", "sequential", 128),
    "page writes": Task("stream", "pool", "random", 16384),
}
CORES = min(len(os.sched_getaffinity(0)), 128)


def run(settings: Settings) -> Result:
    region_bytes, milliseconds = (512 << 20, 10) if settings.quick else (2 << 30, 60)
    with stopwatch(region_bytes, settings.pool, milliseconds) as watch:
        reads, persists = _latency(settings, watch)
        by_size = _bandwidth_by_size(settings, watch)
        by_threads = _bandwidth_by_threads(settings, watch)
        interference = _interference(settings, watch)
        payoffs = measure_payoffs(watch)
    print_table(
        "Speed-up of each rewrite",
        ["rewrite", "hot lines", "cold lines", "verdict"],
        [(REWRITES[name].description, p.hot, p.cold, p.verdict) for name, p in payoffs.items()],
    )
    ratios = {
        "pool_over_dram_read_latency": reads["pool"].median / reads["dram"].median,
        "worst_interference": min(e.median for row in interference.values() for e in row.values()),
    }
    for access in ("load", "non-temporal"):
        dram, pool = (max(e.median for e in by_size[r][access].values()) for r in REGIONS)
        ratios[f"pool_over_dram_{access.replace('-', '_')}_bandwidth"] = pool / dram
    for pattern in PATTERNS if "clwb" in persists else ():
        ratios[f"clflush_over_clwb_{pattern}_latency"] = (
            persists["clflush"][pattern].median / persists["clwb"][pattern].median
        )
    details = {
        "read_latency_ns": reads,
        "persist_latency_ns": persists,
        "bandwidth_by_size_gb_per_s": by_size,
        "bandwidth_by_threads_gb_per_s": by_threads,
        "interference": interference,
        "rewrites": payoffs,
    }
    return Result(ratios, details)


def _measure(
    title: str, tasks: Mapping[str, Mapping[Column, Task]], figure: Callable[[Task], float]
) -> Table[Column]:
    runs = {(r, c): partial(figure, task) for r, row in tasks.items() for c, task in row.items()}
    samples = interleave(runs, ROUNDS)
    table = {r: {c: estimate(samples[r, c]) for c in row} for r, row in tasks.items()}
    _print(title, table)
    return table


def _print(title: str, table: Table[Column]) -> None:
    header = ["", *map(str, next(iter(table.values())))]
    print_table(title, header, [(r, *(e.median for e in row.values())) for r, row in table.items()])


def _series(table: Table[Column]) -> dict[str, list[Estimate]]:
    return {name: list(row.values()) for name, row in table.items()}


def _supported(watch: Stopwatch, kernels: Mapping[str, str]) -> dict[str, str]:
    return {name: kernel for name, kernel in kernels.items() if watch.supports(kernel)}


def _gigabytes_per_second(watch: Stopwatch, task: Task) -> float:
    return watch.rate(task) * task.block_bytes / 1e9


def _latency(settings: Settings, watch: Stopwatch) -> tuple[dict[Region, Estimate], Table[Pattern]]:
    chases = {"dependent loads": {region: Task("chase", region) for region in REGIONS}}
    (reads,) = _measure("Read latency, ns", chases, watch.nanoseconds).values()
    writes = {
        name: {pattern: Task(kernel, "pool", pattern) for pattern in PATTERNS}
        for name, kernel in _supported(watch, PERSISTS).items()
    }
    persists = _measure("Persist latency of a line with sfence, ns", writes, watch.nanoseconds)
    with chart(settings, "device-latency", "Latency", panels=2) as (left, right):
        left.bar(REGIONS, [reads[region].median for region in REGIONS])
        left.set(title="random read", ylabel="ns")
        bars(right, PATTERNS, _series(persists))
        right.set(title="persisting one line of the pool")
    return reads, persists


def _bandwidth_by_size(settings: Settings, watch: Stopwatch) -> dict[Region, Table[int]]:
    tables = {}
    title = f"Bandwidth of random accesses, {CORES} threads"
    with chart(settings, "device-sizes", title, panels=2) as panels:
        for panel, region in zip(panels, REGIONS, strict=True):
            tasks = {
                name: {size: Task(kernel, region, "random", size, CORES) for size in ACCESS_SIZES}
                for name, kernel in _supported(watch, ACCESSES).items()
            }
            heading = f"{title}: {region}, GB/s by bytes an access"
            tables[region] = _measure(heading, tasks, partial(_gigabytes_per_second, watch))
            lines(panel, ACCESS_SIZES, _series(tables[region]))
            panel.set(title=region, xlabel="bytes an access", ylabel="GB/s", xscale="log")
    return tables


def _bandwidth_by_threads(settings: Settings, watch: Stopwatch) -> dict[str, Table[int]]:
    counts = sorted({min(1 << power, CORES) for power in range(CORES.bit_length() + 1)})
    cases = [(region, size) for region in REGIONS for size in SCALING_SIZES]
    tables = {}
    with chart(settings, "device-threads", "Bandwidth by threads", panels=len(cases)) as panels:
        for panel, (region, size) in zip(panels, cases, strict=True):
            tasks = {
                name: {count: Task(kernel, region, "random", size, count) for count in counts}
                for name, kernel in _supported(watch, ACCESSES).items()
            }
            case = f"{region}, {size} bytes"
            heading = f"Bandwidth: {case}, GB/s by threads"
            tables[case] = _measure(heading, tasks, partial(_gigabytes_per_second, watch))
            lines(panel, counts, _series(tables[case]))
            panel.set(title=case, xlabel="threads", ylabel="GB/s", xticks=counts)
    return tables


def _interference(settings: Settings, watch: Stopwatch) -> Table[str]:
    """Each task takes half of the cores, so that the two compete for memory alone."""
    tasks = {name: replace(t, threads=max(1, CORES // 2)) for name, t in DATABASE_TASKS.items()}
    table = {}
    for name, task in tasks.items():
        runs = {other: partial(watch.rate, task, tasks[other]) for other in tasks}
        rates = interleave({"alone": partial(watch.rate, task), **runs}, ROUNDS)
        table[name] = {other: paired_ratio(rates[other], rates["alone"]) for other in tasks}
    title = "Speed beside another task, over speed alone"
    _print(title, table)
    with chart(settings, "device-interference", title) as (panel,):
        beside = {f"beside {other}": [row[other] for row in table.values()] for other in tasks}
        bars(panel, [name.replace(", ", "\n") for name in tasks], beside)
    return table
