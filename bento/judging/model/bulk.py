"""The rules of durability.py, applied to a whole run at once as arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bento.judging.model.durability import (
    FENCING,
    PERSISTS_AT_FENCE,
    PERSISTS_AT_ONCE,
    WORD,
    Reading,
    Route,
    keeps_line_order,
    route_of,
)
from bento.running.events import LINE
from bento.support.sorting import stable_order

NEVER = int(np.iinfo(np.int64).max)
WORDS_PER_LINE = LINE // WORD
_ROWS_PER_PASS = 1 << 20
_ROUTE_BY_FLAGS = np.array([route_of(flags) for flags in range(256)], np.uint8)

Column = NDArray[np.integer[Any]]
Steps = NDArray[np.int64]


@dataclass(frozen=True)
class WriteColumns:
    """Writes in the order of their steps. The words of one store share a step."""

    step: Column
    word: Column  # its line is word // WORDS_PER_LINE
    thread: Column
    route: Column


@dataclass(frozen=True)
class BarrierColumns:
    """Flushes, msyncs and fences, in the order of their steps. Rows of other kinds are ignored.

    A locked store has a row of kind LOCKED, at the step of its write or just before it.
    """

    step: Column
    kind: Column
    thread: Column
    line: Column
    lines: Column  # how many it covers from there on: 1 for a flush, or 0 outside PM


def routes_of(flags: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return _ROUTE_BY_FLAGS[flags]


def durable_steps(
    writes: WriteColumns,
    barriers: BarrierColumns,
    reading: Reading = "px86",
    persistent_caches: bool = False,
) -> Steps:
    """For each write, the step of the barrier that makes it durable, or NEVER.

    A crash just before that step is the last that can lose the write. Where persistent caches need
    no barrier, it is the step after the write's own.
    """
    durable = _written_back(writes, barriers)
    streamed = np.flatnonzero(writes.route == Route.NON_TEMPORAL.value)
    draining = FENCING + PERSISTS_AT_ONCE if persistent_caches else FENCING
    drained = next_of_thread(barriers, draining, writes.thread[streamed], writes.step[streamed])
    durable[streamed] = np.minimum(durable[streamed], drained)
    if persistent_caches:
        cached = writes.route != Route.NON_TEMPORAL.value
        durable[cached] = writes.step[cached] + 1
    if len(streamed):
        _include_predecessors(writes, durable, streamed, reading)
    return durable


def next_of_thread(
    barriers: BarrierColumns, kinds: tuple[int, ...], thread: Column, step: Column
) -> Steps:
    """The step of each thread's first barrier of these kinds after a step, or NEVER."""
    own = np.flatnonzero(is_among(barriers.kind, kinds))
    steps = barriers.step[own]
    return earliest_after(barriers.thread[own], steps, steps, thread, step)


def is_among(column: Column, kinds: tuple[int, ...]) -> NDArray[np.bool_]:
    """np.isin, which is slow for so few values."""
    found = np.zeros(len(column), np.bool_)
    for kind in kinds:
        found |= column == int(kind)
    return found


def earliest_after(
    groups: Column, steps: Column, values: Column, wanted: Column, after: Column
) -> Steps:
    """For each wanted group: the least value among its rows with a later step, or NEVER.

    The rows are in the order of their steps.
    """
    found = np.full(len(wanted), NEVER, np.int64)
    if not len(groups) or not len(wanted):
        return found
    order = stable_order(groups)
    names, ranks = _dense(groups[order])
    least = _suffix_minimum(ranks, values[order])
    span = max(int(steps.max()), int(after.max())) + 1
    keys = ranks * span + steps[order]
    for start in range(0, len(wanted), _ROWS_PER_PASS):
        # Searching is far faster in ascending order.
        part = start + stable_order(wanted[start : start + _ROWS_PER_PASS])
        ascending = wanted[part]
        rank = np.minimum(names.searchsorted(ascending), len(names) - 1)
        row = keys.searchsorted(rank * span + after[part], "right")
        inside = np.minimum(row, len(keys) - 1)
        hit = (names[rank] == ascending) & (row == inside) & (ranks[inside] == rank)
        found[part] = np.where(hit, least[inside], NEVER)
    return found


def _written_back(writes: WriteColumns, barriers: BarrierColumns) -> Steps:
    """A range is cut into aligned blocks of 1, 2, 4... lines, so that a large one costs little."""
    rows = np.flatnonzero(is_among(barriers.kind, PERSISTS_AT_ONCE + PERSISTS_AT_FENCE))
    steps = barriers.step[rows].astype(np.int64)
    done = steps.copy()
    weak = is_among(barriers.kind[rows], PERSISTS_AT_FENCE)
    done[weak] = next_of_thread(barriers, FENCING, barriers.thread[rows[weak]], steps[weak])
    first = barriers.line[rows].astype(np.int64)
    end = first + barriers.lines[rows]
    durable = np.full(len(writes.step), NEVER, np.int64)
    block = writes.word.astype(np.int64) // WORDS_PER_LINE
    while (left := first < end).any():
        first, end, steps, done = first[left], end[left], steps[left], done[left]
        # Each range gives up the odd block at either end, and goes on with blocks twice as large.
        row, side = np.nonzero(np.stack([first & 1 == 1, end & 1 == 1], axis=1))
        blocks = np.where(side, end[row] - 1, first[row])
        found = earliest_after(blocks, steps[row], done[row], block, writes.step)
        np.minimum(durable, found, out=durable)
        first, end = (first + 1) >> 1, end >> 1
        block >>= 1
    return durable


def _include_predecessors(
    writes: WriteColumns, durable: Steps, streamed: Column, reading: Reading
) -> None:
    """A flush covers a whole line, so only a non-temporal write can leave older ones behind.

    It takes along the older writes to its word, they the older in-order writes to the line, and
    those the older writes to their own words.
    """
    lines = writes.word // WORDS_PER_LINE
    rows = np.flatnonzero(np.isin(lines, lines[streamed]))
    ordered_routes = [route for route in Route if keeps_line_order(route, reading)]
    in_order = rows[np.isin(writes.route[rows], ordered_routes)]
    for chosen, group in ((rows, writes.word), (in_order, lines), (rows, writes.word)):
        if len(chosen):
            chosen = chosen[stable_order(group[chosen])]
            durable[chosen] = _suffix_minimum(_dense(group[chosen])[1], durable[chosen])


def _dense(ascending: Column) -> tuple[Column, Steps]:
    """The distinct values, and each row's index among them."""
    starts = np.append(True, ascending[1:] != ascending[:-1])
    return ascending[starts], np.cumsum(starts, dtype=np.int64) - 1


def _suffix_minimum(ranks: Steps, values: Column) -> Steps:
    """The least value from each row to the end of its run of equal, ascending ranks."""
    never = int(values.max(initial=0, where=values != NEVER)) + 1
    lift = ranks * (never + 1)
    least: Steps = np.minimum.accumulate((np.minimum(values, never) + lift)[::-1])[::-1] - lift
    least[least == never] = NEVER
    return least
