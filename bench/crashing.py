"""Images a second of `bento crashtest`, for the `tool` suite."""

import random
import time
from functools import partial
from pathlib import Path

import bento
from bench.harness import Result, Settings, built, estimate, interleave, paired_ratio, print_table

MEGABYTE = 1 << 20
FULL, SPARSE, LARGE, WRITING = (
    "64 MB, full of data",
    "64 MB, sparse",
    "1 GB, sparse",
    "64 MB, full of data, checker writes",
)
_RECORDS, _BUDGET = 600, 2000


def measure(settings: Settings) -> Result:
    """Time whole crash tests of the same stores, the recording and the first copies included."""
    scatter = built("bench/scatter/scatter")
    full = settings.pool / "full.pool"
    full.write_bytes(random.Random(0).randbytes(64 * MEGABYTE))
    trivial, writing = ["true", "{}"], [str(scatter), "{}", "1"]

    def rate(pool: Path, checker: list[str], images: int = _BUDGET) -> float:
        start = time.perf_counter()
        result = bento.crashtest([scatter, pool, str(_RECORDS)], checker, budget=images)
        seconds = time.perf_counter() - start
        if not result.passed or result.tried != images:
            raise bento.BentoError(f"the crash test of {pool} stopped after {result.tried} images")
        return images / seconds

    runs = {
        FULL: partial(rate, full, trivial),
        SPARSE: partial(rate, _sparse(settings.pool / "sparse.pool", 64), trivial),
        LARGE: partial(rate, _sparse(settings.pool / "large.pool", 1024), trivial),
    }
    if not settings.quick:
        runs[WRITING] = partial(rate, full, writing, _BUDGET // 4)
    rates = interleave(runs, 1 if settings.quick else 3)
    medians = {name: estimate(samples).median for name, samples in rates.items()}
    rows = [[name, f"{median:,.0f}"] for name, median in medians.items()]
    print_table("bento crashtest", ["pool", "images a second"], rows)
    ratios = {
        "crash_images_per_second": medians[FULL],
        "crash_cost_1gb_over_64mb": paired_ratio(rates[SPARSE], rates[LARGE]).median,
    }
    return Result(ratios, {"crash_images_per_second": medians})


def _sparse(path: Path, megabytes: int) -> Path:
    with path.open("wb") as file:
        file.truncate(megabytes * MEGABYTE)
    return path
