"""Judging an image by a command that looks at it: it must see the files as before or after."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from bento.judging.crash.judges.answers import Answers, Runner
from bento.judging.crash.judges.comparing import agreement, describe_difference
from bento.judging.crash.judges.rejection import Patience, Rejection
from bento.judging.crash.script import Script
from bento.judging.crash.storage.images import StartingViews
from bento.judging.crash.workload import Workload
from bento.running.launch import View
from bento.support.errors import BentoError

SUBJECT = "observer"
# The shell's statuses for a command that it cannot run.
_CANNOT_RUN = ("exited with status 126", "exited with status 127")

Show = Callable[[], View]


@dataclass(frozen=True)
class _Observing(Workload):
    """The observer's launch: with no server, and nothing to read."""

    def __post_init__(self) -> None:
        pass


class Observer:
    def __init__(
        self, workload: Workload, scratch: Path, cancel: Event, starts: StartingViews
    ) -> None:
        assert workload.observer is not None
        self.command, self._workload, self._starts = workload.observer, workload, starts
        words = ["/bin/sh", "-c", self.command]
        observing = _Observing(words, None, env=workload.env, builds=workload.builds)
        self._runner = Runner(observing, Script.empty(), scratch, cancel, starts)
        self.patience = Patience(workload.timeout)
        self._clean: tuple[Answers, Answers] | None = None

    @property
    def sees_no_change(self) -> bool:
        return self._clean is not None and _is_same(*self._clean)

    def require_sound(self, show_end: Show) -> None:
        """Observe the files before the run and after it. Each call must find the same."""
        with self._starts.take() as view:
            self._workload.prepare(view)
            before = self._run(view, self.patience.limit)
        now = before, self._run(show_end(), self.patience.limit)
        for when, seen, earlier in zip(("before", "after"), now, self._clean or now, strict=True):
            self.patience.note(seen.seconds)
            # It may fail on one side, as `cat` does for a file that the run makes or removes.
            is_broken = seen.failure and (
                all(each.failure for each in now)
                or seen.failure.reason in _CANNOT_RUN
                or not seen.failure.reason.startswith("exited")
            )
            if seen.failure and is_broken:
                said = f": {seen.failure.message.splitlines()[-1]}" if seen.failure.message else ""
                raise BentoError(
                    f"the observer fails with no crash, on the files {when} the run: it "
                    f"{seen.failure.reason}{said}"
                )
            if not _is_same(seen, earlier):
                raise BentoError(
                    f"the observer varies with no crash, on the files {when} the run: "
                    f"{_difference(earlier, seen)}"
                )
        self._clean = now

    def check(self, view: View, must_be_after: bool, seconds: float) -> Rejection | None:
        assert self._clean is not None
        seen, allowed = self._run(view, seconds), self._clean[must_be_after:]
        if any(_is_same(seen, each) for each in allowed):
            return None
        if _is_same(seen, self._clean[0]):
            reason = "saw the files as they were before the run, though the command had exited"
            return Rejection(reason, _difference(allowed[-1], seen), subject=SUBJECT, answers=0)
        if failure := seen.failure:
            return Rejection(failure.reason, failure.message, failure.timed_out, SUBJECT)
        nearest = max(reversed(allowed), key=lambda each: agreement(each.output, seen.output))
        reason = "saw neither the files from before the run nor those after it"
        return Rejection(
            reason, _difference(nearest, seen), subject=SUBJECT, answers=hash(seen.output)
        )

    def command_line(self, image: Path, home: str) -> str | None:
        """What a user can type to observe a kept image, if the observer's paths are relative."""
        if not image.is_dir() or home != os.getcwd() or home in self.command:
            return None
        return f"(cd {shlex.quote(str(image))} && {self.command})"

    def _run(self, view: View, seconds: float) -> Answers:
        return self._runner.run(view, [], seconds)


def _is_same(first: Answers, second: Answers) -> bool:
    return first.output == second.output and _ending(first) == _ending(second)


def _ending(seen: Answers) -> str:
    return seen.failure.reason if seen.failure else "exited with status 0"


def _difference(clean: Answers, seen: Answers) -> str:
    if _ending(clean) != _ending(seen):
        return f"it {_ending(seen)}, and on the clean files it {_ending(clean)}"
    return describe_difference(clean.output, seen.output)
