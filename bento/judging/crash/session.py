"""Recording a workload, and setting up its judges."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from threading import Event

from bento.judging.crash.judges.answers import Runner
from bento.judging.crash.judges.checker import Checker
from bento.judging.crash.judges.observer import Observer
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.judges.restarts import Restarts
from bento.judging.crash.recording.capture import captured, require_lockstep
from bento.judging.crash.storage.images import StartingViews
from bento.judging.crash.workload import Workload
from bento.support.errors import BentoError
from bento.support.scratch import MEMORY_FOLDER, free_bytes, scratch_folder

_SPARE_BYTES = 1 << 28
# Copies of larger ordinary files are not held in memory.
_MOST_FILE_BYTES = 1 << 27


@contextmanager
def recorded(workload: Workload, jobs: int | None) -> Iterator[Oracle]:
    """Run the command once, and yield an oracle for the crash states of that run."""
    script, cancel, checker, restarts = workload.script, Event(), None, None
    if workload.checker is not None:
        checker = Checker(workload.checker, workload.timeout, workload.env)
    # Two servers at once would want the same port.
    jobs = jobs or (1 if script and workload.server else len(os.sched_getaffinity(0)))
    with ExitStack() as stack:
        recording = stack.enter_context(captured(workload))
        if not recording.writes and not recording.files.changes:
            raise BentoError(
                "the command changed nothing, in PM or in a file, so there is no crash to test"
            )
        is_small = recording.size - recording.pools.size < _MOST_FILE_BYTES
        parent = fastest_folder(recording.size * 3 * jobs) if is_small else None
        scratch = stack.enter_context(scratch_folder(parent))
        starts = stack.enter_context(closing(StartingViews(recording, scratch)))
        if script:
            require_lockstep(workload, recording)
            restarts = Restarts(Runner(workload, script, scratch, cancel, starts))
        observer = Observer(workload, scratch, cancel, starts) if workload.observer else None
        oracle = Oracle(recording, checker, scratch, jobs, restarts, cancel, observer)
        oracle.promise = workload.promise
        stack.enter_context(closing(oracle)).require_clean_image_accepted()
        yield oracle


def fastest_folder(needed: int) -> str | None:
    """Memory, where a checker's msync costs nothing, unless TMPDIR is set or there is no room."""
    if os.environ.get("TMPDIR") or not os.access(MEMORY_FOLDER, os.W_OK):
        return None
    return MEMORY_FOLDER if free_bytes(MEMORY_FOLDER) > needed + _SPARE_BYTES else None
