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
        "A crash can lose it. Flush the line and fence after the store. If the data is rebuilt at "
        "each start, keep it in DRAM, or suppress this finding in bento.toml.",
    ),
    "redundant-flush": FindingKind(
        "Redundant flush",
        "warning",
        "Flush each line once, after its last store, and skip the lines that were not written. "
        "Keep the flush if another input, or another thread, can write the line before it.",
    ),
    "redundant-fence": FindingKind(
        "Redundant fence",
        "warning",
        "It completes nothing, but it may still order other things, such as loads, another "
        "thread's view or a later clwb. Remove it only if nothing relies on that.",
    ),
    "unsynced-write": FindingKind(
        "Write that was not synced",
        "warning",
        "A crash can lose it after the user has been told that it is done. Call fsync before the "
        "reply. If the file is a log or a cache, suppress this finding in bento.toml.",
    ),
    "redundant-sync": FindingKind(
        "Sync with nothing to sync",
        "warning",
        "The run had not changed the file since its last sync. Skip the call when nothing was "
        "written, unless it is there for what another run left unsynced.",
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
        "Each write waits for the one before it. If recovery can be changed to allow it, persist "
        "the line once for a batch, rotate the field over several lines, or recompute it.",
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
        "clwb lets the processor keep the line cached. In place of clflush it needs an sfence "
        "after it and, with several threads, one before it.",
    ),
}

RACE_KINDS = {
    "unpersisted-read": FindingKind(
        "Read of a value that is not durable",
        "error",
        "Persist the store before other threads can see it, as before the unlock, or let the "
        "reader flush and fence the line before it acts. If recovery rebuilds the value, suppress "
        "this race in bento.toml.",
    ),
    "missing-write-back": FindingKind(
        "Store that is not written back in time",
        "error",
        "Flush the line and fence, before the store or message that tells other hosts of it.",
    ),
    "missing-invalidation": FindingKind(
        "Use of a line that may be stale",
        "error",
        "Invalidate the line with clflush or clflushopt, and fence, after the event that tells of "
        "the store and before the line is used. clwb does not invalidate.",
    ),
    "shared-line": FindingKind(
        "One line written by two hosts",
        "error",
        "Give each host's data a cache line of its own, or let the hosts take turns: each "
        "invalidates the line, changes it, and writes it back.",
    ),
}

# `redundant-flush` in a trace without stores.
UNCHANGED_LINE = FindingKind(
    "Flush of a line that looks unchanged",
    "warning",
    "Stores were not recorded, so bento cannot know whether the line was changed and changed back, "
    "or was last flushed by another thread. The flush would then be needed. Trace with --stores "
    "before you remove it.",
)
SHORT_FLUSH_ADVICE = (
    "A crash can lose them. A flush loop must round its start down to a multiple of 64, and go on "
    "to the line that holds the last byte. Check that, and the length that it is given."
)
LIBRARY_ADVICE = "The library does this by itself, so there is nothing to change in its callers."

FIXES = {
    "patch": "bento patch removes this",
    "partly": "bento patch removes some; the rest needs a source change",
    "source": "needs a source change",
    "library": "inside the library",
    "run": "needs another run",
    "unknown": "fix unknown: the traced file could not be analysed",
}
