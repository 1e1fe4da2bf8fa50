"""Recording a workload with its PM stores, in a private view."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from bento.judging.crash.recording.exchange import Transcript
from bento.judging.crash.recording.feeding import feed_by_line, wait_for_reader, wait_until_blocked
from bento.judging.crash.recording.pmdk import Pmdk
from bento.judging.crash.recording.pool_names import has_data
from bento.judging.crash.recording.pools import Pools
from bento.judging.crash.recording.replay_check import check_replay, replay_error
from bento.judging.crash.recording.run import MAX_WRITES, Recording
from bento.judging.crash.workload import Workload
from bento.judging.findings.patches import Patches
from bento.running.events import Detail, Trace
from bento.running.launch import View, processes_holding
from bento.running.tracers import Marks, Run, record
from bento.support.errors import BentoError
from bento.support.scratch import require_room, scratch_folder

# A recorded run is slower than a restart, so a short --timeout does not shorten its waits further.
_LEAST_PATIENCE = 5.0
_MOST_MISSES = 3  # in a row, before bento gives up waiting for a program to block


@contextmanager
def captured(workload: Workload) -> Iterator[Recording]:
    """Run the command once, with its script if it has one. It must succeed."""
    with scratch_folder() as folder:
        with View() as view:
            trace, transcript = _trace(workload, view, folder)
            now = {m.path: view.current(m.path) for m in trace.mappings if m.pm}
            sizes = {path: f.stat().st_size for path, f in now.items() if f and f.is_file()}
            pools = Pools(trace, folder, sizes)
            recording = Recording(trace, transcript, pools, [str(folder / "output")])
            recording.stale_files = check_replay(recording, view)
        recording.persistent_caches = workload.persistent_caches or Patches(trace).persistent_caches
        recording.existing_pools = [p.path for p in pools.all if has_data(p.path)]
        recording.may_lose_unsynced = workload.lose_unsynced
        recording.aliases = {
            os.path.realpath(build): str(path) for path, build in workload.builds.items()
        }
        for function, steps in Pmdk(recording).creations():
            recording.excused[steps] = function
        yield recording


def require_lockstep(workload: Workload, recording: Recording) -> None:
    """If work that follows a line is also done without that line, it belongs to an earlier one."""
    assert workload.script is not None
    reader, lines = "client" if workload.server else "program", workload.script.lines
    requests, writes = recording.exchange.handover_steps, recording.writes_before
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
        raise BentoError("no line of the script changed PM, so there is no crash to test")
    if first:
        with captured(replace(workload, script=workload.script.with_lines(lines[:first]))) as short:
            late = range(short.writes_before(short.exchange.handover_steps[-1]), len(short.writes))
            signatures = {_signature(short, index) for index in late}
        # A background thread's stores are among both, so a few that match mean nothing.
        work = range(writes(requests[first]), writes([*requests, recording.steps][first + 1]))
        is_ahead = 2 * sum(_signature(recording, index) in signatures for index in work) > len(work)
    if is_ahead:
        raise BentoError(
            f"the {reader} reads ahead of its work, so bento cannot tell which operation a crash "
            "interrupts: it must finish each line before it reads the next"
        )


def _signature(recording: Recording, index: int) -> tuple[int, int, int]:
    write = recording.writes[index]
    return recording.instruction(write.site).address, write.word, write.new


def _trace(workload: Workload, view: View, folder: Path) -> tuple[Trace, Transcript]:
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
        if script := workload.script:
            transcript.line_sizes = list(map(len, script.lines))
            marks = Marks() if workload.server else None
            stdin = running.enter_context(_fed(script.lines, marks, transcript, patience))
            run = replace(run, stdin=stdin, marks=marks)
        trace = record(run, folder / "trace")
    if trace.outcome is not None and trace.outcome.status:
        require_room(view.folder)
        full = "".join(f" ({gap.message})" for gap in trace.gaps if gap.kind == "space")
        raise BentoError(
            f"{workload.command[0]} {trace.outcome}{full}, with no crash: it must succeed"
        )
    if missed := next((gap for gap in trace.gaps if gap.kind == "stores"), None):
        raise replay_error(missed.message)
    transcript.output = (folder / "output").read_bytes()
    return trace, transcript


@contextmanager
def _fed(
    lines: Sequence[bytes], marks: Marks | None, transcript: Transcript, patience: float
) -> Iterator[int]:
    """A traced program's reads date themselves. A client is not traced, so bento waits until it
    asks for a line, and marks the server's trace before it hands that over."""
    (stdin, feed), over = os.pipe(), threading.Event()
    readers: list[int] = []
    asked = looks = misses = 0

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
        elif asked and misses < _MOST_MISSES:
            misses = 0 if wait_until_blocked(feed, pids, over.is_set) else misses + 1
        asked, looks = asked + 1, 0

    def feed_and_wait() -> None:
        started = time.monotonic()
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
