"""What a rule can put into a program. Each op declares its effect; a back end encodes it."""

from dataclasses import dataclass
from typing import ClassVar

from bento.binary.facts.semantics import Effect
from bento.binary.flow import Instruction


@dataclass(frozen=True)
class Sfence:
    effect: ClassVar = Effect.SFENCE


@dataclass(frozen=True)
class Mfence:
    effect: ClassVar = Effect.MFENCE


@dataclass(frozen=True)
class LockedNoOp:
    """`lock or dword [rsp], 0`, which changes no byte. The flags must be dead."""

    effect: ClassVar = Effect.LOCKED


@dataclass(frozen=True)
class FullFence:
    """`sfence`, then a locked no-op."""

    effect: ClassVar = Effect.MFENCE


@dataclass(frozen=True)
class TimerFence:
    """A `FullFence`, then `lfence`, which holds a timer read back until that is done."""

    effect: ClassVar = Effect.MFENCE


@dataclass(frozen=True)
class Clwb:
    """Writes back an instruction's operand plus `offset`; by default, the edited one's."""

    effect: ClassVar = Effect.FLUSH
    of: Instruction | None = None
    offset: int = 0


@dataclass(frozen=True)
class Prefetch:
    """`prefetchw` of `offset` plus an instruction's memory operand, or else of `offset` plus
    `base + index * scale`. Registers go by number, and a negative one is absent."""

    effect: ClassVar = Effect.QUIET
    of: Instruction | None = None
    offset: int = 0
    base: int = -1
    index: int = -1
    scale: int = 1


@dataclass(frozen=True)
class ClwbUnlessCovered:
    """A `Clwb`, skipped unless the operand plus `probe` is in the first `step` bytes of a line."""

    effect: ClassVar = Effect.FLUSH
    of: Instruction
    offset: int
    probe: int
    step: int
    register: int  # one of the operand's, which holds the probed address for a moment


@dataclass(frozen=True)
class HoldNothing:
    effect: ClassVar = Effect.QUIET


@dataclass(frozen=True)
class HoldLine:
    """Writes back the line that r11 holds, unless it is the operand's; then holds the operand's."""

    effect: ClassVar = Effect.FLUSH


@dataclass(frozen=True)
class ReleaseLine:
    """Writes back the line that r11 holds, if any."""

    effect: ClassVar = Effect.FLUSH


@dataclass(frozen=True)
class StreamingCopy:
    """Stands for a call to memcpy, memmove or memset. It leaves the lines that it streamed in
    r10 to r11, with r11 zero if the call was made after all."""

    effect: ClassVar = Effect.WEAK_STORE
    routine: str
    checks_size: bool  # the fortified forms have the destination's size in rcx


@dataclass(frozen=True)
class ClwbUnlessStreamed:
    effect: ClassVar = Effect.FLUSH
    scratch: int | None  # for the address, unless the operand is a plain register


@dataclass(frozen=True)
class PersistUnstreamed:
    """Stands for a call to pmem_persist or pmem_flush, after a `StreamingCopy`."""

    effect: ClassVar = Effect.UNKNOWN


@dataclass(frozen=True)
class CachedStore:
    """Stands for a non-temporal store, and makes an ordinary one. The fences stay as they are."""

    effect: ClassVar = Effect.WEAK_STORE


@dataclass(frozen=True)
class SkipToLastRound:
    """Advances an idle loop's counter to the last value below its limit."""

    effect: ClassVar = Effect.QUIET
    counter: int
    comparison: Instruction
    stride: int
    is_signed: bool


@dataclass(frozen=True)
class FlushedCopy:
    """Stands for a call that writes rdx bytes, or a string, and returns their address. It makes
    the call, and then writes those bytes back."""

    effect: ClassVar = Effect.UNKNOWN
    is_string: bool


@dataclass(frozen=True)
class FlushedString:
    """Stands for a string store: it runs, and what it wrote is written back. r11 and the flags
    must be dead."""

    effect: ClassVar = Effect.UNKNOWN


@dataclass(frozen=True)
class FlushRange:
    """Stands for a call, and writes back rsi bytes at rdi instead."""

    effect: ClassVar = Effect.FLUSH


@dataclass(frozen=True)
class CallThrough:
    """Stands for a call, and calls the function in this slot instead."""

    effect: ClassVar = Effect.UNKNOWN
    slot: int


Op = (
    FlushedCopy
    | FlushedString
    | FlushRange
    | CallThrough
    | Sfence
    | Mfence
    | LockedNoOp
    | FullFence
    | TimerFence
    | Clwb
    | Prefetch
    | ClwbUnlessCovered
    | HoldNothing
    | HoldLine
    | ReleaseLine
    | StreamingCopy
    | ClwbUnlessStreamed
    | PersistUnstreamed
    | CachedStore
    | SkipToLastRound
)
