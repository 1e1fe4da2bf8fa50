"""What is known at one point, where both sides hold the same memory, and the same registers but
for those that the new code has borrowed.

A stack slot is private until a pointer into its frame escapes: it is stored anywhere else, is left
for unknown code, or is used in a way that is not followed. Each inlined call has its own frame.
"""

from collections.abc import Callable, Iterable

from iced_x86 import Register

from bento.binary.elf import Image
from bento.judging.proof.instructions import NONE, RBP, RIP, RSP, Operand, whole
from bento.judging.proof.ordering import Ordering
from bento.judging.proof.results import Risk, Unproved
from bento.judging.proof.values import CONSTANT, LINE, Base, Value, add, plus, unknown

_CANARY = 0x28
_MAX_SLOTS = 96
_PT_GNU_RELRO = 0x6474E552
_ALL_FRAMES = -1


class SymbolicMemory:
    """The parts of the address space that the file describes."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self.file = unknown(alignment=LINE)[0] if image.is_position_independent else CONSTANT
        self.thread = Base()
        self._relocated = image.segment(_PT_GNU_RELRO)
        # With one thread, stores to these kinds of memory are taken to go to DRAM.
        self.volatile: set[str] = set()
        self.flushed_kinds: set[str | None] = set()

    def is_constant(self, address: Value, size: int) -> bool:
        base, offset = address
        if base is not self.file:
            return base is self.thread and (offset, size) == (_CANARY, 8)
        fixed = self._relocated
        if fixed and 0 <= offset - fixed.address <= fixed.memory_size - size:
            return True
        return self._image.is_read_only(offset) and self._image.is_read_only(offset + size - 1)

    def kind_of(self, address: Value) -> str | None:
        base, offset = address
        if base is self.file:
            is_mapped = any(0 <= offset - s.address < s.memory_size for s in self._image.loads)
            return "file" if is_mapped else None
        return "stack" if base.is_frame else "thread" if base is self.thread else None

    def note_flush(self, address: Value) -> None:
        """A program that flushes its own data or stack is using it as persistent memory."""
        self.flushed_kinds.add(self.kind_of(address))
        for base, _ in address[0].terms:
            self.flushed_kinds.add("file" if base is self.file else self.kind_of((base, 0)))


class PathState:
    __slots__ = (
        "borrowed",
        "calls",
        "comparison",
        "escaped",
        "memory",
        "ordering",
        "registers",
        "slots",
    )

    def __init__(self, memory: SymbolicMemory, ordering: Ordering, registers: list[Value]) -> None:
        self.memory = memory
        self.ordering = ordering
        self.registers = registers
        self.slots: dict[Value, Value] = {}  # private, and 8 bytes each
        self.escaped = 0  # a bit for each frame
        self.borrowed = 0  # a bit for each register that only the new code may have changed
        self.calls: tuple[Base, ...] = ()  # the return addresses that must not change lie at these
        self.comparison: frozenset[int] | None = None  # the conditions that hold, where known

    @classmethod
    def at_entry(cls, memory: SymbolicMemory, ordering: Ordering, *, is_call: bool) -> "PathState":
        state = cls(memory, ordering, [(Base(), 0) for _ in range(16)])
        state.registers[RSP] = unknown(1, is_frame=True)
        state.escaped = 0 if is_call else 1
        return state

    def copy(self) -> "PathState":
        other = PathState(self.memory, self.ordering.copy(), self.registers.copy())
        other.slots, other.escaped = self.slots.copy(), self.escaped
        other.calls, other.comparison, other.borrowed = self.calls, self.comparison, self.borrowed
        return other

    def address(self, operand: Operand, at: int) -> Value:
        base, indexer, scale, displacement, segment = operand
        if 0 <= base < 16 and indexer == NONE and not segment:
            value = self.registers[base]
            return value[0], value[1] + displacement
        if operand.is_plain:
            start = (self.memory.file, at) if base == RIP else (CONSTANT, 0)
            value = self.registers[base] if base >= 0 else start
            if indexer != NONE:
                value = add(value, self.registers[indexer], scale)
            return plus(value, displacement)
        if (base, indexer, segment) == (NONE, NONE, Register.FS):
            return self.memory.thread, displacement
        # Nothing is known of it, except that the same registers give the same address.
        numbers = [n if n < 16 else whole(n - 16) for n in (base, indexer) if n >= 0]
        if any(number >= 16 for number in numbers):
            return Base(), 0
        parts = tuple(self.registers[number] for number in numbers)
        newest = max((part[0] for part in parts), key=lambda b: b.serial, default=CONSTANT)
        self.expose(parts)
        return newest.derived((operand.at(at), parts)), 0

    def escape(self, frames: int) -> None:
        while frames & ~self.escaped:
            self.escaped |= frames
            for place in [place for place in self.slots if place[0].frames & self.escaped]:
                frames |= self.slots.pop(place)[0].frames

    def expose(self, values: Iterable[Value]) -> None:
        for base, _ in values:
            if base.frames:
                self.escape(base.frames)

    def read(self, address: Value, size: int, *, is_pop: bool = False) -> Value | None:
        """The value of a whole private slot. If it is a pointer, the caller must follow it."""
        if address[0].frames:
            address, is_private = self._locate(address, size)
            if is_private:
                if size == 8 and address in self.slots:
                    return self.slots[address]
                self.expose([self.slots[place] for place in self._overlapping(address, size)])
                return None
            if is_pop and address[0].is_frame:
                return None
        if not (size and self.memory.is_constant(address, size)):
            self.ordering.load()
        return None

    def write(
        self,
        address: Value,
        size: int,
        value: Value | None = None,
        *,
        always: bool = True,
        is_push: bool = False,
    ) -> None:
        if address[0].frames and self.overwrite(address, size, value):
            return
        if value is not None and value[0].frames:
            self.escape(value[0].frames)
        if is_push and address[0].is_frame:
            return
        if always and size:
            self.ordering.reach(address, size)
        if self.memory.volatile and self.memory.kind_of(address) in self.memory.volatile:
            self.ordering.volatile_store(address, size)
        else:
            self.ordering.store(address, size, always=always)

    def overwrite(self, address: Value, size: int, value: Value | None) -> bool:
        """Keeps the slots right for a store near the stack, and says whether it is private."""
        address, is_private = self._locate(address, size)
        if address[0] in self.calls and address[1] < 8 and (not size or address[1] + size > 0):
            raise Unproved(Risk.RESULT, "a store may change the return address of an inlined call")
        for place in self._overlapping(address, size):
            old = self.slots.pop(place, None)
            if old and (place, size) != (address, 8):
                self.escape(old[0].frames)
        if is_private and value is not None:
            if len(self.slots) < _MAX_SLOTS and not self.escaped & address[0].frames:
                self.slots[address] = value
            else:
                self.escape(value[0].frames)
        return is_private

    def enter_call(self) -> None:
        """Pushes a return address that must stay as it is."""
        caller, level = self.registers[RSP], 2 << len(self.calls)
        top = caller[0].derived(("call", caller[1], level))
        top.frames, top.is_frame, top.caller = level, caller[0].is_frame, caller
        self._forget(lambda place: place[0] is caller[0] and place[1] < caller[1])
        self.registers[RSP] = top, 0
        self.calls += (top,)
        self.escaped &= ~level

    def leave_call(self) -> None:
        top = self.calls[-1]
        if self.registers[RSP] != (top, 0) or top.caller is None:
            raise Unproved(Risk.RESULT, "rsp may not point to the return address of the call")
        self._forget(lambda place: bool(place[0].frames & top.frames))
        self.registers[RSP] = top.caller
        self.calls = self.calls[:-1]

    def run_unknown_code(self, changed: Iterable[int], *, returns_twice: bool = False) -> None:
        """The code may take pointers from any register but rsp and rbp, or from the stack."""
        registers = self.registers
        self.expose(registers[:RSP] + registers[RBP + 1 :])
        # The frame pointer that an inlined helper saved is no argument.
        saved = {(top, -8): self.slots.get((top, -8)) for top in self.calls}
        kept = {place: value for place, value in saved.items() if value and value[0].is_frame}
        self.expose([value for place, value in self.slots.items() if place not in kept])
        self.slots = {place: value for place, value in kept.items() if place in self.slots}
        if returns_twice:
            self.escape(_ALL_FRAMES)
        for number in changed:
            if number != RSP and not (number == RBP and registers[RBP][0].frames):
                registers[number] = Base(), 0
        self.comparison = None

    def _locate(self, address: Value, size: int) -> tuple[Value, bool]:
        """Names an address by the frame that it lies in, and says whether it is private."""
        base, offset = address
        while base.caller is not None and offset >= 8:
            base, offset = plus(base.caller, offset - 8)
        for top in self.calls:
            if top.caller is not None and top.caller[0] is base and offset < top.caller[1]:
                base, offset = top, offset - top.caller[1] + 8
        if not (base.is_frame and size) or offset < 8 < offset + size:
            self.escape(base.frames | (base.caller[0].frames if base.caller else 0))
        end = 8 if base in self.calls else 0
        return (base, offset), offset + size <= end and base.frames & ~self.escaped > 0

    def _overlapping(self, address: Value, size: int) -> list[Value]:
        base, offset = address
        return [
            place
            for place in self.slots
            if (
                -size < offset - place[1] < 8 if place[0] is base else place[0].frames & base.frames
            )
        ]

    def _forget(self, is_dead: Callable[[Value], bool]) -> None:
        self.slots = {place: value for place, value in self.slots.items() if not is_dead(place)}


# Given the state and the address of an instruction, does what the instruction does.
Action = Callable[[PathState, int], None]
