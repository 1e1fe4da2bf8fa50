"""What a real call does to the state. Both sides run the callee, so it is only looked into for the
fences that it is sure to run. Its own patched form only takes behaviours away."""

import re

from iced_x86 import Mnemonic

from bento.judging.proof.instructions import RSP, SFENCE, ControlFlow, DecodedInstruction
from bento.judging.proof.ordering import STORED_OR_FENCED, UNKNOWN_PAST, Ordering
from bento.judging.proof.original import Original
from bento.judging.proof.results import Risk, Unproved
from bento.judging.proof.state import PathState
from bento.judging.proof.walker import Cursor, Walker
from bento.support.assumptions import FENCES_FOR_FLUSHES, Assumptions

CHANGED_BY_A_CALL = (0, 1, 2, 6, 7, 8, 9, 10, 11)
_RETURNS_TWICE = re.compile(r"_*((sig)?setjmp|vfork|getcontext|savectx)")
_BUDGET, _MAX_DEPTH = 40_000, 6


class Callees:
    def __init__(self, original: Original, assume: Assumptions) -> None:
        self._original = original
        self._assume = assume
        self._known: dict[tuple[int, int, frozenset[str]], int | None] = {}
        self._depth = 0
        # Whether to look for a fence at a callee's end too, which most proofs do not need.
        self.is_thorough = False

    def call(self, address: int, state: PathState) -> None:
        instruction, ordering = self._original.code[address], state.ordering
        flags = None
        if instruction.flow is ControlFlow.CALL and (self.is_thorough or not ordering.is_settled):
            flags = self._flags_after(
                address + instruction.distance, ordering.flags & ~STORED_OR_FENCED
            )
        # Even a quiet callee may wait, so no flush is put off across one.
        if flags is None or ordering.owed:
            ordering.settle("a call")
        else:
            if flags & STORED_OR_FENCED:
                ordering.last_stores, ordering.window = None, frozenset()
            ordering.flags = flags | ordering.flags & STORED_OR_FENCED
            ordering.fresh.clear()
        returns_twice = bool(_RETURNS_TWICE.fullmatch(self._original.callee_name(address)))
        state.run_unknown_code(range(16), returns_twice=returns_twice)

    def _flags_after(self, callee: int, flags: int) -> int | None:
        """None if the callee may do something that the flags forbid, or cannot be followed."""
        key = callee, flags, frozenset(self._original.memory.volatile)
        if key not in self._known and self._depth < _MAX_DEPTH:
            self._known[key] = None
            self._depth += 1
            was_thorough, self.is_thorough = self.is_thorough, True
            try:
                self._known[key] = _CalleeWalker(self._original, self).run(
                    callee, flags, self._assume
                )
            except Unproved:
                pass
            finally:
                self._depth, self.is_thorough = self._depth - 1, was_thorough
        return self._known.get(key)


class _CalleeWalker(Walker):
    def __init__(self, original: Original, callees: Callees) -> None:
        super().__init__(original, original.code, set(), set(), _BUDGET)
        self._callees = callees
        self._flags = 0

    def run(self, address: int, flags: int, assume: Assumptions) -> int:
        state = PathState.at_entry(self._original.memory, Ordering(assume), is_call=True)
        state.ordering.flags, self._top = flags, state.registers[RSP]
        self.walk(Cursor(address, address, state))
        return self._flags

    def _run_old(self, cursor: Cursor, at: int, instruction: DecodedInstruction) -> None:
        super()._run_old(cursor, at, self._as_patched(instruction, cursor))

    def _run_new(self, cursor: Cursor, at: int, instruction: DecodedInstruction) -> None:
        super()._run_new(cursor, at, self._as_patched(instruction, cursor))

    def _as_patched(self, instruction: DecodedInstruction, cursor: Cursor) -> DecodedInstruction:
        """Under this assumption, the callee's patched form may have only an sfence there."""
        may_weaken = FENCES_FOR_FLUSHES in cursor.state.ordering.assume
        return SFENCE if may_weaken and instruction.mnemonic == Mnemonic.MFENCE else instruction

    def _branch(self, cursor: Cursor, old: DecodedInstruction, new: DecodedInstruction) -> bool:
        self._labels.add(cursor.old + old.distance)
        self._stops.add(cursor.old + old.distance)
        self._labels.add(cursor.old + old.length)
        self._stops.add(cursor.old + old.length)
        return super()._branch(cursor, old, new)

    def _transfer(self, cursor: Cursor, old: DecodedInstruction, new: DecodedInstruction) -> bool:
        state = cursor.state
        if old.flow in (ControlFlow.CALL, ControlFlow.INDIRECT_CALL):
            self._callees.call(cursor.old, state)
            cursor.old = cursor.new = cursor.old + old.length
            # What follows a call that never returns is another function.
            return self._original.function_around(cursor.old) == self._original.function_around(
                cursor.old - 1
            ) or self._leave(state)
        if old.flow is ControlFlow.RETURN and state.registers[RSP] == self._top:
            if state.ordering.owed:
                raise Unproved(Risk.LIMIT, "a flush is left over")
            self._flags |= state.ordering.flags
            return False
        return self._leave(state)

    def _leave(self, state: PathState) -> bool:
        state.ordering.settle("unknown code")
        self._flags |= UNKNOWN_PAST
        return False
