"""Tells a flush that is there to invalidate a line, which clwb does not do, from one that persists.

A writer flushes what it has stored, and a reader flushes what it is about to load. One helper may
serve both, so each flush is followed out through its callers until one of them does either.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from bento.binary.facts.graph import Node
from bento.binary.facts.invalidation.callers import File, Site
from bento.binary.facts.invalidation.context import Context, is_libpmem, readable_name
from bento.binary.facts.invalidation.reloads import Fate, Flush, Walk, flush_at, flush_by_call
from bento.binary.flow import CodeSite, Function, Program, SiteKind

_EVICTING = (SiteKind.CLFLUSH, SiteKind.CLFLUSHOPT)
# How many calls away a flush is followed; how many of those may be through a pointer; and how
# many calls away a name counts, where the line itself is lost from sight.
_MAX_DEPTH, _POINTER_DEPTH, _NAME_DEPTH = 8, 3, 3
_MAX_UNROLLED = 40
_UNSEEN = "its callers cannot be seen, and nothing shows that the file persists data"


class _Step(NamedTuple):
    """A flush instruction, or a call to a function that makes the flush `inner`."""

    site: Site
    inner: Flush | None = None


class Invalidation:
    def __init__(self, program: Program, linked: Sequence[Program] = ()) -> None:
        """`linked` are the files of its process, in load order, where those are known."""
        self._files: list[File] = []
        programs = [program if each.image.path == program.image.path else each for each in linked]
        self._files += (File(each, self._files) for each in dict.fromkeys([*programs, program]))
        self._own = next(file for file in self._files if file.program is program)
        self._contexts = {file: Context(file.program) for file in self._files}
        self._fate = cache(self._find_fate)
        self._from_callers = cache(self._ask_callers)
        self._named_caller = cache(self._find_named_caller)
        # For each fence of this file behind a call that invalidates: that call, and the evidence.
        self._fences: dict[int, list[tuple[int, str]]] = {}
        # For each mfence in a helper that is called behind an invalidation: that call, and why.
        self._helpers_fences: dict[int, dict[Site, str]] = {}
        self._fencing_helpers: set[int] = set()
        self._writers: dict[int, set[int]] = {}
        self._judge_all = cache(self._judge_every_flush)

    def reason_to_keep(self, site: Node) -> str | None:
        """Why a flush or a fence, as it is reached in its graph, may be there to invalidate."""
        instruction, context = site.instruction, site.context
        if instruction is None or instruction.kind is None:
            return None
        if not instruction.kind.is_flush:
            return self._reason_for_fence(site, instruction.address)
        if instruction.kind not in _EVICTING:
            return None
        addresses = [*(call.address for call in context.calls), instruction.address]
        path = [Site(self._own, *pair) for pair in zip(context.chain, addresses, strict=True)]
        calls = [site for site in path[:-1] if not site.stays_in_its_function]
        return self._reason_for_flush(path[-1], calls)

    @property
    def writers_behind_pointers(self) -> dict[int, tuple[int, ...]]:
        """For a writer's call through a pointer, the helpers that it may reach and that stay for
        a reader. It gains only by a copy of its own."""
        self._judge_all()
        return {call: tuple(sorted(helpers)) for call, helpers in self._writers.items()}

    @property
    def shows_persistence(self) -> bool:
        """Whether the file has a word for it, maps files, or flushes a line that it stored to."""
        context = self._contexts[self._own]
        if context.speaks_of_persistence or context.maps_files:
            return True
        steps = [_Step(_site(self._own, each)) for each in _evicting(self._own)]
        for _ in range(_MAX_DEPTH):
            if any(self._fate(step).is_stored for step in steps):
                return True
            steps = list(dict.fromkeys(outer for step in steps for outer in self._outer(step)))
        return False

    def _outer(self, step: _Step) -> Iterator[_Step]:
        for flush in self._fate(step).for_callers:
            callers = step.site.file.callers(step.site.function, True)
            yield from (_Step(site, flush) for site in callers.sites)

    def _reason_for_flush(self, flush: Site, calls: list[Site]) -> str | None:
        return self._contexts[flush.file].of_file or _first(
            self._judge(_Step(each), calls, _MAX_DEPTH) for each in self._unrolled_with(flush)
        )

    def _unrolled_with(self, flush: Site) -> list[Site]:
        """A compiler makes several flushes of one loop, and only the first may name the pointer."""
        accesses = flush.file.accesses(flush.function)
        if len(accesses.flushed) > _MAX_UNROLLED or not accesses.striding_flushes:
            return [flush]
        sites = {at: flush._replace(address=at) for at in [flush.address, *accesses.flushed]}
        fates = {site: self._fate(_Step(site)) for site in sites.values()}
        own = fates[flush]
        alike = [s for s, fate in fates.items() if not fate.is_stored and fate.fences == own.fences]
        has_loop = any(site.address in accesses.striding_flushes for site in alike)
        return alike if has_loop and not own.is_stored else [flush]

    def _reason_for_fence(self, fence: Node, address: int) -> str | None:
        self._judge_all()
        for call, reason in self._fences.get(address, ()):
            # Where the callee is copied in, the rules see its flush, and keep the fence for it.
            node = fence.context.nodes.get(call)
            if node is None or not (node.callee or node.targets):
                return f"it orders the flush of the call at {call:#x}, and {reason}"
        # A helper is shared, but each copy of it serves one call.
        copied_for = {call.address for call in fence.context.calls}
        is_shared = fence.context.chain[0].start in self._fencing_helpers
        for (file, function, at), reason in self._helpers_fences.get(address, {}).items():
            if is_shared or (file is self._own and at in copied_for):
                return f"it orders a flush in {readable_name(function)}, and {reason}"
        return None

    def _judge_every_flush(self) -> None:
        for file in self._files:
            for each in _evicting(file):
                self._judge(_Step(_site(file, each)), [], _MAX_DEPTH)

    def _judge(self, step: _Step, calls: list[Site], depth: int) -> str | None:
        """`calls` are those known to lead here, from the outermost. Beyond them, any may."""
        file, part, address = step.site
        function = file.parts.owner(part)
        if is_libpmem(file.program, function):
            return None
        context, fate = self._contexts[file], self._fate(step)
        reason = None
        if not (step.inner and fate.is_stored):
            reason = context.of_function(part) or context.of_function(function)
        if fate.is_reloaded:
            reason = reason or f"{readable_name(function)} goes on to load the line"
        reason = reason or context.of_inlined_names(address)  # last, since DWARF is slow to read
        if not fate.is_stored:
            if calls:
                outer = (_Step(calls[-1], flush) for flush in fate.for_callers)
                found = [self._judge(each, calls[:-1], depth) for each in outer]
            else:
                found = [self._from_callers(file, function, f, depth) for f in fate.for_callers]
            reason = reason or _first(found)
            if not reason and not fate.for_callers:
                reason = _first(context.of_name(call.function) for call in calls)
                outermost = calls[0].function if calls else function
                reason = reason or self._named_caller(file, outermost, _NAME_DEPTH)
        if reason and step.inner and not step.inner.is_fenced and file is self._own:
            for fence in fate.fences:
                self._fences.setdefault(fence, []).append((address, reason))
        if reason and not (step.inner and step.inner.is_fenced):
            for fence in fate.fences:
                self._keep_mfences_of(Site(file, function, fence), reason)
        return reason

    def _keep_mfences_of(self, call: Site, reason: str) -> None:
        file, function, at = call
        for inner in file.mfences_of_call(file.accesses(function), at):
            if inner.file is self._own:
                self._fencing_helpers.add(inner.function.start)
                self._helpers_fences.setdefault(inner.address, {})[call] = reason

    def _ask_callers(self, file: File, function: Function, flush: Flush, depth: int) -> str | None:
        callers = file.callers(function, _MAX_DEPTH - depth < _POINTER_DEPTH)
        # Another file's globals are not this one's.
        sites = [s for s in callers.sites if depth and (s.file is file or flush.address.arguments)]
        reasons = {site: self._judge(_Step(site, flush), [], depth - 1) for site in sites}
        reason = _first(reasons.values())
        is_open = flush.address.arguments and flush.loaded is None and not flush.is_result
        if is_open and not callers.are_all_seen and not self._contexts[file].speaks_of_persistence:
            reason = reason or _UNSEEN
        if reason and file is self._own:
            for site in (site for site, why in reasons.items() if not why and site.file is file):
                if site.function.instructions[site.address].target is None:
                    self._writers.setdefault(site.address, set()).add(function.start)
        return reason

    def _find_named_caller(self, file: File, function: Function, depth: int) -> str | None:
        if not depth or not self._contexts[file].has_invalidating_names:
            return None
        return _first(
            self._contexts[file].of_name(caller) or self._named_caller(file, caller, depth - 1)
            for caller in file.program.callers(function)
        )

    def _find_fate(self, step: _Step) -> Fate:
        file, function, address = step.site
        accesses = file.accesses(function)
        flush = (
            flush_by_call(accesses, address, step.inner)
            if step.inner
            else flush_at(accesses, address)
        )
        return Walk(accesses, address, flush, file.callee).fate() if flush else Fate()


def _evicting(file: File) -> list[CodeSite]:
    return [site for site in file.program.sites if site.kind in _EVICTING]


def _site(file: File, site: CodeSite) -> Site:
    return Site(file, site.home, site.address)


def _first(reasons: Iterable[str | None]) -> str | None:
    """What was seen counts for more than what could not be."""
    return min(filter(None, reasons), key=lambda reason: reason == _UNSEEN, default=None)
