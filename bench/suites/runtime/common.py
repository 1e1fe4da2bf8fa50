"""What the studies of the runtime suite share."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from bench.harness import Estimate, Settings, built, estimate
from bench.runtime import measure

PAGE_COUNT = 8192  # 128 MiB of pages, and as much of buffers: several times the cache


def rounds(settings: Settings) -> int:
    return 3 if settings.quick else 7


def measure_tuned(settings: Settings, command: str, *arguments: object) -> list[float]:
    return measure(built("bench/runtime/pmr_measure"), settings.pool, command, *arguments)


def millions_a_second(nanoseconds: Iterable[float]) -> Estimate:
    return estimate([1000 / each for each in nanoseconds])


def mean_ratio(ratios: Sequence[Estimate]) -> float:
    return geometric_mean(ratio.median for ratio in ratios)
