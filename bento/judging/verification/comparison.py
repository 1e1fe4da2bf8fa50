"""Two observed runs, compared in full."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

from bento.judging.model import WORD
from bento.judging.verification.addresses import Pointers
from bento.judging.verification.guarantees import ThreadPair, different_stores
from bento.judging.verification.history import History, Store
from bento.judging.verification.locks import UnseenLocks
from bento.judging.verification.replay import flushed_lines, is_locked, replay
from bento.judging.verification.results import (
    Mask,
    different_output,
    different_pools,
    different_status,
)
from bento.judging.verification.runs import RecordedRun
from bento.judging.verification.violations import Violation, explain
from bento.running.events import Event
from bento.support.assumptions import (
    SINGLE_THREADED,
    Assumptions,
)
from bento.support.memory import collector_paused


@dataclass(frozen=True)
class Comparison:
    results: list[Violation]
    """In the status and the output."""
    contents: list[Violation]
    """In what was stored."""
    weakenings: list[Violation]
    """In when it became durable. These are looked for only where the same words were stored to."""
    diverges: bool
    """Some thread did not store to the same words."""
    seen: Mask
    """All that differs, masked or not."""
    stores: int
    points: int
    unwatched: int

    @property
    def violations(self) -> list[Violation]:
        return [*self.weakenings, *self.results, *self.contents]


def histories(
    run: RecordedRun, first: RecordedRun, assumed: Assumptions, all_locks: bool = True
) -> list[History]:
    if all_locks not in run.replays:
        emulated = flushed_lines(first.trace, first.space)
        is_fence = _fence_test(run, all_locks)
        run.replays[all_locks] = replay(
            run.trace, run.space, emulated, first.cleared, assumed, is_fence
        )
    return run.replays[all_locks]


@collector_paused()
def compare(old: RecordedRun, new: RecordedRun, assumed: Assumptions, mask: Mask) -> Comparison:
    def threads(all_locks: bool) -> list[tuple[History, History]]:
        return _paired(*(histories(run, old, assumed, all_locks) for run in (old, new)))

    pointers, seen = Pointers(old.space, new.space), Mask()
    both = threads(all_locks=True)
    pairs, different, varying = [], [], Counter[int]()
    for first, second in both:
        found = list(different_stores(first, second, pointers))
        if all(breach.old and breach.new for breach in found):
            pairs.append(ThreadPair(first, second, assumed))
        for breach in found:
            if isinstance(breach.old, Store) and breach.new:
                site, word = (
                    breach.old.event.site,
                    (breach.old.line[0], breach.old.offset // WORD * WORD),
                )
                seen.stores.add((site, word))
                varying[site] += 1
                if site in mask.sites or (site, word) in mask.stores:
                    mask.words.add(word)
                    continue
            different.append(breach)
    made = Counter(store.event.site for first, _ in both for store in first.stores.values())
    seen.sites = {site for site, count in varying.items() if 3 * count >= made[site]}
    diverges = len(pairs) < len(both)
    unseen = UnseenLocks(old.trace, new.trace)
    weaker = [breach for pair in pairs for breach in pair.breaches() if not unseen.excuse(breach)]

    # The C library takes locks in exit and in printf. One of those completes a flush only by luck,
    # so it cannot stand in for a fence that the program itself had.
    is_own = _fence_test(new, counts_other_locks=False)
    fences = (write.fence for _, h in both for write in (*h.stores.values(), *h.flushes))
    if not diverges and any(f and is_locked(f) and not is_own(f) for f in fences):
        strict = (ThreadPair(*each, assumed) for each in threads(all_locks=False))
        known = {breach.new.event for breach in weaker if breach.new}
        weaker += (
            breach
            for pair in strict
            for breach in pair.breaches()
            if breach.kind == "missing-fence" and breach.new and breach.new.event not in known
        )
    return Comparison(
        [*different_status(old, new), *different_output(old, new, mask, seen)],
        [*different_pools(old, new, mask, seen), *explain(different[:1], old.trace, new.trace)],
        explain(weaker, old.trace, new.trace),
        diverges,
        seen,
        sum(len(history.stores) for history, _ in both),
        sum(pair.points for pair in pairs),
        0 if SINGLE_THREADED in assumed else sum(pair.unwatched for pair in pairs),
    )


def _fence_test(run: RecordedRun, counts_other_locks: bool) -> Callable[[Event], bool]:
    """Whether a locked instruction counts: all do, or only those in the compared file."""
    return lambda event: counts_other_locks or run.file_of(event.site) in run.subjects


def _paired(before: list[History], after: list[History]) -> list[tuple[History, History]]:
    """By order of creation. A thread that one run lacks has an empty history there."""
    absent = History()
    absent.finish()
    pairs = zip_longest(before, after, fillvalue=absent)
    return [(old, new) for old, new in pairs if old.stores or old.flushes or new.stores]
