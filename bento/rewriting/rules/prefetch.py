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
from bento.binary.facts.expressions import birth, likeness
from bento.binary.facts.graph import Edge, Node
from bento.binary.facts.semantics import RSP, Effect
from bento.binary.facts.signatures import SHORT_IN_LIBPMEM
from bento.binary.facts.values import LINE, ZERO, Value, distance
from bento.rewriting.rules.draft import Draft, Insert, Remark, Step
from bento.rewriting.rules.ops import Prefetch, PrefetchRange, StreamingCopy

PREFETCH, PREFETCHED = "prefetch", "its lines are prefetched"
# An object no larger than this is taken to be aligned well enough not to straddle two lines.
_ALIGNED = 16
_WORD = 8
_SCALES = (1, 2, 4, 8)
_MAX_OFFSET = 1 << 30


class _Wanted(NamedTuple):
    """Prefetches at `start` plus each offset, or over `size` bytes if it is not fixed."""

    write: Range
    offsets: list[int]
    must_pass_barrier: bool = False


def prefetch(draft: Draft) -> Iterator[Step]:
    if not draft.settings.cpu.prefetch_pays:
        return
    accesses = Accesses(draft.graph, draft.facts.callees)
    prefetcher = _Prefetcher(draft, accesses)
    # The graph must not change under the analysis.
    placed = [(write, *found) for write in accesses.all_writes() if (found := prefetcher.at(write))]
    for write, node, ops in placed:
        yield Remark(write.node, PREFETCHED)
        for op in ops:
            for before in list(node.predecessors):
                yield Insert(Edge(before, node), op, PREFETCH)


