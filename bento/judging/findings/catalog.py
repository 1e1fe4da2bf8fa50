"""The kinds of finding, their advice, and the weights that rank them."""

from typing import NamedTuple

# Rough nanoseconds. They rank findings against each other and predict no run time.
INSTRUCTION_NS = {"clflush": 200, "clflushopt": 120, "clwb": 100, "sfence": 10, "mfence": 40}
REPEATED_LINE_NS = 150
MISSING_LINE_NS = 20


class FindingKind(NamedTuple):
    title: str
    level: str  # as in SARIF; errors rank above any cost
    advice: str


KINDS = {
    "no-flush": FindingKind(
        "No flush was seen",
        "error",
        "This run says nothing about persistence. Check that flushing is not switched off "
        "(PMEM_NO_FLUSH=1); on an ordinary file, PMDK flushes only with PMEM_IS_PMEM_FORCE=1.",
    ),
    "unpersisted-store": FindingKind(
        "Store that was never persisted",
        "error",
        "A crash can lose it. Flush the line and fence after the store, or keep the data in DRAM "
        "if it is rebuilt at each start.",
    ),
    "redundant-flush": FindingKind(
        "Redundant flush",
        "warning",
        "Flush each line once, after its last store, and skip the lines that were not written.",
    ),
    "redundant-fence": FindingKind(
        "Redundant fence",
        "warning",
        "It completes nothing, but it may still order other things, such as loads, another "
        "thread's view or a later clwb. Remove it only if nothing relies on that.",
    ),
    "flush-outside-pm": FindingKind(
        "Flush outside PM",
        "warning",
        "It persists nothing. Check that it gets the data's address, not that of a pointer or a "
        "copy. If the program emulates PM on the heap, trace it with --pm all.",
    ),
    "repeated-line": FindingKind(
        "One line persisted again and again",
        "warning",
        "Each write waits for the one before it. Persist the line once for a batch, rotate the "
        "field over several lines, or recompute it at recovery.",
    ),
    "partial-block": FindingKind(
        "Partly written 256-byte blocks",
        "note",
        "Optane writes whole 256-byte blocks. Where bandwidth matters, align and group data so "
        "that the four lines of a block are written together.",
    ),
    "evicting-flush": FindingKind(
        "Flush that evicts its line",
        "note",
        "clwb persists the line too, and lets the processor keep it cached.",
    ),
}

FIXES = {
    "patch": "bento patch removes this",
    "partly": "bento patch removes some; the rest needs a source change",
    "source": "needs a source change",
    "run": "needs another run",
    "unknown": "fix unknown: the traced file could not be analysed",
}
