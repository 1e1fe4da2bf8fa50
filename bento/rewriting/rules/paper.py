"""Each clflush becomes `clwb; sfence`, or plain clwb if the very next instruction is a fence.

This is the rule of the Bentō paper, kept as a baseline. It has no leading fence, so the clwb may
pass an older store to another line. One thread cannot tell; two can, and then a crash can leave a
state that the original ruled out. It is sound for one thread only.
"""

from collections.abc import Iterator

from bento.binary.facts.graph import Edge
from bento.binary.facts.windows import NAMED_FENCES
from bento.binary.flow import SiteKind
from bento.rewriting.rules.draft import TRAILING, Draft, Insert, Replace, Step
from bento.rewriting.rules.ops import Clwb, Sfence

WARNING = "the paper's rule has no leading fence, so it is sound for one thread only"


def convert(draft: Draft) -> Iterator[Step]:
    for node in draft.flushes(SiteKind.CLFLUSH):
        (following,) = node.successors
        if following.effect in NAMED_FENCES:
            yield Replace(node, Clwb(), "the paper's rule; a fence follows")
        else:
            yield Replace(node, Clwb(), "the paper's rule; an sfence is added after it")
            yield Insert(Edge(node, following), Sfence(), TRAILING)
