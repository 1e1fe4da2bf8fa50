"""Recording a workload with its PM stores, in a private view."""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import IO

from bento.judging.crash.dialogue import Transcript
from bento.judging.crash.files import FileReplay, users_content
from bento.judging.crash.oracle import Oracle
from bento.judging.crash.pools import Pools
from bento.judging.crash.recording import Recording, State
from bento.judging.crash.restarts import Restarts
from bento.judging.crash.script import feed_by_line, wait_for_reader
from bento.judging.crash.workload import Workload
from bento.judging.findings.patches import Patches
from bento.running.events import Detail
from bento.running.launch import View, processes_holding
from bento.running.tracers import Run, record
from bento.support.errors import BentoError

_MEMORY_FOLDER = "/dev/shm"
_SPARE_BYTES = 1 << 28


@contextmanager
def recorded(workload: Workload, jobs: int | None) -> Iterator[Oracle]:
    """Run the command once, and yield an oracle for the crash states of that run."""
    script = workload.script
    # Two servers at once would want the same port.
    jobs = jobs or (1 if script and workload.server else len(os.sched_getaffinity(0)))
    with ExitStack() as stack:
        recording = _record(workload, script.lines if script else None, stack)
        if not recording.writes:
            raise BentoError("the command changed nothing in PM, so there is no crash to test")
        parent = _fastest_folder(recording.pools.size * 3 * jobs)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bento-", dir=parent))
        restarts = None
        if script:
            _require_lockstep(workload, script.lines, recording)
            restarts = Restarts(workload, script, workload.timeout, scratch)
            recording.first_crash = (
                0 if workload.checker else recording.dialogue.request_steps[0] + 1
            )
        oracle = stack.enter_context(
            closing(Oracle(recording, workload.checker, Path(scratch), jobs, restarts))
        )
        if rejection := oracle.rejection(State(recording.steps)):
            said = f": {rejection.message.splitlines()[-1]}" if rejection.message else ""
            raise BentoError(
                f"the {rejection.subject} rejects the clean final image: it "
                f"{rejection.reason}{said}"
            )
        yield oracle


def caveats(recording: Recording) -> list[str]:
    """What limits the worth of a pass."""
    found = [gap.message for gap in recording.trace.gaps]
    for path, alias in recording.aliases.items():
        found = [message.replace(path, alias) for message in found]
    found += (
        f"the images lack the changes to {path}, which bento could not record: if it is "
        "mapped, name it with --pm"
        for path in recording.unrecorded
    )
    is_late = not recording.output_before(recording.writes[-1].step)
    if recording.dialogue.output and is_late and not recording.dialogue.request_steps:
        found.append(
            "all output came after the last PM store: if it acknowledges earlier operations, "
            "flush it after each, or the checker cannot hold the program to it"
        )
    return found


def _record(workload: Workload, lines: Sequence[bytes] | None, stack: ExitStack) -> Recording:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bento-")))
    transcript = Transcript(
        served=workload.server is not None, keep_output=workload.checker is not None
    )
    with (
        View() as view,
        (folder / "output").open("ab", buffering=0) as output,
        ExitStack() as running,
    ):
        workload.prepare(view)
        launch = running.enter_context(workload.launch(view))
        run = replace(
            Run(**vars(launch)),
            pm=tuple(workload.pm),
            detail=Detail.STORES,
            aslr=False,
            stdout=output,
        )
        if lines is not None:
            transcript.line_sizes = list(map(len, lines))
            run = replace(run, stdin=running.enter_context(_fed(lines, output, transcript)))
        trace = record(run, folder / "trace")
        running.close()
        digests = {
            path: _digest(file.read_bytes())
            for path, file in view.written().items()
            if not any(m.pm and m.path == path for m in trace.mappings)
        }
        now = {mapping.path: view.current(mapping.path) for mapping in trace.mappings if mapping.pm}
        sizes = {path: file.stat().st_size for path, file in now.items() if file and file.is_file()}
    if trace.outcome is not None and trace.outcome.status:
        raise BentoError(f"{workload.command[0]} {trace.outcome}, with no crash: it must succeed")
    if missed := next((gap for gap in trace.gaps if gap.kind == "stores"), None):
        raise BentoError(f"the images would not be the pool's: {missed.message}")
    transcript.output = (folder / "output").read_bytes()
    recording = Recording(trace, transcript, Pools(trace, folder, sizes), [str(folder / "output")])
    recording.persistent_caches = workload.persistent_caches or Patches(trace).persistent_caches
    recording.may_lose_unsynced = workload.lose_unsynced
    recording.aliases = {
        os.path.realpath(build): str(path) for path, build in workload.builds.items()
    }
    if not workload.server:  # whose client may write files too
        recording.unrecorded = _unrecorded(recording, digests)
    return recording


