"""Running a workload again and again, with and without holds."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from subprocess import DEVNULL

from bento.judging.crash import Oracle, Recording, Workload, captured, recorded
from bento.judging.crash.recording.capture import OverdueError
from bento.judging.crash.workload import RaceRun
from bento.running.launch import IdleError, ServingError
from bento.running.tracers import SplitPoolError
from bento.running.tracers.holds import Holds
from bento.support.errors import BentoError
from bento.support.files import StrPath

_SLOWDOWN = 4  # of a run with holds, beside the time for which they last


class HeldRunError(BentoError):
    """A command that succeeds alone has failed, or not ended, with its writers held."""

    def __init__(self, message: str, *, has_hung: bool) -> None:
        super().__init__(message)
        self.has_hung = has_hung


class Runs:
    def __init__(
        self, workload: Workload, stdin: StrPath | None = None, limit: float | None = None
    ) -> None:
        """`limit` is the seconds that a run has, beside its holds."""
        self.workload, self._stdin, self._limit = workload, stdin or os.devnull, limit
        self._copied: list[str] = []
        self.seconds = 0.0  # that the first took

    @contextmanager
    def record(
        self, holds: Holds | None = None, *, with_oracle: bool = False
    ) -> Iterator[tuple[Recording, Oracle | None]]:
        """The first has no holds. Only it shows what the command prints to standard error."""
        run, started = RaceRun(limit=self._limit), time.monotonic()
        if holds:
            limit = self._limit or _SLOWDOWN * self.seconds + self.workload.timeout
            run = RaceRun(holds, limit + holds.seconds, DEVNULL)
        with ExitStack() as stack:
            try:
                recording, oracle = self._begin(run, with_oracle, stack)
            except BentoError as error:
                raise self._explained(error, holds is not None) from None
            self.seconds = self.seconds or time.monotonic() - started
            yield recording, oracle

    def _begin(
        self, run: RaceRun, with_oracle: bool, stack: ExitStack
    ) -> tuple[Recording, Oracle | None]:
        """A view copies a file when it is first written, which may be too late for its readers."""
        while True:
            stdin = stack.enter_context(open(self._stdin, "rb")).fileno()  # noqa: SIM115
            workload = replace(self.workload, races=replace(run, copied=self._copied), stdin=stdin)
            try:
                if not with_oracle:
                    return stack.enter_context(captured(workload)), None
                oracle = stack.enter_context(recorded(workload, 1))
                return oracle.recording, oracle
            except SplitPoolError as error:
                if error.path in self._copied:
                    raise
                self._copied.append(error.path)

    def _explained(self, error: BentoError, is_held: bool) -> BentoError:
        is_late = isinstance(error, OverdueError)
        if not is_held:
            return BentoError(f"{error}: raise --timeout") if is_late else error
        if is_late or isinstance(error, IdleError):
            name = self.workload.command[0]
            message = f"{name} deadlocked, or hung, after a writer was held, so bento stopped it"
            return HeldRunError(message, has_hung=True)
        has_hung = isinstance(error, ServingError) and error.timed_out
        return HeldRunError(f"with its writers held, {error}", has_hung=has_hung)
