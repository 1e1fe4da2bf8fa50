"""YCSB's distributions, over whole arrays."""

import math

import numpy as np
from numpy.typing import NDArray

from bench.ycsb.workload import Workload

Numbers = NDArray[np.int64]

THETA = 0.99
# YCSB draws scrambled ranks from this many items whatever the key count, with this zeta.
_SCRAMBLED_ITEMS, _SCRAMBLED_ZETA = 10**10, 26.46902820178302
_FNV_OFFSET, _FNV_PRIME = 0xCBF29CE484222325, 1099511628211


def fnv_hash(numbers: Numbers) -> Numbers:
    """FNV-1a of the 8 bytes, and then the absolute value, as YCSB has it."""
    digest = np.full(len(numbers), _FNV_OFFSET, np.uint64)
    for column in np.ascontiguousarray(numbers, "<i8").view(np.uint8).reshape(-1, 8).T:
        digest ^= column
        digest *= np.uint64(_FNV_PRIME)
    return np.abs(digest.view(np.int64))


def _ranks(random: np.random.Generator, items: Numbers, zeta: NDArray[np.float64]) -> Numbers:
    """The method of Gray et al., "Quickly generating billion-record synthetic databases"."""
    uniform, zeta_two = random.random(len(items)), 1 + 0.5**THETA
    # One or two items never reach the general formula, which is undefined for them.
    with np.errstate(all="ignore"):
        eta = (1 - (2 / items) ** (1 - THETA)) / (1 - zeta_two / zeta)
        general = items * (eta * uniform - eta + 1) ** (1 / (1 - THETA))
    ranks = np.select([uniform * zeta < 1, uniform * zeta < zeta_two], [0, 1], general)
    return np.minimum(ranks.astype(np.int64), items - 1)


def zipfian(random: np.random.Generator, items: Numbers) -> Numbers:
    """For each count in `items`, a rank below it; 0 is the most frequent."""
    zetas = np.cumsum(np.arange(1, items.max(initial=1) + 1) ** -THETA)
    return _ranks(random, items, zetas[items - 1])


def _scrambled_zipfian(random: np.random.Generator, count: int, items: int) -> Numbers:
    ranks = _ranks(random, np.full(count, _SCRAMBLED_ITEMS), np.full(count, _SCRAMBLED_ZETA))
    return fnv_hash(ranks) % items


def choose_records(random: np.random.Generator, workload: Workload, existing: Numbers) -> Numbers:
    """A record for each request, where `existing` is the number of records at that request."""
    chosen = _draw(random, workload, existing, len(existing))
    again = np.flatnonzero((chosen < 0) | (chosen >= existing))
    while len(again):
        chosen[again] = _draw(random, workload, existing[again], len(existing))
        again = again[(chosen[again] < 0) | (chosen[again] >= existing[again])]
    return chosen


def _draw(
    random: np.random.Generator, workload: Workload, existing: Numbers, requests: int
) -> Numbers:
    count, records = len(existing), workload.loaded
    match workload.requestdistribution:
        case "zipfian":
            # Room for the coming inserts keeps the popular records the same as the table grows.
            coming = int(2 * requests * workload.insertproportion / sum(workload.proportions))
            return _scrambled_zipfian(random, count, records + coming + 1)
        case "latest":
            return existing - 1 - zipfian(random, existing)
        case "sequential":
            return np.arange(count, dtype=np.int64) % records
        case "hotspot":
            hot = int(records * workload.hotspotdatafraction)
            in_hot = random.integers(0, max(hot, 1), count)
            in_cold = random.integers(min(hot, records - 1), records, count)
            return np.where(random.random(count) < workload.hotspotopnfraction, in_hot, in_cold)
        case "exponential":
            rate = -math.log(1 - workload.exponential_percentile / 100)
            ages = random.exponential(records * workload.exponential_frac / rate, count)
            return existing - 1 - ages.astype(np.int64)
        case _:
            return random.integers(0, records, count)


def scan_lengths(random: np.random.Generator, workload: Workload, count: int) -> Numbers:
    choices = workload.maxscanlength - workload.minscanlength + 1
    if workload.scanlengthdistribution == "zipfian":
        return workload.minscanlength + zipfian(random, np.full(count, choices))
    return workload.minscanlength + random.integers(0, choices, count)
