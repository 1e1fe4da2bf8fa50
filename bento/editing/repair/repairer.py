"""The steps of `repair`: find the bugs, add what mends them, and test again with a fresh seed."""

import tempfile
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
from bento.judging.crash import (
    CrashTestResult,
    Diagnoser,
    Failure,
    Progress,
    Sampling,
    Workload,
    crash_test,
    recorded,
)
from bento.judging.findings.binaries import Binary
from bento.judging.findings.places import Place
from bento.support.errors import BentoError
from bento.support.files import StrPath

CAVEAT = (
    "The result is only as good as the workload: it is proved to keep every guarantee of the "
    "original, but bugs that this workload does not show are still there."
)
_MOST_ROUNDS = 12
_NO_FLUSH_HELPS = {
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


@dataclass
class Repairer:
    result: RepairResult
    workload: Workload
    sampling: Sampling
    keep: StrPath | None
    progress: Progress | None

    def repair(self, folder: Path) -> Path:
        """Returns the last build that was tested: one in `folder`, or the binary itself."""
        result, repairs = self.result, Repairs()
        build, program = result.binary, Program(load_image(result.binary))
        require_writable(program.image)
        if program.layout.record is not None:
            raise BentoError(
                f"{build}: bento has rewritten it; repair the original, and then patch"
            )
        for number in range(_MOST_ROUNDS):
            sampling, size = replace(self.sampling, seed=self.sampling.seed + number), len(repairs)
            result.unmended = []
            with recorded(
                replace(self.workload, builds={result.binary: build}), sampling.jobs
            ) as oracle:
                test, causes = crash_test(
                    oracle, sampling, self.keep, progress=self.progress, find_all=True
                )
                run = oracle.recording
                mender = Mender(
                    program,
                    Diagnoser(oracle),
                    run,
                    run.module_of(build),
                    read_record(load_image(build)),
                )
                mended = Path(tempfile.mkdtemp(dir=folder), result.binary.name)
                tested = deepcopy(repairs)
                for cause, failure in zip(causes, test.failures, strict=True):
                    try:
                        if not cause.is_mendable:
                            raise UnmendableError(_NO_FLUSH_HELPS[cause.kind])
                        if number + 1 == _MOST_ROUNDS:
                            raise UnmendableError(f"new bugs still showed after {number} rounds")
                        mender.mend(cause, own := deepcopy(tested))
                        self._write(program, own | repairs, mended)
                        repairs = own | repairs
                        result.mended.append(failure)
                    except UnmendableError as error:
                        result.unmended.append((failure, str(error)))
            result.tests.append(test)
            if len(repairs) == size:
                break
            self._write(program, repairs, build := mended)
        result.edits = list(_mends(program, repairs))
        return build

    def _write(self, program: Program, repairs: Repairs, path: Path) -> None:
        record = new_record("none")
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
