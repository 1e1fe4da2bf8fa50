"""Counting a trace's syncs, and the bytes that were written to files and not synced in time."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bento.running.events import Batch, Detail, Flag, Kind, Mapping, Trace

SYNC_EVENTS = (Kind.FILE_WRITE, Kind.FILE_SYNC, Kind.MSYNC, Kind.SYNC_ALL)
_TWO_NAMES = (Kind.FILE_RENAME, Kind.FILE_LINK, Kind.FILE_EXCHANGE)


class SyncCall(NamedTuple):
    site: int
    kind: str  # such as "fdatasync"


@dataclass(eq=False)
class _File:
    names: int = 1
    path: str = ""
    is_dirty: bool = False
    has_new_attributes: bool = False
    # Unsynced bytes by site: since the last reply, and from before it.
    fresh: Counter[int] = field(default_factory=Counter)
    answered: Counter[int] = field(default_factory=Counter)
    # The latest run of writes from one site: its start and stop, and `is_dirty` before it.
    run: tuple[int, int, int, bool] = (0, 0, 0, False)


class SyncTally:
    """Give it the batches in order, and then call `finish`."""

    def __init__(self, trace: Trace) -> None:
        self.calls, self.idle = Counter[SyncCall](), Counter[SyncCall]()
        self.nanoseconds = Counter[SyncCall]()
        # By the site of the write. A byte can be among both, and is in `unsynced` once.
        self.at_reply, self.at_exit, self.unsynced = (Counter[int]() for _ in range(3))
        self.examples: dict[int, str] = {}  # a file that each of those sites wrote
        self.writes_files = False  # that are not mapped
        self._mappings, self._has_stores = trace.mappings, trace.header.detail >= Detail.STORES
        # With --pm, another shared mapping may be written too.
        mapped = [m for m in trace.mappings if m.shared and (m.pm or trace.header.pm)]
        self._mapped = {key: m for m in mapped for key in (m.file, m.path) if key}
        self._files: dict[int | str, _File] = defaultdict(_File)
        self._named: dict[str, _File] = {}
        self._dirty: set[_File] = set()
        self._unanswered: set[_File] = set()
        self._dirty_folders: set[str] = set()
        self._open: dict[int, tuple[SyncCall, bool]] = {}  # each thread's, and whether it is idle
        self._stores, self._stores_at_sync = 0, dict[int | str, int]()

    @property
    def sites(self) -> set[int]:
        return {call.site for call in self.calls} | self.unsynced.keys()

    def add(self, batch: Batch) -> None:
        is_store = batch.kind == Kind.STORE.value
        is_wanted = (batch.kind >= Kind.SEND.value) & (batch.kind <= Kind.SYNC_TIME.value)
        is_wanted |= batch.kind == Kind.MSYNC.value
        rows = np.flatnonzero(is_wanted | (batch.kind == Kind.OUTPUT.value))
        if len(rows):
            stores = self._stores + np.flatnonzero(is_store).searchsorted(rows)
            columns = batch.kind, batch.thread, batch.site, batch.mapping, batch.offset, batch.size
            values = [column[rows].tolist() for column in (*columns, batch.flags)]
            for kind, thread, site, index, offset, size, flags, stored in zip(
                *values, stores.tolist(), strict=True
            ):
                mapping = self._mappings[index]
                if kind in (Kind.OUTPUT, Kind.SEND):
                    self._reply()
                elif kind == Kind.SYNC_TIME:
                    self._end_call(thread, offset)
                elif kind in (Kind.FILE_SYNC, Kind.MSYNC, Kind.SYNC_ALL):
                    span = range(offset, offset + size)
                    self._sync(Kind(kind), thread, site, mapping, span, Flag(flags), stored)
                else:
                    self._change(kind, site, mapping, offset, size)
        self._stores += int(np.count_nonzero(is_store))

    def finish(self) -> None:
        for file in (file for file in self._dirty if file.names > 0):
            self.at_exit.update(file.fresh + file.answered)
            self._count_unsynced(file)

    def _reply(self) -> None:
        for file in (file for file in self._unanswered if file.names > 0):
            self.at_reply.update(+file.fresh)
            self._count_unsynced(file)
            file.answered.update(file.fresh)
            file.fresh, file.run = Counter(), (0, 0, 0, True)
        self._unanswered.clear()

    def _count_unsynced(self, file: _File) -> None:
        self.unsynced.update(+file.fresh)
        self.examples.update(dict.fromkeys(file.fresh, file.path))

    def _change(self, kind: int, site: int, mapping: Mapping, offset: int, size: int) -> None:
        file, path = self._files[mapping.file or mapping.path], mapping.path
        if path and kind not in (*_TWO_NAMES, Kind.FILE_REMOVE):
            file.path, self._named[path] = path, file
        if kind == Kind.FILE_WRITE:
            self.writes_files |= not self._mapping_of(mapping)
            start, stop, last, was_dirty = file.run
            is_next = (stop, last) == (offset, site) and stop > start
            file.run = (
                (start, offset + size, site, was_dirty)
                if is_next
                else (offset, offset + size, site, file.is_dirty)
            )
            file.fresh[site] += size
            self._unanswered.add(file)
        elif kind == Kind.FILE_RESIZE and not offset:
            file.fresh, file.answered = Counter(), Counter()
        elif kind == Kind.FILE_ATTRIBUTE:
            file.has_new_attributes = True
            return
        elif kind == Kind.FILE_CREATE:
            file.names = int(bool(path))
        if kind not in (Kind.FILE_WRITE, Kind.FILE_RESIZE, Kind.FILE_ZERO) and path:
            self._dirty_folders.add(os.path.dirname(path))
        if kind == Kind.FILE_REMOVE:
            file.names -= 1
            self._named.pop(path, None)
        elif kind in _TWO_NAMES:
            self._give_name(kind, file, path, self._mappings[offset].path)
            return
        file.is_dirty = True
        self._dirty.add(file)

    def _give_name(self, kind: int, file: _File, old: str, new: str) -> None:
        self._dirty_folders.add(os.path.dirname(new))
        if old in self._dirty_folders:
            self._dirty_folders.add(new)
        replaced, self._named[new], file.path = self._named.get(new), file, new
        file.has_new_attributes = True
        if kind == Kind.FILE_LINK:
            file.names += 1
            self._unanswered.add(file)
        elif kind == Kind.FILE_RENAME:
            self._named.pop(old, None)
            if replaced:
                replaced.names -= 1
        elif replaced:
            self._named[old] = replaced

    def _sync(
        self,
        kind: Kind,
        thread: int,
        site: int,
        mapping: Mapping,
        span: range,
        flags: Flag,
        stores: int,
    ) -> None:
        key, mapped = mapping.file or mapping.path, self._mapping_of(mapping)
        # Any store since the last sync may have been to this file.
        is_known = not mapped or (self._has_stores and mapped.pm)
        is_stored_to = bool(mapped) and (not is_known or stores > self._stores_at_sync.get(key, 0))
        file = self._files[key]
        if kind == Kind.MSYNC or mapping.shared:
            # It covers only a range, so it leaves the file as dirty as it was.
            self._open.setdefault(
                thread, (SyncCall(site, "msync"), not (is_stored_to or file.is_dirty))
            )
        elif kind == Kind.SYNC_ALL:
            is_idle = not (self._dirty or self._dirty_folders or self._mapped)
            self._open[thread] = SyncCall(site, "syncfs" if mapping.path else "sync"), is_idle
            self._dirty_folders.clear()
            for each in list(self._dirty):
                self._clean(each)
        elif span:
            start, stop, last, was_dirty = file.run
            if span.start >= start and span.stop == stop:
                file.fresh[last] -= len(span)
                file.is_dirty, file.run = was_dirty or span.start > start, (0, 0, 0, True)
            self._open[thread] = SyncCall(site, "O_DSYNC" if flags else "O_SYNC"), False
            self._end_call(thread, 0)
        else:
            is_data_only = Flag.DATA_ONLY in flags
            has_work = file.is_dirty or is_stored_to or mapping.path in self._dirty_folders
            has_work |= file.has_new_attributes and not is_data_only
            name = "fdatasync" if is_data_only else "fsync"
            self._open[thread] = SyncCall(site, name), not has_work
            self._stores_at_sync[key] = stores
            self._dirty_folders.discard(mapping.path)
            file.has_new_attributes &= is_data_only
            self._clean(file)

    def _clean(self, file: _File) -> None:
        file.is_dirty, file.run = False, (0, 0, 0, False)
        file.fresh, file.answered = Counter(), Counter()
        self._dirty.discard(file)

    def _end_call(self, thread: int, nanoseconds: int) -> None:
        if thread in self._open:
            call, is_idle = self._open.pop(thread)
            self.calls[call] += 1
            self.idle[call] += is_idle
            self.nanoseconds[call] += nanoseconds

    def _mapping_of(self, file: Mapping) -> Mapping | None:
        return self._mapped.get(file.file) or self._mapped.get(file.path)


def tally_syncs(trace: Trace) -> SyncTally:
    tally = SyncTally(trace)
    for batch in trace.batches() if any(map(trace.totals.get, SYNC_EVENTS)) else ():
        tally.add(batch)
    tally.finish()
    return tally
