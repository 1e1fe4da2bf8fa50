"""`bento verify`: does a patched file do what the original did, and persist it as early?"""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Literal, overload

from bento.binary.elf import Image, Record, load_image, read_record
from bento.binary.elf.libraries import resolve_libraries
from bento.judging.findings.counts import every_metric
from bento.judging.findings.missing_flushes import no_flush_advice, no_flush_seen
from bento.judging.proof import Proof, prove
from bento.judging.verification.runs import RecordedRun, observe
from bento.judging.verification.verdict import Judge, VerifyResult, unproved
from bento.judging.verification.violations import Violation
from bento.running.events import FLUSHES, Detail, Kind, Trace
from bento.running.launch import (
    PinNoticedError,
    Pins,
    Server,
    ServingError,
    command_for,
    is_library,
)
from bento.running.tracers import Run
from bento.support.assumptions import (
    LINE_ORDER,
    SINGLE_THREADED,
    Assumptions,
    names_of,
    parse_assumptions,
    recorded_assumptions,
)
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.progress import Progress

# On the progress bar, the proof and each of the first two runs take this share.
_STAGE, _WHOLE = 100, 300


@overload
def verify(
    original: StrPath,
    patched: StrPath,
    *,
    static: Literal[True],
    assume: Sequence[str] = (),
    progress: Progress | None = None,
) -> Proof: ...
@overload
def verify(
    original: StrPath,
    patched: StrPath,
    arguments: Sequence[StrPath] = (),
    *,
    static: Literal[False] = False,
    pm: Sequence[str] = (),
    assume: Sequence[str] = (),
    stdin: StrPath | None = None,
    ignore_output: bool = False,
    timeout: float | None = None,
    server: Server | None = None,
    progress: Progress | None = None,
) -> VerifyResult: ...
def verify(
    original: StrPath,
    patched: StrPath,
    arguments: Sequence[StrPath] = (),
    *,
    static: bool = False,
    pm: Sequence[str] = (),
    assume: Sequence[str] = (),
    stdin: StrPath | None = None,
    ignore_output: bool = False,
    timeout: float | None = None,
    server: Server | None = None,
    progress: Progress | None = None,
) -> VerifyResult | Proof:
    """Prove `patched` where bento wrote it; then, unless `static`, run both and compare.

    `arguments` are the program's, or the whole command if the two files are libraries.
    `progress` is told how much is done, and of how much.
    """
    builds, report = _builds(Path(original), Path(patched)), progress or (lambda done, total: None)
    if static:
        return _merged(_proofs(builds, _assumptions(assume, []), report))
    old_image, new_image = map(load_image, next(iter(builds.items())))
    _check_pair(old_image, new_image)
    run = Run(
        command_for(old_image.path, arguments),
        pm=tuple(pm),
        detail=Detail.ORDER,
        aslr=False,
        timeout=timeout,
        server=server,
    )
    return _compare_runs(builds, run, assume, Path(stdin or os.devnull), ignore_output, report)


