"""`bento report`: where a trace's flushes and fences go, and which are wasted."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.counts import every_metric
from bento.judging.gate.settings import find_settings, read_settings
from bento.running.events import read_trace
from bento.support.documents import unknown_name
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output
from bento.support.text import json_text
from bento.support.userfiles import refuse_to_overwrite
from bento.surface.reporting.comparison import changed_functions
from bento.surface.reporting.html import as_html
from bento.surface.reporting.pmemcheck import store_log
from bento.surface.reporting.sarif import as_sarif
from bento.surface.reporting.table import as_csv
from bento.surface.reporting.text import Emphasis, as_text

SCHEMA = 1
FORMATS = ("text", "json", "html", "sarif", "csv", "pmemcheck")
DEFAULT_TOP = 10


class ReportResult:
    def __init__(self, analysis: Analysis, before: Analysis | None) -> None:
        self._analysis, self._before = analysis, before

    @property
    def totals(self) -> dict[str, int]:
        return every_metric(self._analysis.totals)

    @cached_property
    def sites(self) -> list[dict[str, Any]]:
        return [row.to_json() for row in self._analysis.sites]

    @cached_property
    def syncs(self) -> list[dict[str, Any]]:
        return [row.to_json() for row in self._analysis.files.syncs]

    @cached_property
    def findings(self) -> list[dict[str, Any]]:
        return [finding.to_json() for finding in self._analysis.findings]

    @property
    def warnings(self) -> list[str]:
        earlier = self._before.warnings if self._before else []
        return [*self._analysis.warnings, *(f"before: {warning}" for warning in earlier)]

    def to_json(self) -> dict[str, Any]:
        document = {
            "schema": SCHEMA,
            **self._analysis.summary_json(),
            "sites": self.sites,
            "syncs": self.syncs,
            "unsynced": [row.to_json() for row in self._analysis.files.unsynced],
            "findings": self.findings,
            "suppressed": [finding.to_json() for finding in self._analysis.suppressed],
            "notes": self._analysis.notes,
        }
        if self._before:
            functions = [
                {"function": name, "before": every_metric(old), "after": every_metric(new)}
                for name, old, new in changed_functions(
                    self._before.functions, self._analysis.functions
                )
            ]
            document["against"] = {**self._before.summary_json(), "changed_functions": functions}
        return document

    def render(self, format: str = "text", top: int = DEFAULT_TOP) -> str:
        return "".join(self.stream(format, top))

    def write(self, path: StrPath, format: str = "text", top: int = DEFAULT_TOP) -> None:
        inputs = [run.trace.path for run in (self._analysis, self._before) if run]
        refuse_to_overwrite(path, inputs)
        with atomic_output(path) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(self.stream(format, top))

    def stream(self, format: str, top: int = DEFAULT_TOP, bold: Emphasis = str) -> Iterator[str]:
        """The report in pieces. `top` and `bold` shape the text format only."""
        analysis, before = self._analysis, self._before
        if before and format in ("sarif", "pmemcheck"):
            raise BentoError(f"the {format} format holds one trace: leave out --against")
        match format:
            case "text":
                yield as_text(analysis, before, top, bold)
            case "json":
                yield json_text(self.to_json()) + "\n"
            case "html":
                yield as_html(analysis, before)
            case "sarif":
                yield as_sarif(analysis)
            case "csv":
                yield as_csv(analysis, before)
            case "pmemcheck":
                yield from store_log(analysis.trace)
            case _:
                raise BentoError(unknown_name("format", format, FORMATS))


def report(
    trace: StrPath, against: StrPath | None = None, *, config: StrPath | None = None
) -> ReportResult:
    """Analyse a trace. `against` is an earlier trace to compare it with."""
    earlier = None if against is None else read_trace(against)
    settings = read_settings(Path(config)) if config else find_settings(Path.cwd())
    analysis = Analysis(read_trace(trace), settings.suppress)
    return ReportResult(analysis, Analysis(earlier, settings.suppress) if earlier else None)
