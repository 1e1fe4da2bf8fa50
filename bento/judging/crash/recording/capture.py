"""Recording a workload with its PM stores, in a private view."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import IO

from bento.judging.crash.recording.exchange import Transcript
from bento.judging.crash.recording.files import FileReplay, users_content
from bento.judging.crash.recording.pools import Pools
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.script import feed_by_line, wait_for_reader
from bento.judging.crash.workload import Workload
from bento.judging.findings.patches import Patches
from bento.running.events import Detail
from bento.running.launch import View, processes_holding
from bento.running.tracers import Run, record
from bento.support.errors import BentoError


def capture(workload: Workload, lines: Sequence[bytes] | None, stack: ExitStack) -> Recording:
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


def require_lockstep(workload: Workload, lines: Sequence[bytes], recording: Recording) -> None:
    """If work that follows a line is also done without that line, it belongs to an earlier one."""
    reader = "client" if workload.server else "program"
    requests, writes = recording.exchange.request_steps, recording.writes_before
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
            short = capture(workload, lines[:first], stack)
            late = range(short.writes_before(short.exchange.request_steps[-1]), len(short.writes))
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
