"""Judging an image with no checker: the program must go on from it as it does after a clean
stop."""

import os
import select
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from itertools import count, zip_longest
from typing import IO, NamedTuple

import numpy as np

from bento.judging.crash.judges.checker import Rejection
from bento.judging.crash.recording.run import Position
from bento.judging.crash.script import Script, wait_for_reader
from bento.judging.crash.workload import Workload
from bento.running.events import Outcome
from bento.running.launch import ServingError, View, start
from bento.support.errors import BentoError

_CACHED_REFERENCES = 128
_LARGEST_OUTPUT = 64 << 20
# A restart has hung when it takes this much longer than a clean run of the whole script.
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 30, 1.5
_EARLY_CONFIRMATIONS = 4
_QUOTED = 120
_HINT = "--ignore-lines leaves out lines that may differ"


class Answers(NamedTuple):
    banner: bytes  # what came before the first read, if the run was watched for that
    output: bytes
    failure: Rejection | None
    seconds: float


class Restarts:
    def __init__(self, workload: Workload, script: Script, timeout: float, scratch: str) -> None:
        self._workload, self.script, self._scratch = workload, script, scratch
        self._timeout: float | None = None
        self._reference = lru_cache(_CACHED_REFERENCES)(self._run_reference)
        self._banner: bytes | None = None  # of a clean restart, if it is always the same
        self._confirmations = count()
        whole = self._clean_runs(script.lines)[0]
        self._limit = timeout
        self._timeout = self._patience = (
            min(timeout, _PATIENCE_SECONDS) + _PATIENCE_FACTOR * whole.seconds
        )
        self._require_clean_restart(whole)

    def rest(self, position: Position) -> Sequence[bytes]:
        return self.script.lines[position.done + position.interrupted :]

    def check(self, position: Position, show: Callable[[], View]) -> Rejection | None:
        """`show` puts the image into a view, afresh each time."""
        rest = position.done + position.interrupted
        got = self._run(show(), self.script.lines[rest:], is_watched=False)
        if (
            got.failure
            and got.failure.timed_out
            and self._limit > self._patience
            and self._is_first_hang()
        ):
            got = self._run(show(), self.script.lines[rest:], is_watched=False, timeout=self._limit)
            self._timeout = self._timeout if got.failure else self._limit
        if got.failure:
            return got.failure
        references = []
        for done in dict.fromkeys((rest, position.done)):
            references.append(reference := self._reference(done, rest))
            if reference.failure is None and got.output == reference.banner + reference.output:
                return None
        outputs = [each.output for each in references if each.failure is None]
        if not outputs:
            raise BentoError(f"restarted cleanly after line {rest:,}, {_describe(references[0])}")
        # Recovery may have had more to say before its first read.
        if any(got.output.endswith(each) for each in outputs):
            got = self._run(show(), self.script.lines[rest:], is_watched=True)
            if got.failure is None and got.output in outputs:
                return None
        if next(self._confirmations) < _EARLY_CONFIRMATIONS:
            self.require_repeat(position)
        answered = got.output.removeprefix(references[0].banner)
        nearest = max(outputs, key=lambda each: _agreement(each, answered))
        runs = (
            "both clean runs, with the operation and without it"
            if len(references) > 1
            else "a clean run"
        )
        return got.failure or Rejection(
            f"answered the rest of the script unlike {runs}",
            _difference(nearest, answered),
            subject="restarted program",
            answers=hash(got.output),
        )

    def _is_first_hang(self) -> bool:
        """A slow recovery is no hang, so the first gets all the time that the user allows."""
        self._patience = self._limit
        return True

    def _run_reference(self, done: int, rest: int) -> Answers:
        parts = self.script.lines[:done], self.script.lines[rest:]
        # Watching for the first read is slow, and needless if the banner is known.
        if (banner := self._banner) is not None:
            run = self._clean_runs(*parts, is_watched=False)[1]
            if run.output.startswith(banner):
                return run._replace(banner=banner, output=run.output.removeprefix(banner))
        return self._clean_runs(*parts)[1]

    def require_repeat(self, position: Position) -> None:
        rest = position.done + position.interrupted
        first, second = self._reference(rest, rest), self._run_reference(rest, rest)
        if first.output != second.output:
            raise BentoError(
                "two clean runs of the script differ: "
                f"{_difference(first.output, second.output)}; {_HINT}"
            )

    def _require_clean_restart(self, whole: Answers) -> None:
        """Buffers may reorder the output, and each start may add a greeting, so bytes are
        counted."""
        lines = self.script.lines
        again, idle = self._clean_runs(lines, [])
        if again.output != whole.output:
            raise BentoError(
                "two clean runs of the script differ: "
                f"{_difference(whole.output, again.output)}; {_HINT}"
            )
        banners = {idle.banner}
        for cut in {len(lines) // 2, max(len(lines) * 7 // 8, 1)}:
            first, second = self._clean_runs(lines[:cut], lines[cut:])
            banners.add(second.banner)
            stopped = f"stopped cleanly after line {cut:,} and started again"
            if second.failure or idle.failure:
                raise BentoError(f"{stopped}, {_describe(second if second.failure else idle)}")
            if Counter(first.output + second.output) != Counter(whole.output + idle.output):
                told = Counter((first.output + second.output).splitlines())
                odd = next(iter(told - Counter((whole.output + idle.output).splitlines())), b"")
                said = f", such as {odd[:_QUOTED].decode(errors='replace')!r}" if odd else ""
                raise BentoError(
                    f"the program loses data on a clean restart: {stopped}, it gives other "
                    f"answers{said}; {_HINT}"
                )

        self._banner = idle.banner if len(banners) == 1 else None

    def _clean_runs(self, *parts: Sequence[bytes], is_watched: bool = True) -> list[Answers]:
        with View(self._scratch) as view:
            self._workload.prepare(view)
            runs: list[Answers] = []
            for lines in parts:
                if runs and runs[0].failure:
                    break
                runs.append(self._run(view, lines, is_watched=is_watched, is_clean=True))
        if runs[0].failure:
            raise BentoError(
                f"on the first {len(parts[0]):,} lines of the script, with no crash, "
                f"{_describe(runs[0])}"
            )
        return runs

    def _run(
        self,
        view: View,
        lines: Sequence[bytes],
        *,
        is_watched: bool,
        is_clean: bool = False,
        timeout: float | None = None,
    ) -> Answers:
        (stdin, feed), (answers, stdout) = os.pipe(), os.pipe()
        over = threading.Event()
        with (
            tempfile.TemporaryFile(dir=self._scratch) as errors,
            ThreadPoolExecutor(1) as helper,
            self._workload.launch(view) as launch,
        ):
            limit = timeout or (self._timeout and self._timeout * (10 if is_clean else 1))
            launch = replace(
                launch,
                stdin=stdin,
                stdout=stdout,
                stderr=errors,
                timeout=limit,
                grace=launch.grace * is_clean,
            )
            try:
                process = start(launch)
                watch = (
                    (lambda: wait_for_reader(feed, process.pids, over.is_set))
                    if is_watched
                    else None
                )
                talk = helper.submit(_talk, feed, answers, b"".join(lines), watch, process.kill)
                ending = process.wait()
                reason = (
                    f"did not end within {limit:.3g} s"
                    if ending.timed_out
                    else ending.status and str(Outcome(ending.status))
                )
                failure = (
                    Rejection(reason, _last_words(errors), ending.timed_out, "restarted program")
                    if reason
                    else None
                )
                seconds = ending.seconds
            except ServingError as error:
                reason = str(error).removeprefix(f"the {error.role} ")
                failure, seconds = (
                    Rejection(reason, _last_words(errors), error.timed_out, error.role),
                    0.0,
                )
            finally:
                over.set()
                os.close(stdin)
                os.close(stdout)
            banner, output = map(self.script.compared, talk.result())
        return Answers(banner, output, failure, seconds)


def _talk(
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
        while len(output) <= _LARGEST_OUTPUT:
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
            ready.poll()
            if (piece := reader.read(1 << 20)) == b"":
                return banner, bytes(output)
            output += piece or b""
        kill()
        return banner, bytes(output)


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - 1024, 0))
    return errors.read().decode(errors="replace").strip()


def _describe(run: Answers) -> str:
    assert run.failure is not None
    subject = run.failure.subject.removeprefix("restarted ")
    said = f": {run.failure.message.splitlines()[-1]}" if run.failure.message else ""
    return f"the {subject} {run.failure.reason}{said}"


def _difference(expected: bytes, got: bytes) -> str:
    pairs = enumerate(
        zip_longest(expected.splitlines(True), got.splitlines(True), fillvalue=b""), 1
    )
    number, lines = next(((n, pair) for n, pair in pairs if pair[0] != pair[1]), (0, (b"", b"")))
    skipped = max(_agreement(*lines) - _QUOTED // 2, 0)
    wanted, seen = (
        repr(line[skipped:][:_QUOTED].decode(errors="replace").rstrip("\n")) if line else "nothing"
        for line in lines
    )
    return f"line {number:,} of the output is {seen}, and a clean run gives {wanted}"


def _agreement(first: bytes, second: bytes) -> int:
    """How many bytes at their start are the same."""
    size = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    return int(differs.argmax()) if differs.any() else size
