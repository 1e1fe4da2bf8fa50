"""What `scan` and `patch` return."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bento.binary.elf import Record, demangle
from bento.binary.flow import Program, Undecoded
from bento.rewriting.audit.listing import original_line
from bento.rewriting.plan.planner import Action, Outcome, Planner
from bento.rewriting.plan.request import Request
from bento.rewriting.rewriter.driver import Written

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


class Change(NamedTuple):
    """One function's changed instructions, as (address, text) listings."""

    function: str
    before: list[tuple[int, str]]
    after: list[tuple[int, str]]


@dataclass
class SiteList:
    sites: list[SiteReport] = field(default_factory=list, kw_only=True)
    undecoded: list[Undecoded] = field(default_factory=list, kw_only=True)
    record: Record | None = field(default=None, kw_only=True)  # the input's own, if it has one

    @property
    def counts(self) -> dict[str, int]:
        return {a.value: sum(site.action == a for site in self.sites) for a in Action}

    def _sites_json(self) -> dict[str, Any]:
        return {
            "already_patched": self.record is not None,
            "counts": self.counts,
            "sites": [asdict(site) for site in self.sites],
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
    redirects: list[dict[str, Any]] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "binary": str(self.binary),
            "output": self.output and str(self.output),
            "rules": self.request.rule_set.name,
            "backend": self.backend,
            "cpu": self.request.settings.cpu.name,
            "assume": sorted(self.request.settings.assumptions),
            "changed": self.is_changed,
            "requires": self.requires,
            **self._sites_json(),
            "redirects": self.redirects,
            "warnings": self.warnings,
            "changes": [change._asdict() for change in self.changes],
        }


def site_reports(program: Program, planner: Planner | str) -> list[SiteReport]:
    """With a reason in place of a planner, no site is touched."""
    if isinstance(planner, str):
        action = Action.KEPT if planner == ALREADY_PATCHED else Action.SKIPPED
        outcomes = [Outcome(site.address, action, planner) for site in program.sites]
    else:
        outcomes = planner.outcomes
    own = {outcome.address: outcome for outcome in outcomes if outcome.call is None}
    reports = {}
    for site in program.sites:
        outcome = own[site.address]
        verdict = (outcome.action.value, outcome.reason, outcome.is_coalesced)
        reports[site.address] = SiteReport(site.address, site.kind.value, site.function, *verdict)
    for outcome in outcomes:
        if outcome.call is not None and (caller := program.function_at(outcome.call)):
            verdict = (outcome.action.value, outcome.reason, outcome.is_coalesced)
            reports[outcome.address].copies.append(
                Copy(outcome.call, demangle(caller.name), *verdict)
            )
    return list(reports.values())


def changes_of(written: Written) -> list[Change]:
    changes = []
    for plan, placed in written.placed.items():
        instructions = plan.function.instructions
        touched = {p.call or p.origin for p in placed if p.line.mnemonic != "jmp"} | set(plan.edits)
        before = [
            (a, original_line(instructions[a]).text) for a in sorted(touched & {*instructions})
        ]
        after = [(p.line.address, p.line.text) for p in placed]
        changes.append(Change(demangle(plan.function.name), before, after))
    return changes
