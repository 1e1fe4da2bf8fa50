"""Follows one flushed line through one function: is it loaded again, and was it stored to?"""

from collections import deque
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from bento.binary.facts.invalidation.accesses import Accesses
from bento.binary.facts.invalidation.addresses import ZERO, Address, argument
from bento.binary.facts.invalidation.callees import CalleeOf, Descent, ingredients
from bento.binary.facts.invalidation.summaries import Access, Use
from bento.binary.facts.semantics import RAX
from bento.binary.facts.values import LINE

# How far a range of unknown length is taken to reach behind a pointer.
_LONG = 4096
# The walks of one function share these steps, which keeps the work linear in its flushes.
_STEPS, _MIN_STEPS = 100_000, 32
# How often a line is followed from one name to another.
_MAX_RENAMINGS = 2
_RESULT = argument(RAX)


class Flush(NamedTuple):
    """A flush, or a call that makes one, of lines that nothing is yet known to have stored to."""

    address: Address
    size: Address | None = ZERO.plus(LINE)  # None for a range of unknown length
    # The offsets from `address` of earlier loads, if every path has one. They excuse the flush.
    loaded: frozenset[int] | None = None
    is_all_loaded: bool = False  # whether those loads step through the range with the flush
    is_fenced: bool = False  # whether an mfence follows it
    is_result: bool = False  # whether the address is relative to what the function returns


class Fate(NamedTuple):
    is_stored: bool = False
    is_reloaded: bool = False
    fences: frozenset[int] = frozenset()  # the first that follow it, or calls that make them
    for_callers: tuple[Flush, ...] = ()


def flush_at(accesses: Accesses, at: int) -> Flush | None:
    address = accesses.flushed.get(at)
    return None if address is None else Flush(address)


def flush_by_call(accesses: Accesses, at: int, inner: Flush) -> Flush | None:
    call = accesses.calls.get(at)
    if call is None:
        return None
    if inner.is_result:
        return inner._replace(address=call.result.plus(inner.address.offset), is_result=False)
    size = inner.size and call.value_of(inner.size, at)
    return inner._replace(address=call.value_of(inner.address, at), size=size)


