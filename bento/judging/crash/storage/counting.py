"""How many crash states a run has."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.run import Recording
from bento.judging.crash.storage.file_model import FileModel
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
    files: FileModel

    @property
    def crash_points(self) -> NDArray[np.int32]: ...

    @property
    def external_steps(self) -> list[int]: ...


class StateCount(NamedTuple):
    total: int
    sizes: list[float] | None  # the logarithm of the count at each crash point, if it is exact
    has_files: bool = False  # then `sizes` leave them out, and `total` is an estimate


def count_states(timeline: _Timeline) -> StateCount:
    count, bits = _count_for_pools(timeline), _bits_for_files(timeline)
    if bits is None:
        return count
    if count.sizes is None:
        bits += math.log2(max(count.total / len(bits), 1))
    else:
        bits += np.array(count.sizes) * math.log2(10)
    return StateCount(_power_of_two(np.logaddexp2.reduce(bits)), count.sizes, True)


def _bits_for_files(timeline: _Timeline) -> NDArray[np.float64] | None:
    """The logarithm of the choices at each crash point, or None if no change can be lost."""
    history, until, points = (
        timeline.recording.files,
        timeline.files.last_unsafe,
        timeline.crash_points,
    )
    if not len(points) or not (until > history.steps).any():
        return None
    earlier, bits = Counter[object](), []
    for change, synced in zip(history.changes, until.tolist(), strict=True):
        place = change.names[0][0][0] if change.names else change.inode
        choices = 0.0
        for cell, parts, ways in (
            (change.first_sector, change.sectors, 1),
            (None, 1, change.stages),
        ):
            rank = earlier[place, synced, cell]
            earlier[place, synced, cell] += ways
            choices += parts * math.log2((rank + ways + 1) / (rank + 1))
        bits.append(choices)
    growth = np.zeros(len(points) + 1)
    np.add.at(growth, points.searchsorted(history.steps, "right"), bits)
    np.subtract.at(growth, points.searchsorted(until, "right"), bits)
    return growth.cumsum()[:-1]


def _count_for_pools(timeline: _Timeline) -> StateCount:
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
    return _power_of_two(np.logaddexp2.reduce(growth.cumsum()[:-1]))


def _power_of_two(bits: float) -> int:
    shift = max(int(bits) - _FLOAT_BITS, 0)
    return int(2 ** (bits - shift)) << shift


def _ranks(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many earlier rows are in each row's group."""
    order, rows = np.argsort(groups, kind="stable"), np.arange(len(groups))
    starts = np.maximum.accumulate(rows * (np.diff(groups[order], prepend=-1) != 0))
    ranks = np.empty_like(rows)
    ranks[order] = rows - starts
    return ranks
