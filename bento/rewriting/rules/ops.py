"""What a rule can put into a program; a back end encodes it.

Each op declares its effect, the registers that it reads, and what it clobbers.
`Draft.has_room_for` holds that against what is free at a place. Registers go by number.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from bento.binary.facts.semantics import (
    R8,
    R9,
    R10,
    R11,
    RAX,
    RCX,
    RDI,
    RDX,
    RSI,
    Effect,
    address_registers,
)
from bento.binary.flow import Instruction


@dataclass(frozen=True)
class Op:
    effect: ClassVar[Effect]
    clobbers_flags: ClassVar[bool] = False
    # Those of the library call that it makes or stands for, which that call changes anyway.
    clobbers_as_call: ClassVar[tuple[int, ...]] = ()

    @property
    def reads(self) -> tuple[int, ...]:
        """Beside those of the instruction that it stands for."""
        return ()

    @property
    def clobbers(self) -> tuple[int, ...]:
        """The registers that must be free where it stands."""
        return ()


@dataclass(frozen=True)
class Sfence(Op):
    effect: ClassVar = Effect.SFENCE


@dataclass(frozen=True)
class Mfence(Op):
    effect: ClassVar = Effect.MFENCE


@dataclass(frozen=True)
class LockedNoOp(Op):
    """`lock or dword [rsp], 0`, which changes no byte."""

    effect: ClassVar = Effect.LOCKED
    clobbers_flags: ClassVar = True


@dataclass(frozen=True)
class FullFence(Op):
    """`sfence`, then a locked no-op."""

    effect: ClassVar = Effect.MFENCE
    clobbers_flags: ClassVar = True


@dataclass(frozen=True)
class TimerFence(Op):
    """A `FullFence`, then `lfence`, which holds a timer read back until that is done."""

    effect: ClassVar = Effect.MFENCE
    clobbers_flags: ClassVar = True


@dataclass(frozen=True, kw_only=True)
class WriteBack(Op):
    """An op that can also flush with `clflush`, for a CPU that has no `clwb`."""

    evicts: bool = False


def without_clwb(op: Op) -> Op:
    return replace(op, evicts=True) if isinstance(op, WriteBack) else op


@dataclass(frozen=True)
class Clwb(WriteBack):
    """Writes back an instruction's operand plus `offset`; by default, the edited one's."""

    effect: ClassVar = Effect.FLUSH
    of: Instruction | None = None
    offset: int = 0

    @property
    def reads(self) -> tuple[int, ...]:
        return address_registers(self.of.data) if self.of else ()


@dataclass(frozen=True)
class Prefetch(Op):
    """`prefetchw` of `offset` plus an instruction's memory operand, or else of `offset` plus
    `base + index * scale`, where a negative register is absent."""

    effect: ClassVar = Effect.QUIET
    of: Instruction | None = None
    offset: int = 0
    base: int = -1
    index: int = -1
    scale: int = 1

    @property
    def reads(self) -> tuple[int, ...]:
        own = tuple(number for number in (self.base, self.index) if number >= 0)
        return address_registers(self.of.data) if self.of else own


@dataclass(frozen=True)
class PrefetchRange(Op):
    """Prefetches the `size` bytes at `base + offset`, unless they are more than `limit`."""

    effect: ClassVar = Effect.QUIET
    clobbers_flags: ClassVar = True
    base: int
    size: int
    limit: int
    offset: int = 0

    @property
    def reads(self) -> tuple[int, ...]:
        return self.base, self.size


@dataclass(frozen=True)
class ClwbUnlessCovered(Op):
    """A `Clwb`, skipped unless the operand plus `probe` is in the first `step` bytes of a line."""

    effect: ClassVar = Effect.FLUSH
    clobbers_flags: ClassVar = True
    of: Instruction
    offset: int
    probe: int
    step: int
    register: int  # one of the operand's: it holds the probed address, and is then restored

    @property
    def reads(self) -> tuple[int, ...]:
        return address_registers(self.of.data)


@dataclass(frozen=True)
class Overwrite(Op):
    """Puts a 32-bit constant into a register. Zero says that it holds no line."""

    effect: ClassVar = Effect.QUIET
    register: int
    value: int = 0

    @property
    def clobbers(self) -> tuple[int, ...]:
        return (self.register,)


@dataclass(frozen=True)
class _HeldLineOp(Op):
    effect: ClassVar = Effect.FLUSH
    clobbers_flags: ClassVar = True
    register: int

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.register,)

    @property
    def clobbers(self) -> tuple[int, ...]:
        return (self.register,)


@dataclass(frozen=True)
class HoldLine(_HeldLineOp):
    """Writes back the held line, unless it is the operand's; then holds the operand's."""


@dataclass(frozen=True)
class ReleaseLine(_HeldLineOp):
    """Writes back the held line, if any."""


@dataclass(frozen=True)
class StreamingCopy(Op):
    """Stands for a call to memcpy, memmove or memset. It leaves the lines that it streamed in
    r10 to r11, with r11 zero if the call was made after all."""

    effect: ClassVar = Effect.WEAK_STORE
    clobbers_as_call: ClassVar = (RAX, RCX, RDX, RSI, R8, R9, R10, R11)
    routine: str
    checks_size: bool  # the fortified forms have the destination's size in rcx


@dataclass(frozen=True)
class ClwbUnlessStreamed(Op):
    effect: ClassVar = Effect.FLUSH
    clobbers_flags: ClassVar = True
    # For the address, unless the operand is a plain register. The copy's call has changed it.
    scratch: int | None

    @property
    def reads(self) -> tuple[int, ...]:
        return R10, R11

    @property
    def clobbers_as_call(self) -> tuple[int, ...]:  # type: ignore[override]
        return () if self.scratch is None else (self.scratch,)


@dataclass(frozen=True)
class PersistUnstreamed(Op):
    """Stands for a call to pmem_persist or pmem_flush, after a `StreamingCopy`."""

    effect: ClassVar = Effect.UNKNOWN
    clobbers_as_call: ClassVar = (RSI, RDI)

    @property
    def reads(self) -> tuple[int, ...]:
        return R10, R11


@dataclass(frozen=True)
class CachedStore(Op):
    """Stands for a non-temporal store, and makes an ordinary one. The fences stay as they are."""

    effect: ClassVar = Effect.WEAK_STORE


@dataclass(frozen=True)
class SkipToLastRound(Op):
    """Advances an idle loop's counter to the last value below its limit."""

    effect: ClassVar = Effect.QUIET
    clobbers_flags: ClassVar = True
    counter: int
    comparison: Instruction
    stride: int
    is_signed: bool


