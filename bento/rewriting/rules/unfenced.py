"""Which clflushes that no fence follows are worth converting.

The converted form waits for its write-back, and the original did not. That pays if the line is used
again, since clflush would have evicted it, or if the program is about to wait anyway. Intel also
runs clflushes one after another, so there several lines at once gain too. AMD overlaps them, and
loses ten times over on a line that is not used again at once, so it asks for better evidence.
"""

from collections.abc import Iterator
from itertools import chain, islice

from bento.binary.facts.accesses import Accesses, Range, covers, is_call
from bento.binary.facts.dominators import is_rare
from bento.binary.facts.expressions import birth
from bento.binary.facts.graph import Node
from bento.binary.facts.guesses import ARGUMENTS
from bento.binary.facts.semantics import RDI, RSI, Effect
from bento.binary.facts.values import LINE, ZERO, Value
from bento.binary.facts.windows import BACKWARD, FEW_FLUSHES, FORWARD, is_quiet, spread, window
from bento.binary.flow import SiteKind
from bento.rewriting.rules.clwb import is_trailing_fence
from bento.rewriting.rules.draft import Draft, Remark, Step

LONE = (
    "no fence follows it, and nothing suggests that its line is used again, so clflush is the "
    "faster choice (--cpu intel converts it)"
)
UNFENCED_IS_CHEAP = "no fence follows it, and on this CPU an unfenced clflush is the faster choice"
NOT_ON_AMD = "on AMD it stays, since an unfenced clflush is faster there"
_NEARBY = 100


def leave_alone(draft: Draft) -> Iterator[Step]:
    cpu, flushes = draft.settings.cpu, draft.flushes(SiteKind.CLFLUSH)
    barriers = [
        node
        for node in spread(flushes, FORWARD, is_quiet)
        if not (is_quiet(node) or is_trailing_fence(node) or is_rare(node))
    ]
    before_barriers = spread(barriers, BACKWARD, is_quiet)
    unfenced = [node for node in flushes if node in before_barriers]
    if not unfenced:
        return
    evidence = _Evidence(draft)
    for node in unfenced:
        if evidence.pays_anywhere(node):
            continue
        if cpu.unfenced_clflush_is_cheap:
            draft.left_alone.add(node)
            yield Remark(node, UNFENCED_IS_CHEAP)
        elif cpu.converts_every_flush or evidence.pays_on_intel(node):
            draft.unfenced.add(node)
            if cpu.name == "any":
                yield Remark(node, NOT_ON_AMD)
        else:
            draft.left_alone.add(node)
            yield Remark(node, LONE)


class _Evidence:
    def __init__(self, draft: Draft) -> None:
        self._graph, self._callees = draft.graph, draft.facts.callees
        self._accesses = accesses = Accesses(draft.graph, self._callees)
        self._dominators = accesses.dominators

    def pays_anywhere(self, node: Node) -> bool:
        (flush,) = self._accesses.flushes[node]
        return self._is_flushed_again(flush) or self._is_soon_fenced(node) or _is_near_mfence(node)

    def pays_on_intel(self, node: Node) -> bool:
        (flush,) = self._accesses.flushes[node]
        line = flush._replace(size=ZERO.plus(1))
        loads = (load for other in self._around(node) for load in self._loads(other))
        return self._has_company(flush) or any(covers(line, load) for load in loads)

    def _loads(self, node: Node) -> list[Range]:
        """A callee that is not known to write probably reads what it is given."""
        accesses = self._accesses
        if is_call(node) and not accesses.writes.get(node):
            return [Range(node, accesses.guesses.before(node)[n], ZERO.plus(1)) for n in (RDI, RSI)]
        return [accesses.loads[node]] if node in accesses.loads else []

    def _around(self, node: Node) -> Iterator[Node]:
        return chain(self._dominators.above(node), islice(self._dominators.below(node), _NEARBY))

    def _is_flushed_again(self, flush: Range) -> bool:
        loops, rank = self._dominators.loops(flush.node), self._dominators.rank
        if not _is_one_line(flush):
            return self._stride(flush.node) <= LINE // 2
        if self._accesses.is_steady(flush.start) or self._is_steady_argument(flush.start):
            return True
        if loops and birth(flush.start) < rank[loops[0]]:
            return True
        return any(
            other.start.terms == flush.start.terms
            and other.start.offset // LINE == flush.start.offset // LINE
            for node in self._around(flush.node)
            for other in self._accesses.flushes.get(node, ())
        )

    def _is_steady_argument(self, address: Value) -> bool:
        entry, function = self._graph.entries[0], self._graph.function
        registers = self._accesses.guesses.before(entry)
        return entry.place in (function.start, function.body) and any(
            registers[n].terms == address.terms and self._callees.is_always_given(function, n)
            for n in ARGUMENTS
        )

    def _is_soon_fenced(self, node: Node) -> bool:
        """Whether only stores keep the program's own fence out of its window."""
        ahead = window(node, FORWARD, _is_ordinary, FEW_FLUSHES)
        in_window = spread([node], FORWARD, is_quiet) if len(ahead.inside) <= _NEARBY else set()
        return (
            len(ahead.inside) <= _NEARBY
            and all(n in in_window for n in ahead.inside if n.effect is Effect.FLUSH)
            and ahead.ends_only_in(lambda end: is_trailing_fence(end) or is_rare(end))
        )

    def _has_company(self, flush: Range) -> bool:
        """Whether its window flushes several lines. A loop over a short range runs only once."""
        node = flush.node
        is_short_range = self._stride(node) and _is_one_line(flush)
        return any(
            other.effect is Effect.FLUSH and not (other is node and is_short_range)
            for direction in (FORWARD, BACKWARD)
            for other in window(node, direction, is_quiet, max_flushes=1).inside
        )

    def _stride(self, flush: Node) -> int:
        """How far each round of its loop moves it, or 0."""
        guesses, loops = self._accesses.guesses, self._dominators.loops(flush)
        start = guesses.operand_address(flush)
        progress = guesses.progress(start, loops[0]) if start and loops else None
        return abs(progress.stride) if progress else 0


def _is_ordinary(node: Node) -> bool:
    return (is_quiet(node) or node.effect is Effect.STORE) and not is_rare(node)


def _is_near_mfence(flush: Node) -> bool:
    """That fence waits for it anyway, and could not be made cheaper if it stayed."""
    return any(
        end.effect is Effect.MFENCE
        for direction in (FORWARD, BACKWARD)
        for end in window(flush, direction, _is_ordinary, FEW_FLUSHES).ends
    )


def _is_one_line(flush: Range) -> bool:
    return flush.fixed_size is not None and flush.fixed_size <= LINE
