"""The steps of `repair`: find the bugs, add what mends them, and test again with a fresh seed."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bento.binary.elf import load_image, read_record
from bento.binary.flow import Program
from bento.editing.edits import apply_edits
from bento.editing.repair.mending import Mender, Repairs, UnmendableError
from bento.editing.writing import new_record, require_writable
from bento.judging.crash import CrashTestResult, Diagnoser, Failure, Sampling, crash_test
from bento.judging.crash.growing import Growth, Series
from bento.judging.findings.binaries import Binary
from bento.judging.findings.places import Place
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.progress import Progress

CAVEAT = (
    "The result is only as good as the workload: it is proved to keep every guarantee of the "
    "original, but bugs that this workload does not show are still there."
)
_MOST_ROUNDS = 12
_NO_FLUSH = "no flush can mend it"
_NO_FLUSH_HELPS = {
    "missing-log": "no flush can mend it: add the range to the transaction before the store",
    "not-atomic": "no flush can mend it: the update needs a log, or a single store that commits it",
    "wrong-order": "no flush can mend it: the program must make these two in the other order",
}


@dataclass(frozen=True)
class Mend:
    kind: str  # "flush" or "fence"
    place: Place
    change: str  # what to do in the source

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.place.to_json(), "change": self.change}


@dataclass
class RepairResult:
    binary: Path
    output: Path | None = None
    edits: list[Mend] = field(default_factory=list)
    mended: list[Failure] = field(default_factory=list)
    unmended: list[tuple[Failure, str]] = field(default_factory=list)  # each with the reason
    tests: list[CrashTestResult] = field(default_factory=list)  # the last is the output's

    @property
    def passed(self) -> bool:
        return not self.unmended

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "passed": self.passed,
            "caveat": CAVEAT,
            "binary": str(self.binary),
            "output": self.output and str(self.output),
            "edits": [edit.to_json() for edit in self.edits],
            "mended": [failure.to_json() for failure in self.mended],
            "unmended": [{**failure.to_json(), "why": why} for failure, why in self.unmended],
            "tests": [test.to_json() for test in self.tests],
        }


class Repairer:
    def __init__(
        self,
        result: RepairResult,
        sampling: Sampling,
        keep: StrPath | None,
        progress: Progress | None,
    ) -> None:
        self.result, self.sampling, self._keep, self._progress = result, sampling, keep, progress
        self._program, self._repairs = Program(load_image(result.binary)), Repairs()
        require_writable(self._program.image)
        if self._program.layout.record is not None:
            raise BentoError(
                f"{result.binary}: bento has rewritten it; repair the original, and then patch"
            )

    def repair(self, growth: Growth, folder: Path) -> Path:
        """Returns the last build that was tested: one in `folder`, or the binary itself."""
        result, build = self.result, self.result.binary
        for number in range(_MOST_ROUNDS):
            sampling = replace(self.sampling, seed=self.sampling.seed + number)
            series = Series(growth, sampling, {result.binary: build})
            mended, tested = folder / str(number) / result.binary.name, deepcopy(self._repairs)
            mended.parent.mkdir()
            result.unmended = []
            while series:
                self._mend_next(series, build, tested, mended, number + 1 == _MOST_ROUNDS)
            result.tests.append(series.result)
            if len(self._repairs) == len(tested):
                break
            self._write(self._repairs, build := mended)
        result.edits = list(_mends(self._program, self._repairs))
        return build

    def _mend_next(
        self, series: Series, build: Path, tested: Repairs, mended: Path, is_last_round: bool
    ) -> None:
        """Tests `build`, which has the `tested` repairs, with the series' next script."""
        with series.next_turn() as (oracle, share, focus):
            test, causes = crash_test(
                oracle, share, self._keep, progress=self._progress, find_all=True, focus=focus
            )
            run, record = oracle.recording, read_record(load_image(build))
            mender = Mender(self._program, Diagnoser(oracle), run, run.module_of(build), record)
            for cause, found, failure in zip(causes, test.failures, series.add(test), strict=True):
                try:
                    if not cause.is_mendable:
                        raise UnmendableError(_by_hand(found))
                    if is_last_round:
                        raise UnmendableError(f"new bugs still showed after {_MOST_ROUNDS} rounds")
                    mender.mend(cause, own := deepcopy(tested))
                    self._write(own | self._repairs, mended)
                    self._repairs |= own
                    self.result.mended += filter(None, [failure])
                except UnmendableError as error:
                    self.result.unmended += [(failure, str(error))] if failure else []

    def _write(self, repairs: Repairs, path: Path) -> None:
        program, record = self._program, new_record("none")
        changes = [
            {"address": e.place.address, "adds": e.kind} for e in _mends(program, repairs, False)
        ]
        record.extra["repaired"] = {
            "caveat": CAVEAT,
            "budget": self.sampling.budget,
            "edits": changes,
        }
        failed = apply_edits(program, repairs.edits(program), path, record, for_any_cpu=True)
        for reason in failed.values():
            raise UnmendableError(f"its code cannot be changed: {reason}")


def _by_hand(failure: Failure) -> str:
    fix = failure.cause.fix
    return (
        f"change the source: {fix}" if fix else _NO_FLUSH_HELPS.get(failure.cause.kind, _NO_FLUSH)
    )


def _mends(program: Program, repairs: Repairs, with_lines: bool = True) -> Iterator[Mend]:
    """One for each change to the source."""
    changes = [
        *((at, 1, "flush", "flush what this line stores") for at, _ in repairs.flushes),
        *(
            (at, 1, "flush", f"after this {name}, flush all that it wrote")
            for at, name in repairs.copies.items()
        ),
        *((at, 0, "fence", "fence before this line") for at in repairs.fences_before),
        *((at, 2, "fence", "fence after this line") for at in repairs.fences_after),
    ]
    binary = Binary(program.image, [at for at, *_ in changes]) if with_lines else None
    seen = set()
    for address, _, kind, change in sorted(changes):
        place = Place(
            str(program.image.path), address, *(binary.describe(address) if binary else ())
        )
        if (place.source_line, change) not in seen:
            seen.add((place.source_line, change))
            yield Mend(kind, place, change)
