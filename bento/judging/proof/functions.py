"""The proof of one patched function: its detours, their gates, and each version behind them."""

from functools import cache

from iced_x86 import ConditionCode, Mnemonic

from bento.binary import startup
from bento.binary.elf import Image, PatchedFunction, Record
from bento.binary.startup import Startup
from bento.judging.proof.callees import Callees
from bento.judging.proof.copies import CopyWalker, Surroundings
from bento.judging.proof.instructions import SPIN, Code, ControlFlow, DecodedInstruction, sweep
from bento.judging.proof.ordering import Ordering
from bento.judging.proof.original import ENDBR64, Original
from bento.judging.proof.pads import MovedPads
from bento.judging.proof.results import Risk, Unproved
from bento.judging.proof.scratch import Scratch
from bento.judging.proof.sequences import POP_RETURN_ADDRESS, PUSH_NOTHING, Sequences
from bento.judging.proof.state import PathState
from bento.judging.proof.walker import Cursor
from bento.judging.proof.ways_in import DETOUR_SIZE, WaysIn
from bento.support.assumptions import (
    PERSISTENT_CACHES,
    SINGLE_THREADED,
    UNORDERED_COPIES,
    Assumptions,
    recorded_assumptions,
)

_MAX_CODE, _MAX_TESTS = 16 << 20, 8
_LONGEST_SEQUENCE = 4096  # the search among a large switch's targets
# A gate may compare with these values. Each larger one then goes the way of the next two.
_STATES_TRIED = 4
_COPIED_ROLES = ("", "jump", "gate")
_FIELD_SIZES = {startup.CPU: 1, startup.CACHES: 4}
_EQUALITY = (ConditionCode.E, ConditionCode.NE)
_VOLATILE = {"file", "stack", "thread"}


