"""An mfence that shares a quiet window with a flush becomes an sfence, with no locked no-op.

It needs `--assume fences-for-flushes`: such an mfence is there for the flush, and no thread relies
on it to keep a load behind a store. Threads that synchronise with locks and atomic operations do
not. It is applied by the rule cheap-fences.

An sfence orders stores, flushes and non-temporal stores as an mfence does. Leading fences stay, so
the order of persists holds for any number of threads. A window is quiet if it holds only register
operations, loads, flushes, fences and private stack slots; one such path to or from a flush is
enough.

Every other mfence keeps its strength: one beyond a store, one that goes with a flush that
invalidates, and one before a measurement. A loop that only waits on the clock is no measurement.
"""

from collections.abc import Callable, Iterator

from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import Effect
from bento.binary.facts.windows import (
    BACKWARD,
    FORWARD,
    NAMED_FENCES,
    QUIET_EFFECTS,
    among,
    spread,
)
from bento.rewriting.rules.draft import Draft, Replace, Step
from bento.rewriting.rules.ops import Sfence

ONLY_FOR_FLUSHES = "it is assumed to be there only for a flush"


def weaken(draft: Draft, ends_a_measurement: Callable[[Node], bool]) -> Iterator[Step]:
    flushes, passes = draft.flushes(), among(*QUIET_EFFECTS, *NAMED_FENCES)
    beside = spread(flushes, FORWARD, passes) | spread(flushes, BACKWARD, passes)
    for node in draft.fences(Effect.MFENCE):
        if node in beside and not ends_a_measurement(node):
            yield Replace(node, Sfence(), ONLY_FOR_FLUSHES)
