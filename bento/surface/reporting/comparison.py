"""Before and after, for counts and for functions."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from bento.judging.findings.counts import ALL_METRICS, METRICS, SYNC_METRICS, Counts, change
from bento.support.names import short_name

FUNCTION_METRICS = ("flushes", "fences", "redundant_flushes", "redundant_fences")


class FunctionChange(NamedTuple):
    function: str
    before: Counts
    after: Counts

    @property
    def size(self) -> int:
        return sum(abs(self.after[name] - self.before[name]) for name in METRICS)

    def cells(self) -> list[str]:
        pairs = [(self.before[name], self.after[name]) for name in FUNCTION_METRICS]
        return [f"{old:,}" if old == new else f"{old:,} -> {new:,}" for old, new in pairs]


def changed_functions(
    before: Mapping[str, Counts], after: Mapping[str, Counts]
) -> list[FunctionChange]:
    """The largest change first."""
    changes = [
        FunctionChange(name, before.get(name, Counter()), after.get(name, Counter()))
        for name in sorted(before.keys() | after.keys())
    ]
    return sorted((c for c in changes if c.size), key=lambda c: -c.size)


def totals_table(before: Counts | None, after: Counts) -> list[list[str]]:
    """A header, then a row for each count. Those of files, or of PM, are left out if unused."""
    both = after + (before or Counter())
    has_files, has_pm = (any(map(both.get, names)) for names in (SYNC_METRICS, METRICS))
    metrics = (ALL_METRICS if has_pm else SYNC_METRICS) if has_files else METRICS
    if before is None:
        return [["count", "total"], *([label, f"{after[n]:,}"] for n, label in metrics.items())]
    rows = [
        [label, f"{before[name]:,}", f"{after[name]:,}", change(before[name], after[name])]
        for name, label in metrics.items()
    ]
    return [["count", "before", "after", "change"], *rows]


def functions_table(changes: list[FunctionChange]) -> list[list[str]]:
    header = ["changed function", *(METRICS[name] for name in FUNCTION_METRICS)]
    return [header, *([short_name(each.function), *each.cells()] for each in changes)]
