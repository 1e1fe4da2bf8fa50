"""Findings about flushes and fences that cost more than they need to."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from bento.judging.findings import catalog, locality
from bento.judging.findings.counts import FENCES, FLUSHES
from bento.judging.findings.finding import Finding
from bento.judging.findings.remedies import Remedies
from bento.judging.findings.sites import SiteRow

_FEWEST_PARTIAL_BLOCKS = 16


def _needless(row: SiteRow) -> int:
    return row.redundant - row.redundant_outside_pm


# How often each kind occurs at a row. A wasted flush is charged to one kind only.
_OCCURRENCES: dict[str, Callable[[SiteRow], int]] = {
    "flush-outside-pm": lambda row: row.outside_pm,
    "redundant-flush": lambda row: _needless(row) * (row.kind in FLUSHES),
    "redundant-fence": lambda row: _needless(row) * (row.kind in FENCES),
    "repeated-line": lambda row: row.repeated,
    "partial-block": lambda row: row.partial_blocks,
    "evicting-flush": lambda row: (
        (row.count - row.outside_pm - _needless(row)) * (row.kind in ("clflush", "clflushopt"))
    ),
}


def waste(rows: list[SiteRow], remedies: Remedies, has_stores: bool) -> Iterator[Finding]:
    """One finding of each kind for each line of the user's, and for each library."""
    for kind, occurrences in _OCCURRENCES.items():
        calls: dict[object, list[SiteRow]] = defaultdict(list)
        for row in sorted(rows, key=occurrences, reverse=True):
            if not row.is_added:
                row = _as_librarys_choice(row) if kind == "evicting-flush" else row
                calls[row.path.library or row.origin.source_line].append(row)
        for own in calls.values():
            count = sum(map(occurrences, own))
            if count >= (_FEWEST_PARTIAL_BLOCKS if kind == "partial-block" else 1):
                yield _finding(kind, own, remedies, has_stores)


def _as_librarys_choice(row: SiteRow) -> SiteRow:
    """Whoever calls libpmem, it is libpmem that picks the instruction."""
    if not row.place.library_file:
        return row
    return replace(row, path=replace(row.path, library=row.place.library_file))


def _finding(kind: str, own: list[SiteRow], remedies: Remedies, has_stores: bool) -> Finding:
    occurrences = _OCCURRENCES[kind]
    rows = [row for row in own if occurrences(row)]
    first, count = rows[0], sum(map(occurrences, rows))
    names = sorted({row.kind for row in rows})
    share = f"{count:,} of {sum(r.count for r in own if r.kind in names):,} {' and '.join(names)}"
    cost = sum(occurrences(row) * catalog.INSTRUCTION_NS.get(row.kind, 0) for row in rows)
    described = catalog.KINDS[kind]
    match kind:
        case "flush-outside-pm":
            message = f"{share} flushed memory outside PM ({first.outside_example or 'anonymous'})."
        case "redundant-flush" if has_stores:
            message = f"{share} flushed a line with no store since the thread last flushed it."
        case "redundant-flush":
            message = f"{share} flushed a line that held the same bytes as at its last flush."
            described = catalog.UNCHANGED_LINE
        case "redundant-fence":
            message = f"{share} had no flush or non-temporal store since the last fence."
        case "repeated-line":
            cost = count * catalog.REPEATED_LINE_NS
            message = (
                f"{share} persisted a line, such as {first.line_example}, that at least "
                f"{locality.REPEATS} of the last {locality.REPEAT_WINDOW} flushes had persisted."
            )
        case "partial-block":
            missing = sum(row.missing_lines for row in rows)
            cost, written = (
                missing * catalog.MISSING_LINE_NS,
                locality.BLOCK_LINES - missing / count,
            )
            message = (
                f"{count:,} writes of a block covered, on average, {written:.1f} of its 4 lines."
            )
        case _:
            cost -= count * catalog.INSTRUCTION_NS["clwb"]
            message = f"{share} evicted the line that they persisted."
    fix = _combined({remedies.fix(kind, row, occurrences(row)) for row in rows})
    advice = described.advice
    if first.path.library and fix == "source":
        fix, advice = "library", catalog.LIBRARY_ADVICE
    return Finding(
        *(kind, described.title, message, advice, fix, count, cost),
        path=first.path,
        rows=rows,
        dirtied_by=None if first.path.library else first.dirtied_by,
    )


def _combined(fixes: set[str]) -> str:
    if len(fixes) == 1:
        return fixes.pop()
    return "partly" if fixes & {"patch", "partly"} else "source"
