"""Lost orderings in runs that do not repeat: what holds of two lines of code in any schedule."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from bento.judging.findings.places import Places
from bento.judging.verification.comparison import histories
from bento.judging.verification.guarantees import Breach
from bento.judging.verification.history import NEVER
from bento.judging.verification.runs import RecordedRun
from bento.judging.verification.violations import Violation, explain
from bento.support.assumptions import (
    Assumptions,
)

Pair = tuple[Hashable, Hashable]


class _Orderings:
    """Each point is known by its source lines, which another build of the source shares."""

    def __init__(self, run: RecordedRun, first: RecordedRun, assumed: Assumptions) -> None:
        self._threads = histories(run, first, assumed, all_locks=False)
        sites = {store.event.site for thread in self._threads for store in thread.stores.values()}
        places = Places(run.trace, sites)
        lines = {site: tuple(p.frames or p.symbol for p in places.path(site)) for site in sites}
        self._names: list[list[Hashable]] = [
            [
                lines[p.event.site] if p.index in thread.stores else p.identity[0]
                for p in thread.points
            ]
            for thread in self._threads
        ]

    def observed(self) -> set[Pair]:
        """A store, and the first point by which it was durable."""
        return {
            (names[index], names[store.durable])
            for thread, names in zip(self._threads, self._names, strict=True)
            for index, store in thread.stores.items()
            if store.durable != NEVER
        }

    def breaches(self, orderings: set[Pair]) -> Iterator[tuple[Pair, Breach]]:
        deadlines = defaultdict(list)
        for earlier, later in orderings:
            deadlines[earlier].append(later)
        for thread, names in zip(self._threads, self._names, strict=True):
            indexes = defaultdict(list)
            for index, name in enumerate(names):
                indexes[name].append(index)
            for index, store in thread.stores.items():
                for later in deadlines[names[index]]:
                    position = bisect_right(indexes[later], index)
                    if (
                        position < len(indexes[later])
                        and (at := indexes[later][position]) < store.durable
                    ):
                        kind = "missing-fence" if store.flushed <= at else "missing-flush"
                        yield (
                            (names[index], later),
                            Breach(kind, None, store, thread.points[at].event),
                        )


def broken_invariants(
    originals: Sequence[RecordedRun], new: RecordedRun, assumed: Assumptions
) -> list[Violation]:
    """Orderings that every run of the original kept each time, and that the patched run broke."""
    olds = [_Orderings(run, originals[0], assumed) for run in originals]
    kept = set.intersection(*(each.observed() for each in olds))
    for each in olds:
        kept -= {pair for pair, _ in each.breaches(kept)}
    broken = [breach for _, breach in _Orderings(new, originals[0], assumed).breaches(kept)]
    return explain(broken, originals[0].trace, new.trace)
