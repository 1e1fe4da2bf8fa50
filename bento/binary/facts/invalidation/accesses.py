"""The loads and stores of a function, with those that its calls make through their arguments."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from iced_x86 import Mnemonic

from bento.binary import isa
from bento.binary.elf import Image
from bento.binary.facts.invalidation.addresses import (
    RETURN_ADDRESS,
    ZERO,
    Address,
    argument,
    in_caller,
    made,
)
from bento.binary.facts.invalidation.blocks import Blocks
from bento.binary.facts.invalidation.parameters import ARGUMENTS
from bento.binary.facts.invalidation.registers import State
from bento.binary.facts.invalidation.summaries import (
    CALLER_SAVED,
    Access,
    Summary,
    Use,
    printed_strings,
)
from bento.binary.facts.semantics import RAX, RDX, RSP, Effect, semantics_of
from bento.binary.facts.values import LINE
from bento.binary.flow import Flow, Function, Instruction, SiteKind

_MAX_PASSES, _PEELED = 6, 8
_LONGEST_FORMAT = 256
_MAX_SUMMARY = 96
_CHOICES = isa.mnemonics("CMOV")
# These leave flags that compare their result with zero.
_COUNTDOWNS = (Mnemonic.TEST, Mnemonic.SUB, Mnemonic.DEC, Mnemonic.ADD)


class Call(NamedTuple):
    before: State
    target: Address
    result: Address

    def value_of(self, value: Address, at: int) -> Address:
        return in_caller(value, at, self.before.registers, partial(self.before.load, at))


class Accesses:
    """Making one evaluates the function. `summary_of` gives None for a call to unknown code, and
    `unread` the argument registers that the code at an address has no use for."""

    def __init__(
        self,
        image: Image,
        function: Function,
        summary_of: Callable[[Instruction], Summary | None],
        unread: Callable[[int], frozenset[int]],
    ) -> None:
        self._image = image
        self._unread = unread
        self.function = function
        self.blocks = Blocks(function)
        self._summary_of = summary_of
        # For each loop head, what a round changes, and whether only by stepping it on.
        self._changed: dict[int, dict[Hashable, bool]] = defaultdict(dict)
        self._strides: dict[tuple[int, Hashable], int] = {}
        for _ in range(_MAX_PASSES):
            self.at: dict[int, list[Access]] = {}
            self.on_stack: dict[int, list[Access]] = {}
            self.targets_read: dict[int, Access] = {}  # by each call or jump through memory
            self.flushed: dict[int, Address] = {}
            self.calls: dict[int, Call] = {}
            self.mfences: set[int] = set()  # with what compilers put in their place
            self.results: dict[int, Address] = {}  # rax, at each way back to the caller
            self.loop_tests: list[tuple[Address, Address]] = []
            self.compared: dict[int, list[Address]] = {}  # what each branch decides by
            # For each edge into a meeting of paths or a cmov: the values that get new names there.
            self.renamed: dict[tuple[int, int], list[tuple[Address, Address]]] = defaultdict(list)
            # For each edge back to a loop's head: the stepping values, and whether it steps them.
            self._stepped: dict[tuple[int, int], list[tuple[Address, bool]]] = {}
            self.handed_out: dict[Address, Address] = {}  # through a pointer that it was given
            self._clobbers: set[int] = set()
            if not self._evaluate():
                break
        self.calls_to = Counter(call.target for call in self.calls.values())
        self.walks = 0  # how many flushes have been followed through it
        self.has_bulk_stores = any(
            use in (Use.STORE, Use.UPDATE) and (address.loops or not size)
            for accesses in self.at.values()
            for use, address, size in accesses
        )

    @cached_property
    def striding_flushes(self) -> set[int]:
        """Those that each round of a loop moves by more than a line."""
        flushes = self.flushed.items()
        return {at for at, line in flushes if abs(line.stride) > LINE or line.is_from_a_list}

    def moves(self, address: Address, source: int, head: int) -> bool:
        """Whether an address is another beyond an edge. A loop that waits may share its head with
        the loop around it, and its own way back steps nothing."""
        if head not in address.loops or not self.blocks.closes_loop(source, head):
            return False
        values = self._stepped.get((source, head), [])
        own = [steps for value, steps in values if value.terms and value.terms == address.terms]
        return not values or any(own or [steps for _, steps in values])

    def summary(self) -> Summary:
        results = set(self.results.values())
        result = results.pop() if len(results) == 1 else None
        if result and (result.loops or result.is_stack):
            result = None
        visible = dict.fromkeys(
            Access(use, address.first, 0 if address.loops else size)
            for accesses in self.at.values()
            for use, address, size in accesses
            if address.is_known_to_callers or (result and address.terms == result.terms)
        )
        kept = sorted(visible, key=lambda access: access.use is Use.LOAD)[:_MAX_SUMMARY]
        clobbers, handed_out = CALLER_SAVED & self._clobbers, tuple(self.handed_out.items())
        return Summary(tuple(kept), bool(self.mfences), result, clobbers, handed_out=handed_out)

    def _evaluate(self) -> bool:
        """One pass, which takes loops to change only what they are known to. Is that too little?"""
        blocks, is_wrong = self.blocks, False
        assumed: dict[int, State] = {}
        arriving: dict[int, dict[int, State]] = defaultdict(dict)
        for start, code in blocks.in_order.items():
            sources = arriving.pop(start, {})
            state = _join(start, list(sources.values())) or self._at_entry(start)
            if start in blocks.back_edges:
                self._enter_loop(start, state)
                assumed[start] = state.copy()
            for source, before in sources.items() if len(blocks.predecessors[start]) > 1 else ():
                self._note_new_names(source, start, before, state)
            self._run(code, state)
            for following in blocks.successors[last := code[-1].address]:
                if following in assumed:
                    is_wrong |= self._widen(last, following, assumed[following], state)
                    self._note_new_names(last, following, state, assumed[following])
                else:
                    arriving[following][last] = state
        return is_wrong

    def _note_new_names(self, source: int, at: int, before: State, after: State) -> None:
        pairs = list(zip(before.registers, after.registers, strict=True))
        if before.memory != after.memory:
            pairs += ((before.memory.get(place, new), new) for place, new in after.memory.items())
        self.renamed[source, at] += (pair for pair in pairs if pair[0].terms != pair[1].terms)

    def _at_entry(self, start: int) -> State:
        state = State.at_entry()
        if start != self.function.start:
            for number in CALLER_SAVED:
                state.registers[number] = made(start, number)
        return state

    def _enter_loop(self, head: int, state: State) -> None:
        for what, steps in self._changed[head].items():
            old = state.load(head, what) if isinstance(what, Address) else None
            if isinstance(what, int):
                old = state.registers[what]
            assert old is not None
            stepped = old._replace(loops=old.loops | {head}, stride=self._strides[head, what])
            new = stepped if steps else made(head, what)
            if isinstance(what, int):
                state.registers[what] = old if old.is_stack and not steps else new
            elif isinstance(what, Address):
                state.store(what, new)

    def _widen(self, source: int, head: int, assumed: State, found: State) -> bool:
        changed, is_wider = self._changed[head], False
        pairs: list[tuple[Hashable, Address, Address]] = [
            *zip(range(16), assumed.registers, found.registers, strict=True),
            *(
                (place, assumed.load(head, place), value)
                for place, value in found.memory.items()
                if place in assumed.memory or not (place.is_stack or place.made_at)
            ),
        ]
        self._stepped[source, head] = [(a, a != b) for _, a, b in pairs if head in a.loops]
        for what, old, new in pairs:
            if old != new and changed.get(what, True):
                steps = old.terms <= new.terms if old.terms else not new.terms
                is_wider |= changed.get(what) != steps
                changed[what] = steps
                stride = new.offset - old.offset if old.terms == new.terms else 0
                self._strides.setdefault((head, what), stride)
        return is_wider

    def _run(self, code: list[Instruction], state: State) -> None:
        prepared: set[int] = set()
        compared: list[Address] = []
        for instruction in code:
            at = instruction.address
            if instruction.flow is Flow.BRANCH:
                self.compared[at] = compared
            if instruction.flow is Flow.NEXT:
                if self.blocks.back_edges and instruction.decoded.rflags_modified:
                    compared = state.operands(instruction)
                self._note_accesses(instruction, state)
                self._step(instruction, state)
                prepared.update(semantics_of(instruction.data).written)
            elif instruction.flow is Flow.RETURN:
                self.results[at] = state.registers[RAX]
                self._note_handed_out(state)
            elif instruction.flow is Flow.CALL:
                self._call(instruction, state, prepared)
                self._clobbers |= prepared
                prepared.clear()
            elif self.blocks.leaves(instruction):
                self._call(instruction, left := state.copy(), prepared)
                self._note_handed_out(left)
                self.results[at] = self.calls[at].result
        self._clobbers |= prepared

    def _step(self, instruction: Instruction, state: State) -> None:
        mnemonic, at = instruction.decoded.mnemonic, instruction.address
        choices = state.operands(instruction) if mnemonic in _CHOICES else []
        state.step(instruction)
        if choices:
            chosen = state.operands(instruction)[0]
            self.renamed[at, instruction.end] += ((each, chosen) for each in choices)
        elif mnemonic in _COUNTDOWNS and self.blocks.back_edges:
            following = self.function.instructions.get(instruction.end)
            if following and following.flow is Flow.BRANCH:
                if (count := state.operands(instruction)[0]).stride:
                    self.loop_tests.append((count, ZERO))

    def _note_handed_out(self, state: State) -> None:
        for place, value in state.memory.items():
            if value.terms and not value.is_stack and not value.loops:
                if place.is_known_to_callers and place.arguments:
                    self.handed_out.setdefault(place, value)

    def _note_accesses(self, instruction: Instruction, state: State) -> None:
        at, meaning = instruction.address, semantics_of(instruction.data)
        if instruction.kind is SiteKind.MFENCE or _stands_for_mfence(instruction):
            self.mfences.add(at)
        elif instruction.decoded.mnemonic == Mnemonic.CMP and self.blocks.back_edges:
            first, second = state.operands(instruction)
            if first.loops != second.loops:
                self.loop_tests += [(first, second), (second, first)]
        for access in meaning.accesses:
            address = state.address(instruction, access.place)
            if meaning.effect is Effect.FLUSH:
                self.flushed[at] = address
            else:
                is_update = access.reads and meaning.effect is not Effect.LOCKED
                use = (Use.UPDATE if is_update else Use.STORE) if access.writes else Use.LOAD
                self._note(at, Access(use, address, access.size))

    def _note(self, at: int, access: Access) -> None:
        (self.on_stack if access.address.is_stack else self.at).setdefault(at, []).append(access)

    def _call(self, instruction: Instruction, state: State, prepared: set[int]) -> None:
        at, before = instruction.address, state.copy()
        if instruction.flow is Flow.CALL:
            before.registers[RSP] = before.registers[RSP].plus(-RETURN_ADDRESS)
        target = ZERO.plus(instruction.target or 0)
        if instruction.target is None:
            target = state.operands(instruction)[0]
            for read in (each for each in semantics_of(instruction.data).accesses if each.reads):
                pointer = state.address(instruction, read.place)
                self.targets_read[at] = Access(Use.LOAD, pointer, read.size)
                self._note(at, self.targets_read[at])
        summary = self._summary_of(instruction)
        if summary is None:
            # A program that picks its flush at start-up may pick its fence too.
            place = target.loaded_from
            is_picked = place is not None and not place.terms
            given = tuple(self._given(instruction, prepared, state))
            summary = Summary(given, has_mfence=is_picked)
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
            self._note(at, Access(use, address, length.offset if is_fixed else size))
            if address.is_stack and use is not Use.LOAD:
                state.store(address, made(at, address))
        for inner, value in summary.handed_out:
            if (place := call.value_of(inner, at)).is_stack:
                state.store(place, call.value_of(value, at))

    def _given(self, call: Instruction, prepared: Iterable[int], state: State) -> Iterator[Access]:
        """A register past the last one that was set for a call holds something left over. One
        past a format string is only printed."""
        count = max((ARGUMENTS.index(n) for n in prepared if n in ARGUMENTS), default=0) + 1
        unread = self._unread(call.target) if call.target else ()
        for index, number in enumerate(ARGUMENTS[:count]):
            value = state.registers[number]
            if not value.terms and self._image.is_read_only(value.offset):
                text = self._image.read(value.offset, _LONGEST_FORMAT).partition(b"\0")[0]
                if b"%" in text:
                    yield from printed_strings(text, ARGUMENTS[index + 1 :])
                    return
            if number not in unread:
                yield Access(Use.GIVEN, argument(number), 0)


def _stands_for_mfence(instruction: Instruction) -> bool:
    """gcc and rustc make a full fence of `lock or [rsp], 0`, and timing code uses `cpuid`."""
    if instruction.decoded.has_lock_prefix:
        return all(each.place.base == RSP for each in semantics_of(instruction.data).accesses)
    return instruction.decoded.mnemonic in (Mnemonic.CPUID, Mnemonic.SERIALIZE)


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
        offset, loops = min(first.offset, second.offset), first.loops | second.loops
        return Address(first.terms, offset, loops, first.stride or second.stride)
    # The same where a compiler has peeled a loop's first rounds off.
    gap, low = abs(first.offset - second.offset), min(first.offset, second.offset)
    is_step = gap <= LINE if first.terms else gap == LINE and 0 <= low <= _PEELED * LINE
    if first.terms == second.terms and is_step and not first.is_stack:
        return Address(first.terms, low, frozenset([at]))
    return made(at, what)
