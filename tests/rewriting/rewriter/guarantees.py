"""Checks that a patched execution keeps the Px86 ordering guarantees of the original's.

Both executions make the same visible accesses, in the same order, so an access is known by its
number and a set of them is a bit mask. Each access is ordered after a set of stores. Each flush is
ordered after a set of accesses, and is complete before some store, its deadline. A patched
execution may only enlarge the sets and advance the deadlines.

This shares no code with bento's own model, so that a mistake has to be made twice to pass.
"""

from collections import defaultdict
from dataclasses import dataclass

from tests.rewriting.rewriter.execution import FLUSHES, LINE, POOL, STACK, Event

_STORES = ("store", "rep", "nt", "syscall")
_ACCESSES = ("load", *_STORES)
_NEVER = float("inf")
_UNUSED = [POOL.stop - LINE * n for n in range(1, 8)]

# The worst that an unknown caller can do before the call, and after it.
_BEFORE = [
    Event("clwb", _UNUSED[0], LINE),
    Event("store", _UNUSED[1], 8),
    Event("nt", _UNUSED[2], 8),
]
_AFTER = [
    Event("load", _UNUSED[3], 8),
    Event("clwb", _UNUSED[4], LINE),
    Event("nt", _UNUSED[5], 8),
    Event("store", _UNUSED[6], 8),
    Event("sfence"),
    Event("syscall"),
]


@dataclass
class _Flush:
    line: int
    after: int
    fenced: bool
    position: int
    deadline: float = _NEVER


def _lines(event):
    return range(event.address & -LINE, event.address + event.size, LINE)


class _Order:
    """What one execution guarantees."""

    def __init__(self, events, assume):
        self.alone = "single-threaded" in assume
        self.line_order = self.alone and "line-order" in assume
        self.accesses = []
        self.after = []
        self.flushes = defaultdict(list)
        self.open_flushes = []
        self.loads = self.stores = self.cached_stores = self.durable_nt = 0
        self.before_fence = self.before_full_fence = self.before_clflush = 0
        self.before_line = defaultdict(int)
        for event in [*_BEFORE, *events, *_AFTER]:
            if event.kind in FLUSHES:
                self._flush(event)
            elif event.kind in _ACCESSES:
                self._access(event)
            else:
                self._fence(event)

    def _fence(self, event):
        self.before_fence = self.stores
        if event.kind != "sfence":
            self.before_full_fence = self.stores
        for flush in self.open_flushes:
            flush.fenced = True

    def _flush(self, event):
        strong = event.kind == "clflush"
        after = self.before_line[event.address]
        if not self.alone:
            after |= self.loads | (self.stores if strong else self.before_fence)
        if strong:
            self.before_clflush = self.stores
        if event.address not in STACK:
            flush = _Flush(event.address, after, strong, len(self.accesses))
            self.flushes[event.address].append(flush)
            self.open_flushes.append(flush)

    def _access(self, event):
        number = len(self.accesses)
        self.accesses.append(event)
        if event.kind == "load":
            self.after.append(0 if self.alone else self.before_full_fence)
            self.loads |= 1 << number
        elif self.alone and event.kind != "syscall" and event.address not in POOL:
            self.after.append(0)
        else:
            self._store(event, number)

    def _store(self, event, number):
        bit = 1 << number
        after = self.before_fence | self.before_clflush
        if event.kind != "nt":
            after |= self.cached_stores
            self.cached_stores |= bit
        else:
            self.durable_nt |= bit
        # To a lone thread the order of stores shows only in what is durable.
        self.after.append(after & self.durable_nt if self.alone else after)
        self.stores |= bit
        for line in _lines(event):
            self.before_line[line] |= bit if self.alone else bit | after
        for flush in self.open_flushes:
            in_line = event.kind == "store" and list(_lines(event)) == [flush.line]
            if flush.fenced and not (self.line_order and in_line):
                flush.deadline = number
        self.open_flushes = [flush for flush in self.open_flushes if flush.deadline == _NEVER]

    def describe(self, number):
        return f"access {number - len(_BEFORE) + 1} ({self.accesses[number]})"


def lost_guarantees(original, patched, assume=()):
    """Yields a sentence for each guarantee that the first list of events has over the second."""
    old, new = _Order(original, assume), _Order(patched, assume)
    if old.accesses != new.accesses:
        yield "the visible accesses differ"
        return
    for number, (wanted, given) in enumerate(zip(old.after, new.after, strict=True)):
        if missing := wanted & ~given:
            yield f"{old.describe(number)} may pass {old.describe(missing.bit_length() - 1)}"
    for line in new.flushes.keys() - old.flushes.keys():
        yield f"line {line:x} is flushed only by the patched program"
    for line, flushes in old.flushes.items():
        for flush in flushes:
            timely = [other for other in new.flushes[line] if other.deadline <= flush.deadline]
            if all(flush.after & ~other.after for other in timely):
                yield (
                    f"the flush of {line:x} just before {old.describe(flush.position)} "
                    f"may come too early, or after {old.describe(flush.deadline)}"
                )


def faults(originals, patched, assume=()):
    """Compares two results of `execute`, and describes each case that went wrong."""
    assert originals and originals.keys() == patched.keys()
    found = {}
    for case, old in originals.items():
        new = patched[case]
        lost = next(lost_guarantees(old.events, new.events, assume), None)
        if lost or old.result != new.result:
            found[case] = f"{lost or 'the results differ'}\n  before: {old}\n  after:  {new}"
    return found


def assert_kept(originals, patched, assume=()):
    found = faults(originals, patched, assume)
    if found:
        case = min(found, key=lambda case: len(found[case]))
        raise AssertionError(f"{len(found)} wrong: {list(found)[:8]}\n{case}: {found[case]}")
