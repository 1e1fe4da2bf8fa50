"""Everything that a report shows about one trace."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bento.judging.findings import catalog, locality
from bento.judging.findings.counts import FENCES, FLUSHES, every_metric
from bento.judging.findings.remedies import Remedies
from bento.judging.findings.silence import no_flush_seen
from bento.judging.findings.sites import SiteRow, counts_by_function, site_rows
from bento.judging.findings.tally import Tally
from bento.running.events import Detail, Trace
from bento.support.text import counted

_FEWEST_PARTIAL_BLOCKS = 16

NOT_A_SAFETY_CHECK = (
    "A report shows what persisting costs, not whether the program survives a crash: "
    "`bento crashtest` tests that."
)
_LEADING = (
    "Of the redundant fences, {:,} were placed by `bento patch` to keep the original's ordering. "
    "They are counted, but are no findings."
)
_NO_STORES = (
    "Stores were not recorded, so data that is never flushed does not show. "
    "Trace with `--engine ptrace --stores` to find it."
)


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    count: int
    cost_ns: int
    site: SiteRow | None
    fix: str

    @property
    def advice(self) -> str:
        return catalog.KINDS[self.kind].advice

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "message": self.message,
            "count": self.count,
            "cost_ns": self.cost_ns,
            "fix": self.fix,
            "advice": self.advice,
            "instruction": self.site.kind if self.site else None,
            **(self.site.where_json() if self.site else {}),
        }


class Analysis:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.tally = Tally(trace)
        self._rows, self.places = site_rows(trace, self.tally)
        self.sites = [row for row in self._rows if row.count]
        self.functions = counts_by_function(self.sites)
        self.totals = self.tally.totals

    @property
    def has_stores(self) -> bool:
        return self.trace.header.detail >= Detail.STORES

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt that the counts tell the whole story."""
        trace = self.trace
        damage = [f"{trace.damage}; it was read up to there"] if trace.damage else []
        failure = [f"the command {trace.outcome}"] if trace.outcome and trace.outcome.status else []
        return [*damage, *failure, *(gap.message for gap in trace.gaps), *self.places.warnings]

    @property
    def notes(self) -> list[str]:
        leading = sum(row.redundant for row in self.sites if self._is_leading_fence(row))
        placed = [_LEADING.format(leading)] if leading else []
        return [*placed, *([] if self.has_stores else [_NO_STORES]), NOT_A_SAFETY_CHECK]

    @cached_property
    def findings(self) -> list[Finding]:
        """Those that put data at risk first, then the costliest."""
        remedies = Remedies(self.places.binaries)
        found = [
            Finding(kind, message, count, cost, row, remedies.fix(kind, row, count))
            for row in self._rows
            for kind, count, cost, message in _symptoms(row)
            if not (kind == "redundant-fence" and self._is_leading_fence(row))
        ]
        found.sort(key=lambda f: (catalog.KINDS[f.kind].level != "error", -f.cost_ns, -f.count))
        if silence := no_flush_seen(self.trace, self.tally):
            found.insert(0, Finding("no-flush", f"In this run {silence}.", 0, 0, None, "run"))
        return found

    def summary_json(self) -> dict[str, Any]:
        trace = self.trace
        return {
            "trace": str(trace.path),
            "command": list(trace.header.command),
            "engine": trace.header.engine,
            "status": trace.outcome.status if trace.outcome else None,
            "events": self.tally.events,
            "threads": len(trace.threads),
            "stores_recorded": self.has_stores,
            "truncated": trace.damage is not None,
            "warnings": self.warnings,
            "totals": every_metric(self.totals),
        }

    def _is_leading_fence(self, row: SiteRow) -> bool:
        binary = self.places.binaries.get(row.place.module)
        return bool(row.kind in FENCES and binary and binary.was_placed_by_bento(row.place.address))


def _symptoms(row: SiteRow) -> Iterator[tuple[str, int, int, str]]:
    """(kind, count, cost, message). A wasted flush is charged to one finding only."""
    each = catalog.INSTRUCTION_NS.get(row.kind, 0)

    def share(count: int) -> str:
        return f"{count:,} of {row.count:,} {row.kind}"

    if count := row.unpersisted_lines:
        text = f"Stores to {counted(count, 'line')} were never persisted"
        yield "unpersisted-store", count, 0, f"{text}, first at {row.line_example}."
    if count := row.outside_pm:
        text = f"{share(count)} flushed memory outside PM ({row.outside_example or 'anonymous'})."
        yield "flush-outside-pm", count, count * each, text
    redundant = row.redundant - row.redundant_outside_pm
    if redundant and row.kind in FLUSHES:
        text = f"{share(redundant)} flushed a line that had not changed since its last flush."
        yield "redundant-flush", redundant, redundant * each, text
    elif redundant:
        text = f"{share(redundant)} had no flush or non-temporal store since the last fence."
        yield "redundant-fence", redundant, redundant * each, text
    if count := row.repeated:
        text = (
            f"{share(count)} persisted a line, such as {row.line_example}, that at least "
            f"{locality.REPEATS} of the last {locality.REPEAT_WINDOW} flushes had persisted too."
        )
        yield "repeated-line", count, count * catalog.REPEATED_LINE_NS, text
    if (count := row.partial_blocks) >= _FEWEST_PARTIAL_BLOCKS:
        written = locality.BLOCK_LINES - row.missing_lines / count
        text = f"{count:,} writes of a block covered, on average, {written:.1f} of its 4 lines."
        yield "partial-block", count, row.missing_lines * catalog.MISSING_LINE_NS, text
    useful = row.count - row.outside_pm - redundant
    if useful and row.kind in ("clflush", "clflushopt"):
        saving = each - catalog.INSTRUCTION_NS["clwb"]
        text = f"{share(useful)} evicted the line that they persisted."
        yield "evicting-flush", useful, useful * saving, text
