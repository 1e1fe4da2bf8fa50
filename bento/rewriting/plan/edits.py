from dataclasses import dataclass, field
from typing import NamedTuple

from bento.binary.flow import Function, Instruction
from bento.rewriting.rules.ops import Op

Ops = tuple[Op, ...]


@dataclass
class Edit:
    """All that changes at one instruction, in the order in which it runs."""

    instruction: Instruction
    # Only for control that comes from an instruction which cannot move, or from outside.
    arrival: Ops = ()
    before: Ops = ()
    body: Ops | None = None  # None keeps the instruction
    after: Ops = ()  # on the way to the next instruction, into an inlined helper or out of one
    taken: Ops = ()  # on the way to a jump's target
    inline: "Inline | None" = None


@dataclass
class Inline:
    """An edited copy of a helper, in place of the call or jump to it."""

    function: Function
    addresses: list[int]
    returns_outside: bool
    edits: dict[int, Edit]


@dataclass(eq=False)
class FunctionPlan:
    """A function's edits. They lean on each other, so they apply together or not at all."""

    function: Function
    edits: dict[int, Edit] = field(default_factory=dict)

    def nearest_edit(self, address: int) -> int:
        return min(self.edits, key=lambda edited: abs(edited - address))


class Unfit(NamedTuple):
    """A back end cannot make the edit at `address`."""

    plan: FunctionPlan
    address: int
    reason: str
