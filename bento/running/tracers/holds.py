"""Which threads the probe holds before they persist a store. See analysis/collector/holds.c."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from bento.running.events import Site

# A call path, as it is known in every run: each frame's file and address.
PathKey = tuple[tuple[str, int], ...]

_CERTAIN = (1 << 32) - 1
_MICROSECONDS = 1_000_000


def path_key(site: Site, modules: Mapping[int, str]) -> PathKey:
    frames = (site.module, site.address), *site.callers
    return tuple((modules[module], address) for module, address in frames)


class HoldPlan(NamedTuple):
    """For one call path. A hold ends when either of its limits is reached."""

    chance: float = 0  # at each execution
    most: int = 0  # holds in a run
    events: int = 0  # the loads, stores and flushes that other threads may make
    patience: float = 0  # the seconds for which they may make none
    rank: int = 0  # when all threads are held, the lowest goes on

    def encode(self) -> list[int]:
        chance = int(min(self.chance, 1) * _CERTAIN)
        return [chance, self.most, self.events, int(self.patience * _MICROSECONDS), self.rank]


@dataclass(frozen=True)
class Holds:
    # A store's plan holds its thread where that persists it, and a flush's or fence's right there.
    plans: Mapping[PathKey, HoldPlan]
    other_stores: HoldPlan
    seed: int
    # Thread n pauses while no writer is held, if these bits of 2n + 1 have odd parity.
    pacing: int
    pauses: HoldPlan
    stride: int  # the events after which a running thread lets bento see whether a hold is over
    idle_seconds: float  # once holds have waited so long in vain, the rest have little patience
    seconds: float  # once threads have been held for so long, no more are

    def plan_for(self, key: PathKey, is_store: bool) -> HoldPlan:
        return self.plans.get(key, self.other_stores if is_store else HoldPlan())

    def encode(self) -> list[int]:
        times = (int(each * _MICROSECONDS) for each in (self.idle_seconds, self.seconds))
        return [self.seed, self.pacing, self.stride, *times, *self.pauses.encode()]
