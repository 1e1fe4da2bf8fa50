"""Each process as a host with a cache of its own, which may fetch, keep or drop any line.

A thread's clock says how far it has seen into each other thread's history. A store from before
that point is due: the load must return it, or something newer. That is sure only if the reader has
seen a later store in the same line, or has invalidated the line when it knew of the write-back.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from bento.judging.model import (
    FENCING,
    WORD,
    WORDS_PER_LINE,
    BarrierColumns,
    Route,
    WriteColumns,
    durable_steps,
)
from bento.judging.model.bulk import Column, is_among
from bento.judging.races.accesses import SEVERAL, Accesses, Loads, differing_bytes, sole
from bento.judging.races.messages import Messages, Moment
from bento.judging.races.sources import NO_LINE, RunSources
from bento.running.events import Kind
from bento.support.memory import collector_paused

_STEPS_PER_PASS = 1 << 16
_ROWS_PER_PASS = 1 << 16
_AFTER_ALL = 1 << 62
_MOST_REWRITES = 16  # of the same bytes, behind which their change is looked for


class StaleRead(NamedTuple):
    kind: str
    write: int
    site: int  # of the other host's load, or of its store to the line
    thread: int
    is_store: bool = False
    seen_site: int | None = None  # of the writer's later event, or of the wait for it


class _Seen(NamedTuple):
    step: int = -1  # all before it is known
    site: int = 0
    line: int = -1  # that was seen to have left its host, with all the stores to it so far


_Clock = dict[int, _Seen]  # by thread; never changed, so that many can share one
_UNSEEN = _Seen()
# A step, the place among the events that follow it, a handler, and its arguments.
_Event = tuple[int, int, Callable[..., None], tuple[Any, ...]]


class Hosts:
    """Give it all the loads, in order."""

    def __init__(self, accesses: Accesses, sources: RunSources, messages: Messages) -> None:
        self._accesses, self._sources = accesses, sources
        recording = self._recording = accesses.recording
        writes = recording.writes
        self._host_of: list[int] = accesses.hosts.tolist()
        self._births = [messages.births.get(each.pid, 0) for each in recording.trace.threads]
        self._step, self._word, self._thread = (
            writes.step.item,
            writes.word.item,
            writes.thread.item,
        )
        self._mask, self._is_locked = accesses.masks.item, accesses.is_locked.item
        self._changes = differing_bytes(writes.old, writes.new)
        self._written_back = _write_backs(accesses)
        self._flushers = accesses.barrier_at(np.minimum(self._written_back, recording.steps))
        self._line_numbers, lines = np.unique(accesses.words // WORDS_PER_LINE, return_inverse=True)
        writers = sole(
            lines[accesses.slots], accesses.hosts[writes.thread], len(self._line_numbers)
        )
        self._line_writers = writers[lines]  # for each word
        slots = accesses.slots[accesses.by_word]
        self._first_steps = writes.step[accesses.by_word[np.diff(slots, prepend=-1) != 0]]
        self._handovers = deque(sorted(self._message_events(messages), key=itemgetter(0, 1)))
        self._steps_done = 0

        self._clocks: dict[int, _Clock] = defaultdict(dict)
        self._sent: dict[Moment, _Clock] = {}
        # By host: what its parent had seen of others. Its cache was empty then, so none is stale.
        self._inherited: dict[int, _Clock] = defaultdict(dict)
        self._at_birth: dict[int, _Clock] = defaultdict(dict)  # with the parent's own history
        self._clocks_of_writes: list[_Clock] = [{}] * len(writes)
        # For each word: its writes, in a list for each thread and set of bytes.
        self._history: dict[int, tuple[list[int], ...]] = {}
        self._cached: dict[int, list[int]] = defaultdict(list)  # a shared line's current writes
        self._undone: dict[int, StaleRead] = {}  # by write; a fault once that is loaded
        # By host and line: the step of the latest store seen in it, and its last invalidation.
        self._fresh: dict[tuple[int, int], int] = {}
        self._invalidated: dict[tuple[int, int], tuple[int, _Clock]] = {}
        self._unfenced: dict[int, dict[int, tuple[int, _Clock]]] = defaultdict(dict)
        self._found: dict[tuple[str, int, int], StaleRead] = {}

    @property
    def sharing_writes(self) -> Column:
        """Those to lines that several hosts write."""
        return np.flatnonzero(self._line_writers[self._accesses.slots] == SEVERAL)

    @collector_paused()
    def add(self, loads: Loads) -> None:
        is_foreign = self._line_writers[loads.slot] != self._accesses.hosts[loads.thread]
        rows = np.flatnonzero(is_foreign & (self._first_steps[loads.slot] <= loads.step))
        for start in range(0, len(rows), _ROWS_PER_PASS):
            part = loads[rows[start : start + _ROWS_PER_PASS]]
            words = self._accesses.words[part.slot]
            columns = (
                part.step,
                part.index,
                words,
                part.mask,
                part.thread,
                part.site,
                part.is_locked,
            )
            events: deque[_Event] = deque(
                (row[0], row[1], self._load, row[2:])
                for row in zip(*(column.tolist() for column in columns), strict=True)
            )
            self._run_until(events[-1][0], events[-1][1], events)

    @collector_paused()
    def finish(self) -> list[StaleRead]:
        self._run_until(self._recording.steps, _AFTER_ALL, deque())
        return list(self._found.values())

    def _run_until(self, last_step: int, last_event: int, loads: deque[_Event]) -> None:
        while True:
            step = min(last_step, self._steps_done + _STEPS_PER_PASS)
            limit = step, last_event if step == last_step else _AFTER_ALL
            events = list(self._step_events(self._steps_done, step + 1))
            for queue in (loads, self._handovers):
                while queue and queue[0][:2] <= limit:
                    events.append(queue.popleft())
            events.sort(key=itemgetter(0, 1))
            for _, _, handler, arguments in events:
                handler(*arguments)
            self._steps_done = step + 1
            if step == last_step:
                return

    def _message_events(self, messages: Messages) -> Iterator[_Event]:
        clones = {clone for fork in messages.forks for clone in fork.clones}
        for sent in clones | {handover.sent for handover in messages.handovers}:
            yield sent.step, sent.event, self._send, (sent,)
        for sent, received in messages.handovers:
            yield received.step, received.event, self._receive, (sent, received.thread)
        for forks, first in messages.forks:
            yield first.step, first.event, self._inherit, (forks, self._host_of[first.thread])

    def _step_events(self, start: int, stop: int) -> Iterator[_Event]:
        recording, barriers = self._recording, self._recording.barriers
        first = recording.writes_before(start)
        changed = first + np.flatnonzero(self._changes[first : recording.writes_before(stop)])
        for write in changed.tolist():
            yield self._step(write), -1, self._store, (write,)
        own = slice(*barriers.step.searchsorted(np.array([start, stop], barriers.step.dtype)))
        kinds = barriers.kind[own]
        is_flush = is_among(kinds, (Kind.CLFLUSH, Kind.CLFLUSHOPT)) & (barriers.lines[own] > 0)
        is_flush &= np.isin(barriers.line[own], self._line_numbers)
        rows = own.start + np.flatnonzero(is_flush | is_among(kinds, FENCING))
        columns = barriers.step, barriers.kind, barriers.thread, barriers.line
        for row in zip(*(column[rows].tolist() for column in columns), strict=True):
            yield row[0], -1, self._barrier, row

    def _send(self, sent: Moment) -> None:
        self._sent[sent] = {
            **self._clocks[sent.thread],
            sent.thread: _Seen(sent.step + 1, sent.site),
        }

    def _receive(self, sent: Moment, thread: int) -> None:
        self._clocks[thread] = _merged(self._clocks[thread], self._sent[sent])

    def _inherit(self, clones: tuple[Moment, ...], host: int) -> None:
        """What any possible parent knew excuses a load, and only what all knew is due."""
        common: _Clock | None = None
        for clone in clones:
            parent = self._host_of[clone.thread]
            known = _merged(self._inherited[parent], self._sent[clone])
            history = _merged(self._at_birth[parent], known)
            self._at_birth[host] = _merged(self._at_birth[host], history)
            common = {
                writer: min(seen, known[writer])
                for writer, seen in (known if common is None else common).items()
                if writer in known and self._host_of[writer] != parent
            }
        self._inherited[host] = common or {}

    def _seen(self, thread: int, writer: int) -> _Seen:
        inherited = self._inherited[self._host_of[thread]]
        seen = self._clocks[thread].get(writer, _UNSEEN)
        return max(seen, inherited[writer]) if writer in inherited else seen

    def _barrier(self, step: int, kind: int, thread: int, line: int) -> None:
        if kind == Kind.CLFLUSH:
            self._invalidate(thread, line, step, self._clocks[thread])
        elif kind == Kind.CLFLUSHOPT:
            self._unfenced[thread][line] = step, self._clocks[thread]
        else:
            for each, began in self._unfenced.pop(thread, {}).items():
                self._invalidate(thread, each, *began)

    def _invalidate(self, thread: int, line: int, step: int, clock: _Clock) -> None:
        key = self._host_of[thread], line
        earlier = self._invalidated.get(key)
        self._invalidated[key] = step, _merged(clock, earlier[1]) if earlier else clock

    def _store(self, write: int) -> None:
        word, mask, thread = self._word(write), self._mask(write), self._thread(write)
        groups = self._history.get(word, ())
        for group in groups:
            if self._mask(group[0]) == mask and self._thread(group[0]) == thread:
                group.append(write)
                break
        else:
            self._history[word] = *groups, [write]
        self._clocks_of_writes[write] = self._clocks[thread]
        if self._line_writers[self._accesses.slots[write]] != SEVERAL:
            return
        cached = self._cached[word // WORDS_PER_LINE]
        cached[:] = (
            each for each in cached if self._word(each) != word or self._mask(each) & ~mask
        )
        if not self._is_locked(write):
            for other in cached:
                if self._host_of[self._thread(other)] != self._host_of[thread]:
                    self._judge_store(write, other)
            cached.append(write)

    def _judge_store(self, write: int, other: int) -> None:
        """A line is written back whole, so the copy that a host changes must hold the other's
        bytes. A non-temporal store needs no copy."""
        writes, thread = self._recording.writes, self._thread(write)
        key = self._host_of[thread], self._word(write) // WORDS_PER_LINE
        is_streamed = writes.route[write] == Route.NON_TEMPORAL.value
        if self._step(other) <= self._fresh.get(key, -1) or (
            is_streamed and writes.route[other] == Route.NON_TEMPORAL.value
        ):
            return
        fault = StaleRead("shared-line", other, writes.site.item(write), thread, is_store=True)
        written_back, clock = self._written_back.item(other), self._clocks[thread]
        # Hosts may take turns by means that leave no event, so the order of the run counts.
        emptied = self._invalidated[key][0] if key in self._invalidated else self._births[thread]
        if written_back > self._step(write):
            self._report(fault)
        elif is_streamed or written_back <= emptied:
            return
        elif self._knows_write_back(clock, other):
            seen = clock.get(self._thread(other), _UNSEEN).site
            self._undone[other] = fault._replace(kind="missing-invalidation", seen_site=seen)
        else:
            self._report(fault)

    def _load(self, word: int, mask: int, thread: int, site: int, is_locked: bool) -> None:
        host, clock = self._host_of[thread], self._clocks[thread]
        newest, due = -1, []
        for writes in self._history.get(word, ()):
            if self._mask(writes[0]) & mask:
                newest, writer = max(newest, writes[-1]), self._thread(writes[0])
                if self._host_of[writer] == host:
                    due.append(writes[-1])
                elif count := bisect_left(writes, self._seen(thread, writer).step, key=self._step):
                    due.append(self._last_change(writes, count, mask))
        if newest < 0:
            return
        key, left = (host, word // WORDS_PER_LINE), mask
        for write in () if is_locked else sorted(due, reverse=True):
            if self._changes.item(write) & left:
                self._judge_load(write, key, thread, site)
            left &= ~self._mask(write)
        writer, step = self._thread(newest), self._step(newest)
        if self._host_of[writer] == host or not self._changes.item(newest) & mask:
            return
        if has_arrived := not (is_locked or self._is_locked(newest)):
            self._fresh[key] = max(step, self._fresh.get(key, -1))
        if step > clock.get(writer, _UNSEEN).step:
            line = key[1] if has_arrived else -1
            seen = {writer: _Seen(step, self._recording.writes.site.item(newest), line)}
            self._clocks[thread] = _merged(clock, self._clocks_of_writes[newest] | seen)

    def _last_change(self, writes: list[int], count: int, mask: int) -> int:
        """Of the first `count`. A wide store may repeat these bytes, as a struct's copy does."""
        for index in range(count - 1, max(count - 1 - _MOST_REWRITES, -1), -1):
            if self._changes.item(writes[index]) & mask:
                return writes[index]
        return writes[count - 1]

    def _judge_load(self, write: int, key: tuple[int, int], thread: int, site: int) -> None:
        writer, clock, kind = self._thread(write), self._clocks[thread], None
        is_due = self._host_of[writer] != key[0] and not self._is_locked(write)
        is_due = is_due and self._step(write) > self._fresh.get(key, -1)
        if is_due and not self._knows_write_back(self._at_birth[key[0]], write):
            if self._knows_write_back(clock, write):
                is_told = self._step(write) < clock.get(writer, _UNSEEN).step
                emptied = self._invalidated.get(key, (0, {}))[1]
                if is_told and not self._knows_write_back(emptied, write):
                    kind = "missing-invalidation"
            else:
                kind = "missing-write-back"
        if kind:
            seen = self._seen(thread, writer).site
            self._report(StaleRead(kind, write, site, thread, seen_site=seen))
        elif write in self._undone:
            self._report(self._undone.pop(write))

    def _knows_write_back(self, clock: _Clock, write: int) -> bool:
        seen = clock.get(self._thread(write), _UNSEEN)
        if seen.line == self._word(write) // WORDS_PER_LINE and self._step(write) <= seen.step:
            return True
        if (row := self._flushers.item(write)) < 0:
            return False
        threads = self._thread(write), self._recording.barriers.thread.item(row)
        step: int = self._written_back.item(write)
        return any(step < clock.get(each, _UNSEEN).step for each in threads)

    def _report(self, fault: StaleRead) -> None:
        sources = self._sources
        store = sources.store_lines.item(self._recording.writes.site.item(fault.write))
        other = (sources.store_lines if fault.is_store else sources.load_lines).item(fault.site)
        if NO_LINE not in (store, other):
            self._found.setdefault((fault.kind, store, other), fault)


def _merged(clock: _Clock, other: _Clock) -> _Clock:
    later = {thread: seen for thread, seen in other.items() if seen > clock.get(thread, _UNSEEN)}
    return clock | later if later else clock


def _write_backs(accesses: Accesses) -> Column:
    """When each write leaves its host: that is when it would be durable in a pool of the host's
    own, since no other host's flush reaches it."""
    recording, hosts = accesses.recording, accesses.hosts
    writes, barriers, words = recording.writes, recording.barriers, recording.pools.size // WORD
    lines = barriers.line + hosts[barriers.thread] * (words // WORDS_PER_LINE)
    return durable_steps(
        WriteColumns(
            writes.step, writes.word + hosts[writes.thread] * words, writes.thread, writes.route
        ),
        BarrierColumns(barriers.step, barriers.kind, barriers.thread, lines, barriers.lines),
    )
