"""What a run asked of PMDK, as its call paths show: creating pools, and transactions."""

import re
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.binary.flow import Function, Program
from bento.judging.crash.recording.code import callee_name, calls_in
from bento.judging.crash.recording.columns import count_below
from bento.judging.crash.recording.run import Recording
from bento.judging.findings import libraries
from bento.running.events import Frame

_ENTRY = re.compile(r"pmem(?:obj|blk|log)_\w+")
_CREATES = re.compile(r"pmem(?:obj|blk|log)_create")
_BEGIN, _END = "pmemobj_tx_begin", "pmemobj_tx_end"
_FINISHING = ("pmemobj_tx_commit", "pmemobj_tx_process", "pmemobj_tx_abort", _END)


class Creation(NamedTuple):
    function: str
    steps: range  # at which a crash finds the pool half made


class Pmdk:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._code = recording, recording.code
        self.entry = cache(self._find_entry)
        self._entry_at = cache(self._find_entry_at)
        self._holds_pmdk = cache(self._find_pmdk)
        self._follows_begin = cache(self._is_after_begin)

    def creations(self) -> list[Creation]:
        """Each call that made a pool, from the change before it up to its last event."""
        recording = self._recording
        if not any(map(self._holds_pmdk, range(len(recording.trace.modules)))):
            return []
        steps, threads, sites = self._events
        names = {site: self.entry(site) for site in np.unique(sites).tolist()}
        creating = np.isin(sites, [site for site, name in names.items() if _CREATES.match(name)])
        found = []
        for thread in np.unique(threads[creating]).tolist():
            own = np.flatnonzero(threads == thread)
            edges = np.flatnonzero(np.diff(creating[own], prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                first, last = own[start], own[stop - 1]
                # A pool that no earlier change precedes is in the images from step 0.
                since = int(steps[first]) + 1 if recording.changes_before(steps[first]) else 0
                function = names[int(sites[first])].removesuffix("U")
                found.append(Creation(function, range(since, int(steps[last]) + 1)))
        return found

    def transaction_of(self, write: int) -> range | None:
        """If the program itself made this write in a transaction: the steps from the end of the
        one before, or from the start of the operation, up to where this one begins to commit."""
        recording, store = self._recording, self._recording.writes[write]
        if not self.has_transactions or self.is_own_work(store.site):
            return None
        steps, threads, is_finishing = self._transactional
        steps, is_finishing = steps[threads == store.thread], is_finishing[threads == store.thread]
        operation, at = recording.operation_at(store.step), count_below(steps, store.step)
        later, earlier = steps[at:][is_finishing[at:]], steps[:at][is_finishing[:at]]
        if not len(later) or int(later[0]) not in operation:
            return None
        is_open = at > 0 and not is_finishing[at - 1] and int(steps[at - 1]) in operation
        # Beginning a transaction stores nothing, so until it logs something only the code shows it.
        if not (is_open or any(map(self._follows_begin, self._code.frames(store.site)))):
            return None
        return range(max([operation.start, *(earlier[-1:] + 1).tolist()]), int(later[0]))

    def is_own_work(self, site: int) -> bool:
        """Whether the library did this of its own accord, and not as the copy that it was told."""
        entry = self.entry(site)
        return bool(entry) and not libraries.does_only_as_told(entry, 0)

    @cached_property
    def has_transactions(self) -> bool:
        modules = range(len(self._recording.trace.modules))
        return any(map(self._holds_pmdk, modules)) and len(self._transactional[0]) > 0

    @cached_property
    def _events(self) -> tuple[NDArray[np.int64], ...]:
        """The step, thread and site of every write, barrier and change to a file, in order."""
        recording = self._recording
        files = np.array([(c.step, c.thread, c.site) for c in recording.file_events], np.int32)
        tables = [(t.step, t.thread, t.site) for t in (recording.writes, recording.barriers)]
        columns = [np.concatenate(c) for c in zip(*tables, files.reshape(-1, 3).T, strict=True)]
        order = np.argsort(columns[0], kind="stable")
        return tuple(column[order] for column in columns)

    @cached_property
    def _transactional(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
        steps, threads, sites = self._events
        names = {site: self.entry(site) for site in np.unique(sites).tolist()}
        rows = np.isin(sites, [s for s, name in names.items() if name.startswith("pmemobj_tx_")])
        finishing = [site for site, name in names.items() if name in _FINISHING]
        return steps[rows], threads[rows], np.isin(sites[rows], finishing)

    def _find_entry(self, site: int) -> str:
        """The function of a pool library that the program called on the way to a site, if any."""
        frames = self._code.frames(site)
        for depth in reversed(range(len(frames))):
            if self._holds_pmdk(frames[depth].module):
                caller = frames[depth + 1] if depth + 1 < len(frames) else None
                if name := self._entry_at(frames[depth], caller):
                    return name
        return ""

    def _find_entry_at(self, frame: Frame, caller: Frame | None) -> str:
        # After a tail call, only the caller still knows what it called.
        call = self._code.locate(caller) if caller else None
        if call and _ENTRY.fullmatch(name := callee_name(call[0], call[2])):
            return name
        program = self._code.program(frame.module)
        symbol = program.layout.symbols.containing(frame.address) if program else None
        return symbol.name if symbol and _ENTRY.fullmatch(symbol.name) else ""

    def _find_pmdk(self, module: int) -> bool:
        path = self._recording.trace.modules[module].path
        if libraries.is_library_file(path):
            return libraries.pool_library(path, "") is not None
        program = self._code.program(module)
        linked = re.compile(_CREATES.pattern.encode())
        return bool(program and program.layout.functions_matching(linked))

    def _is_after_begin(self, frame: Frame) -> bool:
        """Whether its function reaches it from a transaction's beginning, before the end."""
        is_library = libraries.is_library_file(self._recording.trace.modules[frame.module].path)
        if is_library or (found := self._code.locate(frame)) is None:
            return False
        program, function, instruction = found
        calls = {call.address: _tx_calls(program, call.address) for call in calls_in(function)}
        waiting = [at for at, names in calls.items() if _BEGIN in names and _END not in names]
        seen = set(waiting)
        while waiting:
            for at in function.successors(function.instructions[waiting.pop()]):
                names = calls.get(at, ())
                ends = _END in names and _BEGIN not in names
                if at in function.instructions and at not in seen and not ends:
                    seen.add(at)
                    waiting.append(at)
        return instruction.address in seen


def _tx_calls(program: Program, address: int) -> set[str]:
    """What a call calls, and what that calls in turn, as a C++ guard's constructor does."""
    home: Function | None = program.function_at(address)
    assert home is not None
    call = home.instructions[address]
    name = callee_name(program, call)
    callee = None if call.target is None or _ENTRY.match(name) else program.function_at(call.target)
    if callee is None or callee.start != call.target or program.layout.stub_slot(callee.start):
        return {name}
    return {callee_name(program, inner) for inner in calls_in(callee)}
