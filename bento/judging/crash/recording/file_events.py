"""A trace's events of ordinary files, each with its step, its system call and its bytes."""

import os
import tempfile
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.judging.findings.missing_flushes import loaded_libraries
from bento.running.events import WITH_TWO_PATHS, Batch, Flag, Kind, Mapping, Trace
from bento.running.syscalls import syscalls
from bento.support.errors import BentoError

FILE_KINDS = tuple(kind for kind in Kind if Kind.FILE_CREATE <= kind <= Kind.SYNC_ALL)
MAX_FILE_EVENTS = 2_000_000
STORE = "store"  # in place of a call's name, for a store to a mapped file
_LONGEST_RUN = 1 << 16


class FileEvent(NamedTuple):
    step: int
    kind: Kind
    thread: int
    site: int
    path: str  # empty if the file has none
    offset: int = 0  # or the new size, or the mode
    size: int = 0
    new_path: str = ""  # or a symbolic link's text
    file: int = 0  # the same under all of a file's names
    source: int = 0  # where a write's bytes lie in the spool
    call: str = ""  # empty for an event that bento adds, and that no crash loses
    covers: int | None = None  # for a sync: the last step before its call began


class Spool:
    """The bytes of all writes, kept out of memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, self._file.close)
        self._size = 0

    def add(self, content: bytes) -> int:
        self._size += self._file.write(content)
        return self._size - len(content)

    def flush(self) -> None:
        self._file.flush()

    def read(self, position: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, position)


class FileEvents:
    """Give it the batches in order. `paged` are the mappings that hold a file's pages, not PM."""

    def __init__(self, trace: Trace, paged: Collection[int], left_out: Collection[str]) -> None:
        self.all: list[FileEvent] = []
        self.spool = Spool()
        self._mappings, self._left_out = trace.mappings, left_out
        self._paged = list(paged)
        self._payloads = trace.payloads()
        self._calls: dict[int, int] = {}  # each thread's latest
        self._began: dict[int, int] = {}

    def add(self, batch: Batch, steps: NDArray[np.int64]) -> None:
        is_store = batch.kind == Kind.STORE.value
        wanted = np.isin(batch.kind, (*FILE_KINDS, Kind.SYSCALL, Kind.SEND))
        ends = steps
        if self._paged:
            is_msync = batch.kind == Kind.MSYNC.value
            wanted |= (is_store | is_msync) & np.isin(batch.mapping, self._paged)
            ends = (batch.size * is_store).cumsum(dtype=np.int64)
        columns = steps, batch.kind, batch.thread, batch.site, batch.mapping, batch.offset
        rows = np.flatnonzero(wanted)
        for step, kind, thread, site, index, offset, size, flags, end in zip(
            *(column[rows].tolist() for column in (*columns, batch.size, batch.flags, ends)),
            strict=True,
        ):
            if kind == Kind.SYSCALL:
                self._calls[thread], self._began[thread] = offset, step
                continue
            if kind == Kind.SEND:
                self._payloads.take(size)
                continue
            mapping, call = self._mappings[index], _name_of(self._calls.get(thread))
            event = FileEvent(
                step,
                Kind(kind),
                thread,
                site,
                mapping.path,
                offset,
                size,
                "",
                mapping.file,
                0,
                call,
            )
            if kind == Kind.MSYNC or (kind in (Kind.FILE_SYNC, Kind.SYNC_ALL) and not size):
                event = event._replace(covers=self._began.get(thread))
            if kind == Kind.STORE:
                event = event if flags & Flag.KERNEL else event._replace(call=STORE)
                self._add_write(event._replace(path=""), batch.data[end - size : end], mapping)
            elif kind == Kind.FILE_WRITE:
                self._add_write(event, self._payloads.take(size))
            elif kind == Kind.MSYNC:
                if call == "msync":  # the other calls have a FILE_SYNC too
                    self.all.append(
                        event._replace(kind=Kind.FILE_SYNC, new_path=event.path, path="")
                    )
            elif kind == Kind.FILE_UNDESCRIBED:
                raise refusal_of(_name_of(offset), event.path)
            elif kind in WITH_TWO_PATHS:
                self.all.append(event._replace(offset=0, new_path=self._mappings[offset].path))
            elif event.path not in self._left_out:
                self.all.append(event)
        if len(self.all) > MAX_FILE_EVENTS:
            raise BentoError(
                f"the run changes files more than {MAX_FILE_EVENTS:,} times: use a shorter one"
            )
        self.spool.flush()

    def _add_write(self, event: FileEvent, content: bytes, mapped: Mapping | None = None) -> None:
        """A mapping outlasts its file's names, so its path is only a hint, in `new_path`."""
        if event.path in self._left_out:
            return
        source, hint = self.spool.add(content), mapped.path if mapped else ""
        event = event._replace(kind=Kind.FILE_WRITE, source=source, new_path=hint)
        last = self.all[-1] if self.all else event
        # One loop that fills a range counts as one write, which can be torn like any other.
        if (
            event.call == last.call == STORE
            and (event.site, event.file, event.step) == (last.site, last.file, last.step + 1)
            and event.offset == last.offset + last.size
            and last.size < _LONGEST_RUN
        ):
            self.all[-1] = last._replace(step=event.step, size=last.size + event.size)
        else:
            self.all.append(event)


def refusal_of(call: str, path: str) -> BentoError:
    why = "and bento has no model of what a crash leaves of that"
    if call in ("fsync", "fdatasync", "syncfs"):
        why = "which it opened with O_PATH: that syncs nothing, so open it with O_RDONLY"
    return BentoError(f"the command calls {call}{' on ' * bool(path)}{path}, {why}")


def paged_mappings(trace: Trace) -> set[int]:
    """A mapping that is never flushed is a file's pages, if the run syncs it or writes to ordinary
    files, or if it syncs something and flushes nothing. But a program that uses PMDK means its
    mappings as pools, however it persists them."""
    if any(name.startswith("libpmem") for name in loaded_libraries(trace)):
        return set()
    unflushed = {n for n, m in enumerate(trace.mappings) if m.pm and m.shared and m.file}
    all_mapped = set(unflushed)
    mapped_files = {trace.mappings[index].file for index in unflushed}
    synced, written, has_synced = set[int](), set[int](), False
    for batch in trace.batches():
        is_streamed = (batch.kind == Kind.STORE.value) & (batch.flags & Flag.NON_TEMPORAL != 0)
        flushed = batch.mapping[batch.kind <= Kind.CLWB.value]
        # The C library's memcpy streams large copies, and only a program's own mean PM.
        unflushed -= {*np.flatnonzero(np.bincount(flushed)).tolist()}
        for row in np.unique(batch.site[is_streamed], return_index=True)[1].tolist():
            module = trace.modules[trace.sites[batch.site[is_streamed][row]].module]
            if not Path(module.path).name.startswith("libc."):
                unflushed.discard(int(batch.mapping[is_streamed][row]))
        if not unflushed:
            break
        synced.update(np.unique(batch.mapping[batch.kind == Kind.MSYNC.value]).tolist())
        written.update(np.unique(batch.mapping[batch.kind == Kind.FILE_WRITE.value]).tolist())
        has_synced |= bool(np.isin(batch.kind, (Kind.MSYNC, Kind.FILE_SYNC, Kind.SYNC_ALL)).any())
    is_unmapped_written = any(trace.mappings[index].file not in mapped_files for index in written)
    if is_unmapped_written or (unflushed == all_mapped and has_synced):
        return unflushed
    return unflushed & synced


def _name_of(number: int | None) -> str:
    call = syscalls().get(-1 if number is None else number)
    return call.name if call else "a system call"
