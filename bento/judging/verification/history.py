"""One thread's run as a sequence of points, with the point by which each store was durable.

A point is where a crash state can gain something: a word stored to PM, a system call that others
can see, the entry and return of a redirected call, or the exit. The model says when a write
is durable.
"""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from bento.judging.model import PERSISTS_AT_FENCE, WORD, PendingWrites, Route, route_of
from bento.judging.verification.addresses import Name
from bento.running.events import LINE, Event, Flag, Kind

NEVER = sys.maxsize


@dataclass(eq=False)
class Point:
    identity: tuple[Hashable, int]
    """What happened, and how many times it had happened before: the same in both runs."""
    event: Event
    index: int


@dataclass(eq=False)
class SeenWrite:
    """A store, or a flush on behalf of another thread's stores, on its way to being durable."""

    event: Event
    line: Name
    issued: int
    """This and the other times are the index of the next point."""
    seen_at_issue: int
    """This and the other `seen` fields count the thread's visible events so far."""
    gaps: int
    """How often the observer had stopped looking for those, by its latest step."""
    flush: Event | None = None
    flushed: int = NEVER
    seen_at_flush: int = NEVER
    fence: Event | None = None
    durable: int = NEVER
    seen_when_durable: int = NEVER
    watched_to_flush: bool = True
    watched_to_fence: bool = True


@dataclass(eq=False)
class Store(SeenWrite):
    """The part of a store that lies in one aligned word, since stores tear at words."""

    start: int = 0  # within the event's data
    size: int = 0
    in_order: bool = True  # persists after the older stores to its line

    @property
    def offset(self) -> int:
        return self.event.offset + self.start

    @property
    def data(self) -> bytes:
        return self.event.data[self.start : self.start + self.size]


@dataclass(eq=False)
class Flush(SeenWrite):
    overtakes: Event | None = None
    """An older store that this flush is not ordered after."""
    follows_a_gap: bool = False
    """The observer was not stepping all the way from that store to this flush."""
    helps: Event | None = None
    """Another thread's store that it writes back."""


@dataclass
class _Call:
    depth: int = 1
    content: dict[Name, tuple[int, Store]] = field(default_factory=dict)
    completed: list[SeenWrite] = field(default_factory=list)


