"""Which stores each run holds, and for how long.

While one thread is held the others use up their work, so a run has only so much of it to offer.
Each call path gets an equal share: a rare one is held every time and for long, and a common one
now and then.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from random import Random
from typing import NamedTuple

import numpy as np

from bento.judging.model.bulk import Column, earliest_after
from bento.judging.races.accesses import Accesses, Rows
from bento.running.tracers.holds import HoldPlan, Holds, PathKey


class _Style(NamedTuple):
    holds: int  # that a path can expect
    length: float  # of each, against its equal share


_STYLES = _Style(8, 1), _Style(32, 1), _Style(2, 8), _Style(3, 4)
ROUND = len(_STYLES)

_MOST_PATHS, _MOST_UNPAIRED, _MOST_HOLDS = 256, 32, 2000
_LEAST_EVENTS = 64
_LEAST_PATIENCE, _MOST_PATIENCE = 0.001, 2.0
_PAUSES, _PAUSE_PATIENCE = 4, 0.008  # each lasts for such a part of the run's events
_LEAST_IDLE, _MOST_IDLE = 0.2, 8.0


class Schedule:
    def __init__(self, seed: int, first_run: Accesses) -> None:
        """The first run, which had no holds, gives the scale."""
        outcome = first_run.recording.trace.outcome
        self._random = Random(f"races {seed}")
        self._parity = self._random.getrandbits(1)
        self._seconds = outcome.seconds if outcome else 0
        self._events = first_run.shared_events
        self._waiting_threads = max(len(first_run.threads_in_pm) - 1, 1)
        self._runs = 0
        self.counts: dict[PathKey, int] = {}  # in a run; zero where a hold could change nothing
        self.held: Counter[PathKey] = Counter()  # in how many runs
        self._planned: Counter[PathKey] = Counter()

    def note(self, counts: Mapping[PathKey, int], held: Collection[PathKey] = ()) -> None:
        self.counts |= {key: n or self.counts.get(key, 0) for key, n in counts.items()}
        self.held.update(held)

    def next_holds(self, wanted: Collection[PathKey]) -> Holds:
        """Some paths that are not `wanted` are held too: a reader may come only during a hold."""
        style, turn = _STYLES[self._runs % ROUND], self._runs // ROUND
        # Every second thread is paced at first, and later any half. The halves take turns.
        half = self._random.randrange(1, 16) if turn > 1 else 1
        seed, pacing = (
            self._random.getrandbits(32),
            2 * half + (self._parity + self._runs + turn) % 2,
        )
        self._runs += 1
        paths = self._choose([key for key in self.counts if key in wanted], _MOST_PATHS)
        spare = _MOST_UNPAIRED if len(paths) < _MOST_UNPAIRED else 0
        others = self._choose([key for key in self.counts if key not in wanted], spare)
        shares = max(len(paths) + len(others) / 4, 1)
        holds = max(min(style.holds, _MOST_HOLDS // int(shares)), 1)
        idle = min(max(self._seconds, _LEAST_IDLE), _MOST_IDLE)

        def plan(count: int, weight: float = 1) -> HoldPlan:
            expected = min(count, max(holds * weight, 1))
            part = weight * style.length / shares / expected
            # A hold at every chance would never let the readers reach the last.
            chance = expected / count * (0.6 if turn % 2 and count > 1 else 1)
            return HoldPlan(
                chance,
                4 * int(expected) + 4,
                max(int(part * self._events * self._waiting_threads / 2), _LEAST_EVENTS),
                min(max(part * idle, _LEAST_PATIENCE), idle, _MOST_PATIENCE),
                rank=int(weight),
            )

        plans = dict.fromkeys(self.counts, HoldPlan())
        plans |= {key: plan(self.counts[key]) for key in paths}
        plans |= {key: plan(self.counts[key], 1 / 4) for key in others}
        unmet = plan(1)._replace(most=2)
        shortest = min(each.events for each in (unmet, *plans.values()) if each.most)
        events = max(self._events // _PAUSES, _LEAST_EVENTS)
        pauses = HoldPlan(1, _MOST_HOLDS, events, _PAUSE_PATIENCE * style.length)
        stride, limit = max(shortest // 2, _LEAST_EVENTS // 2), 2 * self._seconds + 6 * idle
        return Holds(plans, unmet, seed, pacing, pauses, stride, 2 * idle, limit)

    def _choose(self, keys: list[PathKey], most: int) -> list[PathKey]:
        """Those that have had the fewest turns, and of them the rarest."""
        keys = sorted(key for key in keys if self.counts[key])
        self._random.shuffle(keys)
        keys.sort(key=lambda key: (self.held[key] + self._planned[key], self.counts[key]))
        self._planned.update(keys[:most])
        return keys[:most]


def holdable_writes(accesses: Accesses, durable: Column) -> Rows:
    """Those that their own thread persists, when another thread may exist."""
    return np.flatnonzero(accesses.persists_itself(durable) & (durable > accesses.shared_from))


def held_writes(accesses: Accesses, durable: Column) -> Rows:
    """Those that were still not durable when their thread was held at the last moment."""
    recording, holds = accesses.recording, accesses.holds
    writes, barriers, span = recording.writes, recording.barriers, recording.steps + 1
    if not len(holds.step):
        return np.empty(0, np.intp)
    ends = earliest_after(barriers.thread, barriers.step, barriers.step, holds.thread, holds.step)
    order = np.lexsort((holds.step, holds.thread))
    keys = (holds.thread * span + holds.step)[order]
    last = order[keys.searchsorted(writes.thread.astype(np.int64) * span + durable) - 1]
    is_during = (writes.step <= holds.step[last]) & (holds.step[last] < durable)
    return np.flatnonzero(
        is_during & (holds.thread[last] == writes.thread) & (durable <= ends[last])
    )


def executions(accesses: Accesses, writes: Column) -> Counter[int]:
    """By site. The words of one store count once."""
    columns = accesses.recording.writes
    stores = writes[np.diff(columns.step[writes], prepend=-1) != 0]
    sites, counts = np.unique(columns.site[stores], return_counts=True)
    return Counter(dict(zip(sites.tolist(), counts.tolist(), strict=True)))
