"""The walk over one version of a patched function, with all that only new code may do."""

from iced_x86 import ConditionCode, Mnemonic

from bento.judging.proof import pasted, sequences
from bento.judging.proof.additions import LEFT_OVER, AdditionsWalker, Surroundings
from bento.judging.proof.callees import CHANGED_BY_A_CALL, Callees
from bento.judging.proof.flush_fences import Place
from bento.judging.proof.instructions import (
    NONE,
    RET,
    RETURNING,
    RSP,
    SFENCE,
    ControlFlow,
    DecodedInstruction,
    Operand,
)
from bento.judging.proof.loops import idle_round
from bento.judging.proof.ordering import OVERWRITTEN, STREAMING, TIMER_LAG
from bento.judging.proof.results import Risk, Unproved
from bento.judging.proof.sequences import (
    Alternative,
)
from bento.judging.proof.values import Base
from bento.judging.proof.walker import Cursor
from bento.support.assumptions import FENCES_FOR_FLUSHES, PERSISTENT_CACHES

__all__ = ["CopyWalker", "Surroundings"]

_RAX, _RDI = 0, 7
_CALLS = (ControlFlow.CALL, ControlFlow.INDIRECT_CALL)
_ROUTINES = {"memcpy": "stream_copy", "memmove": "stream_copy", "memset": "stream_set"}
_FLUSHING_CALLS = ("pmem_flush", "pmem_persist")
_MAX_INLINED_DEPTH = 16


