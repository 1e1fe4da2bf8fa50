"""A line that is stored to and then flushed is prefetched, as soon as its address is known.

On Intel, a store behind a pending fence does not start its cache miss until the fence is done. A
prefetch starts it at once, so the miss overlaps the previous write-back. A prefetch cannot fault
and changes nothing that a program or a crash can show, so the rule needs no assumption.

It covers stores and short copies whose flush is in the function, in a helper, or in PMDK. It leaves
out lines that the path has just touched, non-temporal stores, and copies that a library may stream:
those of 256 bytes or more in libpmem, and of over 1 KiB in libc. A size that is not fixed is tested
at run time. A prefetch moves up only as far as every path still goes on to the store, so other
paths pay nothing, and no line is taken from another thread in vain.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from bento.binary.facts.accesses import Accesses, Range, is_call
from bento.binary.facts.dominators import Dominators
from bento.binary.facts.expressions import birth, likeness
from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.semantics import RSP, Effect
from bento.binary.facts.signatures import SHORT_IN_LIBPMEM
from bento.binary.facts.values import LINE, ZERO, Value, distance
from bento.rewriting.rules.draft import Draft, Insert, Remark, Step
from bento.rewriting.rules.ops import Prefetch, PrefetchRange, StreamingCopy

PREFETCH = "prefetch"
_PREFETCHED = "its lines are prefetched"
# An object no larger than this is taken to be aligned well enough not to straddle two lines.
_ALIGNED = 16
_WORD = 8
_SCALES = (1, 2, 4, 8)
_MAX_OFFSET = 1 << 30


class _Placed(NamedTuple):
    before: Node
    ops: list[Prefetch] | list[PrefetchRange]


def prefetch(draft: Draft) -> Iterator[Step]:
    if not draft.settings.cpu.prefetch_pays:
        return
    prefetcher = _Prefetcher(draft, Accesses(draft.graph, draft.facts.callees))
    # The graph must not change under the analysis.
    for store, (node, ops) in prefetcher.plan():
        yield Remark(store, _PREFETCHED)
        for op in ops:
            for before in list(node.predecessors):
                yield Insert(Edge(before, node), op, PREFETCH)


def prefetched(draft: Draft) -> list[Node]:
    """The stores and copies whose lines a draft prefetches."""
    return [node for node, reasons in draft.reasons.items() if _PREFETCHED in reasons]


def only_prefetches(draft: Draft) -> bool:
    return all(isinstance(op, Prefetch | PrefetchRange) for op in draft.ops.values())


def approaches(draft: Draft) -> list[list[int]]:
    """For each prefetched store, the addresses in the function's own code that always lead to it,
    and that every path to it passes. The earliest comes last."""
    dominators = Dominators(draft.graph)
    return [
        [
            node.context.calls[0].address if node.context.call else node.position[0]
            for node in dominators.leading_to(store)
        ]
        for store in prefetched(draft)
    ]


class _Prefetcher:
    def __init__(self, draft: Draft, accesses: Accesses) -> None:
        self._draft = draft
        self._accesses = accesses
        self._guesses, self._dominators = accesses.guesses, accesses.dominators
        loops = self._dominators.loops
        self._flushing_loops = {head for node in accesses.flushes for head in loops(node)}
        self._streamed = {likeness(r.start).terms for n, r in accesses.streams.items() if loops(n)}

    def plan(self) -> list[tuple[Node, _Placed]]:
        """Nothing, if the function would be copied only for what its helpers do by themselves."""
        found, is_needed = [], bool(self._draft.ops)
        for write in self._accesses.all_writes():
            if (
                self._accesses.is_fixed(write.start)
                or likeness(write.start).terms in self._streamed
            ):
                continue
            flush = self._accesses.flush_of(write, self._is_converted)
            if flush is not None and (placed := self._for_write(write, flush)):
                found.append((write.node, placed))
                call = write.node.context.calls[:1]
                is_needed |= not call or call != flush.node.context.calls[:1]
                is_needed |= call != placed.before.context.calls[:1] and self._has_barrier(
                    placed.before, write.node
                )
        return found if is_needed else []

    def _for_write(self, write: Range, flush: Range) -> _Placed | None:
        if (whole := self._over_its_loop(write, flush)) is None:
            return None
        if isinstance(self._draft.ops.get(write.node), StreamingCopy):
            whole = whole._replace(limit=SHORT_IN_LIBPMEM)
        if whole.size is not None and whole.size.terms:
            return self._place_range(whole, whole.size)
        if (whole.fixed_size or 0) > whole.limit:
            return None
        offsets, is_loaded = self._untouched(whole, flush)
        placed = self._place(whole, offsets) if offsets else None
        # A load starts its own miss, unless a full fence holds it back.
        return (
            None
            if placed and is_loaded and not self._has_barrier(placed.before, whole.node)
            else placed
        )

    def _is_converted(self, flush: Node) -> bool:
        if is_call(flush):
            return not self._draft.skip_reason(flush)
        return flush not in self._draft.left_alone

    def _over_its_loop(self, write: Range, flush: Range) -> Range | None:
        """A loop that fills a range is treated as a copy, where its size is known. Otherwise each
        round prefetches, unless that would be many times a line."""
        loops, size = self._dominators.loops(write.node), write.fixed_size
        if not loops or loops[0] in self._flushing_loops or is_call(write.node) or size is None:
            return write
        progress = self._guesses.progress(write.start, loops[0])
        if progress is None or not 0 < progress.stride < LINE:
            step = abs(progress.stride) if progress and progress.stride else size
            return write if step >= _WORD else None
        gap = distance(likeness(flush.start), likeness(progress.first))
        if flush.fixed_size and gap is not None and gap < flush.fixed_size:
            size = flush.fixed_size - gap
        elif progress.stride >= _WORD:
            return write
        before = next(self._dominators.above(loops[0]), None)
        return Range(before, progress.first, ZERO.plus(size)) if before else None

    def _untouched(self, write: Range, flush: Range) -> tuple[list[int], bool]:
        """An offset in each line that needs a prefetch, and whether the path has just loaded it."""
        start, offsets = write.start, _offsets(write, flush)
        with_stores, is_past_barrier, is_loaded = not _may_straddle(write, flush), False, False
        for node in (write.node, *self._dominators.above(write.node)):
            is_past_barrier |= node is not write.node and _is_barrier(node)
            for touch in self._touches(node, write, with_stores):
                if touch.start.terms != start.terms:
                    continue
                first, last = touch.start.offset, touch.start.offset + (touch.fixed_size or 1) - 1
                lines = range(first // LINE, last // LINE + 1)
                rest = [n for n in offsets if (start.offset + n) // LINE not in lines]
                if touch is self._accesses.loads.get(node) and not is_past_barrier:
                    is_loaded |= not rest
                elif not (offsets := rest):
                    return [], False
        return offsets, is_loaded

    def _touches(self, node: Node, write: Range, with_stores: bool) -> Iterator[Range]:
        accesses = self._accesses
        # A locked instruction cannot start its load early.
        if node in accesses.loads and not (node is write.node and node.effect is Effect.LOCKED):
            yield accesses.loads[node]
        if node in accesses.streams:
            yield accesses.streams[node]
        for other in accesses.writes.get(node, ()) if with_stores else ():
            if (node, other.start) == (write.node, write.start):
                break
            yield other
        if node is not write.node:
            yield from (r for r in accesses.flushes.get(node, ()) if not r.is_tentative)

    def _has_barrier(self, first: Node, last: Node) -> bool:
        rank, above = self._dominators.rank, self._dominators.above(last)
        return any(_is_barrier(node) for node in above if rank[node] >= rank[first])

    def _places(self, write: Range) -> Iterator[Node]:
        """The nodes that a prefetch may go before, from the latest."""
        dominators = self._dominators
        born = max(birth(write.start), birth(write.size or ZERO))
        loops = set(dominators.loops(write.node))
        for node in dominators.leading_to(write.node):
            if dominators.rank[node] < born or not node.predecessors:
                return
            is_in_guard = node.instruction and node.predecessors[0].instruction is node.instruction
            is_plain = len(node.predecessors) == 1 or node is write.node
            if is_plain and not is_in_guard and loops.issuperset(dominators.loops(node)):
                yield node

    def _place(self, write: Range, offsets: list[int]) -> _Placed | None:
        best, registers, op = None, None, None
        if write.node.instruction and self._guesses.operand_address(write.node) == write.start:
            best = write.node, Prefetch(write.node.instruction)
        for node in self._places(write):
            if (found := self._guesses.before(node)) is not registers:
                registers, op = found, _operand(write.start, found)
            if op is not None:
                best = node, op
        if best is None:
            return None
        node, first = best
        return _Placed(node, [replace(first, offset=first.offset + offset) for offset in offsets])

    def _place_range(self, write: Range, size: Value) -> _Placed | None:
        for node in reversed(list(self._places(write))):
            registers = self._guesses.before(node)
            op = _operand(write.start, registers) if size in registers else None
            if op is not None and op.index < 0:
                whole = PrefetchRange(op.base, registers.index(size), write.limit, op.offset)
                if self._draft.has_room_for(whole, node):
                    return _Placed(node, [whole])
        return None


def _offsets(write: Range, flush: Range) -> list[int]:
    """Its start is not known to be aligned, so its last byte may lie in one more line."""
    first, size = write.start.offset, write.fixed_size or 1
    offsets, last = list(range(0, size, LINE)), size - 1
    is_long = last - offsets[-1] >= _ALIGNED and flush.fixed_size != 1
    crosses = (first + last) // LINE != (first + offsets[-1]) // LINE
    return [*offsets, last] if is_long or crosses else offsets


def _may_straddle(write: Range, flush: Range) -> bool:
    """Whether it is the last field of an object that need not lie in one line."""
    gap = distance(likeness(flush.start), likeness(write.start))
    if gap is None or gap < _ALIGNED or flush.fixed_size is None:
        return False
    return 0 <= flush.fixed_size - gap - (write.fixed_size or 1) < _WORD


def _is_barrier(node: Node) -> bool:
    """A fence that later loads wait for. The program's own locked instructions do not count: they
    may take a lock, whose holder is still using the line."""
    return node.effect is Effect.MFENCE or (node.effect is Effect.LOCKED and not node.instruction)


def _operand(address: Value, registers: list[Value]) -> Prefetch | None:
    """An operand that names the address with the values that the registers hold."""
    bases = {value.terms: n for n, value in enumerate(registers) if n != RSP and value.terms}

    def based(rest: Value | None, index: int = -1, scale: int = 1) -> Prefetch | None:
        if rest is None or rest.terms not in bases:
            return None
        offset = rest.offset - registers[base := bases[rest.terms]].offset
        is_near = abs(offset) < _MAX_OFFSET
        return Prefetch(offset=offset, base=base, index=index, scale=scale) if is_near else None

    weights, found = dict(address.terms), based(address)
    for terms, index in bases.items() if len(weights) > 1 else ():
        part, weight = terms[0]
        scale, remainder = divmod(weights.get(part, 0), weight)
        if found is None and scale in _SCALES and not remainder:
            found = based(address.add(registers[index], -scale), index, scale)
    return found
