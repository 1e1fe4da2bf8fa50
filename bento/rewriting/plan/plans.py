"""What the planner hands to a back end."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from bento.binary.flow import Function, Instruction
from bento.rewriting.rules.draft import Draft


class Version(Enum):
    """The copies that a function may have, in the order in which a gate tests for them."""

    PERSISTENT_CACHES = auto()
    AMD = auto()
    DEFAULT = auto()
    WITHOUT_CLWB = auto()  # has no test: it runs where the original would


class Detour(NamedTuple):
    """A way to new code: a jump that is written over the original's `displaced` instructions.

    With none, nothing changes at `address`. The `jumps` that led there lead to the new code, and so
    does the exception table, for a landing pad.
    """

    address: int
    displaced: tuple[Instruction, ...]
    jumps: tuple[int, ...] = ()

    @property
    def places(self) -> tuple[int, ...]:
        """Where a jump is written."""
        return (self.address,) if self.displaced else self.jumps


class EntryRoute(NamedTuple):
    """Detours that lead to the same copies. Bytes stand for the whole function, and None for the
    original, where a version has nothing to change."""

    detours: list[Detour]
    copies: dict[Version, Draft | bytes | None]


@dataclass(eq=False)
class FunctionPlan:
    """A function's edits. They lean on each other, so they apply together or not at all."""

    function: Function
    routes: list[EntryRoute] = field(default_factory=list)
    is_deep_flush: bool = False  # whether the file runs its safe code while this function does

    @property
    def detours(self) -> list[Detour]:
        return [detour for route in self.routes for detour in route.detours]
