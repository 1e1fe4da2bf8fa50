"""The report for a terminal."""

import shlex
import textwrap
from collections.abc import Callable, Container, Iterator

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.catalog import FIXES
from bento.judging.findings.finding import Finding
from bento.support.text import counted, duration, printable
from bento.surface.reporting.comparison import changed_functions, functions_table, totals_table
from bento.surface.reporting.syncs import syncs_table

Emphasis = Callable[[str], str]
_WIDTH = 100


def as_text(analysis: Analysis, before: Analysis | None, top: int, bold: Emphasis = str) -> str:
    """`top` limits each list, unless it is 0."""
    limit = top or None
    totals = totals_table(before.all_totals if before else None, analysis.all_totals)
    blocks = [[bold(printable(headline(analysis)))], aligned(totals)]
    if before and (changes := changed_functions(before.functions, analysis.functions)):
        blocks.append(aligned(functions_table(changes[:limit])) + _more(len(changes), top))
    if analysis.sites:
        rows = [
            [f"{row.count:,}", f"{row.redundant:,}", row.kind, str(row)]
            for row in analysis.sites[:limit]
        ]
        table = aligned([["executed", "redundant", "kind", "site"], *rows], left=(2, 3))
        blocks.append([bold("Sites"), *table, *_more(len(analysis.sites), top)])
    if syncs := analysis.files.syncs:
        table = aligned(syncs_table(analysis.files, limit), left=(3, 4))
        blocks.append([bold("Syncs"), *table, *_more(len(syncs), top)])
    findings = [finding for finding in analysis.findings if not (top and finding.is_minor)]
    blocks.append(
        [bold("Findings, by estimated cost" if analysis.findings else "No wasted work was found.")]
    )
    advised: set[str] = set()
    for rank, finding in enumerate(findings[:limit], 1):
        blocks.append(list(_finding(rank, finding, finding.kind not in advised, bold)))
        advised.add(finding.kind)
    blocks.append(_more(len(findings), top))
    if folded := len(analysis.findings) - len(findings):
        blocks.append([f"{counted(folded, 'minor finding')} not shown; --top 0 lists all."])
    if analysis.suppressed:
        blocks.append(
            [f"{counted(len(analysis.suppressed), 'finding')} suppressed by the settings."]
        )
    blocks += (textwrap.wrap(note, _WIDTH) for note in analysis.notes)
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def headline(analysis: Analysis) -> str:
    header = analysis.trace.header
    threads = counted(len(analysis.trace.threads), "thread")
    command = shlex.join(header.command) or analysis.trace.path.name
    return (
        f"{command}: {counted(analysis.tally.events, 'event')}, {threads}, {header.engine} engine"
    )


def aligned(table: list[list[str]], left: Container[int] = (0,)) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(widths[index]) if index in left else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


def _finding(rank: int, finding: Finding, with_advice: bool, bold: Emphasis) -> Iterator[str]:
    cost = f"about {duration(finding.cost_ns)}; " if finding.cost_ns else ""
    yield f"{rank:2}. {bold(finding.title)} ({cost}{FIXES[finding.fix]})"
    yield from (printable(f"    {line}") for line in finding.whereabouts())
    for text in [finding.message, finding.advice] if with_advice else [finding.message]:
        yield textwrap.fill(
            printable(text), _WIDTH, initial_indent="    ", subsequent_indent="    "
        )


def _more(total: int, top: int) -> list[str]:
    return [f"... and {total - top:,} more; --top 0 lists all."] if 0 < top < total else []
