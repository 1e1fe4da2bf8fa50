"""The ranges that a graph probably loads, writes and flushes, its callees' included."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from bento.binary.facts import signatures
from bento.binary.facts.dominators import Dominators, following
from bento.binary.facts.expressions import alternatives, likeness, substituted
from bento.binary.facts.graph import Graph, Node
from bento.binary.facts.guesses import ARGUMENTS, Guesses
from bento.binary.facts.operands import Operation, form_of
from bento.binary.facts.semantics import RCX, RDI, Effect, semantics_of
from bento.binary.facts.signatures import Signature
from bento.binary.facts.values import LINE, ZERO, Value, distance
from bento.binary.flow import Flow

_PAGE = 4096
_ONE_BYTE = ZERO.plus(1)


class Range(NamedTuple):
    node: Node
    start: Value
    size: Value | None  # None if nothing is known of it
    limit: int = signatures.SHORT_IN_LIBC  # a longer write may go past the cache
    is_tentative: bool = False  # a call through a pointer, which may not be a flush at all

    @property
    def fixed_size(self) -> int | None:
        return None if self.size is None or self.size.terms else self.size.offset


class Summary(NamedTuple):
    """What a function does with its `arguments`, as it names them itself."""

    arguments: tuple[Value, ...] = ()
    flushes: tuple[Range, ...] = ()
    writes: tuple[Range, ...] = ()


class Callees(Protocol):
    def named(self, node: Node) -> Signature | None:
        """The library function that a call or a jump goes to."""

    def pointed_to(self, node: Node, guesses: Guesses) -> tuple[Signature, bool] | None:
        """The same for a pointer, and whether that is only a possibility."""

    def flusher(self, node: Node) -> Summary | None: ...

    def writer(self, node: Node) -> Summary | None: ...


class Accesses:
    def __init__(self, graph: Graph, callees: Callees) -> None:
        self.dominators = Dominators(graph)
        self.guesses = Guesses(self.dominators, lambda node: _is_copy(callees.named(node)))
        self.loads: dict[Node, Range] = {}
        self.streams: dict[Node, Range] = {}  # non-temporal stores
        self.writes: dict[Node, list[Range]] = defaultdict(list)
        self.flushes: dict[Node, list[Range]] = defaultdict(list)
        self._comparisons: dict[Node, list[Node]] = defaultdict(list)
        calls = []
        for node in self.dominators.order:
            if is_call(node):
                calls.append(node)
            elif node.instruction and node.instruction.flow is Flow.NEXT:
                self._note_instruction(node, node.instruction.data)
        unknown = [node for node in calls if not self._note_call(node, callees)]
        for flushes in self.flushes.values():
            flushes[:] = map(self._over_its_loop, flushes)
        self._flushed = {term for f in self.all_flushes() for term in _ingredients(f.start)}
        for node in unknown:
            given = Range(node, self.guesses.before(node)[RDI], None)
            if self.flush_of(given) and (summary := callees.writer(node)):
                self.writes[node] += self._at_call(node, summary, summary.writes)

    def all_flushes(self) -> Iterator[Range]:
        return (flush for flushes in self.flushes.values() for flush in flushes)

    def all_writes(self) -> list[Range]:
        """Each comes after those that must run before it."""
        return [write for node in self.dominators.order for write in self.writes.get(node, ())]

    def flush_of(
        self, write: Range, counts: Callable[[Node], bool] = lambda node: True
    ) -> Range | None:
        """The nearest flush that probably covers part of a write."""
        if self._flushed.isdisjoint(_ingredients(write.start)):
            return None
        for flush in self.flushes.get(write.node, ()):
            if counts(write.node) and covers(flush, write):
                return flush
        for node in following(write.node):
            for flush in self.flushes.get(node, ()):
                if counts(node) and covers(flush, write):
                    return flush
        return None

    def is_fixed(self, address: Value) -> bool:
        """Whether it names one variable of the file, or of the thread."""
        return address.terms in ((), self.guesses.image.terms, self.guesses.thread.terms)

    def is_steady(self, address: Value) -> bool:
        """Whether it is fixed, or a fixed distance from a pointer that a variable holds."""
        part = address.base
        origin = part and not self.guesses.is_carried(part) and self.guesses.origin(part.value)
        return self.is_fixed(address) or (isinstance(origin, Value) and self.is_fixed(origin))

    def _note_instruction(self, node: Node, data: bytes) -> None:
        meaning, form, guesses = semantics_of(data), form_of(data), self.guesses
        if form.operation is Operation.COMPARE and (loops := self.dominators.loops(node)):
            self._comparisons[loops[0]].append(node)
        if form.is_prefetch:
            if (address := guesses.operand_address(node)) is not None:
                self.loads[node] = Range(node, address, _ONE_BYTE)
            return
        for access in meaning.accesses:
            start = guesses.address(node, access.place)
            if meaning.effect is Effect.FLUSH:
                self.flushes[node].append(Range(node, start, _ONE_BYTE))
                continue
            if likeness(start).may_be_stack:
                continue
            touched = Range(node, start, ZERO.plus(access.size or form.memory_size or 1))
            if form.repeats and access.writes:
                count = guesses.before(node)[RCX]
                count = count if likeness(count).terms else likeness(count)
                touched = touched._replace(size=ZERO.add(count, form.memory_size))
            if form.is_non_temporal:
                self.streams[node] = touched
            elif access.writes:
                self.writes[node].append(touched)
            if access.reads:
                self.loads[node] = touched

    def _note_call(self, node: Node, callees: Callees) -> bool:
        signature, is_tentative = callees.named(node), False
        if signature is None and (guess := callees.pointed_to(node, self.guesses)):
            signature, is_tentative = guess
        if signature is None:
            if summary := callees.flusher(node):
                self.flushes[node] += self._at_call(node, summary, summary.flushes)
            return False
        registers = self.guesses.before(node)
        size = None if signature.size is None else registers[signature.size]
        given = Range(node, registers[signature.start], size, is_tentative=is_tentative)
        flags = ZERO if signature.flags is None else registers[signature.flags]
        if signature.flushes and (flags.terms or not flags.offset & signatures.NO_FLUSH_FLAG):
            self.flushes[node].append(given)
        may_stream = flags.terms or flags.offset & signatures.STREAMING_FLAGS
        if signature.copies and not may_stream and not likeness(given.start).may_be_stack:
            if signature.flushes and not flags.offset & signatures.CACHING_FLAGS:
                given = given._replace(limit=signatures.SHORT_IN_LIBPMEM)
            self.writes[node].append(given)
        return True

    def _at_call(self, node: Node, summary: Summary, ranges: tuple[Range, ...]) -> Iterator[Range]:
        registers = self.guesses.before(node)
        given = {
            own.base: registers[n] for own, n in zip(summary.arguments, ARGUMENTS, strict=True)
        }
        for each in ranges:
            size = each.size and substituted(each.size, given.get)
            if start := substituted(each.start, given.get):
                yield each._replace(node=node, start=start, size=size)

    def _over_its_loop(self, flush: Range) -> Range:
        """A flush that a loop steps along stands for the whole range."""
        for head in self.dominators.loops(flush.node)[:1]:
            progress = self.guesses.progress(flush.start, head)
            if progress and 0 < abs(progress.stride) <= 8 * LINE:
                size = self._span(flush.node, head, abs(progress.stride))
                if progress.stride < 0 and size:
                    start = progress.first.plus(-progress.stride - size)
                    return flush._replace(start=start, size=ZERO.plus(size))
                return flush._replace(size=ZERO.plus(size) if size else None)
        return flush

    def _span(self, node: Node, head: Node, stride: int) -> int | None:
        """How far a loop takes an address, if its test shows that."""
        for test in self._comparisons[head]:
            sides = [self.guesses.progress(value, head) for value in self.guesses.sources(test)]
            for counter, limit in (sides, sides[::-1]):
                if counter and limit and counter.stride and not limit.stride:
                    gap = distance(likeness(counter.first), likeness(limit.first))
                    if gap is not None:
                        gap += counter.stride * (
                            self.dominators.rank[test] > self.dominators.rank[node]
                        )
                        return max(gap * stride // counter.stride, 0)
        return None


def is_call(node: Node) -> bool:
    """A call that is not inlined, or a jump that leaves the function."""
    instruction = node.instruction
    if instruction is None or node.callee or node.targets:
        return False
    if instruction.target is not None:
        return instruction.flow is Flow.CALL or instruction.target not in node.context.function
    return instruction.flow in (Flow.CALL, Flow.COMPUTED_JUMP)


def covers(flush: Range, write: Range) -> bool:
    size, written = flush.fixed_size, write.fixed_size
    if flush.is_tentative and not (0 < size <= _PAGE if size else flush.size == write.size):
        return False
    for first in alternatives(flush.start):
        for stored in alternatives(write.start):
            gap = distance(first, stored)
            if gap is None:
                if _is_indexed(stored, first, size) or (
                    size is None and _is_indexed(first, stored)
                ):
                    return True
            elif (
                -(written or _PAGE) < gap < max(size or _PAGE, LINE)
                or stored.offset // LINE == first.offset // LINE
            ):
                return True
    return False


def _is_indexed(element: Value, array: Value, size: int | None = None) -> bool:
    indexes = set(element.terms) - set(array.terms)
    is_inside = bool(array.terms) and len(indexes) == len(element.terms) - len(array.terms)
    return is_inside and (size is None or all(abs(w) < max(size, LINE) for _, w in indexes))


def _ingredients(address: Value) -> set[object]:
    return {term for each in alternatives(address) for term in each.terms}


def _is_copy(signature: Signature | None) -> bool:
    return signature is not None and signature.start == RDI and signature.size is not None
