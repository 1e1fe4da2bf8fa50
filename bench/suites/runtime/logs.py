"""The paper's figure 8: appends against the size of an entry, packed and padded."""

from functools import partial

from bench.harness import Result, Settings, interleave, one_core, paired_ratio, print_table
from bench.harness.charts import chart, lines
from bench.suites.runtime.common import mean_ratio, measure_tuned, millions_a_second, rounds

KINDS = {
    "classic": "Classic",
    "header": "Header",
    "dancing": "Header, dancing",
    "rawl": "RAWL",
    "poplog": "PopLog",
}
PACKINGS = ("packed", "padded")
APPENDS = 20_000


def _series(packing: str) -> dict[str, str]:
    return {"libpmemlog": "libpmemlog"} | {
        title: f"{kind}-{packing}" for kind, title in KINDS.items()
    }


@one_core()
def run(settings: Settings) -> Result:
    sizes = [56, 256, 512] if settings.quick else [56, 64, 120, 128, 192, 256, 384, 512]
    methods = list(_series("packed").values()) + [f"{kind}-padded" for kind in KINDS]

    def nanoseconds(method: str, size: int) -> float:
        return measure_tuned(settings, "append", method, size, APPENDS)[0]

    times = {
        size: interleave(
            {method: partial(nanoseconds, method, size) for method in methods}, rounds(settings)
        )
        for size in sizes
    }
    rates = {
        method: [millions_a_second(times[size][method]) for size in sizes] for method in methods
    }
    print_table(
        "Logs: million appends a second, by payload bytes",
        ["log", *map(str, sizes)],
        [[method, *(rate.median for rate in row)] for method, row in rates.items()],
    )
    with chart(settings, "runtime-logs", "Log appends", panels=2) as panels:
        for panel, packing in zip(panels, PACKINGS, strict=True):
            lines(panel, sizes, {title: rates[name] for title, name in _series(packing).items()})
            panel.set(title=packing, xlabel="payload bytes", ylabel="million appends a second")

    def poplog_over(method: str) -> float:
        return mean_ratio([paired_ratio(at[method], at["poplog-padded"]) for at in times.values()])

    return Result(
        {
            "poplog_over_classic": poplog_over("classic-padded"),
            "poplog_over_libpmemlog": poplog_over("libpmemlog"),
        },
        {"logs": {"sizes": sizes, "million_a_second": rates}},
    )
