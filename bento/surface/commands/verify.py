"""`bento verify`: does a patched file do what the original did, and persist it as early?"""

import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bento.binary.elf import Image, Record, load_image, read_record
from bento.judging.findings.catalog import KINDS
from bento.judging.findings.counts import every_metric
from bento.judging.findings.silence import no_flush_seen
from bento.judging.verification.comparison import Comparison, compare
from bento.judging.verification.replay import Assumptions
from bento.judging.verification.runs import Observation, Workload, is_library
from bento.judging.verification.violations import Violation
from bento.running.events import FLUSHES, Kind, Trace
from bento.support.documents import unknown_name
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.text import counted

SCHEMA = 1
ASSUMPTIONS = ("single-threaded", "line-order")
# Threads that race may take the same turns twice by chance.
_REPEATS_WITH_THREADS = 4
# These only warn. A range that was not decoded is nearly always data among the code.
_MINOR_GAPS = ("undecoded", "paths", "pm")


@dataclass
class VerifyResult:
    before: dict[str, int]
    after: dict[str, int]
    assume: list[str]
    violations: list[Violation] = field(default_factory=list)
    cause: str | None = None
    """Why the runs prove nothing, if that is so."""
    points: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return "violation" if self.violations else "inconclusive" if self.cause else "verified"

    @property
    def passed(self) -> bool:
        return self.verdict == "verified"

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "verdict": self.verdict,
            "cause": self.cause,
            "assume": self.assume,
            "points": self.points,
            "before": self.before,
            "after": self.after,
            "violations": [violation.to_json() for violation in self.violations],
            "warnings": self.warnings,
        }


def verify(
    original: StrPath,
    patched: StrPath,
    arguments: Sequence[StrPath] = (),
    *,
    pm: Sequence[str] = (),
    assume: Sequence[str] = (),
    stdin: StrPath | None = None,
    ignore_output: bool = False,
    timeout: float | None = None,
) -> VerifyResult:
    """`arguments` are the program's, or the whole command if the two files are libraries."""
    old_image, new_image = load_image(original), load_image(patched)
    _check_pair(old_image, new_image)
    record = read_record(new_image)
    assumed = _assumptions(assume, record)
    calls = _redirected_calls(record)
    with tempfile.TemporaryDirectory(prefix="bento-verify-") as folder:
        words = [os.fspath(word) for word in arguments]
        source = Path(stdin or os.devnull)
        workload = Workload(old_image, words, tuple(pm), source, timeout, Path(folder))
        old = workload.observe(old_image.path, "original", calls)
        new = workload.observe(new_image.path, "patched", calls)
        result = VerifyResult(
            every_metric(old.tally.totals), every_metric(new.tally.totals), assumed
        )
        result.warnings = _warnings(old, new)
        if "single-threaded" in assumed and _threads_share_pm(new.trace):
            result.assume = []
            result.warnings.append("several threads used PM, so one thread was not assumed")
        result.cause = _nothing_to_compare(old, new, is_library(old_image))
        if result.cause:
            return result

        model = Assumptions(*(name in result.assume for name in ASSUMPTIONS))
        found = compare(old, new, model, not ignore_output)
        result.points = found.points
        if found.unwatched:
            result.warnings.append(
                f"the fence came too late to follow for {counted(found.unwatched, 'store')}: "
                "stores to other memory in those windows were not all compared"
            )
        if found.differences or found.weakenings:
            noise: list[Violation] = []
            for _ in range(_REPEATS_WITH_THREADS if len(old.trace.threads) > 1 else 1):
                if not noise:
                    again = workload.observe(old_image.path, "again", calls)
                    control = compare(old, again, model, not ignore_output)
                    noise = [*control.differences, *control.weakenings]
            _blame(result, found, noise)
        elif not found.stores:
            result.cause = "the original flushed, but stored nothing to PM"
        elif unseen := _unseen(old) or _unseen(new):
            result.cause = f"part of the run was not observed: {unseen}"
        return result


def _blame(result: VerifyResult, found: Comparison, noise: list[Violation]) -> None:
    """The patch is to blame only for what a second run of the original does not show too."""
    only_output = all(each.kind == "different-output" for each in noise)
    if not noise:
        result.violations = [*found.weakenings, *found.differences]
    elif found.weakenings and only_output:
        result.violations = found.weakenings
    else:
        hint = "; --ignore-output compares all the rest" if only_output else ""
        result.cause = f"the original's run is not repeatable: {noise[0].message}{hint}"


def _check_pair(original: Image, patched: Image) -> None:
    if is_library(original) != is_library(patched):
        raise BentoError(f"of {original.path} and {patched.path}, only one is a library")
    for image in (original, patched):
        if not is_library(image) and not os.access(image.path, os.X_OK):
            raise BentoError(f"{image.path}: it is not executable")


def _assumptions(asked: Sequence[str], record: Record | None) -> list[str]:
    for name in asked:
        if name not in ASSUMPTIONS:
            raise BentoError(unknown_name("assumption", name, ASSUMPTIONS))
    given = {*asked, *(record.assume if record else ())}
    if "line-order" in asked and "single-threaded" not in given:
        raise BentoError("--assume line-order needs --assume single-threaded as well")
    return [name for name in ASSUMPTIONS if name in given and "single-threaded" in given]


def _redirected_calls(record: Record | None) -> list[int]:
    try:
        return (
            [int(call["address"]) for call in record.extra.get("redirects", [])] if record else []
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BentoError("the patched file's list of redirected calls is damaged") from error


def _threads_share_pm(trace: Trace) -> bool:
    if len(trace.threads) < 2:
        return False
    users = {event.thread for event in trace.events() if event.kind in (*FLUSHES, Kind.STORE)}
    return any(count > 1 for count in Counter(trace.threads[n].pid for n in users).values())


def _nothing_to_compare(old: Observation, new: Observation, library: bool) -> str | None:
    totals, outcome = old.tally.totals, old.trace.outcome
    if silence := no_flush_seen(old.trace, old.tally):
        if outcome and outcome.status:
            lines = old.streams["error"].read_bytes().decode(errors="replace").strip().splitlines()
            said = f", saying {lines[-1][:200]!r}" if lines else ""
            return f"{silence}: the original {outcome}{said}"
        return f"{silence}. {KINDS['no-flush'].advice}"
    if totals["flushes"] == totals["flushes_outside_pm"]:
        return "no flush was of PM: check --pm, or give --pm all if PM is emulated on the heap"
    if library and old.subject != new.subject and old.subject in _flushing_files(new):
        return f"the command loads {old.subject} by its path, so it cannot be swapped"
    if library and old.subject not in _flushing_files(old):
        return f"the command ran no flush or fence of {old.subject}"
    return None


def _flushing_files(run: Observation) -> set[str]:
    return set(map(run.file_of, run.tally.executed_sites()))


def _warnings(old: Observation, new: Observation) -> list[str]:
    outcome = old.trace.outcome
    failure = [f"the original {outcome}"] if outcome and outcome.status else []
    return [*failure, *dict.fromkeys(gap.message for run in (old, new) for gap in run.trace.gaps)]


def _unseen(run: Observation) -> str | None:
    """A gap in the trace that could hide a lost guarantee."""
    serious = (gap.message for gap in run.trace.gaps if gap.kind not in _MINOR_GAPS)
    return next(serious, run.trace.damage)