class CopyWalker(AdditionsWalker):
    def __init__(self, around: Surroundings, callees: Callees, detour: int, has_clwb: bool) -> None:
        super().__init__(around, has_clwb)
        self._callees = callees
        self._detour = detour
        self._flush_fences = around.scratch.flush_fences
        self._clock_calls = around.scratch.clock_calls
        self._surveyed: set[Place] | None = None  # the mfences met, in a walk that excuses all

    def walk(self, cursor: Cursor) -> None:
        if FENCES_FOR_FLUSHES in cursor.state.ordering.assume and self._surveyed is None:
            survey = CopyWalker(self._around, self._callees, self._detour, self._has_clwb)
            survey._surveyed = mfences = set[Place]()
            survey.walk(cursor.fork(cursor.old, cursor.new))
            if all(place in self._flush_fences for place in mfences):
                return
        super().walk(cursor)

    def _run_old(self, cursor: Cursor, at: int, instruction: DecodedInstruction) -> None:
        self._old_flushes.add(instruction.mnemonic)
        ordering, place = cursor.state.ordering, (at, cursor.returns)
        if self._surveyed is not None and instruction.is_flush:
            self._flush_fences.note_flush(ordering)
        elif self._surveyed is not None and instruction.mnemonic == Mnemonic.MFENCE:
            self._surveyed.add(place)
            self._flush_fences.note_mfence(place, ordering)
            instruction = SFENCE
        elif FENCES_FOR_FLUSHES in ordering.assume and place in self._flush_fences:
            instruction = SFENCE
        super()._run_old(cursor, at, instruction)

    def _run_new(self, cursor: Cursor, at: int, instruction: DecodedInstruction) -> None:
        if instruction.mnemonic in (Mnemonic.CLWB, Mnemonic.CLFLUSHOPT):
            self._require_cpu(instruction.mnemonic)
        super()._run_new(cursor, at, instruction)

    def _keep_eviction(self, cursor: Cursor) -> None:
        if self._surveyed is not None:
            self._flush_fences.note_eviction(cursor.state.ordering)

    def _step(self, cursor: Cursor) -> bool:
        if cursor.state.borrowed and not self._passes_inlined_transfer(cursor):
            is_leaving = cursor.new not in self._new.within
            self._use_registers(cursor.state, RET if is_leaving else self._old[cursor.old])
        if cursor.new not in self._new.within and self._old.landing(cursor.new) == cursor.old:
            return self._leave(cursor, cursor.new)
        if PERSISTENT_CACHES in cursor.state.ordering.assume:
            self._refuse_deep_flush(cursor.old)
        if cursor.tested is not None and self._follow_test(cursor):
            return True
        if cursor.new in self._special and self._pass_sequence(cursor):
            return cursor.old != RETURNING or cursor.new != RETURNING
        return super()._step(cursor)

    def _passes_inlined_transfer(self, cursor: Cursor) -> bool:
        """The walk follows these calls and returns, so they need no register but rsp."""
        flow = self._old[cursor.old].flow
        if flow is ControlFlow.RETURN:
            return (
                bool(cursor.returns) and self._new[cursor.new].data == sequences.POP_RETURN_ADDRESS
            )
        end = cursor.old + self._old[cursor.old].length
        return (
            flow is ControlFlow.CALL and self._sequences.pushed(cursor.new, self._has_clwb) == end
        )

    def _refuse_deep_flush(self, address: int) -> None:
        for start, name in self._original.deep_flushes.items():
            if address == self._old.landing(start):
                raise Unproved(Risk.DURABILITY, f"{name} is copied into code that has no flushes")

    def _leave(self, cursor: Cursor, address: int) -> bool:
        trail = self._old.trail(self._detour)
        if address in self._around.overwritten:
            raise Unproved(Risk.RESULT, f"it jumps to {address:#x}, inside a jump to new code")
        if cursor.old == trail[-1] and address not in trail[1:]:
            raise Unproved(Risk.RESULT, "it may jump back to its own detour for ever")
        cursor.state.ordering.settle("the original code")
        return False

    def _follow_test(self, cursor: Cursor) -> bool:
        """The flags are the new code's own here, so its branches have no twin."""
        branch = self._new[cursor.new]
        if not branch.condition:
            cursor.tested = None
            return False
        self._forks.append(taken := cursor.fork(cursor.old, cursor.new + branch.distance))
        cursor.new += branch.length
        hit = {ConditionCode.E: taken, ConditionCode.NE: cursor}.get(branch.condition)
        if hit is not None and self._old[hit.old].flow is ControlFlow.INDIRECT_JUMP and hit.tested:
            hit.old, hit.tested = hit.tested, None
        elif hit is not None:
            hit.target, hit.tested = hit.tested, None
        return True

    def _pass_sequence(self, cursor: Cursor) -> bool:
        pointer = self._original.pointer(cursor.old)
        if pointer is not None and self._test_target(cursor, pointer):
            return True
        cursor.last_instruction = None
        if skip := self._sequences.skip(cursor.new):
            self._skip_rounds(cursor, skip)
            return True
        if self._store_and_flush(cursor) or self._store_through_cache(cursor):
            return True
        name, is_call = self._original.imported(cursor.old), self._old[cursor.old].flow in _CALLS
        if is_call and (routine := pasted.flushed_copy(self._new, cursor.new, name)):
            return self._copy_and_flush(cursor, name, routine)
        name = name if self._around.may_stream else ""
        if name and is_call and (found := self._sequences.streaming_copy(cursor.new)):
            self._stream(cursor, name, found)
        elif name and (found := self._sequences.persist_unstreamed(cursor.new, not is_call)):
            self._persist_unstreamed(cursor, name, found, is_call)
        else:
            return False
        return True

    def _store_and_flush(self, cursor: Cursor) -> bool:
        old = self._old[cursor.old]
        routine = pasted.flushed_string(self._new, cursor.new, old)
        if routine is None:
            return False
        if action := self._action(old):
            action(cursor.state, cursor.old)
        cursor.old, cursor.new, cursor.last_instruction = cursor.old + old.length, routine.end, old
        self._flush_after_store(cursor, routine)
        return True

    def _store_through_cache(self, cursor: Cursor) -> bool:
        """It is weighed as the non-temporal store, whose orders include its own."""
        old, new = self._old[cursor.old], self._new[cursor.new]
        if not new.is_cached_form_of(cursor.new, old, cursor.old):
            return False
        if PERSISTENT_CACHES not in cursor.state.ordering.assume:
            raise Unproved(Risk.DURABILITY, "a non-temporal store now stays in the cache")
        if action := self._action(old):
            action(cursor.state, cursor.old)
        cursor.old, cursor.new = cursor.old + old.length, cursor.new + new.length
        cursor.last_instruction = None
        return True

    def _copy_and_flush(self, cursor: Cursor, name: str, found: pasted.Pasted) -> bool:
        if not self._is_same_transfer(cursor.old, found.call):
            return False
        self._trust(found)
        cursor.state.ordering.settle("a call")
        self._call_trusted(cursor, name)
        cursor.new = found.end
        return True

    def _test_target(self, cursor: Cursor, pointer: Operand | int) -> bool:
        test = self._sequences.target_test(cursor.new, self._has_clwb)
        if test is None or test.pointer != pointer:
            return False
        if test.pushes and self._old[cursor.old].flow not in _CALLS:
            raise Unproved(Risk.RESULT, "it writes below rsp, where no call does")
        if test.reuses not in (None, cursor.popped):
            raise Unproved(Risk.RESULT, "it takes a register's value from below rsp")
        if test.pushes and isinstance(pointer, Operand) and pointer[:2] == (RSP, NONE):
            if pointer.displacement < 0:
                raise Unproved(Risk.RESULT, "it overwrites the pointer that it tests")
        self.change_flags(cursor)
        self._read_pointer(cursor)
        cursor.new, cursor.tested, cursor.target = test.end, test.target, None
        return True

    def _skip_rounds(self, cursor: Cursor, skip: sequences.Skip) -> None:
        state = cursor.state
        silent = idle_round(self._old, cursor.old, skip, state)
        if silent is None or state.borrowed or PERSISTENT_CACHES not in state.ordering.assume:
            raise Unproved(Risk.RESULT, "it skips rounds of a loop that may not be idle")
        for instruction in silent:
            self._run_old(cursor, cursor.old, instruction)
        self.change_flags(cursor)
        state.expose([state.registers[skip.counter]])
        state.registers[skip.counter], cursor.new = (Base(), 0), skip.end

    def _stream(self, cursor: Cursor, name: str, found: Alternative) -> None:
        state, plain = cursor.state, name.removeprefix("__").removesuffix("_chk")
        is_right = _ROUTINES.get(plain) == found.routine and found.checks_size == (plain != name)
        if not (is_right and self._is_same_transfer(cursor.old, found.call) and self._has_clwb):
            raise Unproved(Risk.RESULT, f"the routine {found.routine} does not stand for {name}")
        state.ordering.settle("a copy")
        self._around.trusted.add(found.routine)
        destination = state.registers[_RDI]
        self._call_trusted(cursor, name)
        for number, value in LEFT_OVER.items():
            state.registers[number] = destination if number == _RAX else value
        state.ordering.flags = state.ordering.flags & ~OVERWRITTEN | STREAMING
        cursor.new = found.end

    def _persist_unstreamed(
        self, cursor: Cursor, name: str, found: Alternative, is_call: bool
    ) -> None:
        if name not in _FLUSHING_CALLS or not self._original.links_libpmem:
            raise Unproved(Risk.RESULT, f"the routine {found.routine} does not stand for {name}")
        if not self._is_same_transfer(cursor.old, found.call):
            raise Unproved(Risk.RESULT, f"{name} is not called where nothing was streamed")
        self._require_streamed_lines(cursor, None)
        self._around.trusted.add(found.routine)
        # Either nothing was streamed, or the routine's fence orders it.
        cursor.state.ordering.flags &= ~STREAMING
        cursor.state.ordering.settle("a call")
        self._call_trusted(cursor, name)
        cursor.new = found.end if is_call else RETURNING

    def _call_trusted(self, cursor: Cursor, name: str) -> None:
        self._around.trusted.add(name)
        cursor.state.run_unknown_code(CHANGED_BY_A_CALL)
        old = self._old[cursor.old]
        cursor.old = cursor.old + old.length if old.flow in _CALLS else RETURNING
        if old.flow in _CALLS and _reads_below_stack(self._old[cursor.old]):
            raise Unproved(Risk.RESULT, "a call has moved whose return address is read")

    def _is_same_transfer(self, old_at: int, new_at: int) -> bool:
        old, new = self._old[old_at], self._new[new_at]
        if new.flow is ControlFlow.JUMP:
            return self._old.landing(new_at + new.distance) == old_at
        if old.flow is ControlFlow.CALL:
            return new.flow is ControlFlow.CALL and old_at + old.distance == new_at + new.distance
        return old.flow is not ControlFlow.BRANCH and old.does_the_same(old_at, new, new_at)

    def _transfer(self, cursor: Cursor, old: DecodedInstruction, new: DecodedInstruction) -> bool:
        state, target, end = cursor.state, cursor.target, cursor.old + old.length
        cursor.target = None
        if old.flow is ControlFlow.RETURN and cursor.returns:
            if new.data == sequences.POP_RETURN_ADDRESS:
                state.leave_call()
                cursor.old, cursor.returns = cursor.returns[-1], cursor.returns[:-1]
                cursor.new += new.length
                return True
        elif old.flow is not ControlFlow.INVALID and self._is_same_transfer(cursor.old, cursor.new):
            self._read_pointer(cursor)
            if state.ordering.flags & TIMER_LAG and self._clock_calls.asks_for_the_time(cursor.old):
                state.ordering.read_clock()
            if old.flow in _CALLS:
                self._call(cursor, old, new)
                return True
            state.ordering.settle("a return" if old.flow is ControlFlow.RETURN else "unknown code")
            return False
        elif old.flow in _CALLS and self._sequences.pushed(cursor.new, self._has_clwb) == end:
            if target is None and old.flow is ControlFlow.CALL:
                target = cursor.old + old.distance
            if target is not None and len(cursor.returns) < _MAX_INLINED_DEPTH:
                state.enter_call()
                cursor.old, cursor.new = target, cursor.new + new.length
                cursor.returns += (end,)
                return True
        elif self._drop_call(cursor):
            return True
        text = new.text(cursor.new) if cursor.new in self._new.within else f"jmp {cursor.new:#x}"
        raise Unproved(
            Risk.RESULT,
            f"the original runs `{old.text(max(cursor.old, 0))}`, and the new code `{text}`",
        )

    def _drop_call(self, cursor: Cursor) -> bool:
        name, ordering = self._original.imported(cursor.old), cursor.state.ordering
        if name not in (*_FLUSHING_CALLS, "pmem_drain") or not self._original.links_libpmem:
            return False
        if PERSISTENT_CACHES not in ordering.assume:
            raise Unproved(Risk.DURABILITY, f"the call to {name} is left out")
        if name != "pmem_flush":
            ordering.original_sfence()
        self._call_trusted(cursor, name)
        return True

    def _call(self, cursor: Cursor, old: DecodedInstruction, new: DecodedInstruction) -> None:
        end, callee = cursor.old + old.length, cursor.old + old.distance
        following = self._old[end]
        is_inner = callee in self._around.function[1:] or self._original.uses_return_address(callee)
        if (
            (old.flow is ControlFlow.CALL and is_inner)
            or following.flow is ControlFlow.RETURN  # as with split stacks
            or _reads_below_stack(following)
        ):
            raise Unproved(Risk.RESULT, "a call has moved whose return address may be read")
        name = self._original.imported(cursor.old)
        is_copy = name.removeprefix("__").removesuffix("_chk") in _ROUTINES
        if self._around.may_stream and is_copy:
            cursor.state.ordering.settle("a call")
            destination = cursor.state.registers[_RDI]
            self._call_trusted(cursor, name)
            cursor.state.registers[_RAX] = destination
        else:
            self._callees.call(cursor.old, cursor.state)
        cursor.old, cursor.new = end, cursor.new + new.length


def _reads_below_stack(instruction: DecodedInstruction) -> bool:
    """As speculative load hardening does, to see the return address of the call before."""
    is_load = instruction.mnemonic == Mnemonic.MOV and instruction.register(0) is not None
    return is_load and instruction.memory == Operand(RSP, NONE, 1, -8)
