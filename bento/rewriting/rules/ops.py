"""What an edit can put into a program. Back ends encode these, and the audit checks them."""

from dataclasses import dataclass

RED_ZONE = 128
# The byte below rsp that a locked no-op flips: outside the red zone, so it holds nothing.
DEAD_BYTE = RED_ZONE + 8


@dataclass(frozen=True)
class Sfence:
    pass


@dataclass(frozen=True)
class Mfence:
    pass


@dataclass(frozen=True)
class FullFence:
    """`sfence`, then a locked no-op that changes no flag."""


@dataclass(frozen=True)
class Clwb:
    """`clwb` of the edited instruction's own operand."""


@dataclass(frozen=True)
class HoldNothing:
    """Marks the held line as absent. Like the next two, it names stack slots by offset from rsp."""

    held: int


@dataclass(frozen=True)
class ReleaseLine:
    """Writes back the held line, if there is one."""

    held: int
    spill: int


@dataclass(frozen=True)
class CoalescedFlush:
    held: int
    spills: tuple[int, int]
    compares: bool  # first write back the held line, unless it is the operand's
    holds: bool  # hold the operand's line instead of writing it back now


@dataclass(frozen=True)
class ReturnAddress:
    """Fills in the slot that an inlined call skipped. It uses r11, which is dead at a call."""

    slot: int
    address: int


@dataclass(frozen=True)
class Raw:
    """Machine code. With a `target`, the 32 bits at `field` are aimed at it from the code's end."""

    data: bytes
    target: int | None = None
    field: int = -4
    in_blob: bool = False  # whether `target` is an offset in the carried blob


Op = (
    Sfence
    | Mfence
    | FullFence
    | Clwb
    | HoldNothing
    | ReleaseLine
    | CoalescedFlush
    | ReturnAddress
    | Raw
)
