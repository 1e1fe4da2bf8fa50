"""Two observed runs, compared in full."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

from bento.judging.verification.addresses import Pointers
from bento.judging.verification.guarantees import ThreadPair, different_store
from bento.judging.verification.history import History
from bento.judging.verification.locks import UnseenLocks
from bento.judging.verification.replay import Assumptions, flushed_lines, is_locked, replay
from bento.judging.verification.results import different_results
from bento.judging.verification.runs import Observation
from bento.judging.verification.violations import Violation, explain
from bento.running.events import Event


@dataclass(frozen=True)
class Comparison:
    differences: list[Violation]
    """In what the runs did."""
    weakenings: list[Violation]
    """In when it became durable. These are looked for only where the stores are the same."""
    stores: int
    points: int
    unwatched: int


def compare(old: Observation, new: Observation, assumed: Assumptions, output: bool) -> Comparison:
    emulated = flushed_lines(old.trace, old.space)

    def threads(counts_other_locks: bool) -> list[tuple[History, History]]:
        before, after = (
            replay(run.trace, run.space, emulated, assumed, _fence_test(run, counts_other_locks))
            for run in (old, new)
        )
        return _paired(before, after)

    pointers = Pointers(old.space, new.space)
    histories = threads(counts_other_locks=True)
    different = [different_store(first, second, pointers) for first, second in histories]
    pairs = [
        ThreadPair(*both, assumed) for both, d in zip(histories, different, strict=True) if not d
    ]
    unseen = UnseenLocks(old.trace, new.trace)
    weaker = [breach for pair in pairs for breach in pair.breaches() if not unseen.excuse(breach)]

    # The C library takes locks in exit and in printf. One of those completes a flush only by luck,
    # so it cannot stand in for a fence that the program itself had.
    is_own = _fence_test(new, counts_other_locks=False)
    fences = (write.fence for _, h in histories for write in (*h.stores.values(), *h.flushes))
    if not any(different) and any(f and is_locked(f) and not is_own(f) for f in fences):
        strict = (ThreadPair(*both, assumed) for both in threads(counts_other_locks=False))
        known = {breach.new.event for breach in weaker if breach.new}
        weaker += (
            breach
            for pair in strict
            for breach in pair.breaches()
            if breach.kind == "missing-fence" and breach.new and breach.new.event not in known
        )
    first_different = [breach for breach in different if breach][:1]
    return Comparison(
        [*different_results(old, new, output), *explain(first_different, old.trace, new.trace)],
        explain(weaker, old.trace, new.trace),
        sum(len(history.stores) for history, _ in histories),
        sum(pair.points for pair in pairs),
        0 if assumed.single_threaded else sum(pair.unwatched for pair in pairs),
    )


def _fence_test(run: Observation, counts_other_locks: bool) -> Callable[[Event], bool]:
    """Whether a locked instruction counts: all do, or only those in the compared file."""
    return lambda event: counts_other_locks or run.file_of(event.site) == run.subject


def _paired(before: list[History], after: list[History]) -> list[tuple[History, History]]:
    """By order of creation. A thread that one run lacks has an empty history there."""
    absent = History()
    absent.finish()
    pairs = zip_longest(before, after, fillvalue=absent)
    return [(old, new) for old, new in pairs if old.stores or old.flushes or new.stores]
