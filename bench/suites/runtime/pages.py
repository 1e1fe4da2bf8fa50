"""The paper's figure 7: flushes of 16 KiB pages, against dirty lines and against threads."""

import os
from statistics import median

from bench.harness import Estimate, Result, Settings, paired_ratio, print_table
from bench.harness.charts import chart, lines
from bench.suites.runtime.common import PAGE_COUNT, measure_tuned, millions_a_second, rounds

METHODS = {
    "libpmemblk": "libpmemblk",
    "whole": "CoW, page in DRAM",
    "cow": "CoW, dirty lines in DRAM",
    "microlog": "micro log",
    "hybrid": "hybrid",
}
FLUSHES = 3000
SCALING_LINES = 16


def run(settings: Settings) -> Result:
    dirty = [1, 4, 16, 64, 256] if settings.quick else [1, 4, 8, 16, 32, 64, 128, 256]
    cores = len(os.sched_getaffinity(0))
    threads = [count for count in (1, 2, 4, 7, 11, 16) if count <= cores]
    several = max(count for count in threads if count <= 7)
    figures = {
        "1 thread": [(count, 1) for count in dirty],
        f"{several} threads": [(count, several) for count in dirty],
        f"{SCALING_LINES} dirty lines": [(SCALING_LINES, count) for count in threads],
    }
    points = sorted({point for figure in figures.values() for point in figure})
    experiments = [(method, *point) for point in points for method in METHODS]

    times: dict[tuple[str, int, int], list[float]] = {each: [] for each in experiments}
    thresholds = []
    for _ in range(rounds(settings)):
        # Neighbours are compared, so they take turns at going first.
        experiments.reverse()
        words = [":".join(map(str, each)) for each in experiments]
        *measured, threshold = measure_tuned(
            settings, "pages", PAGE_COUNT, PAGE_COUNT, FLUSHES, *words
        )
        thresholds.append(threshold)
        for experiment, nanoseconds in zip(experiments, measured, strict=True):
            times[experiment].append(nanoseconds)

    rates: dict[str, dict[str, list[Estimate]]] = {
        name: {
            title: [millions_a_second(times[(method, *point)]) for point in figure]
            for method, title in METHODS.items()
        }
        for name, figure in figures.items()
    }
    with chart(settings, "runtime-pages", "Flushing 16 KiB pages", panels=len(rates)) as panels:
        for panel, (name, series) in zip(panels, rates.items(), strict=True):
            axis, xs = ("threads", threads) if panel is panels[-1] else ("dirty lines", dirty)
            print_table(
                f"Pages, {name}: million a second, by {axis}",
                ["method", *map(str, xs)],
                [[title, *(rate.median for rate in row)] for title, row in series.items()],
            )
            lines(panel, xs, series)
            panel.set_xscale("log", base=2)
            panel.set_xticks(xs, map(str, xs))
            panel.set(title=name, xlabel=axis, ylabel="million pages a second")
    print(f"The hybrid's calibrated threshold: {median(thresholds):.0f} dirty lines")

    # Against the faster of the two forms of copy-on-write.
    over_cow = min(
        paired_ratio(times[cow, 4, 1], times["microlog", 4, 1]).median for cow in ("whole", "cow")
    )
    details = {"dirty_lines": dirty, "threads": threads, "threshold": median(thresholds)}
    return Result(
        {"microlog_over_cow": over_cow}, {"pages": {**details, "million_a_second": rates}}
    )
