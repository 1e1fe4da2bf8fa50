"""What the original has ordered or flushed, and the copy has not yet.

Both sides make the same loads and stores, but each has flushes and fences of its own. The copy has
no new behaviour in Px86 if these hold, for any number of threads:

- For each flush of the original, the copy flushes that line behind every load and store that the
  original's flush is behind, and before every store that the original's is before.
- Two accesses that a fence or a clflush of the original orders are ordered in the copy too.

Px86 has neither faults nor time, so two more conditions join them:

- The copy flushes only lines that the original has flushed or stored to, on that path.
- The copy's flush comes before the next wait, call, or store that a signal handler could read.

A flush of the original is owed until one of the copy covers it. An order that only the original has
made so far is a lag, which the copy's next fence ends. Nothing that could tell may happen between.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from bento.judging.proof.delays import NO_DELAY, Delay
from bento.judging.proof.results import Risk, Unproved
from bento.judging.proof.values import (
    ANYWHERE,
    Value,
    plus,
    residues,
    shared,
    touches_line,
    unknown,
)
from bento.support.assumptions import (
    LINE_ORDER,
    PERSISTENT_CACHES,
    SINGLE_THREADED,
    Assumptions,
)

# Each flag says that something may be so. Since the copy's last fence there may have been:
STORED = 1 << 0  # a visible store
STREAMED = 1 << 1  # a non-temporal or string store
FLUSHED = 1 << 2  # a weak flush
AWAITED = 1 << 3  # a weak flush that the original's next fence completes
DUE = 1 << 4  # a weak flush that the original has completed already
# The original has ordered, and the copy has not:
FLUSHES_LAG = 1 << 5  # older stores before later weak flushes
STREAMS_LAG = 1 << 6  # older stores before later non-temporal ones
STORES_LAG = 1 << 7  # older non-temporal stores before later stores
LOADS_LAG = 1 << 8  # older stores before later loads
TIMER_LAG = 1 << 9  # everything before a read of the clock
STORED_SINCE_MFENCE = 1 << 10  # or since any other full fence of the copy
STORED_OR_FENCED = 1 << 11  # since the start of a callee that is looked into
STREAMING = 1 << 12  # a copy that only the new code streams, and no fence since
OVERWRITTEN = 1 << 13  # a store since that copy, so that its lines need their flushes again

UNKNOWN_PAST = (
    STORED | STREAMED | FLUSHED | AWAITED | STORED_SINCE_MFENCE | STORED_OR_FENCED | OVERWRITTEN
)
_KEPT_BY_SFENCE = STORED_SINCE_MFENCE | LOADS_LAG | TIMER_LAG | OVERWRITTEN
_UNSETTLED = DUE | FLUSHES_LAG | STREAMS_LAG | STORES_LAG | LOADS_LAG | STREAMING
_AFTER_STORE = STORED | STORED_SINCE_MFENCE | STORED_OR_FENCED | OVERWRITTEN
_LOSSES = (
    (STREAMING, Risk.STORE_ORDER, "a copy was streamed, and no fence orders it"),
    (DUE, Risk.DURABILITY, "the original has completed a flush that no fence completes here"),
    (STORES_LAG, Risk.STORE_ORDER, "the original has ordered a non-temporal store that may wait"),
    (LOADS_LAG, Risk.LOAD_ORDER, "the original's mfence keeps loads behind a store that may wait"),
    (FLUSHES_LAG | STREAMS_LAG, Risk.STORE_ORDER, "the original has fenced a store that may wait"),
)

# The older stores that a flush is behind, apart from those to its own line.
BEHIND_NONE, BEHIND_FENCED, BEHIND_ALL = range(3)
_REMEMBERED, _REMEMBERED_ACCESSES = 32, 24
HELD = unknown()  # the line that new code keeps in a register, to flush it later


class Owed(NamedTuple):
    where: int  # the residues of its address for which no flush has covered it
    behind: int
    is_due: bool  # the original has completed it
    delay: Delay = NO_DELAY

    def merged(self, other: "Owed | None") -> "Owed":
        if other is None:
            return self
        behind = max(self.behind, other.behind)
        delay = self.delay.merged(other.delay)
        return Owed(self.where | other.where, behind, self.is_due or other.is_due, delay)


class Fresh(NamedTuple):
    where: int  # the residues of its address at which it happened
    behind: int


Store = tuple[Value, int]


class Ordering:
    __slots__ = ("assume", "flags", "fresh", "last_stores", "mapped", "owed", "window")

    def __init__(self, assume: Assumptions) -> None:
        self.assume = assume
        self.flags = UNKNOWN_PAST
        # The last visible store is one of these, if there was one since the copy's last fence.
        self.last_stores: tuple[Store, ...] | None = None
        self.owed: dict[Value, Owed] = {}
        # The copy's flushes that still cover a flush of the original.
        self.fresh: dict[Value, Fresh] = {}
        # The size of what the original is sure to have flushed or stored to, at each address.
        self.mapped: dict[Value, int] = {}
        # What the quiet window may hold so far; only flush_fences.py adds to it.
        self.window: frozenset[object] = frozenset()

    def copy(self) -> "Ordering":
        other = Ordering(self.assume)
        other.flags, other.last_stores, other.window = self.flags, self.last_stores, self.window
        other.owed, other.fresh = self.owed.copy(), self.fresh.copy()
        other.mapped = self.mapped.copy()
        return other

    # What both sides do.

    def poll(self) -> None:
        """Something that a loop could be waiting for. No flush stands for one on its other side."""
        if self.owed:
            self._delay_debts(Delay.after_poll)
        self.fresh.clear()

    def branch(self) -> None:
        self._delay_debts(Delay.after_branch)

    def meet(self, meeting: Hashable) -> None:
        self._delay_debts(lambda delay: delay.at_meeting(meeting))

    def load(self) -> None:
        self.poll()
        if self.flags & LOADS_LAG:
            self._refuse(LOADS_LAG, "a shared load")

    def store(self, address: Value, size: int, *, always: bool) -> None:
        """`size` is 0 where it is not known."""
        if self.flags & (DUE | STORES_LAG | STREAMING):
            self._refuse(DUE | STORES_LAG | STREAMING, "a visible store")
        self.volatile_store(address, size)
        self.flags = self.flags & ~TIMER_LAG | _AFTER_STORE
        self.last_stores = ((address, size),) if always and size else None
        self.window = frozenset()
        if self.fresh:
            lines = self.fresh if size else ()
            self.fresh = {
                line: self.fresh[line]._replace(behind=BEHIND_FENCED)
                for line in lines
                if line[0] is address[0] and not touches_line(address, size, line) & residues(line)
            }

    def volatile_store(self, address: Value, size: int) -> None:
        """A signal handler may read any store, and then fence the flushes that have begun."""
        for line, owed in self.owed.items():
            if not self._is_ordered_within(line, owed, address, size):
                raise _missing_flush(owed, "a visible store")

    def require_flushed(self, event: str) -> None:
        """Every flush must have begun by then, though its fence may follow."""
        self._require(0, event)

    def stream(self) -> None:
        absent = DUE | STORES_LAG | STREAMS_LAG | STREAMING
        self._require(absent, "a non-temporal store")
        self.flags = self.flags & ~TIMER_LAG | _AFTER_STORE | STREAMED
        self.last_stores, self.window = None, frozenset()
        self.fresh.clear()

    def locked(self) -> None:
        self._require(0, "a locked instruction")
        self.mfence()
        self.flags, self.window = self.flags | OVERWRITTEN, frozenset()
        self.fresh.clear()

    def read_clock(self) -> None:
        if self.flags & TIMER_LAG:
            raise Unproved(Risk.LOAD_ORDER, "the original's mfence orders this read of the clock")

    @property
    def is_settled(self) -> bool:
        return not (self.owed or self.window or self.flags & _UNSETTLED)

    def settle(self, event: str) -> None:
        """Code that may do anything comes next, and may have done anything when this goes on."""
        self._require(_UNSETTLED, event)
        self.flags, self.last_stores, self.window = UNKNOWN_PAST, None, frozenset()
        self.fresh.clear()
        self.mapped.clear()

    # What only the original does.

    def reach(self, address: Value, size: int) -> None:
        """It has stored to these bytes or flushed them, so they are mapped."""
        self.mapped[address] = max(size, self.mapped.pop(address, 0))
        if len(self.mapped) > _REMEMBERED_ACCESSES:
            del self.mapped[next(iter(self.mapped))]

    def original_flush(self, address: Value, is_strong: bool) -> None:
        self.flags &= ~TIMER_LAG
        if is_strong:
            self._order_stores()
        if PERSISTENT_CACHES in self.assume:
            return
        needed = self._needed(is_strong)
        everywhere = residues(address)
        where = everywhere & ~self._freshly_covered(address, needed)
        if where != everywhere and self.flags & FLUSHED:
            self.flags |= DUE if is_strong else AWAITED
        if where != everywhere and is_strong and HELD in self.owed:
            self.owed[HELD] = self.owed[HELD]._replace(is_due=True)
        # Whatever covers this flush covers an older one of its line, which asks for no more.
        delay = NO_DELAY
        for line, owed in list(self.owed.items()):
            taken_over = owed.where & shared(line, address, where)
            if (
                taken_over
                and line != address
                and owed.behind <= needed
                and owed.is_due <= is_strong
            ):
                self._cover(line, owed, taken_over)
                distance = address[1] - line[1] if line[0] is address[0] else 0
                delay = delay.merged(owed.delay.handed_on(distance))
        if where:
            debt = Owed(where, needed, is_strong, delay)
            self.owed[address] = debt.merged(self.owed.get(address))

    def original_sfence(self) -> None:
        flags = self.flags & ~TIMER_LAG | STORED_OR_FENCED
        if flags & AWAITED and PERSISTENT_CACHES not in self.assume:
            flags |= DUE
        if flags & STORED and self.assume.isdisjoint((SINGLE_THREADED, PERSISTENT_CACHES)):
            flags |= FLUSHES_LAG
        self.flags = flags
        self._order_stores()
        if self.owed:
            self.owed = {line: owed._replace(is_due=True) for line, owed in self.owed.items()}
        if self.fresh and SINGLE_THREADED not in self.assume:
            self.fresh = {k: v for k, v in self.fresh.items() if v.behind == BEHIND_ALL}

    def original_mfence(self) -> None:
        self.original_sfence()
        if SINGLE_THREADED not in self.assume:
            self.flags |= TIMER_LAG | (LOADS_LAG if self.flags & STORED_SINCE_MFENCE else 0)

    # What only the copy does.

    def require_mapped(self, address: Value, where: int) -> None:
        """For a flush that happens at these residues of its address."""
        where &= residues(address)
        for start, size in self.mapped.items():
            where &= ~touches_line(start, size, address)
        if where:
            message = "it flushes a line that the original may not flush or store to, and may fault"
            # In place of a flush that is owed, it also loses that one.
            raise Unproved(Risk.DURABILITY if self.owed else Risk.RESULT, message)

    def flush(self, address: Value, is_strong: bool, where: int = ANYWHERE) -> None:
        """It happens only at the residues of `address` that are in `where`."""
        behind = BEHIND_ALL if is_strong else self._behind(address)
        for line, owed in list(self.owed.items()):
            covered = owed.where & shared(line, address, where)
            if covered and behind >= owed.behind:
                if not is_strong:
                    self.flags |= DUE if owed.is_due else AWAITED
                self._cover(line, owed, covered)
        if not is_strong:
            self.flags |= FLUSHED
        self._remember(address, Fresh(where, behind))

    def put_off(self, address: Value) -> None:
        """The copy's next flush of `HELD` will be one of this line, or will follow one."""
        behind = self._behind(address)
        self.flags |= FLUSHED
        if held := self.owed.get(HELD):
            self.flags |= DUE if held.is_due else AWAITED
        self.owed[HELD] = Owed(ANYWHERE, BEHIND_NONE, False).merged(held)
        self._remember(address, Fresh(ANYWHERE, behind))
        for line, owed in list(self.owed.items()):
            if line != HELD and behind >= owed.behind and owed.where & shared(line, address):
                self._cover(line, owed, shared(line, address))
                debt = Owed(ANYWHERE, BEHIND_NONE, owed.is_due, owed.delay)
                self.owed[HELD] = debt.merged(self.owed.get(HELD))

    def sfence(self) -> None:
        self.flags = self.flags & _KEPT_BY_SFENCE | STORED_OR_FENCED
        self.last_stores = ()
        if self.owed:
            self.owed = {k: owed._replace(behind=BEHIND_NONE) for k, owed in self.owed.items()}

    def mfence(self) -> None:
        self.sfence()
        self.flags = self.flags & OVERWRITTEN | STORED_OR_FENCED

    def barrier(self, holds_timers: bool) -> None:
        """An added locked no-op. AMD does not document that it orders anything weak."""
        if not self.flags & STREAMED:
            self.flags &= ~(STORED_SINCE_MFENCE | LOADS_LAG)
        if holds_timers and not self.flags & (STREAMED | FLUSHED):
            self.flags &= ~TIMER_LAG

    def _delay_debts(self, change: Callable[[Delay], Delay]) -> None:
        for line, owed in self.owed.items():
            self.owed[line] = owed._replace(delay=change(owed.delay))

    def _remember(self, address: Value, flush: Fresh) -> None:
        # It has passed a fence of the original, so it can stand for no flush after that fence.
        if flush.behind == BEHIND_NONE:
            return
        known = self.fresh.pop(address, flush)
        self.fresh[address] = flush if flush.where == ANYWHERE else max(known, flush)
        if len(self.fresh) > _REMEMBERED:
            del self.fresh[next(iter(self.fresh))]

    def _cover(self, line: Value, owed: Owed, where: int) -> None:
        if not owed.where & ~where:
            del self.owed[line]
        elif owed.where & where:
            self.owed[line] = owed._replace(where=owed.where & ~where)

    def _order_stores(self) -> None:
        if self.flags & STORED:
            self.flags |= STREAMS_LAG | (STORES_LAG if self.flags & STREAMED else 0)

    def _needed(self, is_strong: bool) -> int:
        """What a flush of the original is behind, that one of the copy might not be."""
        if SINGLE_THREADED in self.assume:
            return BEHIND_NONE
        if is_strong:
            return BEHIND_ALL
        return BEHIND_FENCED if self.flags & FLUSHES_LAG else BEHIND_NONE

    def _behind(self, address: Value) -> int:
        """What a weak flush of the copy is behind. Ordinary stores become visible in order."""
        flags = self.flags
        if not flags & STORED or SINGLE_THREADED in self.assume:
            return BEHIND_ALL
        if self.last_stores is not None and not flags & STREAMED:
            where = residues(address)
            if not any(where & ~touches_line(*store, address) for store in self.last_stores):
                return BEHIND_ALL
        return BEHIND_NONE if flags & FLUSHES_LAG else BEHIND_FENCED

    def _freshly_covered(self, address: Value, needed: int) -> int:
        where = 0
        for line, flush in self.fresh.items():
            if flush.behind >= needed:
                where |= shared(address, line, flush.where)
        return where

    def _is_ordered_within(self, line: Value, owed: Owed, address: Value, size: int) -> bool:
        """Whether a store cannot be durable without what an owed flush writes back."""
        if not (LINE_ORDER in self.assume and size):
            return False
        return not owed.where & ~(shared(line, address) & shared(line, plus(address, size - 1)))

    def _require(self, absent: int, event: str) -> None:
        for owed in self.owed.values():
            raise _missing_flush(owed, event)
        if self.flags & absent:
            self._refuse(absent, event)

    def _refuse(self, absent: int, event: str) -> None:
        for flag, risk, loss in _LOSSES:
            if self.flags & absent & flag:
                raise Unproved(risk, f"before {event}, {loss}")


def _missing_flush(owed: Owed, event: str) -> Unproved:
    how = " behind the stores before it" if owed.behind else ""
    message = f"before {event}, the original has flushed a line that may not be flushed here{how}"
    return Unproved(Risk.DURABILITY, message)
