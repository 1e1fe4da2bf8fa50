"""What happens to each site, and why."""

from dataclasses import dataclass
from enum import Enum

from bento.binary.facts.graph import Node
from bento.binary.flow import SiteKind
from bento.rewriting.rules import ops
from bento.rewriting.rules.draft import Draft, kind_of

UNRELATED = "it is unrelated to any flush"


class Action(str, Enum):
    REWRITTEN = "rewritten"
    REMOVED = "removed"
    KEPT = "kept"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class SiteOutcome:
    """What happens to a site: in its own function, or in the copy that replaces `call`."""

    address: int
    action: Action
    reason: str
    call: int | None = None
    is_coalesced: bool = False
    callee: str | None = None  # for a call to a library function whose contract is trusted


def outcomes_of(draft: Draft, note: str | None) -> list[SiteOutcome]:
    calls = [node for node in draft.calls if node in draft.reasons]
    return [_outcome(draft, node, note) for node in draft.sites + calls]


def _outcome(draft: Draft, node: Node, note: str | None) -> SiteOutcome:
    assert node.instruction is not None
    kind, reasons = kind_of(node), draft.reasons.get(node, [])
    op, is_flush = draft.ops.get(node), kind is not None and kind.is_flush
    if node in draft.skipped:
        action, reasons = Action.SKIPPED, [draft.skipped[node]]
    elif node in draft.ops and op is None and node not in draft.moved:
        action, reasons = Action.REMOVED, reasons[-1:]
    elif node in draft.ops:
        action, reasons = Action.REWRITTEN, [*reasons, *filter(None, [note])]
    else:
        if is_flush:
            default = (
                "it is clwb already" if kind is SiteKind.CLWB else "no rule in the set changes it"
            )
        else:
            default = "it is needed, or not proved idle" if draft.may_edit(node) else UNRELATED
        action, reasons = Action.KEPT, reasons or [default]
    is_coalesced = is_flush and node in draft.ops and not isinstance(op, ops.Clwb)
    call = node.context.calls[0].address if node.context.call else None
    reason = "; ".join(reasons)
    return SiteOutcome(node.instruction.address, action, reason, call, is_coalesced, node.contract)
