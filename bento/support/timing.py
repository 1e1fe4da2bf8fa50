"""Comparing noisy measurements: interleaved rounds, medians and their confidence intervals."""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Name = TypeVar("Name")
Sample = TypeVar("Sample")

CONFIDENCE = 0.95
# With fewer samples, not even the smallest and largest enclose the median at CONFIDENCE.
FEWEST_ROUNDS = 6


@dataclass(frozen=True)
class Estimate:
    """A median, and an interval that holds the true median with probability `confidence`."""

    median: float
    low: float
    high: float
    confidence: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        return f"{self.median:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)


def estimate(samples: Sequence[float]) -> Estimate:
    """The interval comes from the sign test, so it assumes nothing about the noise's shape."""
    ordered = sorted(samples)

    def coverage(trimmed: int) -> float:
        tail = sum(math.comb(len(ordered), below) for below in range(trimmed + 1))
        return 1 - 2 * tail / (1 << len(ordered))

    trimmed = 0
    while coverage(trimmed + 1) >= CONFIDENCE:
        trimmed += 1
    median = statistics.median(ordered)
    return Estimate(median, ordered[trimmed], ordered[-1 - trimmed], coverage(trimmed))


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """Divide round by round, which cancels the drift that two neighbouring runs share."""
    return estimate([top / bottom for top, bottom in zip(numerators, denominators, strict=True)])


def interleave(
    runs: Mapping[Name, Callable[[], Sample]], rounds: int, *, warm_up: bool = False
) -> dict[Name, list[Sample]]:
    """Call every run once a round, in a fresh order each time, and return what each gave."""
    if warm_up:
        for run in runs.values():
            run()
    samples: dict[Name, list[Sample]] = {name: [] for name in runs}
    order, shuffler = list(runs), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(runs[name]())
    return samples
