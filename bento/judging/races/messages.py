"""What threads hand each other outside PM: through pipes, sockets and wait, and within a process
by starting and ending."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from bento.judging.crash import Recording
from bento.running.events import Kind
from bento.running.syscalls import Effect, calls_with, syscalls

_KINDS = (Kind.SYSCALL, Kind.TRANSMIT, Kind.RECEIVE, Kind.CONNECT, Kind.ACCEPT, Kind.WAITED)
_CLONES, _EXITS = calls_with(Effect.CLONE), calls_with(Effect.EXIT)
_GROUP_EXITS = calls_with(Effect.EXIT_GROUP)
_CLONE, _CLONE3 = (number for number in sorted(_CLONES) if "clone" in syscalls()[number].name)


class Moment(NamedTuple):
    step: int
    event: int  # its index in the trace
    thread: int
    site: int


class Handover(NamedTuple):
    """From `received` on, that thread knows all that the other had done and seen by `sent`."""

    sent: Moment
    received: Moment


class Fork(NamedTuple):
    """A trace names no parent, so any of the clones that overlap may have made the process."""

    clones: tuple[Moment, ...]  # the first and the last of each thread
    first_call: Moment


class _Transfer(NamedTuple):
    moment: Moment
    size: int


class Messages:
    def __init__(self, recording: Recording) -> None:
        self.handovers: list[Handover] = []
        self.forks: list[Fork] = []
        self.births: dict[int, int] = {}  # the step at which each process appears
        self._pids = [thread.pid for thread in recording.trace.threads]
        self._threads: dict[int, list[int]] = defaultdict(list)  # of each process, so far
        self._calls: dict[int, Moment] = {}  # each thread's last
        self._clones: dict[int, Moment] = {}  # each process's last
        self._last_clone = -1
        self._tids = [thread.tid for thread in recording.trace.threads]
        self._born: set[int] = set()  # tids, which an exec keeps
        self._unborn = 0  # children that have made no call yet
        self._overlapping: dict[int, tuple[Moment, Moment]] = {}  # clones, since that was zero
        self._numbers: dict[int, int] = {}  # of each thread's last call
        self._exits: dict[int, Moment] = {}
        self._sends: dict[int, list[_Transfer]] = defaultdict(list)
        self._receipts: dict[int, list[_Transfer]] = defaultdict(list)
        self._ends: dict[tuple[int, int], list[int]] = defaultdict(list)  # by kind and name
        first = 0
        for batch, steps in recording.numbered_batches():
            rows = np.flatnonzero(np.isin(batch.kind, _KINDS))
            columns = steps, batch.thread, batch.site, batch.kind, batch.offset, batch.size
            events = zip(rows.tolist(), *(each[rows].tolist() for each in columns), strict=True)
            for row, step, thread, site, kind, offset, size in events:
                self._note(Moment(step, first + row, thread, site), kind, offset, size)
            first += len(batch)
        peers = dict(self._peers())
        for channel, receipts in self._receipts.items():
            self.handovers += self._match(self._sends[peers.get(channel, channel)], receipts)

    def _note(self, moment: Moment, kind: int, offset: int, size: int) -> None:
        if kind == Kind.SYSCALL:
            self._note_call(moment, offset)
        elif kind == Kind.TRANSMIT:  # it may be received before its call has returned
            self._sends[offset].append(_Transfer(self._calls[moment.thread], size))
        elif kind == Kind.RECEIVE:
            self._receipts[offset].append(_Transfer(moment, size))
        elif kind == Kind.WAITED:
            ended = self._threads[offset]
            self.handovers += (Handover(moment._replace(thread=each), moment) for each in ended)
        else:
            self._ends[kind, size].append(offset)

    def _note_call(self, moment: Moment, number: int) -> None:
        pid = self._pids[moment.thread]
        if moment.thread not in self._calls:
            # A process may use PM before its first call, but not before the fork.
            if pid not in self.births and self._overlapping:
                self.forks.append(Fork(tuple(chain(*self._overlapping.values())), moment))
            self.births.setdefault(pid, self._last_clone)
            if self._tids[moment.thread] not in self._born:
                self._born.add(self._tids[moment.thread])
                self._unborn = max(self._unborn - 1, 0)
            self._threads[pid].append(moment.thread)
            if pid in self._clones:
                self.handovers.append(Handover(self._clones[pid], moment))
        self._calls[moment.thread] = moment
        # libc falls back on clone where clone3 is refused, and the two make one child.
        is_retry = self._numbers.get(moment.thread) == _CLONE3 and number == _CLONE
        self._numbers[moment.thread] = number
        if number in _CLONES:
            self._clones[pid], self._last_clone = moment, moment.step
            if not self._unborn:
                self._overlapping.clear()
            first = self._overlapping.get(moment.thread, (moment,))[0]
            self._overlapping[moment.thread] = first, moment
            self._unborn = max(self._unborn + (not is_retry), 1)
        elif number in _GROUP_EXITS:
            self._exits[pid] = moment
        elif number in _EXITS and len(others := self._threads[pid]) > 1:
            others.remove(moment.thread)
            self.handovers += (Handover(moment, moment._replace(thread=each)) for each in others)

    def _peers(self) -> Iterator[tuple[int, int]]:
        for (kind, name), connected in self._ends.items():
            accepted = self._ends.get((Kind.ACCEPT, name), []) if kind == Kind.CONNECT else []
            for one, other in zip(connected, accepted, strict=False):
                yield from ((one, other), (other, one))

    def _match(self, sends: list[_Transfer], receipts: list[_Transfer]) -> Iterator[Handover]:
        """Bytes arrive in the order in which they were sent. The end of them follows the close, or
        the exit, of all who sent any."""
        waiting = deque(sorted(send for send in sends if send.size))
        closes = [send.moment for send in sends if not send.size]
        senders = {self._pids[send.moment.thread] for send in sends}
        closes += (self._exits[pid] for pid in senders & self._exits.keys())
        ahead = 0  # the bytes still to come of the sends that have begun to arrive
        begun: list[Moment] = []
        for moment, size in receipts:
            begun, ahead = begun[-1:] * (ahead > 0), ahead - size
            while ahead < 0 and waiting and waiting[0].moment < moment:
                begun.append(waiting[0].moment)
                ahead += waiting.popleft().size
            ahead = max(ahead, 0)  # the rest came from outside the command
            told = sorted(begun if size else (each for each in closes if each < moment))
            latest = {sent.thread: sent for sent in told}
            yield from (Handover(sent, moment) for sent in latest.values())