def _digest(content: bytes | bytearray) -> bytes:
    return hashlib.blake2b(content).digest()


def _unrecorded(recording: Recording, digests: Mapping[str, bytes]) -> list[str]:
    """The files that the recorded changes do not bring to what the run left in them."""
    replayed = FileReplay(recording.files).contents(recording.steps, lose_unsynced=False)
    unrecorded = []
    for name, digest in digests.items():
        path = Path(name)
        content = replayed[path] if path in replayed else users_content(path)
        is_pool = path in recording.files.pool_paths.values()
        if not (is_pool or isinstance(content, Path) or _digest(content or b"") == digest):
            unrecorded.append(name)
    return unrecorded


@contextmanager
def _fed(lines: Sequence[bytes], output: IO[bytes], transcript: Transcript) -> Iterator[int]:
    """A traced program's reads date themselves. A client is not traced, so bento waits until it
    asks, and marks its output, whose size the server's sends record."""
    (stdin, feed), over = os.pipe(), threading.Event()
    readers: list[int] = []

    def pids() -> list[int]:
        if len(transcript.markers) < 2:
            readers[:] = processes_holding(feed)
        return readers

    def mark() -> None:
        if transcript.served:
            wait_for_reader(feed, pids, over.is_set)
            if not over.is_set() and len(transcript.markers) <= len(lines):
                output.write(b"\0")
                transcript.markers.append(output.tell() - 1)

    feeder = threading.Thread(target=feed_by_line, args=(feed, lines, mark))
    feeder.start()
    try:
        yield stdin
    finally:
        over.set()
        os.close(stdin)
        feeder.join()


def _require_lockstep(workload: Workload, lines: Sequence[bytes], recording: Recording) -> None:
    """If work that follows a line is also done without that line, it belongs to an earlier one."""
    reader = "client" if workload.server else "program"
    requests, writes = recording.dialogue.request_steps, recording.writes_before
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
        with ExitStack() as stack:
            short = _record(workload, lines[:first], stack)
            late = range(short.writes_before(short.dialogue.request_steps[-1]), len(short.writes))
            deeds = {_deed(short, index) for index in late}
        # A background thread's stores are among both, so a few that match mean nothing.
        work = range(writes(requests[first]), writes([*requests, recording.steps][first + 1]))
        is_ahead = 2 * sum(_deed(recording, index) in deeds for index in work) > len(work)
    if is_ahead:
        raise BentoError(
            f"the {reader} reads ahead of its work, so bento cannot tell which operation a crash "
            "interrupts: it must finish each line before it reads the next"
        )


def _deed(recording: Recording, index: int) -> tuple[int, int, int]:
    write = recording.writes[index]
    return recording.instruction(write.site).address, write.word, write.new


def _fastest_folder(needed: int) -> str | None:
    """Memory, where a checker's msync costs nothing, unless TMPDIR is set or there is no room."""
    if os.environ.get("TMPDIR") or not os.access(_MEMORY_FOLDER, os.W_OK):
        return None
    return (
        _MEMORY_FOLDER if shutil.disk_usage(_MEMORY_FOLDER).free > needed + _SPARE_BYTES else None
    )