class _Prefetcher:
    def __init__(self, draft: Draft, accesses: Accesses) -> None:
        self._draft = draft
        self._accesses = accesses
        self._guesses, self._dominators = accesses.guesses, accesses.dominators
        loops = self._dominators.loops
        self._flushing_loops = {head for node in accesses.flushes for head in loops(node)}
        self._streamed = {likeness(r.start).terms for n, r in accesses.streams.items() if loops(n)}

    def at(self, write: Range) -> tuple[Node, list[Prefetch | PrefetchRange]] | None:
        """The prefetches for a write, and the node that they go before."""
        if self._accesses.is_fixed(write.start) or likeness(write.start).terms in self._streamed:
            return None
        flush = self._accesses.flush_of(write, self._is_converted)
        if flush is None or (whole := self._over_its_loop(write, flush)) is None:
            return None
        if isinstance(self._draft.ops.get(write.node), StreamingCopy):
            whole = whole._replace(limit=SHORT_IN_LIBPMEM)
        if whole.size is not None and whole.size.terms:
            return self._place_range(whole)
        if (whole.fixed_size or 0) > whole.limit:
            return None
        wanted = self._untouched(whole, flush)
        return self._place(wanted) if wanted.offsets else None

    def _is_converted(self, flush: Node) -> bool:
        if is_call(flush):
            return not self._draft.skip_reason(flush)
        return flush not in self._draft.left_alone

    def _over_its_loop(self, write: Range, flush: Range) -> Range | None:
        """A loop that fills a range is treated as a copy, where its size is known."""
        loops, size = self._dominators.loops(write.node), write.fixed_size
        if not loops or loops[0] in self._flushing_loops or is_call(write.node) or size is None:
            return write
        progress = self._guesses.progress(write.start, loops[0])
        if progress is None:
            return write if size >= _WORD else None
        if not 0 < progress.stride < LINE:
            return write if abs(progress.stride) not in range(1, _WORD) else None
        gap = distance(likeness(flush.start), likeness(progress.first))
        if flush.fixed_size and gap is not None and gap < flush.fixed_size:
            size = flush.fixed_size - gap
        elif size >= _WORD:
            return write
        before = next(self._dominators.above(loops[0]), None)
        return before and Range(before, progress.first, ZERO.plus(size))

    def _untouched(self, write: Range, flush: Range) -> _Wanted:
        start, size = write.start, write.fixed_size or 1
        offsets = list(range(0, size, LINE))
        last = size - 1
        if (size > _ALIGNED and last - offsets[-1] >= _ALIGNED and flush.fixed_size != 1) or (
            start.offset + last
        ) // LINE != (start.offset + offsets[-1]) // LINE:
            offsets.append(last)
        # The last field of an object that may straddle two lines.
        gap = distance(likeness(flush.start), likeness(start))
        is_tail = (
            gap is not None
            and gap >= _ALIGNED
            and 0 <= (flush.fixed_size or 0) - gap - size < _WORD
        )
        is_past_barrier = is_loaded_here = False
        for node in (write.node, *self._dominators.above(write.node)):
            is_past_barrier |= node is not write.node and self._is_barrier(node)
            for touch in self._touches(node, write, with_stores=not is_tail):
                if touch.start.terms != start.terms:
                    continue
                first = touch.start.offset // LINE
                lines = range(first, (touch.start.offset + (touch.fixed_size or 1) - 1) // LINE + 1)
                rest = [n for n in offsets if (start.offset + n) // LINE not in lines]
                if touch is self._accesses.loads.get(node) and not is_past_barrier:
                    is_loaded_here |= not rest
                elif not (offsets := rest):
                    return _Wanted(write, [])
        return _Wanted(write, offsets, is_loaded_here)

    def _touches(self, node: Node, write: Range, with_stores: bool) -> Iterator[Range]:
        accesses = self._accesses
        # A locked instruction cannot start its load early.
        if node in accesses.loads and not (node is write.node and node.effect is Effect.LOCKED):
            yield accesses.loads[node]
        if node in accesses.streams:
            yield accesses.streams[node]
        if with_stores:
            for other in accesses.writes.get(node, ()):
                if (node, other.start) == (write.node, write.start):
                    break
                yield other
        if node is not write.node:
            yield from (r for r in accesses.flushes.get(node, ()) if not r.is_tentative)

    def _is_barrier(self, node: Node) -> bool:
        """A fence that later loads wait for. The program's own locked instructions may take a
        lock, and until then the line is in use by the holder."""
        return node.effect is Effect.MFENCE or (
            node.effect is Effect.LOCKED and not node.instruction
        )

    def _places(self, write: Range) -> Iterator[Node]:
        """The nodes that a prefetch may go before, from the latest."""
        dominators = self._dominators
        born = max(birth(write.start), birth(write.size or ZERO))
        loops = set(dominators.loops(write.node))
        for node in dominators.leading_to(write.node):
            if dominators.rank[node] < born:
                return
            is_guarded = any(other.instruction is node.instruction for other in node.predecessors)
            if not node.predecessors or (node.instruction and is_guarded):
                continue
            if loops.issuperset(dominators.loops(node)):
                if len(node.predecessors) == 1 or node is write.node:
                    yield node

    def _place(self, wanted: _Wanted) -> tuple[Node, list[Prefetch | PrefetchRange]] | None:
        write, best = wanted.write, None
        registers, op = None, None
        for node in self._places(write):
            if (found := self._guesses.before(node)) is not registers:
                registers, op = found, _operand(write.start, found)
            if op is not None:
                best = node, op
        if best is None:
            instruction = write.node.instruction
            if instruction is None or self._guesses.operand_address(write.node) != write.start:
                return None
            best = write.node, Prefetch(instruction)
        node, op = best
        if wanted.must_pass_barrier and not self._has_barrier(node, write.node):
            return None
        return node, [replace(op, offset=op.offset + offset) for offset in wanted.offsets]

    def _has_barrier(self, first: Node, last: Node) -> bool:
        rank = self._dominators.rank
        return any(
            self._is_barrier(n) for n in self._dominators.above(last) if rank[n] >= rank[first]
        )

    def _place_range(self, write: Range) -> tuple[Node, list[Prefetch | PrefetchRange]] | None:
        candidates = []
        for node in self._places(write):
            registers = self._guesses.before(node)
            op = _operand(write.start, registers)
            if op is not None and op.index < 0 and write.size in registers:
                size = registers.index(write.size)
                candidates.append((node, PrefetchRange(op.base, size, write.limit, op.offset)))
        for node, whole in reversed(candidates):
            if self._draft.liveness.are_flags_dead_before(node):
                return node, [whole]
        return None


def _operand(address: Value, registers: list[Value]) -> Prefetch | None:
    """An operand that names the address with the values that the registers hold."""
    bases = {value.terms: n for n, value in enumerate(registers) if n != RSP and value.terms}

    def based(rest: Value | None, index: int = -1, scale: int = 1) -> Prefetch | None:
        if rest is None or rest.terms not in bases:
            return None
        offset = rest.offset - registers[base := bases[rest.terms]].offset
        is_near = abs(offset) < _MAX_OFFSET
        return Prefetch(offset=offset, base=base, index=index, scale=scale) if is_near else None

    weights = dict(address.terms)
    found = based(address)
    for terms, index in bases.items() if len(weights) > 1 else ():
        symbol, weight = terms[0]
        scale, remainder = divmod(weights.get(symbol, 0), weight)
        if found is None and scale in _SCALES and not remainder:
            found = based(address.add(registers[index], -scale), index, scale)
    return found
