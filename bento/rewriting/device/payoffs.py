"""Which rewrites pay here: each one's sequence is timed before and after, side by side."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

from bento.rewriting.device.stopwatch import LINE, Pattern, Stopwatch, Task
from bento.support.progress import Progress
from bento.support.timing import Estimate, interleave, paired_ratio

ROUNDS = 15
# A speed-up this close to 1 is not worth a verdict, however tight its interval.
_MARGIN = 0.03

Verdict = Literal["pays", "loses", "mixed", "even"]


@dataclass(frozen=True)
class Rewrite:
    rule: str
    description: str
    before: str
    after: str
    lines: int = 1


REWRITES = {
    "unfenced-clflush": Rewrite(
        "clwb", "clflush with no fence, to clwb", "clflush", "sfence_clwb_sfence"
    ),
    "clflush-sfence": Rewrite(
        "clwb", "clflush; sfence, to clwb", "clflush_sfence", "sfence_clwb_sfence"
    ),
    "clflush-mfence": Rewrite(
        "clwb", "clflush; mfence, to clwb", "clflush_mfence", "sfence_clwb_mfence"
    ),
    "clflushopt": Rewrite("clwb", "clflushopt to clwb", "clflushopt_sfence", "clwb_sfence"),
    "batch": Rewrite(
        "clwb", "one fence for four lines", "each_clwb_sfence", "clwb_sfence", lines=4
    ),
    "duplicate-fence": Rewrite(
        "merge-fences", "drop a repeated fence", "clwb_sfence_sfence", "clwb_sfence"
    ),
    "coalesce": Rewrite(
        "coalesce", "one flush of a line for three", "clwb_thrice_sfence", "clwb_sfence"
    ),
    "locked-fence": Rewrite(
        "cheap-fences",
        "mfence to sfence and a locked no-op",
        "sfence_clwb_mfence",
        "locked_clwb_sfence",
    ),
    "single-threaded": Rewrite(
        "cheap-fences", "mfence to sfence, for one thread", "clwb_mfence", "clwb_sfence"
    ),
}


@dataclass(frozen=True)
class Payoff:
    """A rewrite's speed-up on lines that were used recently (hot) and that were not (cold)."""

    hot: Estimate
    cold: Estimate

    @property
    def overall(self) -> float:
        return math.sqrt(self.hot.median * self.cold.median)

    @property
    def verdict(self) -> Verdict:
        gains = max(self.hot.low, self.cold.low) > 1 + _MARGIN
        loses = min(self.hot.high, self.cold.high) < 1 - _MARGIN
        if gains:
            return "mixed" if loses else "pays"
        return "loses" if loses else "even"


def measure_payoffs(
    watch: Stopwatch, on_progress: Progress = lambda done, total: None
) -> dict[str, Payoff]:
    """Rewrites to an instruction that this CPU lacks are left out."""
    payoffs = {}
    for done, (name, rewrite) in enumerate(REWRITES.items()):
        on_progress(done, len(REWRITES))
        if watch.supports(rewrite.before) and watch.supports(rewrite.after):
            payoffs[name] = Payoff(*(_speed_up(watch, rewrite, each) for each in ("hot", "random")))
    return payoffs


def _speed_up(watch: Stopwatch, rewrite: Rewrite, pattern: Pattern) -> Estimate:
    runs = {
        kernel: partial(watch.rate, Task(kernel, "pool", pattern, rewrite.lines * LINE))
        for kernel in (rewrite.before, rewrite.after)
    }
    rates = interleave(runs, ROUNDS, warm_up=True)
    return paired_ratio(rates[rewrite.after], rates[rewrite.before])
