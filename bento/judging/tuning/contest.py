"""Deciding whether any candidate beats the original by more than the noise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from bento.support.errors import BentoError
from bento.support.progress import Progress
from bento.support.timing import Estimate, estimate, interleave, paired_ratio

ORIGINAL = "original"
# Moving code shifts a program's speed by about this much, whatever the code does.
SMALLEST_GAIN = 1.01


@dataclass(frozen=True)
class Observation:
    seconds: float
    failure: str | None  # such as "exited with status 1"
    output: bytes  # a digest of the standard output


@dataclass(frozen=True)
class Standing:
    name: str
    seconds: Estimate | None = None
    speedup: Estimate | None = None
    rejection: str | None = None


@dataclass(frozen=True)
class Verdict:
    winner: str
    standings: list[Standing]
    # The leader's speed-up in fresh runs, which being picked as the best has not flattered.
    confirmation: Estimate | None
    outputs_compared: bool


class Contest:
    def __init__(
        self,
        runs: Mapping[str, Callable[[], Observation]],
        rounds: int,
        progress: Progress,
    ) -> None:
        self._runs = runs
        self._rounds = rounds
        self._progress = progress
        self._done = 0
        self._outputs: dict[str, set[bytes]] = {name: set() for name in runs}
        self._failures: dict[str, str] = {}

    def decide(self) -> Verdict:
        timed = {name: partial(self._time, name) for name in self._runs}
        seconds = interleave(timed, self._rounds, warm_up=True)
        speedups = {
            name: paired_ratio(seconds[ORIGINAL], seconds[name])
            for name in self._runs
            if not self._rejection(name)
        }
        ahead = [name for name, speedup in speedups.items() if speedup.low > SMALLEST_GAIN]
        winner, confirmation = ORIGINAL, None
        if ahead:
            leader = max(ahead, key=lambda name: speedups[name].median)
            again = interleave({name: timed[name] for name in (ORIGINAL, leader)}, self._rounds)
            if not self._rejection(leader):
                confirmation = paired_ratio(again[ORIGINAL], again[leader])
                winner = leader if confirmation.low > SMALLEST_GAIN else ORIGINAL
        standings = [
            Standing(name, rejection=self._rejection(name))
            if self._rejection(name)
            else Standing(name, estimate(seconds[name]), speedups.get(name))
            for name in self._runs
        ]
        return Verdict(winner, standings, confirmation, len(self._outputs[ORIGINAL]) == 1)

    def _time(self, name: str) -> float:
        self._done += 1
        self._progress(self._done, len(self._runs) * (self._rounds + 1) + 2 * self._rounds)
        if name in self._failures:
            return 0
        seen = self._runs[name]()
        if seen.failure and name == ORIGINAL:
            hint = "; if it needs a fresh pool each time, use --prepare" if self._done > 1 else ""
            raise BentoError(f"the original {seen.failure}{hint}")
        if seen.failure:
            self._failures[name] = seen.failure
        self._outputs[name].add(seen.output)
        return seen.seconds

    def _rejection(self, name: str) -> str | None:
        expected = self._outputs[ORIGINAL]
        if name in self._failures:
            return self._failures[name]
        if len(expected) == 1 and self._outputs[name] != expected:
            return "printed something other than the original did"
        return None
