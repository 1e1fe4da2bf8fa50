"""The page's sections, in order."""

import base64
import hashlib
from collections.abc import Iterator
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.catalog import FIXES
from bento.judging.findings.counts import ALL_METRICS, SYNC_METRICS, change
from bento.judging.findings.finding import Finding
from bento.judging.findings.sites import SiteRow
from bento.support.text import duration
from bento.surface.reporting.comparison import changed_functions, functions_table, totals_table
from bento.surface.reporting.html.charts import heat_map, timeline
from bento.surface.reporting.html.elements import Child, plain_table, tag
from bento.surface.reporting.html.excerpts import Excerpts
from bento.surface.reporting.syncs import syncs_table
from bento.surface.reporting.text import headline

_OPEN_FINDINGS = 8
_MOST_EXCERPTS = 300
_MOST_HEAT_MAPS = 8
_CARDS = ("flushes", "redundant_flushes", "fences", "redundant_fences", "flushes_outside_pm")


def document(title: str, *content: Child) -> str:
    """A page that loads nothing, and runs no script but its own."""
    style, script = _asset("style", "page.css"), _asset("script", "page.js")
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )
    page = tag("html", head, tag("body", *content, script), lang="en")
    return f"<!DOCTYPE html>\n{tostring(page, 'unicode', 'html')}\n"


def as_html(analysis: Analysis, before: Analysis | None) -> str:
    found = [finding.rows[0] for finding in analysis.findings if finding.rows]
    shown = list(dict.fromkeys([*found, *analysis.sites]))[:_MOST_EXCERPTS]
    anchors = {row: f"site{number}" for number, row in enumerate(shown)}
    runs = [("Before: ", before), ("After: ", analysis)] if before else [("", analysis)]
    warnings = [f"{label}{warning}" for label, run in runs for warning in run.warnings]
    return document(
        f"bento report: {analysis.trace.path.name}",
        tag("h1", "bento report"),
        *(tag("p", label + headline(run), class_="muted") for label, run in runs),
        *(tag("p", warning, class_="warning") for warning in warnings),
        _cards(analysis, before),
        _section("Before and after", *_comparison(analysis, before)) if before else None,
        _section("Findings", *_findings(analysis, anchors)),
        _section("Sites", *_sites(analysis, anchors)),
        _section("Syncs", plain_table(syncs_table(analysis.files)))
        if analysis.files.syncs
        else None,
        _section("Timeline", *(timeline(run.tally.timeline, label) for label, run in runs)),
        _section("Heat map", *(chart for label, run in runs for chart in _heat_maps(run, label))),
        _section("Source and disassembly", *_excerpts(analysis, anchors)),
        tag("footer", *(tag("p", note.replace("`", "")) for note in analysis.notes)),
    )


def _asset(name: str, file: str) -> Element:
    element = Element(name)
    element.text = files(__package__).joinpath(file).read_text("utf-8")
    return element


