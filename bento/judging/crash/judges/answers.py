"""Starting the program on some lines of the script, and collecting what it prints."""

import os
import select
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import IO, NamedTuple

from bento.judging.crash.judges.rejection import Rejection
from bento.judging.crash.recording.feeding import wait_for_reader
from bento.judging.crash.script import Script
from bento.judging.crash.storage.images import StartingViews
from bento.judging.crash.workload import Workload
from bento.running.events import Outcome
from bento.running.launch import ServingError, View, start
from bento.support.scratch import require_room

SUBJECT = "restarted program"
_LARGEST_OUTPUT = 64 << 20
_POLL_MILLISECONDS = 100


class Answers(NamedTuple):
    banner: bytes  # what came before the first read, if the run was watched for that
    output: bytes
    failure: Rejection | None
    seconds: float

    def describe_failure(self) -> str:
        assert self.failure is not None
        subject = self.failure.subject.removeprefix("restarted ")
        said = f": {self.failure.message.splitlines()[-1]}" if self.failure.message else ""
        return f"the {subject} {self.failure.reason}{said}"


@dataclass
class Runner:
    workload: Workload
    script: Script
    scratch: Path
    cancel: Event
    starts: StartingViews

    def run(
        self,
        view: View,
        lines: Sequence[bytes],
        limit: float | None,
        *,
        is_watched: bool = False,
        stops_cleanly: bool = False,
    ) -> Answers:
        """If it `is_watched`, it gets its input only once it asks for some."""
        over, started = Event(), time.monotonic()
        with (
            tempfile.TemporaryFile(dir=self.scratch) as errors,
            ThreadPoolExecutor(1) as helper,
            self.workload.launch(view) as launch,
        ):
            (stdin, feed), (answers, stdout) = os.pipe(), os.pipe()
            launch = replace(launch, stdin=stdin, stdout=stdout, stderr=errors, timeout=limit)
            unused = [feed, answers]
            try:
                process = start(replace(launch, grace=launch.grace * stops_cleanly))

                def wait_for_read() -> None:
                    wait_for_reader(
                        feed, process.pids, lambda: over.is_set() or self.cancel.is_set()
                    )

                watch = wait_for_read if is_watched else None
                script, unused = b"".join(lines), []
                talk = helper.submit(self._talk, feed, answers, script, watch, process.kill)
                ending, failure = process.wait(), None
                if ending.timed_out:
                    reason = f"did not end within {limit:.3g} s"
                    failure = Rejection(reason, _last_words(errors), True, SUBJECT)
                elif ending.status:
                    reason = str(Outcome(ending.status))
                    failure = Rejection(reason, _last_words(errors), False, SUBJECT)
            except ServingError as error:
                reason = str(error).removeprefix(f"the {error.role} ")
                failure = Rejection(reason, _last_words(errors), error.timed_out, error.role)
            finally:
                over.set()
                for descriptor in (stdin, stdout, *unused):
                    os.close(descriptor)
            banner, output = map(self.script.compared, talk.result())
        if self.cancel.is_set():
            raise CancelledError
        if failure:
            require_room(self.scratch)
        return Answers(banner, output, failure, time.monotonic() - started)

    def _talk(
        self,
        feed: int,
        answers: int,
        script: bytes,
        wait_for_read: Callable[[], None] | None,
        kill: Callable[[], None],
    ) -> tuple[bytes, bytes]:
        """Writes the script and reads the answers, and closes both pipes."""
        with open(feed, "wb", buffering=0) as writer, open(answers, "rb", buffering=0) as reader:
            for descriptor in (feed, answers):
                os.set_blocking(descriptor, False)
            banner, output, left = b"", bytearray(), memoryview(script)
            if wait_for_read:
                wait_for_read()
                banner = reader.read() or b""
            while len(output) <= _LARGEST_OUTPUT and not self.cancel.is_set():
                if not writer.closed:
                    try:
                        left = left[writer.write(left) or 0 :]
                    except BrokenPipeError:
                        left = left[:0]
                    if not left:
                        writer.close()
                ready = select.poll()
                ready.register(answers, select.POLLIN)
                if left:
                    ready.register(feed, select.POLLOUT)
                ready.poll(_POLL_MILLISECONDS)
                if (piece := reader.read(1 << 20)) == b"":
                    return banner, bytes(output)
                output += piece or b""
            kill()
            return banner, bytes(output)


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - 1024, 0))
    return errors.read().decode(errors="replace").strip()
