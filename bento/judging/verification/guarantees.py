"""What one thread of the original guaranteed, and the patched thread does not."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from bento.judging.verification.addresses import Name, Pointers
from bento.judging.verification.history import NEVER, Flush, History, Point, SeenWrite, Store
from bento.running.events import Event, Flag
from bento.support.assumptions import (
    LINE_ORDER,
    PERSISTENT_CACHES,
    SINGLE_THREADED,
    Assumptions,
)


@dataclass(frozen=True)
class Breach:
    """`old` is the original's write, and `new` its counterpart. `trigger` is the patched run's."""

    kind: str
    old: SeenWrite | None
    new: SeenWrite | None
    trigger: Event | None = None


def different_stores(old: History, new: History, pointers: Pointers) -> Iterator[Breach]:
    """Those with other data, up to the first that the other run lacks: it ends all comparing."""
    theirs = {old.points[index].identity: store for index, store in old.stores.items()}
    for index, store in new.stores.items():
        twin = theirs.pop(new.points[index].identity, None)
        if twin is None or (twin.offset % 8, twin.size) != (store.offset % 8, store.size):
            yield Breach("different-store", None, store)
            return
        if not _same_data(twin, store, pointers):
            yield Breach("different-store", twin, store)
    if theirs:
        yield Breach("different-store", next(iter(theirs.values())), None)


class ThreadPair:
    """Two histories with the same stores, although perhaps not in the same order."""

    def __init__(self, old: History, new: History, assumed: Assumptions) -> None:
        self._old, self._new, self._assumed = old, new, assumed
        self._positions = _match(old.points, new.points)
        # For each point of the original, the patched run's first that is that one or a later one.
        self._deadlines = [NEVER] * (len(old.points) + 1)
        for index in reversed(range(len(old.points))):
            self._deadlines[index] = min(self._positions[index], self._deadlines[index + 1])

    @property
    def points(self) -> int:
        return sum(position != NEVER for position in self._positions)

    @property
    def unwatched(self) -> int:
        """Stores for which the observer stopped looking between the flush and the fence."""
        pairs = (
            (old, self._new.stores[self._positions[at]]) for at, old in self._old.stores.items()
        )
        return sum(not (old.watched_to_fence and new.watched_to_fence) for old, new in pairs)

    def breaches(self) -> Iterator[Breach]:
        latest: dict[Name, Store] = {}
        for index, old in self._old.stores.items():
            new = self._new.stores[self._positions[index]]
            if breach := self._late(old, new) or self._exposed(old, new):
                yield breach
            if old.in_order and (new.in_order or _bypasses(new)):
                if (earlier := latest.get(new.line)) and _may_overtake(new, earlier):
                    yield Breach("reordered-store", None, earlier, new.event)
                latest[new.line] = new
        yield from self._abandoned_help()
        if SINGLE_THREADED not in self._assumed:
            yield from self._unled_flushes()

    def _late(self, old: SeenWrite, new: SeenWrite) -> Breach | None:
        if old.durable == NEVER:
            return None
        deadline = self._deadlines[old.durable]
        while deadline < new.durable and self._persists_after(deadline, new):
            deadline += 1
        if new.durable <= deadline:
            return None
        kind = "missing-fence" if new.flushed <= deadline else "missing-flush"
        return Breach(kind, old, new, self._new.points[deadline].event)

    def _persists_after(self, index: int, write: SeenWrite) -> bool:
        later = self._new.stores.get(index)
        in_order = isinstance(write, Store) and write.in_order and later and later.in_order
        return bool(LINE_ORDER in self._assumed and in_order and later and later.line == write.line)

    def _exposed(self, old: SeenWrite, new: SeenWrite) -> Breach | None:
        """Others can see something before the store is durable, which they saw only after it.

        Addresses differ between builds, so visible events are counted, from the earliest step
        since which the observer has reported them all.
        """
        if old.durable == NEVER or not old.watched_to_fence or PERSISTENT_CACHES in self._assumed:
            return None
        if old.watched_to_flush:
            since, first = old.seen_at_issue, new.seen_at_issue
        elif not new.watched_to_flush:
            since, first = old.seen_at_flush, new.seen_at_flush
        else:
            return None  # The flush moved up, past stores that were not counted.
        extra = first + old.seen_when_durable - since
        if extra < min(new.seen_when_durable, len(self._new.visible)):
            return Breach("early-acknowledgement", old, new, self._new.visible[extra])
        if extra == new.seen_when_durable:
            before = self._old.visible[since : old.seen_when_durable + 1]
            if early := _traded(before, self._new.visible[first : extra + 1]):
                return Breach("early-acknowledgement", old, new, early)
        return None

    def _abandoned_help(self) -> Iterator[Breach]:
        """A thread that persisted another's stores must still do so."""
        by_line: dict[Name, list[Flush]] = defaultdict(list)
        for flush in self._new.flushes:
            by_line[flush.line].append(flush)
        for old in self._old.flushes:
            if old.helps is None or old.durable == NEVER:
                continue
            flushes, since = by_line[old.line], self._after(old.issued)
            start = bisect_left(flushes, since, key=lambda flush: flush.issued)
            peers = [f for f in flushes[start : start + 64] if f.issued == flushes[start].issued]
            absent = Flush(old.event, old.line, since, NEVER, 0)
            breaches = [
                self._late(old, new) or self._exposed(old, new) for new in peers or [absent]
            ]
            if all(breaches) and breaches[0]:
                yield breaches[0]

    def _unled_flushes(self) -> Iterator[Breach]:
        """A clflush waits for the thread's older stores. A clwb needs a fence to do that."""
        originals: dict[tuple[Name, int], Flush] = {}
        unled: Counter[tuple[Name, int]] = Counter()
        for old in self._old.flushes:
            key = old.line, self._after(old.issued)
            originals.setdefault(key, old)
            unled[key] += old.overtakes is not None
        for new in self._new.flushes:
            key = new.line, new.issued
            if new.overtakes and key in originals:
                unled[key] -= 1
                if unled[key] < 0:
                    yield Breach("missing-leading-fence", originals[key], new, new.overtakes)

    def _after(self, time: int) -> int:
        """The patched run's time just after the original's last point before `time`."""
        while time and self._positions[time - 1] == NEVER:
            time -= 1
        return self._positions[time - 1] + 1 if time else 0


