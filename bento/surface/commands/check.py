"""`bento check`: the CI step that fails when flushes, fences, syncs or unsafe bytes grow."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.counts import every_metric, every_sync_metric
from bento.judging.findings.losses import losing_sites_by_function
from bento.judging.findings.missing_flushes import no_flush_advice, no_flush_seen
from bento.judging.findings.patches import Patches
from bento.judging.findings.sites import counts_by_function
from bento.judging.gate.baseline import (
    Baseline,
    ByFunction,
    read_baseline,
    refuse_to_replace_other_file,
    write_baseline,
)
from bento.judging.gate.judge import (
    Check,
    check_durability,
    check_growth,
    check_limits,
    check_syncs,
    merged,
    total,
)
from bento.judging.gate.settings import (
    ProjectSettings,
    find_settings,
    parse_limits,
    parse_tolerance,
    read_settings,
)
from bento.running.events import Detail, Trace
from bento.running.launch import Server
from bento.running.tracers import FailedWithoutAsyncError, Run, UnrecordableStoresError, record
from bento.support.errors import BentoError
from bento.support.files import StrPath, write_atomically
from bento.support.scratch import scratch_folder
from bento.support.text import counted
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.reporting import gate as outputs

SCHEMA = 1
# Gaps that are known to hide flushes or fences, so that a count would be too low.
_MISSED_CODE = ("dlopen", "unprobed", "threads", "user", "exec")


@dataclass(frozen=True)
class CheckResult:
    checks: list[Check]
    baseline: Path
    updated: bool
    before: ByFunction | None
    functions: ByFunction
    warnings: list[str]
    unpersisted_bytes: Mapping[str, int] | None = None
    judged: ByFunction = field(default_factory=dict)
    """`functions` without what bento added to the program, as a baseline holds them."""
    syncs: ByFunction = field(default_factory=dict)
    syncs_before: ByFunction | None = None

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def totals(self) -> dict[str, int]:
        return every_metric(total(self.functions))

    @property
    def compared(self) -> tuple[ByFunction | None, ByFunction]:
        """The baseline's counts and this run's, with those of files if both have them."""
        if self.before is None:
            return None, merged(self.judged, self.syncs)
        if self.syncs_before is None:
            return self.before, self.judged
        return merged(self.before, self.syncs_before), merged(self.judged, self.syncs)

    @property
    def notes(self) -> list[str]:
        added = total(self.functions) - total(self.judged)
        flushes = counted(added["flushes"], "flush", "flushes")
        fences = counted(added["fences"], "fence")
        return [f"Not counted, since bento added them: {flushes} and {fences}."] if added else []

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "passed": self.passed,
            "baseline": str(self.baseline),
            "updated": self.updated,
            "totals": self.totals,
            "baseline_totals": None if self.before is None else every_metric(total(self.before)),
            "functions": {name: every_metric(c) for name, c in sorted(self.functions.items())},
            "unpersisted_bytes": self.unpersisted_bytes,
            "sync_totals": every_sync_metric(total(self.syncs)),
            "syncs": {name: every_sync_metric(c) for name, c in sorted(self.syncs.items())},
            "checks": [asdict(check) for check in self.checks],
            "warnings": self.warnings,
        }


def check(
    command: Sequence[StrPath],
    baseline: StrPath | None = None,
    *,
    update: bool = False,
    config: StrPath | None = None,
    tolerance: float | str | None = None,
    limits: Mapping[str, int] | None = None,
    engine: str | None = None,
    pm: Sequence[str] = (),
    junit: StrPath | None = None,
    sarif: StrPath | None = None,
    markdown: StrPath | None = None,
    stdout: int | None = None,
    durability: bool | None = None,
    server: Server | None = None,
) -> CheckResult:
    """Arguments override the settings. `stdout` is a descriptor for the command's output."""
    settings = read_settings(Path(config)) if config else find_settings(Path.cwd())
    paths = {"baseline": baseline, "junit": junit, "sarif": sarif, "markdown": markdown}
    given: dict[str, Any] = {name: Path(path) for name, path in paths.items() if path}
    settings = replace(
        settings,
        tolerance=settings.tolerance if tolerance is None else parse_tolerance(tolerance),
        limits={**settings.limits, **parse_limits(limits or {})},
        engine=engine or settings.engine,
        pm=tuple(pm) or settings.pm,
        durability=settings.durability if durability is None else durability,
        **given,
    )
    path = settings.baseline
    if path is None:
        raise BentoError("no baseline is named: give --baseline FILE, or set it in bento.toml")
    for output in filter(None, (settings.junit, settings.sarif, settings.markdown)):
        refuse_to_overwrite(output, [path])
    if update:
        refuse_to_replace_other_file(path)
    before = None if update else read_baseline(path)

    warnings: list[str] = []
    wants_stores = settings.durability and (before is None or before.unpersisted is not None)
    words = [os.fspath(word) for word in command]
    run = Run(
        words, engine=settings.engine, pm=settings.pm, stdout=stdout, server=server, files=True
    )
    try:
        analysis, lost = _analyse(run, wants_stores)
    except _NeedsAsyncError as error:
        warnings.append(f"durability was not checked: {error}. It was run again, without stores")
        analysis, lost = _analyse(run, with_stores=False)
    except UnrecordableStoresError as error:
        if not update:
            raise BentoError(f"{error}; --no-durability checks the counts alone") from None
        warnings.append(f"the baseline will not guard durability: {error}")
        analysis, lost = _analyse(run, with_stores=False)
    # What `bento patch` adds is the price of the flushes that it has made cheaper.
    judged = counts_by_function([row for row in analysis.sites if not row.is_added])
    sites = None if lost is None else losing_sites_by_function(analysis.tally, analysis.places)
    syncs = analysis.files.functions
    now = Baseline(judged, lost, sites, None if settings.engine == "pin" else syncs)
    # A baseline that has flushes, or knows no files, is of a program that must flush.
    must_flush = before is not None and (
        before.syncs is None or total(before.functions)["flushes"] > 0
    )
    checks = [
        *_check_run(analysis, must_flush),
        *check_limits(merged(analysis.functions, syncs), settings),
    ]
    if before is not None:
        checks += _check_against(before, now, settings, analysis.trace)
        warnings += _fall_warning(before.functions, judged, has_stores=lost is not None)
    updated = update and all(each.passed for each in checks)
    if updated:
        write_baseline(path, now)
    warnings += [*(gap.message for gap in analysis.trace.gaps), *analysis.places.warnings]
    earlier = before.functions if before else None
    result = CheckResult(
        checks,
        path,
        updated,
        earlier,
        analysis.functions,
        warnings,
        lost,
        judged,
        syncs,
        before.syncs if before else None,
    )
    _write_reports(result, analysis, settings)
    return result