def _proofs(builds: dict[Path, Path], assumed: Assumptions, progress: Progress) -> list[Proof]:
    proofs: list[Proof] = []

    def report(done: int, total: int) -> None:
        progress(_STAGE * len(proofs) + _STAGE * done // max(total, 1), _STAGE * len(builds))

    for old, new in builds.items():
        proofs.append(prove(old, new, assumed, report))
    return proofs


def _merged(proofs: list[Proof]) -> Proof:
    first, *others = proofs
    for proof in others:
        first.functions += proof.functions
        first.faults += (f"{proof.patched}: {fault}" for fault in proof.faults)
        first.assume, first.trusted = (
            sorted({*first.assume, *proof.assume}),
            sorted({*first.trusted, *proof.trusted}),
        )
        first.cause = first.cause or proof.cause
    return first


def _compare_runs(
    builds: dict[Path, Path],
    run: Run,
    assume: Sequence[str],
    stdin: Path,
    ignore_output: bool,
    progress: Progress,
) -> VerifyResult:
    library = is_library(load_image(next(iter(builds))))
    records = [read_record(load_image(build)) for build in builds.values()]
    assumed, calls = _assumptions(assume, records), _redirected_calls(records[0])
    run = replace(run, engine="ptrace" if calls else "probe")
    proofs = _proofs(builds, assumed, lambda done, total: progress(_STAGE * done // total, _WHOLE))

    def attempt(pins: Pins, cleanup: ExitStack) -> VerifyResult:
        def run_of(chosen: dict[Path, Path]) -> RecordedRun:
            return observe(replace(run, pins=pins), chosen, stdin, calls, cleanup)

        originals = {path: path for path in builds}
        progress(_STAGE, _WHOLE)
        old = run_of(originals)
        progress(2 * _STAGE, _WHOLE)
        result = VerifyResult(
            every_metric(old.tally.totals),
            every_metric(Counter()),
            names_of(assumed),
            pinned=list(pins.names),
        )
        try:
            new = run_of(builds)
        except ServingError as error:
            result.violations = [Violation("different-status", f"with the patched file, {error}")]
            result.violations += unproved(proofs)
            return result
        progress(_WHOLE, _WHOLE)
        result.after, result.warnings = every_metric(new.tally.totals), _warnings(old, new)
        result.sites = _sites_that_ran(old, records)
        if result.sites and result.sites["rewritten"] and not result.sites["ran"]:
            result.warnings.append(
                "none of the rewritten sites ran, so this run says nothing about them"
            )
        if SINGLE_THREADED in assumed and _threads_share_pm(new.trace):
            result.assume = names_of(assumed - {SINGLE_THREADED, LINE_ORDER})
            result.warnings.append("several threads used PM, so one thread was not assumed")
        result.cause = _nothing_to_compare(old, library)
        if not result.cause:
            Judge(old, new, result, lambda: run_of(originals), proofs).decide(ignore_output)
        elif violations := unproved(proofs):
            result.warnings.append(result.cause)
            result.violations, result.cause = violations, None
        return result

    pins = Pins()
    while True:
        try:
            with ExitStack() as cleanup:
                return attempt(pins, cleanup)
        except PinNoticedError as noticed:
            pins = Pins(tuple(name for name in pins.names if name != str(noticed)))


def _builds(original: Path, patched: Path) -> dict[Path, Path]:
    """A folder from `patch --with-libraries` holds the program and some of its libraries."""
    if not patched.is_dir():
        return {original: patched}
    needed = resolve_libraries(load_image(original))
    found = {
        image.path: patched / name
        for name, image in needed.items()
        if image and (patched / name).is_file()
    }
    return {original: patched / original.name, **found}


def _sites_that_ran(old: RecordedRun, records: list[Record | None]) -> dict[str, int] | None:
    if not any(records):
        return None
    rewritten = {
        (subject, site["address"])
        for subject, record in zip(old.subjects, records, strict=True)
        for site in (record.sites if record else ())
        if site.get("action") in ("rewritten", "removed")
    }
    ran = {
        (old.file_of(site), old.trace.sites[site].address) for site in old.tally.executed_sites()
    }
    return {"rewritten": len(rewritten), "ran": len(rewritten & ran)}


def _check_pair(original: Image, patched: Image) -> None:
    if is_library(original) != is_library(patched):
        raise BentoError(f"of {original.path} and {patched.path}, only one is a library")
    for image in (original, patched):
        if not is_library(image) and not os.access(image.path, os.X_OK):
            raise BentoError(f"{image.path}: it is not executable")


def _assumptions(asked: Sequence[str], records: list[Record | None]) -> Assumptions:
    recorded = [name for record in records if record for name in record.assume]
    return parse_assumptions(asked, already=recorded_assumptions(recorded))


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


def _nothing_to_compare(old: RecordedRun, library: bool) -> str | None:
    totals, outcome = old.tally.totals, old.trace.outcome
    if missing := no_flush_seen(old.trace, old.tally):
        if outcome and outcome.status:
            lines = old.streams["error"].read_bytes().decode(errors="replace").strip().splitlines()
            said = f", saying {lines[-1][:200]!r}" if lines else ""
            return f"{missing}: the original {outcome}{said}"
        return f"{missing}. {no_flush_advice(old.trace)}"
    if totals["flushes"] == totals["flushes_outside_pm"]:
        return "no flush was of PM: check --pm, or give --pm all if PM is emulated on the heap"
    if library and old.subjects[0] not in map(old.file_of, old.tally.executed_sites()):
        return f"the command ran no flush or fence of {old.subjects[0]}"
    return None


def _warnings(old: RecordedRun, new: RecordedRun) -> list[str]:
    outcome = old.trace.outcome
    failure = [f"the original {outcome}"] if outcome and outcome.status else []
    return [*failure, *dict.fromkeys(gap.message for run in (old, new) for gap in run.trace.gaps)]
