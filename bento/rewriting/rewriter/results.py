"""What `scan` and `patch` return."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bento.binary.elf import Record, demangle
from bento.binary.flow import Program, Undecoded
from bento.rewriting.plan.outcomes import Action, SiteOutcome
from bento.rewriting.plan.planner import Planner
from bento.rewriting.plan.request import Request
from bento.rewriting.rewriter.listing import Change
from bento.support.assumptions import (
    names_of,
)

SCHEMA = 1
ALREADY_PATCHED = "bento has patched this file already"


@dataclass(frozen=True)
class Copy:
    """A site in the copy of its helper that replaces the call at `call`."""

    call: int
    caller: str
    action: str
    reason: str
    coalesced: bool


@dataclass
class SiteReport:
    address: int
    kind: str
    function: str
    action: str
    reason: str
    coalesced: bool = False
    copies: list[Copy] = field(default_factory=list)
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class LibraryCall:
    """A call to libpmem or to a copying function, under an assumption that trusts its contract."""

    address: int
    callee: str
    function: str
    action: str
    reason: str


@dataclass(frozen=True)
class PrefetchedStore:
    """A store, or a call that copies, whose lines the new code of `function` prefetches."""

    address: int
    function: str


@dataclass
class SiteList:
    sites: list[SiteReport] = field(default_factory=list, kw_only=True)
    calls: list[LibraryCall] = field(default_factory=list, kw_only=True)
    prefetches: list[PrefetchedStore] = field(default_factory=list, kw_only=True)
    undecoded: list[Undecoded] = field(default_factory=list, kw_only=True)
    profile: dict[str, Any] | None = field(default=None, kw_only=True)
    record: Record | None = field(default=None, kw_only=True)  # the input's own, if it has one

    @property
    def counts(self) -> dict[str, int]:
        return {a.value: sum(site.action == a for site in self.sites) for a in Action}

    @property
    def only_prefetches(self) -> bool:
        """Whether the plan changes no flush or fence, so that any gain is on Intel."""
        copies = [copy for site in self.sites for copy in site.copies]
        actions = {each.action for group in (self.sites, self.calls, copies) for each in group}
        return bool(self.prefetches) and actions.isdisjoint((Action.REWRITTEN, Action.REMOVED))

    def _sites_json(self) -> dict[str, Any]:
        return {
            "already_patched": self.record is not None,
            "counts": self.counts,
            "sites": [asdict(site) for site in self.sites],
            "calls": [asdict(call) for call in self.calls],
            "prefetches": [asdict(store) for store in self.prefetches],
            "only_prefetches": self.only_prefetches,
            "profile": self.profile,
            "undecoded": [span._asdict() for span in self.undecoded],
        }


@dataclass
class PatchResult(SiteList):
    binary: Path
    output: Path | None  # None after a dry run
    request: Request
    backend: str
    is_changed: bool = False
    requires: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    dumps: list[Change] = field(default_factory=list)
    trusted: list[str] = field(default_factory=list)
    is_proved: bool = False
    redirects: list[dict[str, Any]] = field(default_factory=list)
    libraries: list["PatchResult"] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "binary": str(self.binary),
            "output": self.output and str(self.output),
            "rules": self.request.rule_set.name,
            "backend": self.backend,
            "cpu": self.request.settings.cpu.name,
            "assume": sorted(names_of(self.request.settings.assumptions)),
            "changed": self.is_changed,
            "requires": self.requires,
            "proved": self.is_proved,
            "trusted": self.trusted,
            **self._sites_json(),
            "redirects": self.redirects,
            "libraries": [library.to_json() for library in self.libraries],
            "warnings": self.warnings,
            "changes": [change._asdict() for change in self.changes],
            "dumps": [dump._asdict() for dump in self.dumps],
        }


def site_reports(program: Program, planner: Planner | str) -> list[SiteReport]:
    """With a reason in place of a planner, no site is touched."""
    if isinstance(planner, str):
        action = Action.KEPT if planner == ALREADY_PATCHED else Action.SKIPPED
        outcomes = [SiteOutcome(site.address, action, planner) for site in program.sites]
    else:
        outcomes = planner.outcomes
    own = {outcome.address: outcome for outcome in outcomes if outcome.call is None}
    reports = {}
    for site in program.sites:
        outcome = own[site.address]
        verdict = (outcome.action.value, outcome.reason, outcome.is_coalesced)
        reports[site.address] = SiteReport(site.address, site.kind.value, site.function, *verdict)
    for outcome in outcomes:
        if (
            outcome.call
            and outcome.address in reports
            and (caller := program.function_at(outcome.call))
        ):
            verdict = (outcome.action.value, outcome.reason, outcome.is_coalesced)
            reports[outcome.address].copies.append(
                Copy(outcome.call, demangle(caller.name), *verdict)
            )
    return list(reports.values())


def call_reports(program: Program, planner: Planner) -> list[LibraryCall]:
    return [
        LibraryCall(o.address, o.callee, demangle(caller.name), o.action.value, o.reason)
        for o in planner.outcomes
        if o.callee and (caller := program.function_at(o.address))
    ]


def prefetch_reports(planner: Planner) -> list[PrefetchedStore]:
    return [PrefetchedStore(at, demangle(function.name)) for at, function in planner.prefetches]
