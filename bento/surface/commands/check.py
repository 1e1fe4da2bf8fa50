"""`bento check`: the CI step that fails when flushes or fences grow."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.catalog import KINDS
from bento.judging.findings.counts import every_metric
from bento.judging.findings.silence import no_flush_seen
from bento.judging.gate.baseline import (
    Baseline,
    read_baseline,
    refuse_to_replace_other_file,
    write_baseline,
)
from bento.judging.gate.judge import Check, check_growth, check_limits, total
from bento.judging.gate.settings import (
    Settings,
    find_settings,
    parse_limits,
    parse_tolerance,
    read_settings,
)
from bento.running.tracers import Run, record
from bento.support.errors import BentoError
from bento.support.files import StrPath, write_atomically
from bento.support.text import counted
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.reporting import gate as outputs

SCHEMA = 1
# Gaps that are known to hide flushes or fences, so that a count would be too low.
_MISSED_CODE = ("dlopen", "unprobed", "threads", "user")


@dataclass(frozen=True)
class CheckResult:
    checks: list[Check]
    baseline: Path
    updated: bool
    before: Baseline | None
    functions: Baseline
    warnings: list[str]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def totals(self) -> dict[str, int]:
        return every_metric(total(self.functions))

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "passed": self.passed,
            "baseline": str(self.baseline),
            "updated": self.updated,
            "totals": self.totals,
            "baseline_totals": None if self.before is None else every_metric(total(self.before)),
            "functions": {name: every_metric(c) for name, c in sorted(self.functions.items())},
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

    with tempfile.TemporaryDirectory(prefix="bento-check-") as folder:
        words = [os.fspath(word) for word in command]
        run = Run(words, engine=settings.engine, pm=settings.pm, stdout=stdout)
        analysis = Analysis(record(run, Path(folder, "run.trace")))
    now = analysis.functions
    checks = [*_check_run(analysis), *check_limits(now, settings)]
    if before is not None:
        checks += check_growth(before, now, settings)
    updated = update and all(each.passed for each in checks)
    if updated:
        write_baseline(path, now)
    warnings = [*(gap.message for gap in analysis.trace.gaps), *analysis.places.warnings]
    result = CheckResult(checks, path, updated, before, now, warnings)
    _write_reports(result, analysis, settings)
    return result


def _check_run(analysis: Analysis) -> Iterator[Check]:
    outcome, damage = analysis.trace.outcome, analysis.trace.damage
    succeeded = outcome is not None and outcome.status == 0
    yield Check("command-failed", "command", succeeded, f"the command {outcome or 'did not end'}")
    seen = f"saw {counted(analysis.totals['flushes'], 'flush', 'flushes')}"
    silence = no_flush_seen(analysis.trace, analysis.tally)
    message = f"{silence}. {KINDS['no-flush'].advice}" if silence else seen
    yield Check("no-flush", "flushes seen", silence is None, message)
    missed = (gap.message for gap in analysis.trace.gaps if gap.kind in _MISSED_CODE)
    if cause := damage or next(missed, None):
        yield Check("incomplete-trace", "trace", False, cause)


def _write_reports(result: CheckResult, analysis: Analysis, settings: Settings) -> None:
    checks = result.checks
    places = {row.origin.owner: row.origin for row in reversed(analysis.sites)}
    markdown = outputs.as_markdown(checks, result.before, result.functions, result.warnings)
    for path, text in (
        (settings.junit, outputs.as_junit(checks)),
        (settings.sarif, outputs.as_sarif(checks, places, str(result.baseline))),
        (settings.markdown, markdown),
    ):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)
