"""Which findings `bento patch` removes, according to the rewriter's own plan for each file."""

from bento.binary.flow import Program
from bento.judging.findings.binaries import Binary
from bento.judging.findings.sites import SiteRow
from bento.rewriting.plan.outcomes import Action
from bento.rewriting.plan.request import Request
from bento.rewriting.rewriter.results import Copy, SiteReport, site_reports
from bento.support.errors import BentoError
from bento.support.memory import collector_paused

_LONGEST_CALL = 7


class Remedies:
    def __init__(self, binaries: dict[str, Binary]) -> None:
        self._binaries = binaries
        self._plans: dict[str, dict[int, SiteReport]] = {}

    def fix(self, kind: str, row: SiteRow, count: int) -> str:
        """One of catalog.FIXES, for a finding about `count` executions of `row`."""
        binary = self._binaries.get(row.place.module)
        is_patchable = kind in ("redundant-flush", "redundant-fence", "evicting-flush")
        if not is_patchable or (binary and binary.record):
            return "source"
        own = self._outcome(row)
        if own is None:
            return "unknown"
        if own.action == Action.REMOVED:
            return "patch"
        if kind == "evicting-flush":
            return "patch" if own.action == Action.REWRITTEN else "source"
        # Of two flushes or fences in a row, the trace blames the later; a patch may drop either.
        earlier = self._outcome(row.repeats) if row.repeats else None
        if not (earlier and (earlier.action == Action.REMOVED or earlier.coalesced)):
            return "source"
        return "patch" if row.back_to_back >= count else "partly"

    def _outcome(self, row: SiteRow) -> SiteReport | Copy | None:
        site = self._plan(row.place.module).get(row.place.address)
        if site and row.caller and row.caller.module == row.place.module:
            calls = [c for c in site.copies if 0 <= row.caller.address - c.call < _LONGEST_CALL]
            return max(calls, key=lambda copy: copy.call) if calls else site
        return site

    def _plan(self, module: str) -> dict[int, SiteReport]:
        if module not in self._plans:
            binary = self._binaries.get(module)
            try:
                sites = _planned_sites(binary) if binary else []
            except BentoError:
                sites = []
            self._plans[module] = {site.address: site for site in sites}
        return self._plans[module]


def _planned_sites(binary: Binary) -> list[SiteReport]:
    # A patched file picks its code by the CPU that it runs on.
    request = Request.parse("safe", (), (), (), "host", False)
    with collector_paused():
        program = Program(binary.image)
        if reason := request.refusal(program):
            return site_reports(program, reason)
        return site_reports(program, request.planner(program))
