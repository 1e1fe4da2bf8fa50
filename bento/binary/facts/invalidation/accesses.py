"""The loads and stores of a function, with those that its calls make through their arguments."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum, auto
from functools import cache, partial
from typing import NamedTuple

from iced_x86 import Mnemonic

from bento.binary.elf import Image
from bento.binary.facts.invalidation.addresses import ZERO, Address, argument, in_caller, made
from bento.binary.facts.invalidation.blocks import Blocks
from bento.binary.facts.invalidation.registers import State
from bento.binary.facts.semantics import (
    CALLEE_SAVED,
    R8,
    R9,
    RAX,
    RCX,
    RDI,
    RDX,
    RSI,
    Effect,
    semantics_of,
)
from bento.binary.flow import Flow, Function, Instruction, SiteKind

_ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
_CALLER_SAVED = frozenset(range(16)) - set(CALLEE_SAVED)
_MAX_PASSES = 6
_LONGEST_FORMAT = 256
_MAX_SUMMARY = 96


class Use(Enum):
    LOAD = auto()
    STORE = auto()
    UPDATE = auto()  # a load and then a store, in one instruction that is not locked
    GIVEN = auto()  # to unknown code, which may store anywhere in the object


class Access(NamedTuple):
    use: Use
    address: Address
    size: int  # 0 if it goes on from there for an unknown length

    @property
    def is_store(self) -> bool:
        return self.use is Use.STORE


class Summary(NamedTuple):
    """What a call does, in terms of its arguments and in no order."""

    accesses: tuple[Access, ...] = ()
    has_mfence: bool = False
    result: Address | None = None
    clobbers: frozenset[int] = _CALLER_SAVED
    is_sized: bool = False  # whether the third argument is the length of each access


class Call(NamedTuple):
    before: State
    target: Address
    result: Address

    def value_of(self, value: Address, at: int) -> Address:
        return in_caller(value, at, self.before.registers, partial(self.before.load, at))


@cache
def library_summary(name: str) -> Summary | None:
    """For the C library's functions whose use of their pointers is known."""
    name = name.partition("@")[0].removeprefix("__").removesuffix("_chk")
    for pattern, uses in _LIBRARY.items():
        if re.fullmatch(pattern, name):
            registers = map(argument, _ARGUMENTS)
            pairs = zip(uses, registers, strict=False)
            accesses = tuple(Access(use, address, 0) for use, address in pairs if use)
            return Summary(accesses, is_sized=name.startswith("mem"))
    return None


_LIBRARY: dict[str, tuple[Use | None, ...]] = {
    r"mem(p?cpy|move)|st[rp]n?cpy": (Use.STORE, Use.LOAD),
    r"memset": (Use.STORE,),
    r"(mem|b|strn?)cmp": (Use.LOAD, Use.LOAD),
    r"strn?len|(mem|str)chr|strn?dup|f?puts|fwrite": (Use.LOAD,),
    r"p?write(64)?|send(to)?|crc32|adler32": (None, Use.LOAD),
    r"pthread_(mutex|spin|rwlock|cond)_\w+|sched_yield|(u|nano)?sleep|clock_gettime|f?printf": (),
}


