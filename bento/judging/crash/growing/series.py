"""The crash tests of one or more scripts, which share a budget and are reported as one."""

import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bento.judging.crash.diagnosis.failure import Failure
from bento.judging.crash.exploring.earlier import Earlier
from bento.judging.crash.exploring.trial import MAX_COUNT
from bento.judging.crash.growing.grower import Grown, Growth
from bento.judging.crash.growing.trials import CodePath, paths_by_site
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.result import CrashTestResult
from bento.judging.crash.session import recorded
from bento.judging.crash.workload import Sampling, Workload

_SCRIPT_NAME = "explored-script"
# Even one new path is worth this many of the others.
_PATHS_OF_A_SCRIPT = 8


class Turn(NamedTuple):
    oracle: Oracle
    sampling: Sampling
    focus: set[int]  # the sites that no earlier script reached


class Series:
    def __init__(
        self, growth: Growth, sampling: Sampling, builds: Mapping[Path, Path] | None = None
    ) -> None:
        self._growth, self._sampling, self._builds = growth, sampling, builds or {}
        self._reached: set[CodePath] = set()
        self._tests: list[CrashTestResult] = []
        self._waiting = list(growth.scripts)
        self._tested: list[Grown] = []
        self._unfit: list[str] = []  # why each script was given up
        self.earlier = Earlier()

    def __len__(self) -> int:
        """How many scripts are still to be tested."""
        return len(self._waiting) if self.tried < self._sampling.budget else 0

    @property
    def tried(self) -> int:
        return sum(test.tried for test in self._tests)

    @property
    def share(self) -> float:
        """The next script's, of what is left. It goes by what is new in it."""
        weights = [each.new_paths + _PATHS_OF_A_SCRIPT for each in self._waiting]
        return weights[0] / sum(weights)

    @property
    def has_result(self) -> bool:
        return bool(self._tests)

    @contextmanager
    def next_turn(self) -> Iterator[Turn]:
        """`add` or `give_up` ends the turn."""
        budget = math.ceil((self._sampling.budget - self.tried) * self.share)
        workload = replace(self._waiting[0].workload, builds=self._builds)
        with recorded(workload, self._sampling.jobs) as oracle:
            paths = paths_by_site(oracle.recording) if self._growth.runs else {}
            focus = {site for site, path in paths.items() if path not in self._reached}
            self._reached.update(paths.values())
            yield Turn(
                oracle, replace(self._sampling, budget=budget), focus if self._tests else set()
            )

    def add(self, test: CrashTestResult) -> list[Failure | None]:
        """Returns each of its failures, or None where an earlier script has shown that bug."""
        known = {failure.identity for earlier in self._tests for failure in earlier.failures}
        failures: list[Failure | None] = []
        for failure in test.failures:
            if failure.identity not in known:
                is_grown = self._growth.runs > 0
                failures.append(
                    with_script(failure, self._waiting[0].workload) if is_grown else failure
                )
                continue
            failures.append(None)
            if failure.image:
                shutil.rmtree(failure.image.parent)
        self._tests.append(replace(test, failures=list(filter(None, failures))))
        self._tested.append(self._waiting.pop(0))
        return failures

    def give_up(self, reason: str) -> None:
        self._waiting.pop(0)
        self._unfit.append(reason)

    @property
    def result(self) -> CrashTestResult:
        tests = self._tests
        growth = replace(self._growth, dropped=[*self._growth.dropped, *self._unfit])
        if not growth.runs:
            return tests[0]
        largest = max(test.states_log10 for test in tests)
        scaled = sum(10 ** (test.states_log10 - largest) for test in tests)
        scripts = [
            {"lines": len(script.lines), "new_paths": new_paths, "tried": test.tried}
            for (workload, new_paths), test in zip(self._tested, tests, strict=False)
            if (script := workload.script)
        ]
        return replace(
            tests[0],
            states=min(sum(test.states for test in tests), MAX_COUNT),
            states_log10=round(largest + math.log10(scaled), 2),
            tried=self.tried,
            exhaustive=len(tests) == len(growth.scripts) and all(test.exhaustive for test in tests),
            call_paths=sum(test.call_paths for test in tests),
            call_paths_covered=sum(test.call_paths_covered for test in tests),
            warnings=list(dict.fromkeys(each for test in tests for each in test.warnings)),
            failures=[failure for test in tests for failure in test.failures],
            notes=[*tests[0].notes, *_notes(growth, len(self._waiting))],
            unreached=[
                site for site in tests[0].unreached if all(site in t.unreached for t in tests[1:])
            ],
            stopped=next((test.stopped for test in reversed(tests) if test.stopped), None),
            explored={"runs": growth.runs, "dropped": len(growth.dropped), "scripts": scripts},
        )


def with_script(failure: Failure, workload: Workload) -> Failure:
    """Keeps the script that shows a bug beside its image."""
    if failure.image is None or workload.script is None:
        return failure
    path = failure.image.with_name(_SCRIPT_NAME)
    path.write_bytes(b"".join(workload.script.lines))
    return replace(failure, script=path)


def _notes(growth: Growth, untested: int) -> Iterator[str]:
    more = sum(each.new_paths for each in growth.scripts[1:])
    yield (
        f"--explore ran {growth.runs:,} scripts, and kept {len(growth.scripts) - 1:,} that reach "
        f"{more:,} call paths beyond the {growth.scripts[0].new_paths:,} of yours"
    )
    if untested:
        yield f"it stopped with {untested:,} of them untested"
    if growth.dropped:
        yield (
            f"it dropped {len(growth.dropped):,} that fail with no crash; the first: "
            f"{growth.dropped[0]}"
        )
