"""What a judge has against an image, and how long it waits before it calls a run hung."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic

# A run has probably hung when it takes this many times as long as most of the latest that ended.
# The slowest of all is no guide: a single one may have been held up for any reason.
_PATIENCE_FACTOR, _LATEST_RUNS = 5, 32
_FIRST_PATIENCE, _LATER_PATIENCE = 1.5, 0.25  # seconds, before and after a hang is confirmed


@dataclass(frozen=True)
class Rejection:
    reason: str  # such as "exited with status 1"
    message: str  # the end of what the checker printed
    timed_out: bool = False
    subject: str = "checker"  # who did what `reason` says
    answers: int | None = None  # a hash of a restarted program's wrong output
    ignore_lines: tuple[str, ...] = ()  # patterns that would leave no difference
    is_reordered: bool = False  # the output has a clean run's words, in another order
    waited: float = 0  # the seconds after which it timed out
    is_tentative: bool = False  # it was stopped sooner than the time-out allows


class Patience:
    """A slow recovery is no hang, so the first gets all the time that the user allows. Later ones
    are stopped early, or a few of them would take longer than the rest of the test."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.has_hung = False
        self._times = deque[float](maxlen=_LATEST_RUNS)

    def note(self, seconds: float) -> None:
        """The time of a run that ended."""
        self._times.append(seconds)

    def judge(self, run: Callable[[float], Rejection | None], in_full: bool) -> Rejection | None:
        """`run` takes its time-out."""
        least, times = _LATER_PATIENCE if self.has_hung else _FIRST_PATIENCE, sorted(self._times)
        brief = max(least, _PATIENCE_FACTOR * times[len(times) * 3 // 4]) if times else self.limit
        if not in_full and brief < self.limit:
            rejection = self._timed(run, brief)
            if not (rejection and rejection.timed_out):
                return rejection
            if self.has_hung:
                return replace(rejection, is_tentative=True)
        rejection = self._timed(run, self.limit)
        self.has_hung |= bool(rejection and rejection.timed_out)
        return rejection

    def _timed(self, run: Callable[[float], Rejection | None], seconds: float) -> Rejection | None:
        started = monotonic()
        rejection = run(seconds)
        if rejection and rejection.timed_out:
            return replace(rejection, waited=seconds)
        self.note(min(monotonic() - started, seconds))
        return rejection
