"""How many crash states a run has."""

import math
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.run import Recording
from bento.judging.crash.storage.lines import LineOrder
from bento.judging.model import WORDS_PER_LINE

# Counting is exact up to this many writes. Its cost grows faster than the run.
_MOST_COUNTED = 20_000
_ROWS_PER_PASS = 1 << 20
_FLOAT_BITS = 52


class _Timeline(Protocol):
    recording: Recording
    order: LineOrder
    last_unsafe: NDArray[np.int32]

    @property
    def crash_points(self) -> NDArray[np.int32]: ...

    @property
    def external_steps(self) -> list[int]: ...


class StateCount(NamedTuple):
    total: int
    sizes: list[float] | None  # the logarithm of the count at each crash point, if it is exact


def count_states(timeline: _Timeline) -> StateCount:
    if len(timeline.recording.writes) > _MOST_COUNTED:
        return StateCount(_estimate(timeline), None)
    recording, last_unsafe = timeline.recording, timeline.last_unsafe.tolist()
    line_of = (recording.writes.word // WORDS_PER_LINE).tolist()
    by_durability = sorted(range(len(last_unsafe)), key=last_unsafe.__getitem__)
    lines: dict[int, list[int]] = defaultdict(list)
    counts: dict[int, int] = {}
    current, total, sizes = 1, 0, []
    executed = durable = 0
    told = -1

    def recount(changed: set[int]) -> int:
        before = math.prod(counts.get(line, 1) for line in changed)
        counts.update((line, timeline.order.count(lines[line])) for line in changed)
        return current // before * math.prod(counts[line] for line in changed)

    for step in timeline.crash_points.tolist():
        first = durable
        durable = bisect_left(by_durability, step, key=last_unsafe.__getitem__)
        changed = {line_of[index] for index in by_durability[first:durable]}
        for line in changed:
            lines[line] = [index for index in lines[line] if last_unsafe[index] >= step]
        current = recount(changed)
        told_before, told = told, bisect_left(timeline.external_steps, step)
        # Those that keep none of the new writes were counted at the point before.
        counted = current if told == told_before else 0
        ran_before, executed = executed, recording.writes_before(step)
        fresh = [index for index in range(ran_before, executed) if last_unsafe[index] >= step]
        for index in fresh:
            lines[line_of[index]].append(index)
        current = recount({line_of[index] for index in fresh})
        total += current - counted
        sizes.append(math.log10(current))
    return StateCount(total, sizes)


def _estimate(timeline: _Timeline) -> int:
    """Treats the writes that one barrier makes durable in one line as independent of all others."""
    writes, points = timeline.recording.writes, timeline.crash_points
    growth = np.zeros(len(points) + 1)
    for start in range(0, len(writes), _ROWS_PER_PASS):
        rows = slice(start, start + _ROWS_PER_PASS)
        until = timeline.last_unsafe[rows]
        rank = _ranks(
            writes.word[rows] // WORDS_PER_LINE * len(points) + points.searchsorted(until)
        )
        bits = np.where(timeline.order.in_order[rows], np.log2((rank + 2) / (rank + 1)), 1)
        np.add.at(growth, points.searchsorted(writes.step[rows], "right"), bits)
        np.subtract.at(growth, points.searchsorted(until, "right"), bits)
    bits = np.logaddexp2.reduce(growth.cumsum()[:-1])
    shift = max(int(bits) - _FLOAT_BITS, 0)
    return int(2 ** (bits - shift)) << shift


def _ranks(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many earlier rows are in each row's group."""
    order, rows = np.argsort(groups, kind="stable"), np.arange(len(groups))
    starts = np.maximum.accumulate(rows * (np.diff(groups[order], prepend=-1) != 0))
    ranks = np.empty_like(rows)
    ranks[order] = rows - starts
    return ranks
