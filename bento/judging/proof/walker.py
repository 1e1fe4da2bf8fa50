"""Walks the original and the new code side by side, along every path.

Both must run the same instructions in the same order. Between two of those, each may have jumps,
flushes and fences of its own, which ordering.py weighs against each other.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from iced_x86 import Mnemonic

from bento.judging.proof.instructions import (
    RSP,
    SPIN,
    Code,
    ControlFlow,
    DecodedInstruction,
)
from bento.judging.proof.listings import REGISTERS
from bento.judging.proof.loops import OPPOSITES
from bento.judging.proof.merging import Meeting
from bento.judging.proof.original import Original
from bento.judging.proof.results import PathStep, Risk, Unproved
from bento.judging.proof.semantics import action_of, is_opaque
from bento.judging.proof.state import Action, PathState
from bento.judging.proof.values import ANYWHERE, Value, next_serial

# In a long run of flushes, the two sides take turns once this many are owed.
_MANY_DEBTS = 24
_SHOWN_STEPS = 200
_SKIPPED = (ControlFlow.NOP, ControlFlow.JUMP)
_EVICTING = (Mnemonic.CLFLUSH, Mnemonic.CLFLUSHOPT)
_Key = tuple[int, int, tuple[int, ...], object]
# The last step, and the trail before it.
_Trail = tuple[int, int, "_Trail"] | None


class Event(NamedTuple):
    """A flush, a fence or a sequence of the new code, which is yet to be weighed."""

    run: Callable[[], None]
    flushes: Value | None = None
    instruction: DecodedInstruction | None = None  # unless it is a sequence


@dataclass(slots=True)
class Cursor:
    old: int
    new: int
    state: PathState
    returns: tuple[int, ...] = ()  # of the inlined calls that are open
    trail: _Trail = None
    tested: int | None = None  # the address that the flags compare the next transfer's target with
    target: int | None = None  # that target, once it is known
    last_instruction: DecodedInstruction | None = None  # unless that was a transfer

    @property
    def popped(self) -> int | None:
        """The register that the last instruction popped."""
        last = self.last_instruction
        return last.register(0) if last and last.mnemonic == Mnemonic.POP else None

    def fork(self, old: int, new: int) -> "Cursor":
        return replace(self, old=old, new=new, state=self.state.copy())


class Walker:
    """Subclasses say what the new code may do beyond the original's instructions."""

    def __init__(
        self, original: Original, new: Code, labels: set[int], special: set[int], budget: int
    ) -> None:
        """`labels` are where paths may meet. At `special` addresses, sequences are looked for."""
        self._original = original
        self._old = original.code
        self._new = new
        self._labels = labels
        self._special = special
        self._stops = labels | special
        self._budget = budget
        self._actions: dict[DecodedInstruction, Action | None] = original.actions
        self._meetings: dict[_Key, tuple[Meeting, Cursor]] = {}
        self._queue: list[tuple[int, int, _Key]] = []
        self._queued: set[_Key] = set()
        self._forks: list[Cursor] = []
        self._just_flushed: set[Value] = set()  # by the original, since its last other instruction

    def walk(self, cursor: Cursor) -> None:
        self._forks.append(cursor)
        while self._forks or self._queue:
            is_resumed = not self._forks
            if self._forks:
                cursor = self._forks.pop()
            else:
                self._queued.remove(key := heapq.heappop(self._queue)[-1])
                meeting, first = self._meetings[key]
                cursor = replace(first, state=meeting.state.copy())
            try:
                self._run(cursor, is_resumed)
            except Unproved as failure:
                failure.path = failure.path or self._path(cursor)
                raise

    def _run(self, cursor: Cursor, is_resumed: bool) -> None:
        while is_resumed or self._reach_next_instruction(cursor):
            is_resumed = False
            self._budget -= 1
            if self._budget < 0:
                raise Unproved(Risk.LIMIT, "its paths are too many to follow")
            if not self._step(cursor):
                return
            if not cursor.state.borrowed:
                self._run_equal_instructions(cursor)

    def _run_equal_instructions(self, cursor: Cursor) -> None:
        old, new, stops, state = self._old, self._new, self._stops, cursor.state
        at, shift, actions = cursor.old, cursor.new - cursor.old, self._actions
        try:
            while (
                (each := old[at]).is_simple and at + shift not in stops and new[at + shift] is each
            ):
                action = actions[each] if each in actions else self._action(each)
                if action is not None:
                    action(state, at)
                cursor.last_instruction = each
                at += each.length
        finally:
            cursor.old, cursor.new = at, at + shift

    def _action(self, instruction: DecodedInstruction) -> Action | None:
        if instruction not in self._actions:
            self._actions[instruction] = action_of(instruction)
        return self._actions[instruction]

    def _reach_next_instruction(self, cursor: Cursor) -> bool:
        """Passes both sides' jumps, flushes and fences. False if the path ends in a meeting."""
        ours: list[Event] = []
        meets, passed = False, set[int]()
        while cursor.new not in passed:
            passed.add(at := cursor.new)
            instruction = self._new[at]
            meets |= at in self._labels
            if instruction.flow in _SKIPPED:
                is_jump = instruction.flow is ControlFlow.JUMP
                cursor.new += instruction.distance if is_jump else instruction.length
            elif instruction.is_silent:
                address = instruction.memory and cursor.state.address(instruction.memory, at)
                ours.append(
                    Event(partial(self._run_new, cursor, at, instruction), address, instruction)
                )
                cursor.new += instruction.length
            elif at in self._special and (event := self._silent_sequence(cursor)):
                ours.append(event)
            else:
                break
        else:
            self._spin(cursor, ours)
            return False
        exit_ = None if cursor.new in self._new.within else self._old.landing(cursor.new)
        # A sequence may change the flags, so a branch that the new code omits is decided first.
        has_sequence = cursor.new in self._special or any(not each.instruction for each in ours)
        decides = has_sequence and not self._new[cursor.new].condition
        theirs = self._pass_old(cursor, exit_, decides)
        if ours or theirs:
            self._weigh(cursor, theirs, ours)
        is_in_sequence = cursor.tested is not None or cursor.target is not None
        return not (meets and exit_ is None and not is_in_sequence and self._meet(cursor))

    def _pass_old(self, cursor: Cursor, exit_: int | None, decides_branches: bool) -> list[int]:
        """Returns the flushes and fences on the way."""
        silent, known = list[int](), cursor.state.comparison if decides_branches else None
        passed = set[int]()
        while True:
            cursor.old = self._old.landing(cursor.old)
            instruction = self._old[cursor.old]
            if cursor.old == exit_ or cursor.old in passed:
                break
            passed.add(cursor.old)
            if instruction.is_silent:
                silent.append(cursor.old)
                cursor.old += instruction.length
            elif known is not None and instruction.condition:
                is_taken = instruction.condition in known
                cursor.old += instruction.distance if is_taken else instruction.length
            else:
                break
        return silent

    def _weigh(self, cursor: Cursor, theirs: list[int], ours: list[Event]) -> None:
        """The original goes first, since that leaves the most for the new code to cover. A
        clflush that both have divides the two."""
        old, state, done = self._old, cursor.state, 0
        flushes = {at: state.address(place, at) for at in theirs if (place := old[at].memory)}
        self._just_flushed = set(flushes.values())
        for at, address in flushes.items():
            self._use_registers(state, old[at])
            state.ordering.reach(address, 1)
        same_address = defaultdict[Value | None, deque[int]](deque)
        for index, event in enumerate(ours):
            if event.flushes:
                same_address[event.flushes].append(index)
        for at in theirs:
            instruction, later = old[at], same_address[flushes.get(at)]
            while later and later[0] < done:
                later.popleft()
            twin = ours[later[0]].instruction if later else None
            is_kept = twin is not None and twin.mnemonic == instruction.mnemonic
            if is_kept and instruction.mnemonic in _EVICTING:
                self._keep_eviction(cursor)
            if is_kept and instruction.mnemonic == Mnemonic.CLFLUSH:
                turn = later[0] + 1
            else:
                self._run_old(cursor, at, instruction)
                turn = later[0] + 1 if later and len(state.ordering.owed) > _MANY_DEBTS else done
            for event in ours[done:turn]:
                event.run()
            done = turn
        for event in ours[done:]:
            event.run()

    def _use_registers(self, state: PathState, instruction: DecodedInstruction) -> None:
        """The original runs this instruction, and may overwrite a register that was borrowed."""
        if state.borrowed:
            needed, overwritten = (-1, 0) if is_opaque(instruction) else instruction.register_use
            if in_use := state.borrowed & needed:
                name = REGISTERS[in_use.bit_length() - 1]
                raise Unproved(Risk.RESULT, f"the new code changes {name}, which may be in use")
            state.borrowed &= ~overwritten

    def _flush(
        self, state: PathState, address: Value, is_strong: bool, where: int = ANYWHERE
    ) -> None:
        """One of the new code, which happens at the residues of its address in `where`."""
        self._require_mapped(state, address, where)
        state.ordering.flush(address, is_strong, where)

    def _require_mapped(self, state: PathState, address: Value, where: int = ANYWHERE) -> None:
        if address not in self._just_flushed:
            state.ordering.require_mapped(address, where)

    def _run_old(self, cursor: Cursor, at: int, instruction: DecodedInstruction) -> None:
        state = cursor.state
        cursor.trail = at, cursor.new, cursor.trail
        if instruction.memory is not None:
            state.memory.note_flush(address := state.address(instruction.memory, at))
            state.ordering.original_flush(address, instruction.mnemonic == Mnemonic.CLFLUSH)
        elif instruction.mnemonic == Mnemonic.MFENCE:
            state.ordering.original_mfence()
        else:
            state.ordering.original_sfence()

    def _run_new(self, cursor: Cursor, at: int, instruction: DecodedInstruction) -> None:
        state = cursor.state
        if instruction.memory is not None:
            state.memory.note_flush(address := state.address(instruction.memory, at))
            self._flush(state, address, instruction.mnemonic == Mnemonic.CLFLUSH)
        elif instruction.mnemonic == Mnemonic.MFENCE:
            state.ordering.mfence()
        else:
            state.ordering.sfence()

    def _meet(self, cursor: Cursor) -> bool:
        key = (cursor.new, cursor.old, cursor.returns, (cursor.state.calls, cursor.popped))
        cursor.state.ordering.meet(key)
        if cursor.popped is None:  # the paths that meet here may have had different ones
            cursor.last_instruction = None
        if key not in self._meetings:
            self._meetings[key] = Meeting(cursor.state), cursor
        elif not self._meetings[key][0].absorb(cursor.state):
            return True
        if key not in self._queued:
            self._queued.add(key)
            heapq.heappush(self._queue, (cursor.new, next_serial(), key))
        return True

    def _step(self, cursor: Cursor) -> bool:
        """Both sides stand at an instruction that does something. False if the path ends."""
        old, new = self._old[cursor.old], self._new[cursor.new]
        if old.flow is ControlFlow.NEXT and old.does_the_same(cursor.old, new, cursor.new):
            if action := self._action(old):
                action(cursor.state, cursor.old)
            cursor.last_instruction = old
            cursor.old, cursor.new = cursor.old + old.length, cursor.new + new.length
            return True
        cursor.trail, cursor.last_instruction = (cursor.old, cursor.new, cursor.trail), None
        if ControlFlow.BRANCH in (old.flow, new.flow) and self._branch(cursor, old, new):
            return True
        return self._transfer(cursor, old, new)

    def _branch(self, cursor: Cursor, old: DecodedInstruction, new: DecodedInstruction) -> bool:
        known = cursor.state.comparison
        cursor.state.ordering.branch()
        if known is not None and (old.condition or new.condition):
            if old.condition:
                cursor.old += old.distance if old.condition in known else old.length
            if new.condition:
                cursor.new += new.distance if new.condition in known else new.length
            return True
        ways = [new.length, new.distance]
        if old.condition and OPPOSITES[old.condition] == new.condition:
            ways.reverse()
        elif (
            old.flow is not new.flow
            or old.mnemonic != new.mnemonic
            or (not old.condition and old.data[:-1] != new.data[:-1])
        ):
            return False
        if not old.condition and (action := self._action(old)):
            action(cursor.state, cursor.old)
        self._forks.append(cursor.fork(cursor.old + old.distance, cursor.new + ways[1]))
        cursor.old, cursor.new = cursor.old + old.length, cursor.new + ways[0]
        return True

    def _spin(self, cursor: Cursor, ours: list[Event]) -> None:
        """The new code jumps in a circle, with flushes and fences at most."""
        theirs = self._pass_old(cursor, None, False)
        if cursor.old != SPIN:
            raise Unproved(
                Risk.RESULT, "the new code may go round in a circle, and the old does not"
            )
        self._weigh(cursor, theirs, ours)
        cursor.state.ordering.require_flushed("a loop that never ends")

    def _read_pointer(self, cursor: Cursor) -> None:
        pointer = self._original.pointer(cursor.old)
        if pointer is not None and not isinstance(pointer, int):
            cursor.state.read(cursor.state.address(pointer, 0), 8)

    def _has_stack(self, cursor: Cursor) -> bool:
        return cursor.state.registers[RSP][0].is_frame

    def _keep_eviction(self, cursor: Cursor) -> None:
        """Both sides run a flush that evicts its line."""

    def _silent_sequence(self, cursor: Cursor) -> Event | None:
        """Passes a sequence that only flushes or fences, and returns what it does."""
        return None

    def _transfer(self, cursor: Cursor, old: DecodedInstruction, new: DecodedInstruction) -> bool:
        raise NotImplementedError

    def _path(self, cursor: Cursor) -> list[PathStep]:
        steps, trail = list[PathStep](), (cursor.old, cursor.new, cursor.trail)
        while len(steps) < _SHOWN_STEPS:
            old, new, earlier = trail
            steps.append(PathStep(max(old, 0), new, self._old[old].text(max(old, 0))))
            if earlier is None:
                break
            trail = earlier
        return list(dict.fromkeys(reversed(steps)))
