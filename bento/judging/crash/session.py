"""Recording a workload, and setting up its judges."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from bento.judging.crash.judges.checker import Checker
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.judges.restarts import Restarts
from bento.judging.crash.recording.capture import capture, require_lockstep
from bento.judging.crash.recording.run import Recording, State
from bento.judging.crash.workload import Workload
from bento.support.errors import BentoError

_MEMORY_FOLDER = "/dev/shm"
_SPARE_BYTES = 1 << 28


@contextmanager
def recorded(workload: Workload, jobs: int | None) -> Iterator[Oracle]:
    """Run the command once, and yield an oracle for the crash states of that run."""
    script = workload.script
    checker = (
        None
        if workload.checker is None
        else Checker(workload.checker, workload.timeout, workload.env)
    )
    # Two servers at once would want the same port.
    jobs = jobs or (1 if script and workload.server else len(os.sched_getaffinity(0)))
    with ExitStack() as stack:
        recording = capture(workload, script.lines if script else None, stack)
        if not recording.writes:
            raise BentoError("the command changed nothing in PM, so there is no crash to test")
        parent = _fastest_folder(recording.pools.size * 3 * jobs)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bento-", dir=parent))
        restarts = None
        if script:
            require_lockstep(workload, script.lines, recording)
            restarts = Restarts(workload, script, workload.timeout, scratch)
            recording.first_crash = (
                0 if workload.checker else recording.exchange.request_steps[0] + 1
            )
        oracle = stack.enter_context(
            closing(Oracle(recording, checker, Path(scratch), jobs, restarts))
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
    if recording.exchange.output and is_late and not recording.exchange.request_steps:
        found.append(
            "all output came after the last PM store: if it acknowledges earlier operations, "
            "flush it after each, or the checker cannot hold the program to it"
        )
    return found


def _fastest_folder(needed: int) -> str | None:
    """Memory, where a checker's msync costs nothing, unless TMPDIR is set or there is no room."""
    if os.environ.get("TMPDIR") or not os.access(_MEMORY_FOLDER, os.W_OK):
        return None
    return (
        _MEMORY_FOLDER if shutil.disk_usage(_MEMORY_FOLDER).free > needed + _SPARE_BYTES else None
    )