class Walk:
    def __init__(self, accesses: Accesses, at: int, flush: Flush, callee_of: CalleeOf) -> None:
        self._callee_of = callee_of
        self._accesses, self._blocks, self._at = accesses, accesses.blocks, at
        self._flush, self._address = flush, flush.address
        self._made_at = flush.address.made_at
        self._own_call = accesses.calls.get(at)
        call = self._own_call
        alike = accesses.calls_to[call.target] if call else len(accesses.flushed)
        accesses.walks += 1
        self._limit = max(_MIN_STEPS, _STEPS // max(alike, accesses.walks))
        self._accessed = accesses.on_stack if flush.address.is_stack else accesses.at
        self._steps_left = [4 * self._limit]  # shared with the walks under other names
        self._size = size = self._size_with_loops()
        if (lowest := self._end_of_descent()) is not None:
            self._address, self._made_at = lowest, lowest.made_at
            self._size = size = flush.address.add(lowest, -1).first.add(flush.size or ZERO)
        self._is_range = size != ZERO.plus(LINE)
        self._reach = _LONG if self._address.terms else LINE
        if size is not None and not size.terms and not size.loops:
            self._reach = max(size.offset, LINE)
        self._rounds = self._loop_that_reads_each_line()

    def fate(self) -> Fate:
        fate = self._follow()
        # No caller can load a line of this frame.
        return Fate(is_stored=True) if self._address.is_stack and not fate.is_reloaded else fate

    def _follow(self) -> Fate:
        loaded = self._flush.loaded
        is_clean, loads = self._before([self._at], stops_at_loads=True)
        if not is_clean:
            is_unstored, more = self._before(list(loads), stops_at_loads=False)
            if not is_unstored:
                return Fate(is_stored=True)
            offsets = (offset for each in (*loads.values(), *more.values()) for offset in each)
            loaded = frozenset(offsets).union(loaded or ())
            loops = map(self._blocks.loop, self._address.loops)
            if any(self._at in loop and loop.issuperset(loads) for loop in loops):
                self._flush = self._flush._replace(is_all_loaded=True)
        if self._accesses.has_bulk_stores and self._is_filled_by_a_loop():
            return Fate(is_stored=True)
        return self._after(loaded, self._at, self._flush.is_fenced, _MAX_RENAMINGS)

    def _size_with_loops(self) -> Address | None:
        address = self._address
        is_in_loop = any(self._at in self._blocks.loop(head) for head in address.loops)
        if not is_in_loop or address.is_from_a_list:
            return self._flush.size
        for moving, limit in self._accesses.loop_tests[: self._limit]:
            if moving.terms == address.terms == limit.terms & address.terms:
                if moving.loops & address.loops - limit.loops:
                    size = limit.add(address, -1).first
                    return size if size.terms or size.offset > 0 else None
        return None

    def _end_of_descent(self) -> Address | None:
        """Where a loop that steps downwards stops. Its test may let one more round run."""
        address = self._address
        heads = {head for head in address.loops if self._at in self._blocks.loop(head)}
        for moving, limit in self._accesses.loop_tests[: self._limit] if address.stride < 0 else ():
            if moving.stride and moving.loops & heads - limit.loops:
                scale, rest = divmod(address.stride, moving.stride)
                lowest = address.add(limit.add(moving, -1), scale).plus(address.stride)
                if not rest and bool(lowest.terms) == bool(address.terms):
                    return lowest._replace(loops=address.loops, stride=0)
        return None

    def _loop_that_reads_each_line(self) -> set[int]:
        """The loop, if any, in whose every round a new element is flushed and then loaded."""
        flushed = self._flush.address
        for loop in map(self._blocks.loop, sorted(flushed.loops)):
            if self._at in loop and any(
                use is Use.LOAD
                and (address.terms, address.loops) == (flushed.terms, flushed.loops)
                and 0 <= address.offset - flushed.offset < LINE
                for at in self._rest_of_round(loop)
                for use, address, _ in self._accessed.get(at, ())
            ):
                return loop
        return set()

    def _rest_of_round(self, loop: set[int]) -> set[int]:
        seen, waiting = set[int](), [self._at]
        while waiting and len(seen) <= self._limit:
            address = waiting.pop()
            for later in self._blocks.successors[address]:
                if later in loop and later not in seen and not self._moves_on(address, later):
                    seen.add(later)
                    waiting.append(later)
        return seen

    def _before(self, starts: list[int], stops_at_loads: bool) -> tuple[bool, dict[int, list[int]]]:
        """Whether some path gets here with no store to the line, and the loads on such paths."""
        blocks, seen, waiting = self._blocks, set[int](), starts
        is_reached, loads = False, {}
        while waiting:
            address = waiting.pop()
            is_entry = address in self._accesses.function.entries
            if is_entry or address in self._made_at or len(seen) > self._limit:
                is_reached = True
                if stops_at_loads or not is_entry:
                    continue
            for earlier in blocks.predecessors[address]:
                if earlier in seen or self._moves_on(earlier, address):
                    continue
                seen.add(earlier)
                if self._stores(earlier, Use.UPDATE):
                    continue
                if offsets := self._loads(earlier):
                    loads[earlier] = offsets
                if earlier == self._at and (offsets or not stops_at_loads):
                    is_reached |= not stops_at_loads  # a loop that polls
                if not (offsets and stops_at_loads):
                    waiting.append(earlier)
        return is_reached, loads

    def _moves_on(self, source: int, head: int) -> bool:
        """Whether the flush names another line beyond this edge."""
        return self._accesses.moves(self._address, source, head)

    def _is_filled_by_a_loop(self) -> bool:
        """A path that skips such a loop because it has no round has nothing to flush either. One
        that skips it for another reason, or comes from the flush itself, may be a reader's."""
        fills = set(filter(self._fills, self._leading_to({self._at})))
        if not fills:
            return False
        ahead, seen, waiting = self._leading_to(fills), set[int](), [self._at]
        while waiting and len(seen) <= self._limit:
            address = waiting.pop()
            if address in self._accesses.function.entries or address in self._made_at:
                return False
            for earlier in self._blocks.predecessors[address]:
                is_empty = earlier in ahead and address not in ahead and self._counts(earlier)
                if is_empty or self._moves_on(earlier, address):
                    continue
                if earlier == self._at:
                    return False
                if earlier not in seen and earlier not in fills and not self._stores(earlier):
                    seen.add(earlier)
                    waiting.append(earlier)
        return True

    def _counts(self, branch: int) -> bool:
        """Whether it decides by a loop's counter, or by what a limit or the size is made of."""
        limits = [limit for _, limit in self._accesses.loop_tests[: self._limit]]
        known = {term for each in (*limits, self._size or ZERO) for term in ingredients(each)}
        compared = self._accesses.compared.get(branch, ())
        return any(each.loops or not known.isdisjoint(ingredients(each)) for each in compared)

    def _fills(self, at: int) -> bool:
        return any(
            use in (Use.STORE, Use.UPDATE)
            and (address.loops - self._address.loops or (not size and self._is_range))
            for use, address, size in self._on_the_line(at)
        )

    def _leading_to(self, ends: set[int]) -> set[int]:
        """Within one round of any loop around the flush."""
        blocks, seen, waiting = self._blocks, set(ends), sorted(ends)
        while waiting and len(seen) <= self._limit:
            address = waiting.pop()
            for earlier in blocks.predecessors[address] if address not in self._made_at else ():
                is_next_round = blocks.closes_loop(earlier, address)
                if earlier in seen or (is_next_round and self._at in blocks.loop(address)):
                    continue
                seen.add(earlier)
                waiting.append(earlier)
        return seen

    def _after(
        self, loaded: frozenset[int] | None, start: int, is_fenced: bool, renamings: int
    ) -> Fate:
        """It starts behind the instruction at `start`, or just before that at `~start`."""
        accesses, blocks = self._accesses, self._blocks
        fences: set[int] = set()
        for_callers: dict[Flush, None] = {}
        # Each is an instruction, whether an mfence came before, and whether the address moved on.
        # The nearest come first, since a walk may run out of steps.
        waiting, seen = deque([(start, is_fenced, False)]), set[tuple[int, bool, bool]]()
        is_reloaded = False
        descent = Descent(self._address, self._touches, self._callee_of, self._limit)
        while waiting and len(seen) <= self._limit:
            address, is_fenced, has_moved = waiting.popleft()
            self._steps_left[0] -= 1
            if address in accesses.results:
                left = self._flush._replace(loaded=loaded, is_fenced=is_fenced)
                for_callers |= dict.fromkeys(self._as_callers_see(left, accesses.results[address]))
            for later in blocks.successors[address] if address >= 0 else [~address]:
                moved = has_moved or self._moves_on(address, later)
                for walk in self._under_new_names(address, later) if renamings else ():
                    fate = walk._after(loaded, ~later, is_fenced, renamings - 1)
                    is_reloaded |= fate.is_reloaded
                    for_callers |= dict.fromkeys(fate.for_callers)
                if (later, is_fenced, moved) in seen or (later in self._made_at and address >= 0):
                    continue
                seen.add((later, is_fenced, moved))
                offsets = [] if moved or is_reloaded else self._loads_in_callee(later, descent)
                if offsets and not self._is_excused(offsets, loaded, is_fenced):
                    is_reloaded = True
                if self._stores(later) and not self._is_called_through(later):
                    continue
                offsets = self._loads(later, Use.UPDATE, has_moved=moved) or self._sweeps(later)
                if offsets and not self._is_excused(offsets, loaded, is_fenced):
                    is_reloaded = True
                    continue
                if self._stores(later, Use.UPDATE):
                    continue
                kind = accesses.function.instructions[later].kind
                is_call_that_fences = later in accesses.mfences and later in accesses.calls
                if (is_call_that_fences or (kind and not kind.is_flush)) and not is_fenced:
                    fences.add(later)
                waiting.append((later, is_fenced or later in accesses.mfences, moved))
        return Fate(False, is_reloaded, frozenset(fences), tuple(for_callers))

    def _loads_in_callee(self, at: int, descent: Descent) -> list[int]:
        loads = descent.first_loads(self._accesses, at)
        return [address.offset - self._address.offset for address in loads]

    def _is_excused(
        self, offsets: list[int], loaded: frozenset[int] | None, is_fenced: bool
    ) -> bool:
        """An earlier load excuses those of its own line, but not its own bytes behind an mfence."""
        if loaded is None or (is_fenced and not loaded.isdisjoint(offsets)):
            return False
        if self._flush.is_all_loaded or not self._is_range:
            return True
        return all(any(abs(later - earlier) < LINE for earlier in loaded) for later in offsets)

    def _is_called_through(self, at: int) -> bool:
        """Such a call loads its target before the callee can store anything."""
        read = self._accesses.targets_read.get(at)
        return read is not None and read in self._on_the_line(at)

    def _under_new_names(self, source: int, target: int) -> Iterator["Walk"]:
        """Where paths meet, a pointer that differs among them gets a name of its own."""
        address = self._address
        for old, new in self._accesses.renamed.get((source, target), ()):
            is_near = abs(gap := address.offset - old.offset) < LINE or (old.terms and gap > 0)
            if old.terms == address.terms and is_near and self._steps_left[0] > 0:
                walk = copy(self)
                walk._address, walk._made_at = new.plus(gap), new.made_at
                yield walk

    def _as_callers_see(self, flush: Flush, result: Address) -> Iterator[Flush]:
        address = self._address.first
        size = self._size if self._size and self._size.is_known_to_callers else None
        handed_out = (value.terms for value in self._accesses.handed_out.values())
        if address.is_known_to_callers or address.terms in handed_out:
            yield flush._replace(address=address, size=size)
        if address.terms and address.terms == result.terms:
            relative = _RESULT.plus(address.offset - result.offset)
            size = None if size is None or size.terms else size
            yield flush._replace(address=relative, size=size, is_result=True)

    def _stores(self, at: int, also: Use = Use.STORE) -> bool:
        return any(
            each.use in (Use.STORE, Use.GIVEN, also) and not self._sets_one_of_many(at, each)
            for each in self._on_the_line(at)
        )

    def _sets_one_of_many(self, at: int, store: Access) -> bool:
        """As `p[me] = 1` does, where the other elements are flushed in order to be loaded."""
        if not 0 < store.size <= LINE or store.address.loops:
            return False
        if self._rounds:
            return at not in self._rounds
        indexes = store.address.terms - self._address.terms
        is_indexed = self._address.terms < store.address.terms
        return is_indexed and all(weight >= self._reach for _, weight in indexes)

    def _loads(self, at: int, also: Use = Use.LOAD, has_moved: bool = False) -> list[int]:
        return [
            address.offset - self._address.offset
            for use, address, _ in self._on_the_line(at)
            if use in (Use.LOAD, also) and not (has_moved and address.loops & self._address.loops)
        ]

    def _sweeps(self, at: int) -> list[int]:
        """Loads that start below the line and go on for an unknown length, as a loop's do."""
        flushed = self._address
        return [
            0
            for use, address, size in self._accesses.at.get(at, ())
            if use is Use.LOAD and address.terms == flushed.terms
            if not address.loops & flushed.loops
            if not size or address.stride > 0
            if 0 < flushed.offset - address.offset < (_LONG if flushed.terms else 0)
        ]

    def _on_the_line(self, at: int) -> list[Access]:
        if at not in self._accessed:
            return []
        found = [access for access in self._accessed[at] if self._touches(access)]
        call = self._accesses.calls.get(at) if found and self._own_call else None
        if call and self._own_call and call.target == self._own_call.target:
            # The same helper again, which is given the pointer only to flush it.
            return [access for access in found if access.use is not Use.GIVEN]
        return found

    def _touches(self, access: Access) -> bool:
        """A load must be shown to lie in the line; a store, only to be near it."""
        flushed, address = self._address, access.address
        start, end = flushed.offset, flushed.offset + self._reach
        is_load = access.use is Use.LOAD
        if flushed.is_stack:
            return self._overlaps_in_frame(access)
        if address.terms != flushed.terms:
            if self._is_counted_from_the_end(address):
                return True
            is_indexed = flushed.terms < address.terms and (self._is_range or not is_load)
            is_part = bool(address.terms) and address.terms < flushed.terms and not access.size
            if not is_indexed and not (is_part and not is_load):
                return False
        if access.use is Use.GIVEN and address.terms:
            # Only an element of the same variable is near a fixed address.
            return address.offset < end and (bool(flushed.terms) or address.offset > start - _LONG)
        if not is_load or not flushed.terms:
            start -= start % LINE
        if not self._is_range and not flushed.terms:
            end = start + LINE
        length = access.size or (LINE if is_load or not address.terms else _LONG)
        return address.offset < end and address.offset + length > start

    def _overlaps_in_frame(self, access: Access) -> bool:
        """What is merely near a variable on the stack is another variable."""
        start, offset = self._address.offset, access.address.offset
        is_fixed = self._is_range and self._size is not None and not self._size.terms
        size = self._size.offset if self._size and is_fixed else 1
        return offset < start + size and start < offset + (access.size or 1)

    def _is_counted_from_the_end(self, address: Address) -> bool:
        """As `p[size - 1]` is."""
        if not self._size or not self._size.terms:
            return False
        gap = address.add(self._address, -1).add(self._size, -1)
        return not gap.terms and -LINE <= gap.offset < 0