class FunctionProver:
    def __init__(self, original: Image, patched: Image, record: Record, start_up: Startup) -> None:
        self._known: dict[bytes, DecodedInstruction] = {}
        self._original = Original(original, self._known)
        self._scratch = Scratch(self._original)
        self._ways_in = WaysIn(self._original)
        self.moved_pads = MovedPads(self._original, patched)
        self._require_movable = cache(self._check_movable)
        self._patched = patched
        self._startup = start_up
        self._assumed = recorded_assumptions(record.assume)
        # Only the version behind the start-up test may lean on persistent caches.
        self._assumptions = (self._assumed - {PERSISTENT_CACHES}, self._assumed)
        self._callees = {assume: Callees(self._original, assume) for assume in self._assumptions}
        self._may_drop_flushes = start_up.asks_kernel and PERSISTENT_CACHES in self._assumed
        detours = (detour for function in record.functions for detour in function.detours)
        self._overwritten = {detour + n for detour in detours for n in range(1, DETOUR_SIZE)}
        self._special = {
            address
            for run in record.moved
            if run.role not in _COPIED_ROLES
            for address in range(run.start, run.start + min(run.size, _LONGEST_SEQUENCE))
        }
        self._deep_detours: set[int] = set()
        self._drops_flushes = False
        self.trusted: set[str] = set()

    @property
    def unguarded_deep_flushes(self) -> list[str]:
        """Once every function has been judged: those that may now reach code without flushes."""
        if self._drops_flushes and (hidden := self._original.hidden_deep_flush):
            return [f"{hidden}, which has no symbol here,"]
        deep = self._original.deep_flushes if self._drops_flushes else {}
        return [
            name
            for start, name in deep.items()
            if self._original.body(start) not in self._deep_detours
        ]

    def prove(self, function: PatchedFunction, *, is_asserted: bool) -> None:
        start, size = function.code
        if not 0 < size <= _MAX_CODE:
            raise Unproved(Risk.LIMIT, "it is too large")
        if not self._is_new_code(start, start + size - 1):
            raise Unproved(Risk.RESULT, "its new code is not in an added, read-only segment")
        within = range(start, start + size)
        new = Code(self._patched, self._known, within)
        labels = set(sweep(self._patched, within).values())
        is_fixed = not self._patched.is_position_independent
        may_stream = UNORDERED_COPIES in self._assumed
        sequences, hints = Sequences(new, self._startup, is_fixed), (labels, self._special)
        around = Surroundings(
            self._original,
            self._scratch,
            range(0),
            new,
            sequences,
            *hints,
            self._overwritten,
            may_stream,
            self.trusted,
        )
        for detour in function.detours:
            around = around._replace(function=self._bounds(detour))
            self._ways_in.check_detour(around.function, detour)
            jump = DecodedInstruction(self._patched.read(detour, DETOUR_SIZE))
            if jump.data[:1] != b"\xe9" or detour + jump.distance not in within:
                raise Unproved(Risk.RESULT, f"no jump to its new code stands at {detour:#x}")
            if not is_asserted:
                self._prove_detour(around, detour, detour + jump.distance)
        for pad, gate in self.moved_pads.leading_into(within):
            if self._original.code[pad].data == ENDBR64 != new[gate].data:
                raise Unproved(Risk.RESULT, f"the new landing pad for {pad:#x} has no endbr64")
            if not is_asserted:
                self._prove_detour(around._replace(function=self._bounds(pad)), pad, gate, True)

    def _is_new_code(self, first: int, last: int) -> bool:
        is_old = any(self._original.image.segment_at(address) for address in (first, last))
        is_whole = self._patched.segment_at(first) == self._patched.segment_at(last)
        return not is_old and is_whole and self._patched.is_read_only(first)

    def _bounds(self, address: int) -> range:
        """They follow from the original alone, whatever the record says."""
        if (function := self._original.bounds(address)) is None:
            raise Unproved(Risk.LIMIT, f"the function around {address:#x} has no known extent")
        self._require_movable(function)
        return function

    def _check_movable(self, function: range) -> None:
        original = self._original
        if original.is_relocated(function):
            raise Unproved(Risk.RESULT, "the dynamic linker writes to code that moves")
        inner = range(original.body(function.start) + 1, function.stop)
        for address in original.stored_pointers(inner):
            if address in original.sweep(function):
                raise Unproved(
                    Risk.RESULT, f"data holds the address {address:#x}, in code that moves"
                )

    def _prove_detour(
        self, around: Surroundings, detour: int, gate: int, is_pad: bool = False
    ) -> None:
        if (inner := self._past_deep_flush(around, gate)) is not None:
            if is_pad or detour != self._original.body(around.function.start):
                raise Unproved(Risk.RESULT, "a call is added in the middle of a function")
            self._deep_detours.add(detour)
        outcomes: dict[int, tuple[bool, bool]] = {}
        # The two fields are written one after the other, and deep flushes count up from either.
        for cpu in (startup.NO_CLWB, startup.CLWB, startup.CLWB_ON_AMD):
            for caches in range(_STATES_TRIED + 2) if self._startup.asks_kernel else (0, 2):
                fields = {startup.CPU: cpu, startup.CACHES: caches}
                copy = self._chosen(around, inner or gate, fields)
                known = outcomes.get(copy, (True, True))
                has_clwb = cpu != startup.NO_CLWB or caches % 2 == 1
                drops_flushes = caches == 1 and self._may_drop_flushes
                outcomes[copy] = known[0] and has_clwb, known[1] and drops_flushes
        for copy, (has_clwb, drops_flushes) in outcomes.items():
            self._drops_flushes |= drops_flushes
            self._prove_copy(
                around,
                detour,
                copy,
                has_clwb,
                self._assumptions[drops_flushes],
                copy != gate,
                is_pad,
            )

    def _prove_copy(
        self,
        around: Surroundings,
        detour: int,
        copy: int,
        has_clwb: bool,
        assume: Assumptions,
        changes_flags: bool,
        is_pad: bool,
    ) -> None:
        memory, callees = self._original.memory, self._callees[assume]
        start = around.function.start
        is_call = detour == self._original.body(start) and self._ways_in.is_called_at(start)
        memory.volatile, callees.is_thorough = (
            set(_VOLATILE if SINGLE_THREADED in assume else ()),
            False,
        )
        while True:
            memory.flushed_kinds.clear()
            # A pad's own bytes are whole, so new code may go back to it.
            walker = CopyWalker(around, callees, SPIN if is_pad else detour, has_clwb)
            cursor = Cursor(
                detour, copy, PathState.at_entry(memory, Ordering(assume), is_call=is_call)
            )
            try:
                if changes_flags:
                    walker.change_flags(cursor)
                walker.walk(cursor)
            except Unproved:
                if callees.is_thorough:
                    raise
                callees.is_thorough = True
                continue
            # A program that flushes its own data or stack is using it as persistent memory.
            if memory.volatile.isdisjoint(memory.flushed_kinds):
                return
            memory.volatile -= memory.flushed_kinds

    def _chosen(self, around: Surroundings, address: int, fields: dict[int, int]) -> int:
        """Where a gate leads, for these values of bento's data."""
        new = around.new
        for _ in range(_MAX_TESTS):
            (_, test), (at, branch) = new.run(address, 2)
            field = around.sequences.field(address)
            if test.data == ENDBR64:
                address = at
                continue
            if test.flow is ControlFlow.JUMP and address + test.distance in new.within:
                address += test.distance
                continue
            if test.mnemonic != Mnemonic.CMP or field not in fields or test.immediate(1) is None:
                break
            if test.memory_size != _FIELD_SIZES[field] or branch.condition not in _EQUALITY:
                break
            if test.immediate(1) not in range(_STATES_TRIED):
                break
            is_taken = (fields[field] == test.immediate(1)) == (branch.condition == ConditionCode.E)
            address = at + (branch.distance if is_taken else branch.length)
        return address

    def _past_deep_flush(self, around: Surroundings, address: int) -> int | None:
        """Where the function starts that a wrapper calls while it counts a deep flush."""
        run = around.new.run(address, 6)
        enter, lower, call, higher, leave, back = (instruction for _, instruction in run)
        for at, counter, mnemonic in (
            (address, enter, Mnemonic.ADD),
            (run[4][0], leave, Mnemonic.SUB),
        ):
            shape = (counter.mnemonic, counter.immediate(1), counter.memory_size)
            if shape != (mnemonic, 2, 4) or not counter.decoded.has_lock_prefix:
                return None
            if around.sequences.field(at) != startup.CACHES:
                return None
        shape_ = (lower.data, call.flow, higher.data, back.flow)
        is_wrapper = shape_ == (
            PUSH_NOTHING,
            ControlFlow.CALL,
            POP_RETURN_ADDRESS,
            ControlFlow.RETURN,
        )
        is_deep = around.function.start in self._original.deep_flushes
        return run[2][0] + call.distance if is_wrapper and is_deep else None
