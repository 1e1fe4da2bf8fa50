"""Judging an image with no checker: the program must go on from it as after a clean stop."""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count

from bento.judging.crash.judges.answers import SUBJECT, Answers, Runner
from bento.judging.crash.judges.comparing import (
    agreement,
    describe_difference,
    difference,
    has_same_words,
    patterns_for_extra_lines,
)
from bento.judging.crash.judges.machine import require_no_lack_of_room
from bento.judging.crash.judges.references import References, UnfitScriptError
from bento.judging.crash.judges.rejection import Patience, Rejection
from bento.judging.crash.recording.run import Position
from bento.running.launch import View

Show = Callable[[], View]  # puts the image into a view, afresh each time

_EARLY_REPEATS = 4
_MOST_PREFIXES_SEARCHED = 32


class Restarts:
    def __init__(self, runner: Runner) -> None:
        self._runner, self.script = runner, runner.script
        self._references = References(runner)
        self._start_up = self._references.start_up
        self.patience = Patience(self._references.limit)
        self.patience.note(self._references.whole.seconds)
        self.failing_references: dict[int, str] = {}  # by the line that the rest starts from
        self._repeats = count()
        self._has_seen_data = False  # in an answer
        self._may_lose_operations = runner.workload.promise == "prefix"

    def rest(self, position: Position) -> Sequence[bytes]:
        return self.script.lines[position.rest :]

    def prepare(self, position: Position) -> None:
        """Run the reference that `check` is sure to need, so that this is no part of its time."""
        self._references.after(position.rest, position.rest)

    def check(self, position: Position, show: Show, seconds: float) -> Rejection | None:
        got = self._runner.run(show(), self.rest(position), seconds)
        references = {}
        for done in self._prefixes(position):
            references[done] = reference = self._references.after(done, position.rest)
            if self._is_alike(reference, got):
                return self._accept(position, reference)
            self._has_seen_data = True
        # A store that the crash kept from being made is then made as on the very first start.
        if position == (0, False) and self._is_alike(self._references.whole, got):
            return None
        for done, reference in references.items():
            if self._differs_only_at_start(position, done, got, show, seconds):
                return self._accept(position, reference)
        sound = [each.output for each in references.values() if each.failure is None]
        if not sound:
            failed = references[position.rest].describe_failure()
            raise UnfitScriptError(f"restarted cleanly after line {position.rest:,}, {failed}")
        if got.failure:
            return got.failure
        if next(self._repeats) < _EARLY_REPEATS:
            self._references.require_repeat(position.rest, position.rest)
        answered = self._answers_in(got.output, references[position.rest].banner)
        expected = max(map(self._answers_in, sound), key=lambda each: agreement(each, answered))
        runs = "both clean runs, with the operation and without it"
        runs = runs if position.interrupted else "a clean run"
        if self._may_lose_operations:
            runs = "a clean run after any prefix of the operations"
        return Rejection(
            f"answered the rest of the script unlike {runs}",
            describe_difference(expected, answered),
            subject=SUBJECT,
            answers=hash(answered),
            ignore_lines=patterns_for_extra_lines(expected, answered),
            is_reordered=any(has_same_words(self._answers_in(each), answered) for each in sound),
        )

    def require_sound_references(self, position: Position) -> None:
        for done in _choices(position):
            self._references.require_repeat(done, position.rest)

    def require_like_clean_run(self, printed: bytes) -> None:
        self._references.require_like(printed)

    def shows_data(self, cuts: Iterable[int]) -> bool:
        """Whether the answers after any of these numbers of lines depend on those lines."""

        def depends(cut: int) -> bool:
            whole, emptied = (self._references.after(done, cut) for done in (cut, 0))
            return not self._is_alike(whole, emptied._replace(output=whole.banner + emptied.output))

        return self._has_seen_data or any(map(depends, cuts))

    def require_no_lack_of_room(self, position: Position, view: View) -> None:
        scratch = self._runner.scratch
        with (
            tempfile.TemporaryFile(dir=scratch) as rest,
            self._runner.workload.launch(view) as launch,
        ):
            rest.write(b"".join(self.rest(position)))
            rest.seek(0)
            require_no_lack_of_room(
                replace(launch, stdin=rest, timeout=self.patience.limit), scratch
            )

    def first_wrong_answer(self, position: Position, show: Show) -> tuple[int, str, str] | None:
        """The line of the script, a clean run's answer to it, and the image's.

        Output may wait in a buffer, so this asks how few lines are enough to show a difference.
        """

        def compare(stop: int) -> tuple[bytes, bytes] | None:
            lines = self.script.lines[position.rest : stop]
            got = self._runner.run(show(), lines, self.patience.limit)
            clean = []
            for done in self._prefixes(position):
                clean.append(self._references.run_after(done, position.rest, stop))
                if self._is_alike(clean[-1], got):
                    return None
            answered = self._answers_in(got.output, clean[0].banner)
            expected = (self._answers_in(each.output) for each in clean)
            return max(expected, key=lambda each: agreement(each, answered)), answered

        if len(self._prefixes(position)) > _MOST_PREFIXES_SEARCHED:
            return None
        stops = range(position.rest, len(self.script.lines) + 1)
        found = bisect_left(stops, True, key=lambda stop: compare(stop) is not None)
        outputs = compare(stops[found]) if 0 < found < len(stops) else None
        return outputs and (stops[found], *difference(*outputs)[1:])

    def _prefixes(self, position: Position) -> Sequence[int]:
        """How many lines may have survived, the most first."""
        return range(position.rest, -1, -1) if self._may_lose_operations else _choices(position)

    def _accept(self, position: Position, reference: Answers) -> Rejection | None:
        if reference.failure:
            self.failing_references[position.rest + 1] = reference.describe_failure()
        return None

    def _answers_in(self, output: bytes, banner: bytes = b"") -> bytes:
        return self._start_up.removed_from(output.removeprefix(banner))

    def _is_alike(self, reference: Answers, got: Answers) -> bool:
        return _end_alike(reference, got) and (
            got.output == reference.banner + reference.output
            or self._answers_in(got.output, reference.banner) == self._answers_in(reference.output)
        )

    def _differs_only_at_start(
        self, position: Position, done: int, got: Answers, show: Show, seconds: float
    ) -> bool:
        reference, start_up = self._references.after(done, position.rest), self._start_up
        if not (_end_alike(reference, got) and start_up.may_explain(reference.output, got.output)):
            return False
        idle = self._runner.run(show(), [], seconds).output
        start_up.learn(idle, got.output)
        start_up.learn(
            self._references.after(done, len(self.script.lines)).output, reference.output
        )
        unbannered = (text.removeprefix(reference.banner) for text in (idle, got.output))
        if self._is_alike(reference, got) or start_up.is_unfinished_line(
            next(unbannered), reference.output, next(unbannered)
        ):
            return True
        # What is out before the first read is no answer, whatever it looks like.
        watched = self._runner.run(show(), self.rest(position), seconds, is_watched=True)
        return self._is_alike(reference._replace(banner=b""), watched)


def _choices(position: Position) -> list[int]:
    """How many lines may count as done."""
    return [*dict.fromkeys((position.rest, position.done))]


def _end_alike(first: Answers, second: Answers) -> bool:
    if first.failure is None or second.failure is None:
        return first.failure is second.failure
    both_hang = first.failure.timed_out and second.failure.timed_out
    return both_hang or first.failure.reason == second.failure.reason
