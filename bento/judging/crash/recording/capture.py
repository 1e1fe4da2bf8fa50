"""Recording a workload with its PM stores, in a private view."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from bento.judging.crash.recording.exchange import Transcript
from bento.judging.crash.recording.feeding import (
    UsualRead,
    feed_by_line,
    wait_for_reader,
    wait_until_blocked,
)
from bento.judging.crash.recording.file_events import paged_mappings
from bento.judging.crash.recording.files import users_inode
from bento.judging.crash.recording.pmdk import Pmdk
from bento.judging.crash.recording.pool_names import has_data
from bento.judging.crash.recording.pools import Pools
from bento.judging.crash.recording.replay_check import check_replay, require_all_stores
from bento.judging.crash.recording.run import MAX_WRITES, Recording
from bento.judging.crash.recording.snapshot import take_snapshot
from bento.judging.crash.workload import Workload
from bento.judging.findings.patches import Patches
from bento.running.events import Detail, Kind, Trace
from bento.running.launch import View, processes_holding
from bento.running.tracers import Marks, Run, record
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.scratch import require_room, scratch_folder

# A recorded run is slower than a restart, so a short --timeout does not shorten its waits further.
_LEAST_PATIENCE = 5.0
_MOST_MISSES = 3  # in a row, before bento gives up waiting for a program to block


class OverdueError(BentoError):
    """The run passed its limit of time."""


@contextmanager
def captured(workload: Workload, parent: str | None = None) -> Iterator[Recording]:
    """Run the command once, with its script if it has one. It must succeed.

    Its private files go in `parent`, or else in TMPDIR.
    """
    with scratch_folder() as folder:
        with View(parent) as view:
            trace, transcript = _trace(workload, view, folder)
            has_caches = workload.persistent_caches or Patches(trace).persistent_caches
            paged = () if workload.pm or has_caches or workload.races else paged_mappings(trace)
            mapped = [mapping.path for mapping in trace.mappings if mapping.pm]
            sizes = _sizes({path: view.current(path) for path in mapped})
            first_sizes = _sizes({path: workload.start_from or path for path in mapped})
            read = partial(Recording, trace, transcript, other_files=[str(folder / "output")])
            pools = Pools(trace, folder, sizes, paged, first_sizes)
            recording = read(pools)
            if longest := recording.pool_lengths.outgrown:  # as only the events show
                recording = read(pools := Pools(trace, folder, sizes, paged, first_sizes, longest))
            require_all_stores(recording)
            take_snapshot(recording.files, view, folder, {pool.path for pool in pools.all})
            recording.stale_files = check_replay(recording, view)
        recording.persistent_caches = has_caches
        recording.existing_pools = [p.path for p in pools.all if has_data(p.path)]
        recording.file_system = workload.file_system if workload.lose_unsynced else None
        if workload.observer is not None and workload.promise == "durable":
            recording.add_exit()
        recording.aliases = {
            os.path.realpath(build): str(path) for path, build in workload.builds.items()
        }
        for function, steps in Pmdk(recording).creations():
            recording.excused[steps] = function
        yield recording


def _sizes(files: Mapping[str, StrPath | None]) -> dict[str, int]:
    return {path: os.path.getsize(f) for path, f in files.items() if f and os.path.isfile(f)}


def require_lockstep(workload: Workload, recording: Recording) -> None:
    """If work that follows a line is also done without that line, it belongs to an earlier one."""
    assert workload.script is not None
    reader, lines = "client" if workload.server else "program", workload.script.lines
    requests, writes = recording.exchange.handover_steps, partial(_work_before, recording)
    if not requests:
        raise BentoError(f"the {reader} never read its standard input, so --script cannot drive it")
    if len(requests) < len(lines):
        raise BentoError(
            f"the {reader} stopped reading after line {len(requests):,} of {len(lines):,}"
        )
    slots = enumerate(pairwise([*requests, recording.steps][: len(lines) + 1]))
    first = next((line for line, (start, end) in slots if writes(end) > writes(start)), None)
    is_ahead = first is None and writes(recording.steps) > writes(requests[-1])
    if first is None and not is_ahead:
        raise BentoError("no line of the script changed PM or a file, so there is no crash to test")
    # A program that keeps files may well hold its writes back, and make them at its end.
    is_ahead &= bool(recording.writes)
    if first:
        with captured(replace(workload, script=workload.script.with_lines(lines[:first]))) as short:
            signatures = set(_signatures(short, short.exchange.handover_steps[-1], short.steps))
        # A background thread's stores are among both, so a few that match mean nothing.
        work = list(
            _signatures(recording, requests[first], [*requests, recording.steps][first + 1])
        )
        is_ahead = 2 * sum(signature in signatures for signature in work) > len(work)
    if is_ahead:
        raise BentoError(
            f"the {reader} reads ahead of its work, so bento cannot tell which operation a crash "
            "interrupts: it must finish each line before it reads the next"
        )


def _work_before(recording: Recording, step: int) -> int:
    return recording.writes_before(step) if recording.writes else recording.changes_before(step)


def _signatures(recording: Recording, start: int, stop: int) -> Iterator[Hashable]:
    """Of the stores between two steps, or with no pool, of the changes to files."""
    for index in range(recording.writes_before(start), recording.writes_before(stop)):
        write = recording.writes[index]
        yield recording.instruction(write.site).address, write.word, write.new
    files = recording.files
    for change in files.changes[files.changes_before(start) : files.changes_before(stop)]:
        if not recording.writes and (event := change.event).kind == Kind.FILE_WRITE:
            path = recording.trace.sites[event.site].callers
            content = files.spool.read(event.source, event.size)
            yield tuple(address for _, address in path), event.offset, hash(content)


def _trace(
    workload: Workload, view: View, folder: Path, may_retry: bool = True
) -> tuple[Trace, Transcript]:
    transcript = Transcript(
        served=workload.server is not None, keep_output=workload.checker is not None
    )
    patience = max(workload.timeout, _LEAST_PATIENCE)
    workload.prepare(view)
    with (folder / "output").open("ab", buffering=0) as output, ExitStack() as running:
        run = replace(
            Run(**vars(running.enter_context(workload.launch(view)))),
            pm=tuple(workload.pm),
            detail=Detail.STORES,
            aslr=False,
            stdout=output,
            most_stored_words=MAX_WRITES,
            idle_timeout=patience,
        )
        if races := workload.races:
            run = replace(run, loads=True, holds=races.holds, stderr=races.stderr)
            run = replace(run, timeout=races.limit)
        if script := workload.script:
            transcript.script = script
            marks = Marks() if workload.server else None
            stdin = running.enter_context(
                _fed(script.lines, marks, transcript, patience, workload.is_paced)
            )
            run = replace(run, stdin=stdin, marks=marks)
        trace = record(run, folder / "trace")
    if any(gap.kind == "timeout" for gap in trace.gaps):
        raise OverdueError(f"{workload.command[0]} had not finished after {run.timeout:.3g} s")
    if trace.outcome is not None and trace.outcome.status:
        require_room(view.folder)
        if may_retry and trace.outcome.status > 0 and _copy_ahead(workload, view, trace):
            (folder / "output").unlink()
            return _trace(workload, view, folder, may_retry=False)
        full = "".join(f" ({gap.message})" for gap in trace.gaps if gap.kind == "space")
        raise BentoError(
            f"{workload.command[0]} {trace.outcome}{full}, with no crash: it must succeed"
        )
    transcript.output = (folder / "output").read_bytes()
    return trace, transcript


def _copy_ahead(workload: Workload, view: View, trace: Trace) -> bool:
    """Opening a file for writing gives it a new inode number in the view, and a careful program
    such as vim then stops. So set up a second try, with those files copied from the start."""
    pools = {mapping.path for mapping in trace.mappings if mapping.pm}
    inodes = filter(None, map(users_inode, view.written().keys() - pools))
    files = [each for each in inodes if each.is_file and each.status and each.status.st_nlink == 1]
    if not files or (
        workload.script is None  # other input cannot be given again
        and any(batch.size[batch.kind == Kind.INPUT.value].any() for batch in trace.batches())
    ):
        return False
    view.clear()
    for inode in files:
        assert inode.original and inode.owner
        copy = view.place(inode.original, inode.original)
        with suppress(OSError):  # only root can keep another's ownership
            os.chown(copy, *inode.owner)
        shutil.copystat(inode.original, copy)
    return True


@contextmanager
def _fed(
    lines: Sequence[bytes],
    marks: Marks | None,
    transcript: Transcript,
    patience: float,
    is_paced: bool,
) -> Iterator[int]:
    """A traced program's reads date themselves. A client is not traced, so bento waits until it
    asks for a line, and marks the server's trace before it hands that over."""
    (stdin, feed), over = os.pipe(), threading.Event()
    readers: list[int] = []
    usual, asked, looks, misses = UsualRead(feed), 0, 0, 0

    def pids() -> list[int]:
        nonlocal looks
        looks += 1
        # Finding them is slow, and a client seldom hands its input on to a new process.
        if asked < 2 or looks % 64 == 0:
            readers[:] = processes_holding(feed)
        return readers

    def mark() -> None:
        nonlocal asked, looks, misses
        if marks:
            if wait_for_reader(feed, pids, over.is_set):
                transcript.slept_before.add(asked)
            marks.mark()
        elif is_paced and asked and misses < _MOST_MISSES and not usual.comes_soon():
            misses = 0 if wait_until_blocked(feed, pids, over.is_set) else misses + 1
            usual.learn(readers)
        asked, looks = asked + 1, 0

    def feed_and_wait() -> None:
        started = time.monotonic()
        with closing(usual):
            feed_by_line(feed, lines, mark)
        # One that spins at the end of its input is never idle.
        limit = min(3 * patience + time.monotonic() - started, threading.TIMEOUT_MAX)
        if not over.wait(limit):
            overdue.append(limit)
            for pid in processes_holding(stdin):
                with suppress(OSError):
                    os.kill(pid, signal.SIGTERM)

    overdue: list[float] = []
    feeder = threading.Thread(target=feed_and_wait)
    feeder.start()
    try:
        yield stdin
    finally:
        over.set()
        os.close(stdin)
        feeder.join()
        if overdue:
            raise BentoError(
                f"the {'client' if marks else 'program'} was still running {overdue[0]:.0f} s "
                "after the script's last line, so bento stopped it: it must exit at the end of "
                "its input; if it only needs longer, raise --timeout"
            )