def _digest(element: Element) -> str:
    digest = hashlib.sha256((element.text or "").encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _section(title: str, *content: Child) -> Element:
    content = content or (tag("p", "Nothing to show.", class_="muted"),)
    return tag("section", tag("h2", title), *content, id=title.split()[0].lower())


def _cards(analysis: Analysis, before: Analysis | None) -> Element:
    cards = []
    names = [
        *(() if analysis.keeps_only_files else _CARDS),
        *(SYNC_METRICS if analysis.files.totals else ()),
    ]
    for name in names:
        now = analysis.all_totals[name]
        was = before.all_totals[name] if before else None
        trend = None if was is None else f"was {was:,} ({change(was, now)})"
        cards.append(tag("div", tag("b", f"{now:,}"), ALL_METRICS[name], tag("small", trend)))
    return tag("div", *cards, class_="cards")


def _comparison(analysis: Analysis, before: Analysis) -> Iterator[Element]:
    yield plain_table(totals_table(before.all_totals, analysis.all_totals))
    if note := analysis.leading_fence_note:
        yield tag("p", note.replace("`", ""))
    if changes := changed_functions(before.functions, analysis.functions):
        yield plain_table(functions_table(changes))


def _findings(analysis: Analysis, anchors: dict[SiteRow, str]) -> Iterator[Element]:
    cards = [_finding(finding, anchors) for finding in analysis.findings]
    if not cards:
        yield tag("p", "No wasted work was found.")
    shown = min(sum(not finding.is_minor for finding in analysis.findings), _OPEN_FINDINGS)
    yield from cards[:shown]
    if rest := cards[shown:]:
        yield tag("details", tag("summary", f"{len(rest):,} more"), *rest)
    if hidden := [_finding(finding, anchors) for finding in analysis.suppressed]:
        yield tag("details", tag("summary", f"{len(hidden):,} suppressed"), *hidden)


def _finding(finding: Finding, anchors: dict[SiteRow, str]) -> Element:
    lines = list(finding.whereabouts())
    cost = tag("small", f"about {duration(finding.cost_ns)}") if finding.cost_ns else None
    fix = tag("span", FIXES[finding.fix], class_=f"fix {finding.fix}")
    return tag(
        "article",
        tag("h3", finding.title, cost, fix),
        tag("p", _link(finding.rows[0], lines[0], anchors) if finding.rows else lines[0])
        if lines
        else None,
        *(tag("p", line, class_="muted") for line in lines[1:]),
        tag("p", finding.message),
        tag("p", finding.advice, class_="muted"),
        class_=f"level-{finding.level}",
    )


def _link(row: SiteRow, text: str, anchors: dict[SiteRow, str]) -> Child:
    return tag("a", text, href=f"#{anchors[row]}") if row in anchors else text


def _sites(analysis: Analysis, anchors: dict[SiteRow, str]) -> Iterator[Element]:
    def heading(text: str, style: str | None = None) -> Element:
        order = "descending" if text == "est. cost" else None
        return tag("th", tag("button", text, type="button"), class_=style, aria_sort=order)

    def number(value: int, text: str = "") -> Element:
        return tag("td", text or f"{value:,}", class_="number", data_value=value)

    header = tag(
        "tr",
        *(heading(text) for text in ("site", "called from", "kind")),
        *(heading(text, "number") for text in ("executed", "redundant", "outside PM", "est. cost")),
    )
    rows = [
        tag(
            "tr",
            tag("td", _link(row, str(row.place), anchors)),
            tag("td", str(row.caller or "")),
            tag("td", row.kind),
            *map(number, (row.count, row.redundant, row.outside_pm)),
            number(row.cost_ns, duration(row.cost_ns)),
        )
        for row in analysis.sites
    ]
    yield tag("input", type="search", placeholder="Filter sites", aria_label="Filter sites")
    yield tag("div", tag("table", tag("thead", header), tag("tbody", *rows)), class_="scroll")


def _heat_maps(analysis: Analysis, label: str) -> Iterator[Element]:
    heat = analysis.tally.heat
    busiest = sorted(heat, key=lambda mapping: -sum(map(sum, heat[mapping].rows)))
    for mapping in busiest[:_MOST_HEAT_MAPS]:
        name = analysis.trace.mappings[mapping].path or "anonymous memory"
        yield heat_map(heat[mapping], label + name)
    if len(busiest) > _MOST_HEAT_MAPS:
        yield tag("p", f"Only the {_MOST_HEAT_MAPS} busiest of {len(busiest):,} pools are drawn.")


def _excerpts(analysis: Analysis, anchors: dict[SiteRow, str]) -> Iterator[Element]:
    excerpts = Excerpts(analysis.places.binaries)
    for number, (row, anchor) in enumerate(anchors.items()):
        yield tag(
            "details",
            tag("summary", f"{row.kind} in {row}"),
            excerpts.of(row.caller, "Called from") if row.caller else None,
            excerpts.of(row.place, "At"),
            id=anchor,
            open="" if number == 0 else None,
        )
    if any(row not in anchors for row in analysis.sites):
        yield tag("p", f"Only the first {_MOST_EXCERPTS} sites are listed.")
