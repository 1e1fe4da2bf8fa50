"""The sequences that new code may add between two instructions of the original."""

from functools import partial
from typing import NamedTuple

from iced_x86 import Mnemonic

from bento.judging.proof import pasted, sequences
from bento.judging.proof.callees import CHANGED_BY_A_CALL
from bento.judging.proof.instructions import (
    Code,
)
from bento.judging.proof.listings import REGISTERS
from bento.judging.proof.ordering import HELD, OVERWRITTEN
from bento.judging.proof.original import Original
from bento.judging.proof.results import Risk, Unproved
from bento.judging.proof.scratch import Scratch
from bento.judging.proof.sequences import (
    R10,
    R11,
    GuardedFlush,
    Sequences,
    StreamedFlush,
)
from bento.judging.proof.state import PathState
from bento.judging.proof.values import ANYWHERE, Base, Value, unknown
from bento.judging.proof.walker import Cursor, Event, Walker

# A register holds its line in an encoded form, so this is no address of that line.
_HOLDING = unknown()
# What a copying function leaves in the registers that it may change. No program can rely on it.
LEFT_OVER: dict[int, Value] = {number: (Base(), 0) for number in CHANGED_BY_A_CALL}


class Surroundings(NamedTuple):
    """What the walks over one function have in common."""

    original: Original
    scratch: Scratch
    function: range
    new: Code
    sequences: Sequences
    labels: set[int]
    special: set[int]
    overwritten: set[int]  # the bytes of every detour but its first
    may_stream: bool
    trusted: set[str]


class AdditionsWalker(Walker):
    def __init__(self, around: Surroundings, has_clwb: bool) -> None:
        budget = 20_000 + 60 * len(around.new.within)
        super().__init__(around.original, around.new, around.labels, around.special, budget)
        self._around = around
        self._sequences = around.sequences
        self._has_clwb = has_clwb
        self._old_flushes: set[int] = set()

    def change_flags(self, cursor: Cursor) -> None:
        if not self._around.scratch.are_flags_dead(
            cursor.old, cursor.returns, self._around.function
        ):
            raise Unproved(Risk.RESULT, "the new code changes flags that may be in use")
        cursor.state.comparison = None

    def _require_cpu(self, mnemonic: int = Mnemonic.CLWB) -> None:
        if not (self._has_clwb or mnemonic in self._old_flushes):
            raise Unproved(Risk.PORTABILITY, "a CPU without clwb may reach code that needs it")

    def _silent_sequence(self, cursor: Cursor) -> Event | None:
        """What a sequence flushes is read again when it runs, since one before it may have
        borrowed a register."""
        at, state, new = cursor.new, cursor.state, self._new
        for barrier in (sequences.LOCKED_NO_OP, sequences.TIMER_BARRIER):
            if new.image.read(at, len(barrier)) == barrier:
                cursor.new += len(barrier)
                return Event(partial(self._lock, cursor, barrier == sequences.TIMER_BARRIER))
        if overwritten := self._sequences.overwritten_register(at):
            cursor.new += new[at].length
            register, value = overwritten
            return Event(partial(self._borrow, cursor, register, holds_line=not value))
        if held := self._sequences.release_line(at) or self._sequences.hold_line(at, state):
            cursor.new = held.end
            return Event(partial(self._flush_held_line, cursor, at), held.following)
        if tested := self._tested_flush(at, state):
            cursor.new = tested.end
            return Event(partial(self._flush_after_test, cursor, at), tested.address)
        if end := self._sequences.prefetches(at):
            cursor.new = end
            return Event(partial(self.change_flags, cursor))
        store = cursor.last_instruction
        if store and (routine := pasted.flushed_element(new, at, store)):
            cursor.new = routine.end
            return Event(partial(self._flush_after_store, cursor, routine))
        return None

    def _lock(self, cursor: Cursor, holds_timers: bool) -> None:
        if not self._has_stack(cursor):
            raise Unproved(Risk.RESULT, "rsp may not point to a stack, for a locked no-op")
        self.change_flags(cursor)
        cursor.state.ordering.barrier(holds_timers)

    def _tested_flush(self, at: int, state: PathState) -> GuardedFlush | StreamedFlush | None:
        return self._sequences.guarded_flush(at, state) or self._sequences.streamed_flush(at, state)

    def _flush_after_test(self, cursor: Cursor, at: int) -> None:
        found = self._tested_flush(at, cursor.state)
        assert found is not None
        if isinstance(found, StreamedFlush):
            self._require_streamed_lines(cursor, found.scratch)
        self._require_cpu()
        self.change_flags(cursor)
        where = found.where if isinstance(found, GuardedFlush) else ANYWHERE
        self._flush(cursor.state, found.address, False, where)

    def _borrow(self, cursor: Cursor, register: int, *, holds_line: bool = False) -> None:
        """From here on, the original must overwrite the register before it needs any."""
        state, name = cursor.state, REGISTERS[register]
        if self._around.scratch.is_needed_to_unwind(register, self._around.function):
            raise Unproved(Risk.RESULT, f"the new code changes {name}, which an unwinder may need")
        if holds_line and HELD in state.ordering.owed:
            raise Unproved(Risk.DURABILITY, "a line that a register holds is never flushed")
        if holds_line:
            state.registers = [(Base(), 0) if v == _HOLDING else v for v in state.registers]
        state.borrowed |= 1 << register
        state.registers[register] = _HOLDING if holds_line else (Base(), 0)

    def _flush_held_line(self, cursor: Cursor, at: int) -> None:
        state = cursor.state
        held = self._sequences.release_line(at) or self._sequences.hold_line(at, state)
        if held is None or state.registers[held.register] != _HOLDING:
            raise Unproved(Risk.RESULT, "it flushes through a register that may not hold a line")
        self._require_cpu()
        self.change_flags(cursor)
        if held.following is not None:
            self._require_mapped(state, held.following)
            state.ordering.put_off(held.following)
            return
        state.ordering.flush(HELD, False)
        state.ordering.fresh.pop(HELD, None)
        state.registers[held.register] = Base(), 0

    def _flush_after_store(self, cursor: Cursor, routine: pasted.Pasted) -> None:
        """The flushes of a pasted routine only add to the original's, so they pay no debt."""
        store = cursor.last_instruction
        if store and cursor.state.borrowed & store.register_use[0]:
            raise Unproved(Risk.RESULT, "a flush has a borrowed register in its operand")
        if routine.uses_stack and not self._has_stack(cursor):
            raise Unproved(Risk.RESULT, "rsp may not point to a stack, to save a register on")
        if routine.changes is not None:
            self._borrow(cursor, routine.changes)
        self.change_flags(cursor)
        self._trust(routine)

    def _trust(self, routine: pasted.Pasted) -> None:
        if routine.needs_clwb:
            self._require_cpu()
        self._around.trusted.add(routine.name)

    def _require_streamed_lines(self, cursor: Cursor, scratch: int | None) -> None:
        state, free = cursor.state, {R10, R11, R11 if scratch is None else scratch}
        if any(state.registers[number] != LEFT_OVER.get(number) for number in free):
            raise Unproved(Risk.DURABILITY, "registers in use are taken to tell what was streamed")
        if state.ordering.flags & OVERWRITTEN or scratch in (R10, R11):
            raise Unproved(Risk.DURABILITY, "a streamed line may have been stored to again")
