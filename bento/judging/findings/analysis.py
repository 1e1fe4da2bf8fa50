"""Everything that a report shows about one trace."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bento.judging.findings import catalog
from bento.judging.findings.counts import every_metric, every_sync_metric
from bento.judging.findings.finding import Finding
from bento.judging.findings.losses import losses, lost_bytes_by_function
from bento.judging.findings.missing_flushes import (
    keeps_ordinary_files,
    no_flush_advice,
    no_flush_seen,
)
from bento.judging.findings.places import Places
from bento.judging.findings.remedies import Remedies
from bento.judging.findings.sites import counts_by_function, site_rows
from bento.judging.findings.suppression import Suppression, is_suppressed
from bento.judging.findings.syncs import SyncRows
from bento.judging.findings.tally import Tally
from bento.judging.findings.waste import waste
from bento.running.events import Detail, Trace

# A finding is minor if it costs less than this share of all the run's flushes and fences.
_MINOR_SHARE = 0.01

NOT_A_SAFETY_CHECK = (
    "A report shows what persisting costs, not whether the program survives a crash: "
    "`bento crashtest` tests that."
)
_LEADING = (
    "{:,} of the fences are leading fences of `bento patch`. A clflush waits for the thread's "
    "earlier stores and a clwb does not, so a fence ahead of the clwb keeps the original's order. "
    "It has no write-back to wait for, so it costs little, and it is not counted as redundant."
)
_PERSISTENT_CACHES = (
    "The program was patched with `--assume persistent-caches`, so a store needs no flush here. "
    "No fence counts as redundant, since the flush that it served may have been removed."
)
_NO_STORES = (
    "Stores were not recorded, so data that is never flushed does not show. "
    "Trace with `--stores` to find it."
)


class Analysis:
    def __init__(self, trace: Trace, suppressions: Sequence[Suppression] = ()) -> None:
        self.trace = trace
        self._suppressions = suppressions
        self.tally = Tally(trace)
        storing = np.flatnonzero(self.tally.stores).tolist()
        self.places = Places(
            trace, [*self.tally.executed_sites(), *storing, *self.tally.files.sites]
        )
        self.files = SyncRows(self.tally.files, self.places)
        self._rows = site_rows(trace, self.tally, self.places)
        self.sites = [row for row in self._rows if row.count]
        self.functions = counts_by_function(self.sites)
        self.totals = self.tally.totals
        self.all_totals = self.totals + self.files.totals
        self.leading_fences = int(self.tally.leading.sum())

    @property
    def has_stores(self) -> bool:
        return self.trace.header.detail >= Detail.STORES

    @property
    def keeps_only_files(self) -> bool:
        return not self.totals["flushes"] and keeps_ordinary_files(self.trace, self.tally.files)

    @cached_property
    def unpersisted_bytes(self) -> dict[str, int] | None:
        """By function, or None if stores were not recorded."""
        return lost_bytes_by_function(self.tally, self.places) if self.has_stores else None

    @property
    def warnings(self) -> list[str]:
        """Reasons to doubt that the counts tell the whole story."""
        trace = self.trace
        damage = [f"{trace.damage}; it was read up to there"] if trace.damage else []
        failure = [f"the command {trace.outcome}"] if trace.outcome and trace.outcome.status else []
        return [*damage, *failure, *(gap.message for gap in trace.gaps), *self.places.warnings]

    @property
    def leading_fence_note(self) -> str | None:
        return _LEADING.format(self.leading_fences) if self.leading_fences else None

    @property
    def notes(self) -> list[str]:
        caches = _PERSISTENT_CACHES if self.tally.patches.persistent_caches else None
        stores = None if self.has_stores or self.keeps_only_files else _NO_STORES
        return [*filter(None, (self.leading_fence_note, caches, stores)), NOT_A_SAFETY_CHECK]

    @cached_property
    def losses(self) -> list[Finding]:
        """The stores that were never persisted, the largest first, suppressed or not."""
        return sorted(losses(self.trace, self.tally, self.places), key=lambda f: -f.lost_bytes)

    @cached_property
    def findings(self) -> list[Finding]:
        """Those that put data at risk first, then the costliest, and the minor ones last."""
        return [finding for finding in self._all if not self._is_suppressed(finding)]

    @cached_property
    def suppressed(self) -> list[Finding]:
        return [finding for finding in self._all if self._is_suppressed(finding)]

    def summary_json(self) -> dict[str, Any]:
        trace, lost = self.trace, self.unpersisted_bytes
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
            "sync_totals": every_sync_metric(self.files.totals),
            "leading_fences": self.leading_fences,
            "unpersisted_bytes": None if lost is None else sum(lost.values()),
        }

    @cached_property
    def _all(self) -> list[Finding]:
        wasted = waste(self._rows, Remedies(self.places.binaries), self.has_stores)
        found = [*self.losses, *sorted(wasted, key=lambda f: (-f.cost_ns, -f.count))]
        if not self.keeps_only_files and (missing := no_flush_seen(self.trace, self.tally)):
            advice = f"This run says nothing about persistence. {no_flush_advice(self.trace)}"
            title = catalog.KINDS["no-flush"].title
            found.insert(0, Finding("no-flush", title, f"In this run {missing}.", advice, "run"))
        least = _MINOR_SHARE * sum(row.cost_ns for row in self.sites)
        marked = [
            replace(f, is_minor=f.fix == "library" or (f.level != "error" and f.cost_ns < least))
            for f in found
        ]
        return sorted([*marked, *self.files.findings()], key=lambda finding: finding.is_minor)

    def _is_suppressed(self, finding: Finding) -> bool:
        return is_suppressed(self._suppressions, finding.kind, finding.owner)
