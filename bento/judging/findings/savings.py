"""About how much time a plan would have saved in a traced run."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from bento.binary.elf import Image, Symbols
from bento.binary.flow.instructions import Flow, decode_one
from bento.judging.findings.catalog import INSTRUCTION_NS
from bento.judging.findings.tally import SLOTS_PER_SITE, Tally
from bento.rewriting.plan.outcomes import Action
from bento.rewriting.rewriter.results import Copy, LibraryCall, SiteList, SiteReport
from bento.rewriting.rules.cheap_fences import HOISTED, LOCKED_NO_OP
from bento.rewriting.rules.fences_for_flushes import ONLY_FOR_FLUSHES
from bento.running.events import FLUSHES, Kind, Site, Trace
from bento.support.errors import BentoError

_LONGEST_CALL = 7
# Of a flush's cost, the part that streaming its line saves.
_STREAMED_SHARE = 0.6
# Of what an sfence saves on an mfence, the part that a locked no-op beside it takes back.
_BARRIER_SHARE = 0.6
_CHANGED = (Action.REWRITTEN, Action.REMOVED)


@dataclass
class Savings:
    rewritten: int  # sites and library calls
    ran: dict[int, int]  # how often each of those ran, by address
    saved_ns: dict[str, int]  # by rule
    # What each assumption that was not given would save on top.
    assumptions_ns: dict[str, int] = field(default_factory=dict)

    @property
    def total_ns(self) -> int:
        return sum(self.saved_ns.values())

    @property
    def best_assumption(self) -> str | None:
        gaining = (name for name, gain in self.assumptions_ns.items() if gain > 0)
        return max(gaining, key=self.assumptions_ns.__getitem__, default=None)

    def to_json(self) -> dict[str, Any]:
        ran = [
            {"address": address, "executed": count} for address, count in sorted(self.ran.items())
        ]
        return {**vars(self), "ran": ran, "best_assumption": self.best_assumption}


class Profile:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._executed = trace, Tally(trace).executed

    def module_of(self, image: Image) -> int | None:
        digest = hashlib.sha256(image.data).hexdigest()
        return next(
            (n for n, module in enumerate(self._trace.modules) if module.sha256 == digest), None
        )

    def require(self, image: Image) -> None:
        names = {module.path.rpartition("/")[2] for module in self._trace.modules}
        if self.module_of(image) is None and image.path.name in names:
            raise BentoError(
                f"{self._trace.path} is a trace of another build of {image.path}: trace it again"
            )

    def savings(self, image: Image, plan: SiteList, has_persistent_caches: bool) -> Savings:
        module, ran, saved = self.module_of(image), Counter[int](), Counter[str]()
        sites = {site.address: site for site in plan.sites}
        calls = {call.address + n: call for call in plan.calls for n in range(_LONGEST_CALL)}
        calls = self._tail_calls(image, module, plan.calls) | calls
        for slot in self._executed.nonzero()[0].tolist():
            site, kind = self._trace.sites[slot // SLOTS_PER_SITE], Kind(slot % SLOTS_PER_SITE)
            address, outcome = _outcome(site, module, sites, calls)
            if outcome is not None and outcome.action in _CHANGED:
                rule, gain = _gain(kind, outcome, has_persistent_caches)
                ran[address] += int(self._executed[slot])
                saved[rule] += int(gain * self._executed[slot])
        changed = [s for s in plan.sites if {s.action, *(c.action for c in s.copies)} & {*_CHANGED}]
        rewritten = len(changed) + sum(call.action in _CHANGED for call in plan.calls)
        return Savings(rewritten, dict(ran), dict((+saved).most_common()))

    def _tail_calls(
        self, image: Image, module: int | None, calls: list[LibraryCall]
    ) -> dict[int, LibraryCall]:
        """A function that ends in a jump to the library is on no path. Its caller is."""
        symbols, found = Symbols(image), {}
        jumps = (
            call
            for call in calls
            if decode_one(image.read(call.address, 15), call.address).flow is not Flow.CALL
        )
        by_function = {
            own.address: call for call in jumps if (own := symbols.containing(call.address))
        }
        for end in {
            at for site in self._trace.sites for each, at in site.callers if each == module
        }:
            if (target := decode_one(image.read(end - 5, 5), end - 5).target) in by_function:
                found[end - 1] = by_function[target]
        return found


def _outcome(
    site: Site, module: int | None, sites: dict[int, SiteReport], calls: dict[int, LibraryCall]
) -> tuple[int, SiteReport | Copy | LibraryCall | None]:
    returns = [address for each, address in site.callers if each == module]
    if site.module != module:
        call = calls.get(returns[0] - 1) if returns else None
        return call.address if call else 0, call
    own = sites.get(site.address)
    copies = (
        [c for c in own.copies if any(0 < end - c.call <= _LONGEST_CALL for end in returns)]
        if own
        else []
    )
    return site.address, copies[0] if copies else own


def _gain(
    kind: Kind, outcome: SiteReport | Copy | LibraryCall, has_persistent_caches: bool
) -> tuple[str, float]:
    cost, is_flush = INSTRUCTION_NS[kind.name.lower()], kind in FLUSHES
    if "streamed" in outcome.reason:
        return "unordered-copies", _STREAMED_SHARE * cost * is_flush
    if outcome.action == Action.REMOVED or (isinstance(outcome, LibraryCall) and is_flush):
        rule = "coalesce" if is_flush else "merge-fences"
        return "persistent-caches" if has_persistent_caches else rule, cost
    if is_flush:
        return "clwb", cost - INSTRUCTION_NS["clwb"]
    gain = cost - INSTRUCTION_NS["sfence"]
    if ONLY_FOR_FLUSHES in outcome.reason:
        return "fences-for-flushes", gain
    keeps_a_barrier = LOCKED_NO_OP in outcome.reason or HOISTED in outcome.reason
    return "cheap-fences", gain * (1 - _BARRIER_SHARE * keeps_a_barrier)
