"""What is durable: the one definition, as rules and as a ledger of a run's pending writes.

A write is the part of a store that lies in one aligned word. It becomes durable when:

1. any thread runs `clflush` on its line, or `msync` or `fsync` on a range that holds it;
2. any thread runs `clwb` or `clflushopt` on its line, and then a fence;
3. it is non-temporal, and its own thread runs a fence; or
4. a later write that cannot persist before it becomes durable.

A fence is `sfence`, `mfence` or a locked instruction; `msync` is none. With persistent caches, a
write that is not non-temporal is durable once its instruction has ended, and a non-temporal one
also at its thread's next `clflush` or `msync` of any line, since those wait for older stores.

machine.py explores every execution of a small program by these rules, and bulk.py applies them to
millions of writes at once. Property tests hold the three together.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from itertools import count
from typing import Generic, Literal, TypeVar

from bento.running.events import Flag, Kind

WORD = 8

# "px86": a line's stores persist in order. "per-word": only those of one word do.
Reading = Literal["px86", "per-word"]

PERSISTS_AT_ONCE = (Kind.CLFLUSH, Kind.MSYNC)
PERSISTS_AT_FENCE = (Kind.CLFLUSHOPT, Kind.CLWB)
FENCING = (Kind.SFENCE, Kind.MFENCE, Kind.LOCKED)

Line = TypeVar("Line", bound=Hashable)
Token = TypeVar("Token")


class Route(IntEnum):
    """How a store travels to PM."""

    CACHED = 0
    STRING = 1  # through the cache, in no order: `rep` stores and the kernel's copies
    NON_TEMPORAL = 2

    @property
    def noun(self) -> str:
        return ("store", "string store", "non-temporal store")[self]


@cache
def route_of(flags: int) -> Route:
    if flags & Flag.NON_TEMPORAL:
        return Route.NON_TEMPORAL
    return Route.STRING if flags & (Flag.STRING | Flag.KERNEL) else Route.CACHED


def is_fence(kind: Kind, flags: int = 0) -> bool:
    """A locked store to PM is a fence first, and a store second."""
    return kind in FENCING or (kind == Kind.STORE and bool(flags & Flag.LOCKED))


def keeps_line_order(route: Route, reading: Reading) -> bool:
    """Two such writes to a line persist in order. Writes to one word always do."""
    return route == Route.CACHED and reading == "px86"


@dataclass(frozen=True)
class FlushEffect(Generic[Token]):
    flushed: list[Token]  # the cached writes that no flush had covered before
    durable: list[Token]


@dataclass(eq=False, slots=True)
class _Write(Generic[Token]):
    token: Token
    number: int
    word: Hashable
    in_order: bool
    is_durable: bool = False


@dataclass(slots=True)
class _PendingLine(Generic[Token]):
    """Three queues over the same writes. A durable write leaves each when it is next met."""

    size: int = 0
    every: deque[_Write[Token]] = field(default_factory=deque)
    in_order: deque[_Write[Token]] = field(default_factory=deque)
    by_word: dict[Hashable, deque[_Write[Token]]] = field(default_factory=dict)
    unflushed: list[_Write[Token]] = field(default_factory=list)


class PendingWrites(Generic[Line, Token]):
    """The writes of one run that a crash may still lose. Feed it the events in order.

    A token is whatever the caller wants to have back when its write becomes durable. Each write
    costs constant time, however long it stays pending.
    """

    def __init__(self, reading: Reading = "px86", persistent_caches: bool = False) -> None:
        self._reading, self._persistent_caches = reading, persistent_caches
        self._numbers = count()
        self._lines: dict[Line, _PendingLine[Token]] = {}
        # For each thread: the lines that it has written back, each up to a write's number.
        self._written_back: dict[int, dict[Line, int]] = defaultdict(dict)
        self._streamed: dict[int, list[tuple[Line, _Write[Token]]]] = defaultdict(list)

    def __contains__(self, line: Line) -> bool:
        return line in self._lines

    def lines(self) -> list[Line]:
        return list(self._lines)

    def in_line(self, line: Line) -> list[Token]:
        writes = self._lines[line].every if line in self._lines else ()
        return [write.token for write in writes if not write.is_durable]

    def store(
        self, token: Token, thread: int, line: Line, word: Hashable, route: Route
    ) -> list[Token]:
        """Return what is durable as soon as the store has ended."""
        write = _Write(token, next(self._numbers), word, keeps_line_order(route, self._reading))
        pending = self._lines.get(line) or self._lines.setdefault(line, _PendingLine())
        pending.size += 1
        pending.every.append(write)
        pending.by_word.setdefault(word, deque()).append(write)
        if write.in_order:
            pending.in_order.append(write)
        if route == Route.NON_TEMPORAL:
            self._streamed[thread].append((line, write))
        elif self._persistent_caches:
            return _tokens(self._persist(line, [write]))
        else:
            pending.unflushed.append(write)
        return []

    def flush(self, kind: Kind, thread: int, lines: Iterable[Line]) -> FlushEffect[Token]:
        """A flush of one line, or an msync of many."""
        flushed, durable = [], []
        now = next(self._numbers)
        for line in lines:
            if pending := self._lines.get(line):
                flushed += [write for write in pending.unflushed if not write.is_durable]
                pending.unflushed = []
                if kind in PERSISTS_AT_ONCE:
                    durable += self._persist_older(line, now)
                else:
                    self._written_back[thread][line] = now
        if self._persistent_caches and kind in PERSISTS_AT_ONCE:
            durable += self._drain_streams(thread)
        return FlushEffect(_tokens(flushed), _tokens(durable))

    def fence(self, thread: int) -> list[Token]:
        """Return what it makes durable."""
        durable = self._drain_streams(thread)
        for line, until in self._written_back.pop(thread, {}).items():
            durable += self._persist_older(line, until)
        return _tokens(durable)

    def _drain_streams(self, thread: int) -> list[_Write[Token]]:
        streamed = self._streamed.pop(thread, ())
        return [each for line, write in streamed for each in self._persist(line, [write])]

    def _persist_older(self, line: Line, until: int) -> list[_Write[Token]]:
        pending = self._lines.get(line)
        return self._persist(line, _take(pending.every, until)) if pending else []

    def _persist(self, line: Line, chosen: list[_Write[Token]]) -> list[_Write[Token]]:
        """Make these durable, with those that must persist before them."""
        durable = []
        while chosen:
            write = chosen.pop()
            if write.is_durable:
                continue
            pending = self._lines[line]
            write.is_durable = True
            durable.append(write)
            chosen += _take(pending.by_word[write.word], write.number)
            if write.in_order:
                chosen += _take(pending.in_order, write.number)
            pending.size -= 1
            if not pending.size:
                del self._lines[line]
        return durable


def _take(queue: deque[_Write[Token]], until: int) -> list[_Write[Token]]:
    taken = []
    while queue and queue[0].number <= until:
        taken.append(queue.popleft())
    return taken


def _tokens(writes: list[_Write[Token]]) -> list[Token]:
    return [write.token for write in sorted(writes, key=lambda write: write.number)]