class Accesses:
    """Making one evaluates the function. `summary_of` gives None for a call to unknown code."""

    def __init__(
        self, image: Image, function: Function, summary_of: Callable[[Instruction], Summary | None]
    ) -> None:
        self._image = image
        self.function = function
        self.blocks = Blocks(function)
        self._summary_of = summary_of
        # For each loop head, what a round changes, and whether only by stepping it on.
        self._changed: dict[int, dict[Hashable, bool]] = defaultdict(dict)
        for _ in range(_MAX_PASSES):
            self.at: dict[int, list[Access]] = {}
            self.flushed: dict[int, Address] = {}
            self.calls: dict[int, Call] = {}
            self.mfences: set[int] = set()
            self.results: dict[int, Address] = {}  # rax, at each way back to the caller
            self.loop_tests: list[tuple[Address, Address]] = []
            self._clobbers: set[int] = set()
            if not self._evaluate():
                break
        self.calls_to = Counter(call.target for call in self.calls.values())
        self.has_bulk_stores = any(
            use in (Use.STORE, Use.UPDATE) and (address.loops or not size)
            for accesses in self.at.values()
            for use, address, size in accesses
        )

    def summary(self) -> Summary:
        results = set(self.results.values())
        result = results.pop() if len(results) == 1 else None
        if result and (result.loops or result.is_stack):
            result = None
        visible = dict.fromkeys(
            Access(use, address._replace(loops=frozenset()), 0 if address.loops else size)
            for accesses in self.at.values()
            for use, address, size in accesses
            if address.is_known_to_callers or (result and address.terms == result.terms)
        )
        kept = sorted(visible, key=lambda access: access.use is Use.LOAD)[:_MAX_SUMMARY]
        return Summary(tuple(kept), bool(self.mfences), result, _CALLER_SAVED & self._clobbers)

    def _evaluate(self) -> bool:
        """One pass, which takes loops to change only what they are known to. Is that too little?"""
        blocks, is_wrong = self.blocks, False
        assumed: dict[int, State] = {}
        arriving: dict[int, list[State]] = defaultdict(list)
        for start, code in blocks.in_order.items():
            state = _join(start, arriving.pop(start, [])) or self._at_entry(start)
            if start in blocks.back_edges:
                self._enter_loop(start, state)
                assumed[start] = state.copy()
            self._run(code, state)
            for following in blocks.successors[code[-1].address]:
                if following in assumed:
                    is_wrong |= self._widen(following, assumed[following], state)
                else:
                    arriving[following].append(state)
        return is_wrong

    def _at_entry(self, start: int) -> State:
        state = State.at_entry()
        if start != self.function.start:
            for number in _CALLER_SAVED:
                state.registers[number] = made(start, number)
        return state

    def _enter_loop(self, head: int, state: State) -> None:
        for what, steps in self._changed[head].items():
            old = state.load(head, what) if isinstance(what, Address) else None
            if isinstance(what, int):
                old = state.registers[what]
            assert old is not None
            new = old._replace(loops=old.loops | {head}) if steps else made(head, what)
            if isinstance(what, int):
                state.registers[what] = old if old.is_stack and not steps else new
            elif isinstance(what, Address):
                state.store(what, new)

    def _widen(self, head: int, assumed: State, found: State) -> bool:
        changed, is_wider = self._changed[head], False
        pairs: list[tuple[Hashable, Address, Address]] = [
            *zip(range(16), assumed.registers, found.registers, strict=True),
            *(
                (place, assumed.load(head, place), value)
                for place, value in found.memory.items()
                if place in assumed.memory or not (place.is_stack or place.made_at)
            ),
        ]
        for what, old, new in pairs:
            if old != new and changed.get(what, True):
                steps = old.terms <= new.terms if old.terms else not new.terms
                is_wider |= changed.get(what) != steps
                changed[what] = steps
        return is_wider

    def _run(self, code: list[Instruction], state: State) -> None:
        prepared: set[int] = set()
        for instruction in code:
            at = instruction.address
            if instruction.flow is Flow.NEXT:
                self._note_accesses(instruction, state)
                state.step(instruction)
                prepared.update(semantics_of(instruction.data).written)
            elif instruction.flow is Flow.RETURN:
                self.results[at] = state.registers[RAX]
            elif instruction.flow is Flow.CALL:
                self._call(instruction, state, prepared)
                self._clobbers |= prepared
                prepared.clear()
            elif self.blocks.leaves(instruction):
                self._call(instruction, state.copy(), prepared)
                self.results[at] = self.calls[at].result
        self._clobbers |= prepared

    def _note_accesses(self, instruction: Instruction, state: State) -> None:
        at, meaning = instruction.address, semantics_of(instruction.data)
        if instruction.kind is SiteKind.MFENCE:
            self.mfences.add(at)
        elif instruction.decoded.mnemonic == Mnemonic.CMP and self.blocks.back_edges:
            first, second = state.operands(instruction)
            if first.loops != second.loops:
                self.loop_tests += [(first, second), (second, first)]
        for access in meaning.accesses:
            address = state.address(instruction, access.place)
            if meaning.effect is Effect.FLUSH:
                self.flushed[at] = address
            elif not address.is_stack:
                is_update = access.reads and meaning.effect is not Effect.LOCKED
                use = (Use.UPDATE if is_update else Use.STORE) if access.writes else Use.LOAD
                self.at.setdefault(at, []).append(Access(use, address, access.size))

    def _call(self, instruction: Instruction, state: State, prepared: set[int]) -> None:
        at, before = instruction.address, state.copy()
        target = ZERO.plus(instruction.target or 0)
        if instruction.target is None:
            target = state.operands(instruction)[0]
        summary = self._summary_of(instruction)
        if summary is None:
            # A program that picks its flush at start-up may pick its fence too.
            place = target.loaded_from
            is_picked = place is not None and not place.terms
            summary = Summary(tuple(self._given(prepared, state)), has_mfence=is_picked)
        call = Call(before, target, made(at, RAX))
        for number in summary.clobbers:
            state.registers[number] = made(at, number)
        if summary.result is not None:
            state.registers[RAX] = call.value_of(summary.result, at)
        self.calls[at] = call._replace(result=state.registers[RAX])
        self._clobbers |= summary.clobbers
        if summary.has_mfence:
            self.mfences.add(at)
        length = before.registers[RDX]
        is_fixed = summary.is_sized and not length.terms and not length.loops
        for use, inner, size in summary.accesses:
            address = call.value_of(inner, at)
            if not address.is_stack:
                self.at.setdefault(at, []).append(
                    Access(use, address, length.offset if is_fixed else size)
                )
            elif use is not Use.LOAD:
                state.store(address, made(at, address))

    def _given(self, prepared: Iterable[int], state: State) -> Iterator[Access]:
        """A register past the last one that was set for a call holds something left over. One
        past a format string is only printed."""
        count = max((_ARGUMENTS.index(n) for n in prepared if n in _ARGUMENTS), default=0) + 1
        for number in _ARGUMENTS[:count]:
            value = state.registers[number]
            if not value.terms and self._image.is_read_only(value.offset):
                if b"%" in self._image.read(value.offset, _LONGEST_FORMAT).partition(b"\0")[0]:
                    return
            yield Access(Use.GIVEN, argument(number), 0)


def _join(at: int, states: list[State]) -> State | None:
    if not states:
        return None
    joined = states[0].copy()
    for other in states[1:]:
        if other.registers != joined.registers:
            pairs = enumerate(zip(joined.registers, other.registers, strict=True))
            joined.registers = [_either(at, number, *pair) for number, pair in pairs]
        if other.memory != joined.memory:
            joined.memory = {
                place: _either(at, place, value, other.memory[place])
                for place, value in joined.memory.items()
                if place in other.memory
            }
    return joined


def _either(at: int, what: Hashable, first: Address, second: Address) -> Address:
    if first == second:
        return first
    # A pointer that a loop has stepped on, met by the path that skips the loop.
    if first.terms == second.terms and (first.loops or second.loops):
        return Address(first.terms, min(first.offset, second.offset), first.loops | second.loops)
    return made(at, what)
