"""The paper's figure 10: in-place writes and reads, in sequence and at random."""

from functools import partial

from bench.harness import Result, Settings, built, interleave, one_core, paired_ratio, print_table
from bench.harness.charts import chart, lines
from bench.runtime import AS_PM, measure
from bench.suites.runtime.common import millions_a_second, rounds

METHODS = {
    "CoW": ("cow", AS_PM),
    "log": ("log", AS_PM),
    "FAM, scalar": ("fam", {**AS_PM, "PMR_SIMD": "sse2"}),
    "FAM": ("fam", AS_PM),
}
ORDERS = ("sequential", "random")
OPERATIONS = ("writes", "reads", "dependent reads")
CELLS = 1_000_000
ACCESSES = 50_000


@one_core()
def run(settings: Settings) -> Result:
    sizes = [16, 64] if settings.quick else [16, 32, 48, 64]
    program = built("bench/runtime/pmr_measure")

    def nanoseconds(method: str, size: int) -> list[float]:
        kind, env = METHODS[method]
        return measure(program, settings.pool, "cells", kind, size, CELLS, ACCESSES, env=env)

    times = {
        size: interleave(
            {method: partial(nanoseconds, method, size) for method in METHODS}, rounds(settings)
        )
        for size in sizes
    }
    columns = [f"{order} {operation}" for order in ORDERS for operation in OPERATIONS]
    rates = {
        column: {
            method: [millions_a_second(row[index] for row in times[size][method]) for size in sizes]
            for method in METHODS
        }
        for index, column in enumerate(columns)
    }
    for order in ORDERS:
        title = f"In-place updates, {order}"
        print_table(
            f"{title}: million a second, by value bytes",
            ["method", *map(str, sizes)],
            [
                [f"{operation}: {method}", *(rate.median for rate in row)]
                for operation in OPERATIONS
                for method, row in rates[f"{order} {operation}"].items()
            ],
        )
        with chart(settings, f"runtime-cells-{order}", title, panels=3) as panels:
            for panel, operation in zip(panels, OPERATIONS, strict=True):
                lines(panel, sizes, rates[f"{order} {operation}"])
                panel.set(title=operation, xlabel="value bytes", ylabel="million a second")
                panel.set_xticks(sizes)

    cow, fam = ([row[0] for row in times[16][method]] for method in ("CoW", "FAM"))
    return Result(
        {"fam16_over_cow16": paired_ratio(cow, fam).median},
        {"cells": {"sizes": sizes, "million_a_second": rates}},
    )
