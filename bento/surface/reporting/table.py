"""The sites as CSV."""

import csv
import io

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.places import Place
from bento.judging.findings.sites import SiteRow
from bento.support.names import short_name
from bento.support.text import printable

_COLUMNS = (
    *("trace", "kind", "count", "redundant", "outside_pm", "cost_ns", "module", "address"),
    *("function", "file", "line", "caller", "caller_file", "caller_line", "findings"),
)


def as_csv(analysis: Analysis, before: Analysis | None) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for each in [before, analysis] if before else [analysis]:
        kinds: dict[SiteRow, list[str]] = {}
        for finding in each.findings:
            for row in finding.rows:
                kinds.setdefault(row, []).append(finding.kind)
        for row in each.sites:
            cells = [
                *(str(each.trace.path), row.kind, row.count, row.redundant, row.outside_pm),
                *(row.cost_ns, row.place.module, f"{row.place.address:#x}"),
                *_source_cells(row.place),
                *_source_cells(row.caller),
                " ".join(kinds.get(row, [])),
            ]
            writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in cells)
        for sync in each.files.syncs:
            place = sync.path.origin
            cells = [
                *(str(each.trace.path), sync.kind, sync.count, sync.redundant, 0, sync.time_ns),
                *(place.module, f"{place.address:#x}", *_source_cells(place), *_source_cells(None)),
                "redundant-sync" if sync.redundant else "",
            ]
            writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return output.getvalue()


def _source_cells(place: Place | None) -> tuple[str, str, int | str]:
    function, file, line = place.own_frame if place else ("", "", 0)
    return short_name(function), file, line or ""


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
