"""What the program answers after a clean stop, and whether a script can judge it at all."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from bento.judging.crash.judges.answers import Answers, Runner
from bento.judging.crash.judges.comparing import StartUpText, describe_difference, quoted
from bento.support.errors import BentoError

_CACHED, _CACHED_PREFIXES = 128, 4096
# A restart may take this many times as long as the whole script, if --timeout is less.
_SLOWDOWN = 4
_HINT = "--ignore-lines leaves out lines that may differ"


class UnfitScriptError(BentoError):
    """With no crash at all, the program fails on the script or does not repeat its answers."""


class References:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._lines = runner, runner.script.lines
        self._banner: bytes | None = None  # of a clean restart, if it is always the same
        self._clean_limit: float | None = None
        is_prefix = runner.workload.promise == "prefix"
        self.after = lru_cache(_CACHED_PREFIXES if is_prefix else _CACHED)(self.run_after)
        self.whole = self._runs(self._lines)[0]
        self.limit = max(runner.workload.timeout, _SLOWDOWN * self.whole.seconds)
        self._clean_limit = 10 * self.limit
        self.start_up = StartUpText(self._first_start(False), self.whole.output, self._first_start)
        self._require_clean_restart()

    def run_after(self, done: int, rest: int, stop: int | None = None) -> Answers:
        """Run `done` lines, stop cleanly, and restart on the lines from `rest` up to `stop`."""
        parts = self._lines[:done], self._lines[rest:stop]
        # Without an operation, the later ones may well hang.
        limit = self.limit if done < rest else self._clean_limit
        # Watching for the first read is slow, and needless if the banner is known.
        if (banner := self._banner) is not None:
            run = self._runs(*parts, is_watched=False, last_limit=limit)[1]
            if run.output.startswith(banner):
                return run._replace(banner=banner, output=run.output.removeprefix(banner))
        return self._runs(*parts, last_limit=limit)[1]

    def require_repeat(self, done: int, rest: int) -> None:
        """Run a reference again, now, on the machine as it is."""
        first, second = self.after(done, rest), self.run_after(done, rest)
        if bool(first.failure) != bool(second.failure):
            failed = first if first.failure else second
            raise UnfitScriptError(
                f"two clean runs of the script differ: in one, {failed.describe_failure()}"
            )
        if not first.failure:
            self._require_same(first, second)

    def require_like(self, printed: bytes) -> None:
        """A program that takes a seed from the clock repeats itself, but only for a second."""
        texts = self._first_start(True), self._runner.script.compared(printed)
        clean, recorded = map(self.start_up.removed_from, texts)
        if not recorded.endswith(clean):
            difference = describe_difference(clean, recorded)
            raise UnfitScriptError(f"two clean runs of the script differ: {difference}; {_HINT}")

    def _first_start(self, with_script: bool) -> bytes:
        return self._runs(self._lines if with_script else [])[0].output

    def _require_same(self, *runs: Answers) -> None:
        first, second = (self.start_up.removed_from(run.output) for run in runs)
        if first != second:
            difference = describe_difference(first, second)
            raise UnfitScriptError(f"two clean runs of the script differ: {difference}; {_HINT}")

    def _require_clean_restart(self) -> None:
        lines, whole = self._lines, self.whole
        again, idle = self._runs(lines, [])
        self._require_same(whole, again)
        banners = {idle.banner}
        for cut in {len(lines) // 2, max(len(lines) * 7 // 8, 1)}:
            first, second = self._runs(lines[:cut], lines[cut:])
            banners.add(second.banner)
            stopped = f"stopped cleanly after line {cut:,} and started again"
            if second.failure or idle.failure:
                failed = second if second.failure else idle
                raise UnfitScriptError(f"{stopped}, {failed.describe_failure()}")
            if self._odd_lines([first, second], [whole, idle]) is None:
                continue
            # What it prints at its start or its end may depend on what it holds.
            paused = self._runs(lines[:cut], [])[1]
            self.start_up.learn(paused.output, second.output)
            if (odd := self._odd_lines([first, second], [whole, paused])) is not None:
                said = f", such as {quoted(odd[0])}" if odd else ""
                raise UnfitScriptError(
                    f"the program loses data on a clean restart: {stopped}, it gives other "
                    f"answers{said}; {_HINT}"
                )
        self._banner = idle.banner if len(banners) == 1 else None

    def _odd_lines(self, split: list[Answers], unsplit: list[Answers]) -> list[bytes] | None:
        """None if two pairs of runs say the same. Buffers may reorder it, so bytes are counted."""
        for text_of in (bytes, self.start_up.removed_from):
            first, second = (b"".join(text_of(r.output) for r in runs) for runs in (split, unsplit))
            if Counter(first) == Counter(second):
                return None
        return list(Counter(first.splitlines()) - Counter(second.splitlines()))

    def _runs(
        self, *parts: Sequence[bytes], is_watched: bool = True, last_limit: float | None = None
    ) -> list[Answers]:
        """One after the other, from the files as the run found them. The first must succeed."""
        runs: list[Answers] = []
        with self._runner.starts.take() as view:
            self._runner.workload.prepare(view)
            for lines in parts:
                limit = last_limit if runs and last_limit else self._clean_limit
                run = self._runner.run(
                    view, lines, limit, is_watched=is_watched, stops_cleanly=True
                )
                if run.failure and not runs:
                    raise UnfitScriptError(
                        f"on the first {len(lines):,} lines of the script, with no crash, "
                        f"{run.describe_failure()}"
                    )
                runs.append(run)
        return runs
