"""A traced run, as crash testing needs it: word-sized writes, and what makes them durable."""

import os
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.code import Code
from bento.judging.crash.recording.columns import Barriers, Writes, count_below, joined
from bento.judging.crash.recording.early_answers import ended_at_answers
from bento.judging.crash.recording.exchange import Transcript, Transfer
from bento.judging.crash.recording.file_events import FILE_KINDS, FileEvent, FileEvents
from bento.judging.crash.recording.file_tree import Pages, Tree, fingerprint_of, tree_at
from bento.judging.crash.recording.files import FileHistory
from bento.judging.crash.recording.inodes import Dropped
from bento.judging.crash.recording.pool_lengths import PoolLengths
from bento.judging.crash.recording.pool_names import PoolNames
from bento.judging.crash.recording.pools import PAGE_WORDS, Pool, Pools
from bento.judging.crash.recording.snapshot import home_of
from bento.judging.crash.recording.splitting import StoreSplitter
from bento.judging.crash.workload import FileSystem
from bento.judging.findings.places import Places
from bento.judging.model import WORD
from bento.judging.model.bulk import Column, next_of_thread
from bento.running.events import (
    FENCES,
    FLUSHES,
    LINE,
    Batch,
    Flag,
    Frame,
    Kind,
    Trace,
)
from bento.running.syscalls import Effect, calls_with, syscalls
from bento.support.errors import BentoError

MAX_WRITES = 30_000_000
MAX_STEPS = 100_000_000
_BARRIERS = (*FLUSHES, *FENCES, Kind.LOCKED, Kind.MSYNC)
_TRANSFERS = (Kind.OUTPUT, Kind.INPUT, Kind.SEND)
_IS_BARRIER = np.isin(np.arange(len(Kind)), _BARRIERS)
_IS_EXTERNAL = np.isin(np.arange(len(Kind)), _TRANSFERS + FILE_KINDS)
_SENDING_CALLS = list(calls_with(Effect.WRITE))
# The other ways in which a server can end a client's wait.
_WAKING_CALLS = [
    *calls_with(Effect.CLOSE, Effect.COPY, Effect.EXIT, Effect.EXIT_GROUP),
    *(n for n, call in syscalls().items() if call.name in ("shutdown", "futex", "kill")),
]
_ROWS_PER_PASS = 1 << 20
# Reading a file of this size costs more than logging the writes to it.
_HUGE_FILE = 32 << 20

_Steps = NDArray[np.int64]


class State(NamedTuple):
    """A crash before event `step`, which loses these writes and keeps all other earlier ones."""

    step: int
    lost: tuple[int, ...] = ()
    dropped: Dropped = ()  # the changes to ordinary files that it loses


class Position(NamedTuple):
    """How far a script has got at a crash."""

    done: int
    interrupted: bool  # the next operation has begun to change things

    @property
    def rest(self) -> int:
        """The first line that a restart is given."""
        return self.done + self.interrupted