def _bypasses(store: Store) -> bool:
    return bool(store.event.flags & Flag.NON_TEMPORAL)


def _may_overtake(later: Store, earlier: Store) -> bool:
    """For two stores to one line, which persisted in that order in the original."""
    if earlier.issued > later.issued:
        return True
    unordered = earlier.event is not later.event and (_bypasses(earlier) or _bypasses(later))
    return unordered and earlier.durable > later.issued


def _traded(old: list[Event], new: list[Event]) -> Event | None:
    """Given the events up to the first after the fence: one that changed sides with another."""
    before, after = ([(e.kind, e.offset, e.size) for e in events] for events in (old, new))
    if len(old) < 2 or before[-1:] == after[-1:] or sorted(before) != sorted(after):
        return None
    return new[after.index(before[-1])]


def _match(old: list[Point], new: list[Point]) -> list[int]:
    """Each old point's index among the new, if both runs have equally many of its sort."""
    positions = {point.identity: point.index for point in new}
    old_counts, new_counts = (Counter(point.identity[0] for point in run) for run in (old, new))
    return [
        positions[point.identity] if old_counts[what] == new_counts[what] else NEVER
        for point in old
        for what in [point.identity[0]]
    ]


def _same_data(old: Store, new: Store, pointers: Pointers) -> bool:
    if old.data == new.data or pointers.first_difference(old.data, new.data) is None:
        return True
    # A pointer that is not aligned spreads over two words.
    return pointers.first_difference(old.event.data, new.event.data) is None
