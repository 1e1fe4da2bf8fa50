"""Intel's write-ahead logging study: the latency of a durable append, by files, PMDK and PopLog."""

from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

from bench.harness import Estimate, Result, Settings, built, estimate, interleave, print_table
from bench.harness.charts import chart, lines
from bench.harness.machine import Machine, describe
from bench.runtime import AS_PM, measure

NEEDS_DISK = True

FEWEST_FOR_TAIL = 10_000
VOLATILE_FILESYSTEMS = {"tmpfs", "ramfs"}


@dataclass(frozen=True)
class Method:
    title: str
    appender: str
    # Whether it relies on flushes and fences, where the others ask the kernel to sync.
    flushes: bool

    def is_durable_on(self, machine: Machine) -> bool:
        return machine.dax if self.flushes else machine.pool_filesystem not in VOLATILE_FILESYSTEMS


METHODS = {
    "empty": Method("fdatasync, empty file", "empty", flushes=False),
    "fallocated": Method("fdatasync, fallocated", "fallocated", flushes=False),
    "prefilled": Method("fdatasync, prefilled", "prefilled", flushes=False),
    "poplog_synced": Method("PopLog, default pool", "poplog", flushes=False),
    "libpmemblk": Method("libpmemblk", "libpmemblk", flushes=True),
    "libpmemlog": Method("libpmemlog", "libpmemlog", flushes=True),
    "libpmem": Method("libpmem watermark", "libpmem", flushes=True),
    "libpmemobj": Method("libpmemobj watermark", "libpmemobj", flushes=True),
    "poplog": Method("PopLog", "poplog", flushes=True),
}


@dataclass(frozen=True)
class Row:
    durable: bool
    mean_us: list[Estimate]
    # Over all the appends of all rounds.
    p9999_us: list[float]
    appends: list[int]


def _measure(settings: Settings, method: Method, size: int) -> list[float]:
    appends = 20_000 if method.flushes and not settings.quick else 5000
    seconds = 0.25 if settings.quick else 1
    env = AS_PM if method.flushes else {"PMR_ASSUME_PM": "0"}
    program = built("bench/runtime/pmr_measure")
    return measure(
        program, settings.pool, "latency", method.appender, size, appends, seconds, env=env
    )


def _row(durable: bool, runs_by_size: list[list[list[float]]]) -> Row:
    row = Row(durable, [], [], [])
    for runs in runs_by_size:
        appends = int(sum(run[0] for run in runs))
        slowest = sorted((latency for run in runs for latency in run[2:]), reverse=True)
        row.appends.append(appends)
        row.mean_us.append(estimate([run[1] / 1000 for run in runs]))
        row.p9999_us.append(slowest[appends // FEWEST_FOR_TAIL] / 1000)
    return row


def _print(rows: dict[str, Row], sizes: list[int]) -> None:
    header = ["method", "durable here", *map(str, sizes)]
    means, tails = [], []
    for name, row in rows.items():
        lead = [METHODS[name].title, "yes" if row.durable else "no"]
        means.append([*lead, *(f"{mean.median:,.2f}" for mean in row.mean_us)])
        marks = ["*" if count < FEWEST_FOR_TAIL else " " for count in row.appends]
        cells = zip(row.p9999_us, marks, strict=True)
        tails.append([*lead, *(f"{tail:,.1f}{mark}" for tail, mark in cells)])
    print_table("Mean latency in microseconds, by entry bytes", header, means)
    print_table("P99.99 latency in microseconds, by entry bytes", header, tails)
    print(f"\n* The slowest append: fewer than {FEWEST_FOR_TAIL:,} fitted in the time.")
    print("Flushes and fences are durable only on DAX. A sync is, if the disk honours it.")


def _draw(settings: Settings, rows: dict[str, Row], sizes: list[int]) -> None:
    with chart(settings, "wal", "Latency of a log append", panels=2) as (mean, tail):
        titled = {METHODS[name].title: row for name, row in rows.items()}
        lines(mean, sizes, {title: row.mean_us for title, row in titled.items()})
        tails = {title: [estimate([us]) for us in row.p9999_us] for title, row in titled.items()}
        lines(tail, sizes, tails)
        for panel, title in ((mean, "mean"), (tail, "P99.99")):
            for drawn, row in zip(panel.containers, rows.values(), strict=True):
                drawn[0].set_linestyle("-" if row.durable else "--")
            panel.set_xscale("log", base=2)
            panel.set_xticks(sizes, map(str, sizes))
            panel.autoscale(axis="y")
            panel.set(yscale="log", title=title, ylabel="microseconds")
            panel.set_xlabel("entry bytes (dashed: not durable here)")


def run(settings: Settings) -> Result:
    sizes = [64, 512, 4096] if settings.quick else [64, 128, 256, 512, 1024, 2048, 4096]
    samples = [
        interleave(
            {name: partial(_measure, settings, method, size) for name, method in METHODS.items()},
            rounds=3,
        )
        for size in sizes
    ]
    machine = describe(settings.pool)
    rows = {
        name: _row(method.is_durable_on(machine), [at[name] for at in samples])
        for name, method in METHODS.items()
    }
    _print(rows, sizes)
    _draw(settings, rows, sizes)

    def speed_over(name: str, baseline: str) -> float:
        pairs = zip(rows[baseline].mean_us, rows[name].mean_us, strict=True)
        return geometric_mean(slow.median / fast.median for slow, fast in pairs)

    # Only like is compared with like: both sides of a ratio sync, or both flush.
    compared = [("prefilled", "empty"), ("fallocated", "empty"), ("poplog_synced", "prefilled")]
    compared += [("poplog", name) for name in METHODS if name.startswith("libpmem")]
    return Result(
        {f"{name}_over_{baseline}": speed_over(name, baseline) for name, baseline in compared},
        {"sizes": sizes, "rows": rows},
    )