class Recording:
    """Steps number the events. A crash at step n comes after all events below n."""

    def __init__(
        self,
        trace: Trace,
        transcript: Transcript,
        pools: Pools,
        other_files: Collection[str] = (),
    ) -> None:
        """`other_files` are written by the run but belong in no image, such as its output."""
        self.trace = trace
        self.pools = pools
        self.steps = 0
        self.code = Code(trace)
        self.stale_files: list[str] = []  # ordinary files whose history is not whole
        self.existing_pools: list[str] = []  # that held data before the run
        self.was_cut_short = False  # a server was stopped within a write
        self.aliases: dict[str, str] = {}  # the names to show for temporary builds
        self.after_streaming: set[int] = set()  # sites of fences after any non-temporal store
        # What the test takes a crash to be. Whoever records the run sets these.
        self.persistent_caches = False
        self.file_system: FileSystem | None = "linux"  # None if it keeps what is unsynced
        self.exit_step: int | None = None  # if a judge tells a crash after the exit from others
        self.first_crash = 0
        self.excused: dict[range, str] = {}  # steps, with the PMDK function that makes a pool then
        self.is_served, self.printed = transcript.served, transcript.output
        self._script_length = len(transcript.line_sizes)
        self._transfers: dict[Kind, list[Transfer]] = {kind: [] for kind in _TRANSFERS}
        self._file_events = FileEvents(trace, pools.paged, other_files)
        self._flushes_elsewhere: list[_Steps] = []
        self._signals: list[int] = []
        self._open_writes: dict[
            int, int
        ] = {}  # each thread's write call that has had no effect yet
        self.writes, self.barriers = self._read()
        outputs, inputs, sends = (self._transfers.pop(kind) for kind in _TRANSFERS)
        self.exchange = transcript.exchange(outputs, inputs, sends, sorted(self._signals))
        events, spool = self._file_events.all, self._file_events.spool
        self.file_events = events  # those of pools too
        self.file_sites = sorted({event.site for event in events})
        first_stores = self._first_stores()
        self.pool_lengths = PoolLengths(events, first_stores)
        first = min(first_stores.values(), default=self.steps)
        self.pool_names = PoolNames(events, spool, first_stores, first, self.pool_lengths.changes)
        self.files = FileHistory(self.pool_names.other_changes, spool)
        if transcript.script and not self.is_served:
            self.exchange = ended_at_answers(
                self.exchange, transcript.script, transcript.output, outputs, self.changes_before
            )
        self.file_pages = Pages(self.files)
        self.recorded_ns = time.time_ns()
        self._tree_fingerprint = lru_cache(1 << 13)(
            lambda step, dropped: fingerprint_of(tree_at(self.files, step, dropped))
        )

    def add_exit(self) -> None:
        """The command's exit becomes a step, which acknowledges all that it did."""
        exchange, self.exit_step = self.exchange, self.steps
        self.exchange = replace(
            exchange,
            output_steps=[*exchange.output_steps, self.steps],
            output_totals=[*exchange.output_totals, self.output_before(self.steps)],
        )
        self.steps += 1

    def has_exited(self, step: int) -> bool:
        return self.exit_step is not None and step > self.exit_step

    def tree(self, state: State) -> Tree:
        return tree_at(self.files, state.step, state.dropped)

    @cached_property
    def home(self) -> str:
        return home_of(self.files)

    @cached_property
    def file_paths(self) -> list[str]:
        """All at which an image may differ from what the user has."""
        paths = {path for change in self.files.changes for path in change.paths}
        paths -= {pool.path for pool in self.pools.all}
        shared = {inode.original for inode in self.files.inodes if inode.is_shared}
        return sorted(paths.union(self.tree(State(0))) - shared)

    @cached_property
    def size(self) -> int:
        """About the most that an image holds."""
        return self.pools.size + sum(self._longest_lengths)

    @property
    def has_huge_file(self) -> bool:
        return max(self._longest_lengths, default=0) >= _HUGE_FILE

    @cached_property
    def _longest_lengths(self) -> list[int]:
        changes = self.files.changes
        return [
            max([inode.length, *(changes[index].new_length for index in inode.changes)])
            for inode in self.files.inodes
        ]

    @property
    def main_pool(self) -> Pool | None:
        """The one that the run stores to first, which a checker is given."""
        return self.pools.containing(self.writes[0].word * WORD) if self.writes else None

    @cached_property
    def pages(self) -> NDArray[np.int64]:
        """Those that the run stores to, in ascending order."""
        parts = (np.unique(self.writes.word[rows] // PAGE_WORDS) for rows in self._passes())
        return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))

    @cached_property
    def serving_other_memory(self) -> set[int]:
        """The sites of flushes and fences that also serve memory which no image holds."""
        barriers = self.barriers
        flushes = np.flatnonzero(np.isin(barriers.step, np.concatenate(self._flushes_elsewhere)))
        fenced = next_of_thread(barriers, FENCES, barriers.thread[flushes], barriers.step[flushes])
        sites = np.append(barriers.site[flushes], barriers.site[np.isin(barriers.step, fenced)])
        return set(sites.tolist())

    @cached_property
    def places(self) -> Places:
        return Places(
            self.trace,
            np.unique(np.append(self.writes.site, self.barriers.site)).tolist() + self.file_sites,
        )

    def writes_before(self, step: int) -> int:
        return count_below(self.writes.step, step)

    def output_before(self, step: int) -> int:
        return self.exchange.output_before(step)

    def changes_before(self, step: int) -> int:
        """To pools and to other files."""
        return (
            self.writes_before(step)
            + self.files.changes_before(step)
            + self.pool_names.changes_before(step)
        )

    def position(self, step: int) -> Position | None:
        """None without a script. A crash during start-up comes before any line."""
        if not (requests := self.exchange.request_steps):
            return None
        if (done := bisect_left(requests, step) - 1) < 0:
            return Position(0, False)
        has_begun = self.changes_before(step) > self.changes_before(requests[done])
        return Position(done, has_begun and done < self._script_length)

    def is_starting(self, step: int) -> bool:
        """Whether a crash comes before the script's first line is asked for."""
        return any(step <= first for first in self.exchange.request_steps[:1])

    def has_named_pools(self, state: State) -> bool:
        """False until the program gives a pool that it has made under another name its own."""
        names, final = self.pool_names.at(state.step), self.pool_names.final
        if (unmapped := self.pool_names.unmapped(state.step)) and (pool := self.main_pool):
            if pool.path in unmapped and pool.path not in self.tree(state):
                return False
        last, taken = self.pool_names.last, set(names.values())
        awaited = [last[pool] for pool, name in names.items() if name and final[pool]]
        if (pool := self.main_pool) and pool.path in self.pool_names.vacated(state.step):
            awaited += [last[pool]] * (last[pool] in final.values())
        return taken.issuperset(awaited)

    def is_excused(self, step: int) -> bool:
        return any(step in steps for steps in self.excused)

    def operation_at(self, step: int) -> range:
        """The steps of the script's line, or its start-up or end, that this one is among."""
        requests = self.exchange.request_steps
        begun = bisect_left(requests, step)
        start = requests[begun - 1] + 1 if begun else 0
        return range(start, requests[begun] + 1 if begun < len(requests) else self.steps + 1)

    def initial_words(self) -> NDArray[np.uint64]:
        """The `pages`, end to end."""
        words = np.empty((len(self.pages), PAGE_WORDS), np.uint64)
        for row, page in enumerate(self.pages.tolist()):
            words[row] = np.frombuffer(self.pools.initial_page(page), np.uint64)
        return words.ravel()

    def final_words(self) -> NDArray[np.uint64]:
        words = self.initial_words()
        for rows in self._passes():
            # Where a word repeats, numpy assigns in order.
            words[self.slots(self.writes.word[rows])] = self.writes.new[rows]
        return words

    def slots(self, words: Column) -> NDArray[np.int64]:
        """Where words of the pools lie among the `pages`."""
        page, word = np.divmod(words.astype(np.int64), PAGE_WORDS)
        slots: NDArray[np.int64] = self.pages.searchsorted(page) * PAGE_WORDS + word
        return slots

    def fingerprint(self, state: State) -> Hashable:
        """Equal for states that no judge can tell apart. A word's changes cancel out, under XOR."""
        digests, lost = self._digests, np.array(state.lost, np.int64)
        undone = np.bitwise_xor.reduce(digests[lost] ^ digests[lost + 1])
        return (
            int(digests[self.writes_before(state.step)] ^ undone),
            self.output_before(state.step),
            self.position(state.step),
            self._tree_fingerprint(state.step, state.dropped) if self.files.changes else None,
            self.pool_names.changes_before(state.step),
            self.has_exited(state.step),
        )

    def instruction(self, site: int) -> Frame:
        place = self.trace.sites[site]
        return Frame(place.module, place.address)

    def module_of(self, path: Path) -> int:
        """The index of a file in the trace, or -1 if none of it ran."""
        wanted = os.path.realpath(path)
        modules = enumerate(self.trace.modules)
        return next((n for n, m in modules if m.path and os.path.realpath(m.path) == wanted), -1)

    def executed(self) -> Counter[tuple[int, Kind]]:
        """How often each site flushed, fenced or synced."""
        rows = self.barriers.kind != Kind.LOCKED.value
        keys = self.barriers.site[rows].astype(np.int64) * len(Kind) + self.barriers.kind[rows]
        counts = zip(
            *(column.tolist() for column in np.unique(keys, return_counts=True)), strict=True
        )
        executed = Counter({(key // len(Kind), Kind(key % len(Kind))): n for key, n in counts})
        return executed + Counter((event.site, event.kind) for event in self._whole_syncs)

    @cached_property
    def untested_syncs(self) -> set[int]:
        """The sites of those that also cover something which no crash loses, as a pool's name."""
        tested = {sync.event.step for sync in self.files.syncs if self.file_system}
        names = [Path(pool.path) for pool in self.pools.all]
        above_pools = {str(folder) for name in names for folder in name.parents}
        syncs = self._whole_syncs
        return {each.site for each in syncs if each.step not in tested or each.path in above_pools}

    @property
    def _whole_syncs(self) -> Iterator[FileEvent]:
        return (each for each in self.file_events if each.call in ("fsync", "fdatasync"))

    @cached_property
    def _digests(self) -> NDArray[np.uint64]:
        """Of the pools after each number of writes."""
        writes = self.writes
        changes = np.zeros(len(writes) + 1, np.uint64)
        for rows in self._passes():
            place = _scrambled(writes.word[rows].astype(np.uint64) + np.uint64(1))
            old, new = (_scrambled(place ^ values[rows]) for values in (writes.old, writes.new))
            changes[1:][rows] = old ^ new
        return np.bitwise_xor.accumulate(changes, out=changes)

    def _passes(self) -> Iterator[slice]:
        starts = range(0, len(self.writes), _ROWS_PER_PASS)
        return (slice(start, start + _ROWS_PER_PASS) for start in starts)

    def _first_stores(self) -> dict[Pool, int]:
        pools, firsts = self.pools.all, dict[Pool, int]()
        starts = np.array([pool.start // WORD for pool in pools])
        for rows in self._passes():
            owners = starts.searchsorted(self.writes.word[rows], "right") - 1
            for owner, row in zip(*np.unique(owners, return_index=True), strict=True):
                firsts.setdefault(pools[owner], int(self.writes.step[rows][row]))
            if len(firsts) == len(pools):
                break
        return {pool: firsts.get(pool, self.steps) for pool in pools}

    def numbered_batches(self) -> Iterator[tuple[Batch, _Steps]]:
        """The trace, with each event's step. One that is no step has that of the last before it."""
        count = 0
        for batch in chain([Batch.of([])], self.trace.batches()):
            _, is_barrier, is_external = self._roles(batch)
            taken = (batch.kind == Kind.STORE.value).astype(np.int64) + is_barrier + is_external
            yield batch, count + taken.cumsum() - 1
            count += int(taken.sum())

    def _roles(self, batch: Batch) -> tuple[NDArray[np.bool_], ...]:
        # A locked store takes two steps: it is a fence, and then a store.
        is_locked = (batch.kind == Kind.STORE.value) & (batch.flags & Flag.LOCKED.value != 0)
        is_external = _IS_EXTERNAL[batch.kind]
        if self.is_served:
            is_external |= (batch.kind == Kind.SYSCALL.value) & np.isin(
                batch.offset, _SENDING_CALLS + _WAKING_CALLS
            )
        return is_locked, _IS_BARRIER[batch.kind] | is_locked, is_external

    def _read(self) -> tuple[Writes, Barriers]:
        splitter, writes, barriers, words = StoreSplitter(self.pools), [], [], 0
        for batch, steps in self.numbered_batches():
            is_locked, is_barrier, is_external = self._roles(batch)
            self.steps = int(steps.max(initial=self.steps - 1)) + 1
            writes.append(splitter.split(batch, steps))
            barriers.append(self._barriers(batch, steps - is_locked, np.flatnonzero(is_barrier)))
            self._note_external(batch, steps, np.flatnonzero(is_external))
            self._file_events.add(batch, steps)
            self._forget_finished_writes(batch)
            words += len(writes[-1])
            if words > MAX_WRITES or self.steps > MAX_STEPS:
                raise BentoError(
                    f"the run changes more than {MAX_WRITES:,} words, or has more than "
                    f"{MAX_STEPS:,} stores, flushes and fences: use a shorter one"
                )
        if self.trace.damage:
            raise BentoError(self.trace.damage)
        self._add_last_sends()
        return joined(writes), joined(barriers)

    def _forget_finished_writes(self, batch: Batch) -> None:
        """A thread that has gone on to something else was not writing to a socket or a file."""
        for thread in list(self._open_writes):
            own = np.flatnonzero((batch.thread == thread) & (batch.kind != Kind.INPUT.value))[-1:]
            is_writing = (batch.kind[own] == Kind.SYSCALL.value) & np.isin(
                batch.offset[own], _SENDING_CALLS
            )
            if not is_writing.all():
                del self._open_writes[thread]

    def _add_last_sends(self) -> None:
        """A server that is stopped within a send has delivered it, but not yet recorded it."""
        sends = self._transfers[Kind.SEND]
        self.was_cut_short = bool(self._open_writes)
        self._signals += self._open_writes.values()
        for step in sorted(self._open_writes.values()):
            if not sends or step >= sends[-1].step:
                sends.append(Transfer(step, 0, sends[-1].offset if sends else 0))

    @cached_property
    def _is_shared(self) -> NDArray[np.bool_]:
        return np.array([mapping.shared for mapping in self.trace.mappings])

    def _barriers(self, batch: Batch, steps: _Steps, rows: NDArray[np.intp]) -> Barriers:
        kinds, mappings, sites = batch.kind[rows], batch.mapping[rows], batch.site[rows]
        kinds[kinds == Kind.STORE.value] = Kind.LOCKED
        is_flush = np.isin(kinds, FLUSHES)
        sizes = np.where(kinds == Kind.MSYNC.value, batch.size[rows], is_flush)
        start, stop = self.pools.spans(mappings, batch.offset[rows], sizes)
        lines = np.where(stop > start, -(-stop // LINE) - start // LINE, 0).astype(np.int32)
        is_elsewhere = is_flush & (lines == 0) & self._is_shared[mappings]
        self._flushes_elsewhere.append(steps[rows[is_elsewhere]])
        streamed = np.isin(kinds, FENCES) & (batch.flags[rows] & Flag.NON_TEMPORAL.value != 0)
        self.after_streaming.update(sites[streamed].tolist())
        own_steps = steps[rows].astype(np.int32)
        return Barriers(own_steps, kinds, batch.thread[rows], start // LINE, lines, sites)

    def _note_external(self, batch: Batch, steps: _Steps, rows: NDArray[np.intp]) -> None:
        columns = steps, batch.kind, batch.thread, batch.offset, batch.size
        for step, kind, thread, offset, size in zip(
            *(column[rows].tolist() for column in columns), strict=True
        ):
            call = self._open_writes.pop(thread, None)
            if kind == Kind.SYSCALL:
                if offset in _SENDING_CALLS:
                    self._open_writes[thread] = step
                else:
                    self._signals.append(step)
                continue
            if kind == Kind.INPUT and call is not None:
                self._open_writes[thread] = call  # a mark is no event of that thread's
            elif kind == Kind.SEND and call is not None:
                self._signals.append(call)
            if kind in _TRANSFERS:
                self._transfers[kind].append(Transfer(step, size, offset))


def _scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finalizer of Vigna's SplitMix64, in which every bit of input moves half of the output."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)