@dataclass(frozen=True)
class FlushedCopy(WriteBack):
    """Stands for a call that writes rdx bytes, or a string, and returns their address. It makes
    the call, and then writes those bytes back."""

    effect: ClassVar = Effect.UNKNOWN
    clobbers_as_call: ClassVar = (RDX, RDI)
    is_string: bool


@dataclass(frozen=True, kw_only=True)
class ScratchWriteBack(WriteBack):
    """It needs a register: a free one, or one that it saves below the red zone meanwhile."""

    clobbers_flags: ClassVar = True
    register: int = R11
    saves_register: bool = True

    @property
    def clobbers(self) -> tuple[int, ...]:
        return () if self.saves_register else (self.register,)


@dataclass(frozen=True)
class FlushedString(ScratchWriteBack):
    """Stands for a string store: it runs, and what it wrote is written back."""

    effect: ClassVar = Effect.UNKNOWN


@dataclass(frozen=True)
class FlushMasked(ScratchWriteBack):
    """Follows a masked store, and writes back the first byte that it wrote, or the last, if any."""

    effect: ClassVar = Effect.FLUSH
    of: Instruction
    is_last: bool

    @property
    def reads(self) -> tuple[int, ...]:
        return address_registers(self.of.data)


@dataclass(frozen=True)
class FlushRange(Op):
    """Stands for a call, and writes back rsi bytes at rdi instead."""

    effect: ClassVar = Effect.FLUSH
    clobbers_as_call: ClassVar = (RAX, RDX, RDI)


@dataclass(frozen=True)
class CallThrough(Op):
    """Stands for a call, and calls the function in this slot instead."""

    effect: ClassVar = Effect.UNKNOWN
    slot: int