class History:
    def __init__(self, persistent_caches: bool = False) -> None:
        self.points: list[Point] = []
        self.stores: dict[int, Store] = {}
        self.flushes: list[Flush] = []
        self.visible: list[Event] = []
        self._occurrences: Counter[Hashable] = Counter()
        self._pending: PendingWrites[Name, SeenWrite] = PendingWrites("px86", persistent_caches)
        self._last_store: tuple[Event, set[Name]] | None = None
        self._last_bypassing: Event | None = None
        self._lost_sight_at = -1
        self._gaps = 0
        self._call: _Call | None = None
        self._net: list[tuple[Store, list[Store]]] = []

    def store(self, event: Event, place: Name, words: Iterable[int]) -> None:
        memory, first = place
        route = route_of(event.flags)
        bypasses, in_order = route == Route.NON_TEMPORAL, route == Route.CACHED
        lines = {(memory, line) for line in range(first - first % LINE, first + event.size, LINE)}
        for offset, size in _parts(first, event.size, words):
            store = Store(event, line_of((memory, offset)), *self._now(), in_order=in_order)
            store.start, store.size = offset - first, size
            if self._call:
                for at in range(offset, offset + size):
                    self._call.content[memory, at] = event.data[at - first], store
            else:
                self._add_store(store, (memory, offset))
            if bypasses:
                self._mark_flushed(store, event)
            for write in self._pending.store(store, 0, store.line, offset // WORD, route):
                self._mark_durable(write, event)
        if not self._call and not event.flags & Flag.LOCKED.value:
            self._last_store = event, lines
            self._last_bypassing = event if bypasses else self._last_bypassing

    def flush(self, event: Event, line: Name, helps: Event | None) -> None:
        flush = Flush(event, line, *self._now(), helps=helps)
        self.flushes.append(flush)
        # The flush stands for whatever other threads have stored to the line.
        at_once = self._pending.store(flush, 0, line, flush, Route.STRING)
        writes = self._write_back(event, [line])
        for write in at_once:
            self._mark_durable(write, event)
        if event.kind in PERSISTS_AT_FENCE and not at_once:
            store, lines = self._last_store or (None, set())
            flush.overtakes = self._last_bypassing or (None if line in lines else store)
            watched = any(write.watched_to_flush for write in writes if write is not flush)
            may_have_missed = not lines or self._lost_sight_at == len(self.points)
            flush.follows_a_gap = may_have_missed and not watched

    def sync(self, event: Event, place: Name) -> None:
        memory, first = place
        inside = range(first - first % LINE, first + event.size)
        self._write_back(
            event, [n for n in self._pending.lines() if n[0] == memory and n[1] in inside]
        )

    def fence(self, event: Event) -> None:
        for write in self._pending.fence(0):
            self._mark_durable(write, event)
        self._last_store = self._last_bypassing = None

    def _write_back(self, event: Event, lines: list[Name]) -> list[SeenWrite]:
        effect = self._pending.flush(event.kind, 0, lines)
        for write in effect.flushed:
            self._mark_flushed(write, event)
        for write in effect.durable:
            self._mark_durable(write, event)
        return effect.flushed

    def see(self, event: Event) -> None:
        """Note an event that another thread or the outside world could observe."""
        if not self._call:
            self.visible.append(event)
            if event.kind != Kind.SYSCALL and not event.flags & Flag.LOCKED:
                self._last_store = event, set()

    def lose_sight(self) -> None:
        self._lost_sight_at = len(self.points)
        self._gaps += 1

    def is_pending(self, line: Name) -> bool:
        """Whether one of the thread's stores to the line is not durable yet."""
        return line in self._pending

    def point(self, what: Hashable, event: Event) -> None:
        self.points.append(Point((what, self._occurrences[what]), event, len(self.points)))
        self._occurrences[what] += 1

    def enter(self, event: Event) -> None:
        if self._call:
            self._call.depth += 1
        else:
            self.point("call", event)
            self._call = _Call()

    def leave(self, event: Event) -> None:
        """Replace the call's stores by their net effect, which is all that both runs share."""
        call = self._call
        if call is None:
            return
        call.depth -= 1
        if call.depth:
            return
        self._call = None
        for (memory, first), run in _adjacent(call.content):
            some = run[0][1]
            start = some.offset - some.offset % LINE + first % LINE
            data = bytes(value for value, _ in run)
            net = some.event._replace(offset=start, size=len(data), data=data)
            words = range(first - first % WORD, first + len(run), WORD)
            for offset, size in _parts(first, len(run), words):
                store = Store(net, line_of((memory, offset)), *self._now(), in_order=False)
                store.start, store.size = offset - first, size
                self._add_store(store, (memory, offset))
                parts = [part for _, part in run[store.start : store.start + size]]
                self._net.append((store, parts))
        for write in call.completed:
            write.durable = len(self.points)
        self.point("return", event)

    def finish(self) -> None:
        self.point("exit", Event(Kind.SYSCALL))
        for store, parts in self._net:
            last = max(parts, key=lambda part: part.durable)
            store.flush, store.fence = last.flush, last.fence
            store.watched_to_flush = last.watched_to_flush
            store.watched_to_fence = last.watched_to_fence
            store.flushed, store.seen_at_flush = last.flushed, last.seen_at_flush
            store.durable, store.seen_when_durable = last.durable, last.seen_when_durable

    def _now(self) -> tuple[int, int, int]:
        return len(self.points), len(self.visible), self._gaps

    def _add_store(self, store: Store, place: Name) -> None:
        self.stores[len(self.points)] = store
        self.point((place[0], place[1] // WORD), store.event)

    def _mark_flushed(self, write: SeenWrite, event: Event) -> None:
        write.flush = event
        write.watched_to_flush = write.gaps == self._gaps
        write.flushed, write.seen_at_flush, write.gaps = self._now()

    def _mark_durable(self, write: SeenWrite, event: Event) -> None:
        if write.durable == NEVER:
            write.fence = event
            write.watched_to_fence = write.gaps == self._gaps
            write.durable, write.seen_when_durable, write.gaps = self._now()
            if self._call:
                self._call.completed.append(write)


def line_of(place: Name) -> Name:
    return place[0], place[1] - place[1] % LINE


def _parts(first: int, size: int, words: Iterable[int]) -> list[tuple[int, int]]:
    return [(start := max(word, first), min(word + WORD, first + size) - start) for word in words]


def _adjacent(content: dict[Name, tuple[int, Store]]) -> list[tuple[Name, list[tuple[int, Store]]]]:
    runs: list[tuple[Name, list[tuple[int, Store]]]] = []
    for memory, offset in sorted(content):
        if (memory, offset - 1) not in content:
            runs.append(((memory, offset), []))
        runs[-1][1].append(content[memory, offset])
    return runs