class _NeedsAsyncError(Exception):
    """The command failed after it had been denied io_uring or kernel AIO."""


def _analyse(run: Run, with_stores: bool) -> tuple[Analysis, dict[str, int] | None]:
    with scratch_folder() as folder:
        detail = Detail.STORES if with_stores else Detail.FLUSHES
        try:
            trace = record(replace(run, detail=detail), folder / "run.trace")
        except FailedWithoutAsyncError as error:
            raise _NeedsAsyncError(error) from None
        denial = next((gap.message for gap in trace.gaps if gap.kind == "async"), None)
        if denial and trace.outcome and trace.outcome.status:
            raise _NeedsAsyncError(f"the command {trace.outcome}; {denial}")
        analysis = Analysis(trace)
    return analysis, analysis.unpersisted_bytes


def _check_against(
    before: Baseline, now: Baseline, settings: ProjectSettings, trace: Trace
) -> Iterator[Check]:
    # Without stores, more flushes look redundant.
    is_alike = (before.unpersisted is None) == (now.unpersisted is None)
    skipped = () if is_alike else ("redundant_flushes",)
    has_fewer = Patches(trace).has_removed_flushes
    yield from check_growth(before.functions, now.functions, settings, skipped, has_fewer)
    if before.syncs is not None and now.syncs is not None:
        yield from check_syncs(before.syncs, now.syncs, settings)
    if before.unpersisted is not None and now.unpersisted is not None:
        threads = trace.threads
        has_threads = len({thread.pid for thread in threads}) < len(threads)
        yield from check_durability(before, now, settings, has_threads)


def _fall_warning(before: ByFunction, now: ByFunction, has_stores: bool) -> Iterator[str]:
    old, new = total(before)["flushes"], total(now)["flushes"]
    if old and 2 * new <= old:
        doubt = (
            "only `bento crashtest` can tell whether each store is still persisted in time"
            if has_stores
            else (
                "counts alone cannot tell whether stores are now lost: record a baseline with "
                "--update, from a build that you trust"
            )
        )
        yield f"flushes fell from {old:,} to {new:,}, and {doubt}"


def _check_run(analysis: Analysis, must_flush: bool) -> Iterator[Check]:
    outcome, damage = analysis.trace.outcome, analysis.trace.damage
    succeeded = outcome is not None and outcome.status == 0
    yield Check("command-failed", "command", succeeded, f"the command {outcome or 'did not end'}")
    seen = f"saw {counted(analysis.totals['flushes'], 'flush', 'flushes')}"
    is_excused = analysis.keeps_only_files and not must_flush
    missing = None if is_excused else no_flush_seen(analysis.trace, analysis.tally)
    message = f"{missing}. {no_flush_advice(analysis.trace)}" if missing else seen
    yield Check("no-flush", "flushes seen", missing is None, message)
    missed = (gap.message for gap in analysis.trace.gaps if gap.kind in _MISSED_CODE)
    if cause := damage or next(missed, None):
        yield Check("incomplete-trace", "trace", False, cause)


def _write_reports(result: CheckResult, analysis: Analysis, settings: ProjectSettings) -> None:
    checks = result.checks
    places = {row.origin.owner: row.origin for row in reversed(analysis.sites)}
    places = analysis.files.places | places
    lossy = {loss.owner: loss.origin for loss in reversed(analysis.losses) if loss.origin}
    places = (
        places | lossy if any(c.rule == "durability" and not c.passed for c in checks) else places
    )
    markdown = outputs.as_markdown(checks, *result.compared, [*result.warnings, *result.notes])
    for path, text in (
        (settings.junit, outputs.as_junit(checks)),
        (settings.sarif, outputs.as_sarif(checks, places, str(result.baseline))),
        (settings.markdown, markdown),
    ):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)
