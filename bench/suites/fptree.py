"""FP-Tree's inserts and lookups by the size of the interleaved group, beside the plain ones."""

import random
from pathlib import Path

from bench.harness import Result, Settings, built, estimate, paired_ratio, print_table, run_program
from bench.harness.charts import chart, lines

PLAIN = 0
GROUPS = (1, 2, 4, 8, 16, 32, 64)
# Always the largest group: picking the best of several noisy figures would flatter the ratio.
HEADLINE_GROUP = 64
OPERATIONS = ("insert", "lookup")
PER_RUN = 40_000

Rates = dict[str, dict[int, list[float]]]


def run(settings: Settings) -> Result:
    keys, rounds = (8_000_000, 9) if settings.quick else (32_000_000, 41)
    rates = _measure(settings.pool / "fptree", keys, rounds)
    throughput = {
        operation: {group: estimate(samples) for group, samples in row.items()}
        for operation, row in rates.items()
    }
    speed_ups = {
        operation: {group: paired_ratio(row[group], row[PLAIN]) for group in GROUPS}
        for operation, row in rates.items()
    }
    print_table(
        f"A tree of {keys:,} keys",
        ["group", "M inserts/s", "over plain", "M lookups/s", "over plain"],
        [
            [group or "plain"]
            + [
                cell
                for name in OPERATIONS
                for cell in (throughput[name][group].median / 1e6, speed_ups[name].get(group))
            ]
            for group in (PLAIN, *GROUPS)
        ],
    )
    with chart(settings, "fptree", "FP-Tree by group size", panels=2) as panels:
        for panel, (operation, row) in zip(panels, throughput.items(), strict=True):
            series = {"plain": [row[PLAIN]] * len(GROUPS), "interleaved": [row[g] for g in GROUPS]}
            lines(panel, GROUPS, series)
            panel.set(title=f"{operation}s", xlabel="group size", ylabel="a second", xscale="log")
            panel.set_xticks(GROUPS, [str(group) for group in GROUPS])
            panel.minorticks_off()
    ratios = {
        f"interleaved_{operation}_over_plain": row[HEADLINE_GROUP].median
        for operation, row in speed_ups.items()
    }
    return Result(ratios, {"keys": keys, "throughput": throughput, "over_plain": speed_ups})


def _measure(pool: Path, keys: int, rounds: int) -> Rates:
    """All rounds share one process and one tree, which takes far longer to load than to time."""
    sizes, chance = (PLAIN, *GROUPS), random.Random(0)
    order = [group for _ in range(rounds) for group in chance.sample(sizes, len(sizes))]
    output = run_program(built("targets/fptree-interleaved"), "time", pool, keys, PER_RUN, *order)
    rates: Rates = {operation: {group: [] for group in sizes} for operation in OPERATIONS}
    for group, line in zip(order, output.splitlines(), strict=True):
        for operation, rate in zip(OPERATIONS, line.split(), strict=True):
            rates[operation][group].append(float(rate))
    return rates
