"""The result of `minimize`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bento.editing.minimize.search import Action
from bento.editing.minimize.sites import CAVEAT
from bento.judging.crash import Coverage, CrashTestResult, Failure
from bento.judging.findings.places import Place
from bento.judging.races.result import Race


@dataclass(frozen=True)
class MinimizedSite:
    kind: str
    place: Place
    caller: Place | None  # the call at which bento inlined the site's helper
    executed: int
    action: Action
    reason: str
    evidence: list[Coverage]  # the crash states that the edit adds, in each workload
    needed_by: Failure | None  # the state that forbids the next weaker form
    workload: int | None  # the one that `needed_by` comes from
    race: Race | None = None  # that the next weaker form would add

    @property
    def address(self) -> int:
        return self.place.address

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "place"}
        return {
            **self.place.to_json(),
            **fields,
            "caller": self.caller and self.caller.to_json(),
            "evidence": [asdict(coverage) for coverage in self.evidence],
            "needed_by": self.needed_by and self.needed_by.to_json(),
            "race": self.race and self.race.to_json(),
        }


@dataclass
class MinimizeResult:
    binary: Path
    rules: str
    assume: list[str]
    output: Path | None = None  # None if a crash test failed, so that nothing was written
    # Which binary failed: the "original", the "patched" one before any edit, or the "minimized".
    failed: str | None = None
    failure: Failure | None = None
    sites: list[MinimizedSite] = field(default_factory=list)
    tests: list[CrashTestResult] = field(default_factory=list)  # of the last binary tested
    # Of the binary's own sites, in all workloads: after the rules, and in the output's own runs.
    executed_flushes_before: int = 0
    executed_flushes_after: int = 0
    executed_fences_before: int = 0
    executed_fences_after: int = 0
    executed_syncs_before: int = 0
    executed_syncs_after: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.failed is None

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "passed": self.passed,
            "caveat": CAVEAT,
            **vars(self),
            "binary": str(self.binary),
            "output": self.output and str(self.output),
            "failure": self.failure and self.failure.to_json(),
            "sites": [site.to_json() for site in self.sites],
            "tests": [test.to_json() for test in self.tests],
        }
