"""From the runs and the proof to a verdict."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bento.judging.proof import Proof
from bento.judging.verification.comparison import Comparison, compare
from bento.judging.verification.invariants import broken_invariants
from bento.judging.verification.results import Mask
from bento.judging.verification.runs import RecordedRun
from bento.judging.verification.violations import Violation
from bento.support.assumptions import (
    UNORDERED_COPIES,
    recorded_assumptions,
)
from bento.support.names import short_name
from bento.support.text import counted

SCHEMA = 1
# Runs may agree by chance, and all the more when threads take turns.
_CONTROLS = 4
# These only warn. A range that was not decoded is nearly always data among the code.
_MINOR_GAPS = ("undecoded", "paths", "pm", "async", "refused")


@dataclass
class VerifyResult:
    before: dict[str, int]
    after: dict[str, int]
    assume: list[str]
    violations: list[Violation] = field(default_factory=list)
    cause: str | None = None
    """Why the runs prove nothing, if that is so."""
    points: int = 0
    warnings: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    """What the verdict rests on, out of status, output, pools, guarantees and proof."""
    pinned: list[str] = field(default_factory=list)
    masked: dict[str, int] = field(default_factory=lambda: Mask().to_json())
    sites: dict[str, int] | None = None
    """How many were rewritten, and how many of those ran. None if bento did not patch the file."""

    @property
    def verdict(self) -> str:
        return "violation" if self.violations else "inconclusive" if self.cause else "verified"

    @property
    def passed(self) -> bool:
        return self.verdict == "verified"

    def to_json(self) -> dict[str, Any]:
        violations = [violation.to_json() for violation in self.violations]
        return {"schema": SCHEMA, "verdict": self.verdict, **vars(self), "violations": violations}


def unproved(proofs: list[Proof]) -> list[Violation]:
    """No run shows a load that passes a store, or a path that it did not take."""
    faults = [fault for proof in proofs for fault in proof.faults]
    faults += (f"{short_name(f.name)}: {f.message}" for proof in proofs for f in proof.unproved)
    return [Violation("unproved", fault) for fault in faults]


@dataclass
class Judge:
    old: RecordedRun
    new: RecordedRun
    result: VerifyResult
    run_again: Callable[[], RecordedRun]
    proofs: list[Proof]

    def decide(self, ignore_output: bool) -> None:
        """The patch is to blame only for what further runs of the original do not show too."""
        result, old = self.result, self.old
        self._assumed = recorded_assumptions(result.assume)
        ignored = {*old.outputs, *self.new.outputs} if ignore_output else set()
        mask, controls = Mask(streams=set(ignored)), [old]
        found = compare(old, self.new, self._assumed, mask)
        has_threads = len(old.trace.threads) > 1
        noise: Comparison | None = None
        for _ in range(_CONTROLS):
            if not (found.results if noise else found.violations):
                break
            controls.append(self.run_again())
            control = compare(old, controls[-1], self._assumed, mask)
            controls[-1].replays.clear()
            if status := [v for v in control.results if v.kind == "different-status"]:
                result.cause = f"the original's run is not repeatable: {status[0].message}"
                return
            if control.diverges or control.weakenings:
                noise = noise or control
            mask |= control.seen
            found = compare(old, self.new, self._assumed, mask)
            if len(controls) > 2 and not (has_threads or mask.stores):
                break

        result.evidence = ["status", *["output"] * ("output" not in mask.streams)]
        # A streamed copy stores the same bytes in other pieces. Faster code changes a schedule.
        may_differ = UNORDERED_COPIES in self._assumed or has_threads
        is_proved = all(proof.passed for proof in self.proofs)
        if noise or (may_differ and found.violations and is_proved):
            self._rest_on_proof(found, noise, controls)
            mask.words = mask.words if "pools" in result.evidence else set()
        else:
            self._rest_on_runs(found)
            result.evidence += ["proof"] * is_proved
        result.violations += unproved(self.proofs)
        mask.streams -= ignored
        result.masked = mask.to_json()
        if not (result.violations or result.cause):
            result.cause = self._blind_spot(found)

    def _rest_on_runs(self, found: Comparison) -> None:
        result = self.result
        result.evidence += ["pools", "guarantees"]
        result.violations, result.points = list(found.violations), found.points
        if found.unwatched:
            result.warnings.append(
                f"the fence came too late to follow for {counted(found.unwatched, 'store')}: "
                "stores to other memory in those windows were not all compared"
            )

    def _rest_on_proof(
        self,
        found: Comparison,
        noise: Comparison | None,
        controls: list[RecordedRun],
    ) -> None:
        result, proofs = self.result, self.proofs
        result.violations = list(found.results)
        if noise is None and len(self.old.trace.threads) < 2:
            result.evidence.append("pools")
            result.violations += (v for v in found.contents if v.kind == "different-pool")
        if not all(proof.passed for proof in proofs):
            result.violations += broken_invariants(controls, self.new, self._assumed)
        if not (cause := next((proof.cause for proof in proofs if proof.cause), None)):
            result.evidence.append("proof")
        elif noise and not result.violations and not unproved(proofs):
            result.cause = (
                f"the original's run is not repeatable: {noise.violations[0].message}; "
                f"and no proof can stand in: {cause}"
            )

    def _blind_spot(self, found: Comparison) -> str | None:
        if not found.stores:
            return "the original flushed, but stored nothing to PM"
        for trace in (self.old.trace, self.new.trace):
            serious = (gap.message for gap in trace.gaps if gap.kind not in _MINOR_GAPS)
            if unseen := next(serious, trace.damage):
                return f"part of the run was not observed: {unseen}"
        return None
