"""A traced run, as crash testing needs it: word-sized writes, and what makes them durable."""

import hashlib
import os
from bisect import bisect_left
from collections import Counter
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bento.judging.crash.pools import WORD, Pools
from bento.running.events import FENCES, FLUSHES, LINE, Event, Flag, Frame, Kind, Trace
from bento.support.errors import BentoError
from bento.support.sparse import PAGE

MAX_WRITES = 5_000_000


class Route(Enum):
    CACHED = "store"
    STRING = "string store"
    NON_TEMPORAL = "non-temporal store"


class Write(NamedTuple):
    """The part of a store that falls in one aligned word, and so persists whole or not at all."""

    step: int
    word: int  # in the one address space of `Pools`
    old: int
    new: int
    route: Route
    thread: int
    site: int

    @property
    def line(self) -> int:
        return self.word * WORD // LINE


class Barrier(NamedTuple):
    """A flush, fence, locked instruction or msync."""

    step: int
    kind: Kind
    thread: int
    site: int
    lines: range


class Recording:
    """Steps number the events. A crash at step n comes after all events below n."""

    def __init__(self, trace: Trace, output: bytes, pools: Pools) -> None:
        self.trace = trace
        self.output = output
        self.pools = pools
        self.writes: list[Write] = []
        self.barriers: list[Barrier] = []
        self.steps = 0
        self.aliases: dict[str, str] = {}  # the names to show for temporary builds
        # Flushes and fences that also serve memory which no image holds.
        self.serving_other_memory: set[Frame] = set()
        self.after_streaming: set[Frame] = set()  # fences after non-temporal stores to anywhere
        self.has_unwatched_window = False
        self._flushing_elsewhere: set[int] = set()
        self.output_steps: list[int] = []
        self._output_totals = [0]
        self._latest: dict[int, Write] = {}
        for event in trace.events():
            self._add(event)
        if trace.damage:
            raise BentoError(trace.damage)
        self._write_steps = [write.step for write in self.writes]
        self.words = np.array([write.word for write in self.writes], np.int64)
        self.old_values = np.array([write.old for write in self.writes], np.uint64)
        self.new_values = np.array([write.new for write in self.writes], np.uint64)
        self.lines = self.words * WORD // LINE
        self.pages = np.unique(self.words * WORD // PAGE)
        self._digests = [0]
        for write in self.writes:
            change = _digest(write.word, write.old) ^ _digest(write.word, write.new)
            self._digests.append(self._digests[-1] ^ change)

    def writes_before(self, step: int) -> int:
        return bisect_left(self._write_steps, step)

    def output_before(self, step: int) -> int:
        return self._output_totals[bisect_left(self.output_steps, step)]

    def fingerprint(self, step: int, lost: tuple[int, ...]) -> tuple[int, int]:
        """Equal for equal images with equal output. A word's changes cancel out, under XOR."""
        digest = self._digests[self.writes_before(step)]
        for index in lost:
            digest ^= self._digests[index] ^ self._digests[index + 1]
        return digest, self.output_before(step)

    def instruction(self, site: int) -> Frame:
        place = self.trace.sites[site]
        return Frame(place.module, place.address)

    def module_of(self, path: Path) -> int:
        """The index of a file in the trace, or -1 if none of it ran."""
        wanted = os.path.realpath(path)
        modules = enumerate(self.trace.modules)
        return next((n for n, m in modules if m.path and os.path.realpath(m.path) == wanted), -1)

    def executed(self) -> Counter[Frame]:
        """How often each flush and fence instruction ran."""
        sites = (barrier.site for barrier in self.barriers if barrier.kind in FLUSHES + FENCES)
        return Counter(map(self.instruction, sites))

    def _add(self, event: Event) -> None:
        if event.kind == Kind.OUTPUT:
            self.output_steps.append(self.steps)
            self._output_totals.append(min(event.offset, len(self.output)))
        elif event.kind == Kind.STORE:
            if Flag.LOCKED in event.flags:
                self._add_barrier(event, Kind.LOCKED)
                self.steps += 1
            self._add_store(event)
        elif event.kind in (*FLUSHES, *FENCES, Kind.LOCKED, Kind.MSYNC):
            self._add_barrier(event, event.kind)
        else:
            self.has_unwatched_window |= event.kind == Kind.UNWATCHED
            return
        self.steps += 1

    def _add_barrier(self, event: Event, kind: Kind) -> None:
        size = 1 if kind in FLUSHES else event.size if kind == Kind.MSYNC else 0
        span = self.pools.span(event.mapping, event.offset, size)
        lines = range(span.start // LINE, -(-span.stop // LINE)) if span else range(0)
        self.barriers.append(Barrier(self.steps, kind, event.thread, event.site, lines))
        if kind in FLUSHES and not lines and self.trace.mappings[event.mapping].shared:
            self._flushing_elsewhere.add(event.thread)
            self.serving_other_memory.add(self.instruction(event.site))
        elif kind in FENCES:
            if Flag.NON_TEMPORAL in event.flags:
                self.after_streaming.add(self.instruction(event.site))
            if event.thread in self._flushing_elsewhere:
                self.serving_other_memory.add(self.instruction(event.site))
            self._flushing_elsewhere.discard(event.thread)

    def _add_store(self, event: Event) -> None:
        span = self.pools.span(event.mapping, event.offset, len(event.data))
        route = Route.CACHED
        if Flag.NON_TEMPORAL in event.flags:
            route = Route.NON_TEMPORAL
        elif event.flags & (Flag.STRING | Flag.KERNEL):
            route = Route.STRING
        for word in range(span.start // WORD, -(-span.stop // WORD)) if span else ():
            latest = self._latest.get(word)
            old = latest.new if latest else self.pools.initial_word(word)
            content = bytearray(old.to_bytes(WORD, "little"))
            start, stop = max(span.start, word * WORD), min(span.stop, (word + 1) * WORD)
            part = event.data[start - span.start : stop - span.start]
            content[start % WORD : start % WORD + len(part)] = part
            new = int.from_bytes(content, "little")
            # An unchanged word matters only if it gives the old value another way to PM.
            if new == old and (
                not latest or (latest.route, latest.thread) == (route, event.thread)
            ):
                continue
            self._latest[word] = Write(self.steps, word, old, new, route, event.thread, event.site)
            self.writes.append(self._latest[word])
        if len(self.writes) > MAX_WRITES:
            raise BentoError(f"the run stores more than {MAX_WRITES:,} words: use a shorter one")


def _digest(word: int, value: int) -> int:
    pair = (word << 64 | value).to_bytes(16, "little")
    return int.from_bytes(hashlib.blake2b(pair, digest_size=16).digest(), "little")
