"""Which of the user's code each write is put down to."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.code import calls_in
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.storage.timeline import Timeline
from bento.judging.findings import libraries
from bento.judging.findings.binaries import Binary
from bento.judging.findings.places import Place
from bento.running.events import Frame, Kind

_Function = tuple[str, str]  # a module and a name


class Origins:
    """A write's origin is its line of source. But a setter only stores what its caller tells it
    to, so there the origin takes in the calling line too."""

    def __init__(self, recording: Recording, numbers: dict[Hashable, int] | None = None) -> None:
        """It adds to `numbers`, which other runs may share."""
        self._numbers = {} if numbers is None else numbers
        self._recording, self._writes = recording, recording.writes
        self.path = cache(self._find_path)
        self._sites: list[int] = np.unique(self._writes.site).tolist()
        self._does_more_than_store = cache(self._find_other_calls)
        self._is_persisted_by_callers = cache(self._find_persisting_caller)

    @cached_property
    def lines(self) -> NDArray[np.int32]:
        """For each write, a number for its origin."""
        numbers = self._numbers
        by_site = np.zeros(len(self._recording.trace.sites), np.int32)
        for site in self._sites:
            origin = tuple(place.source_line for place in (self.path(site)[0], *self.callers(site)))
            by_site[site] = numbers.setdefault(origin, len(numbers))
        return by_site[self._writes.site]

    @cached_property
    def records(self) -> list[int]:
        """For each of those, a number that it shares with the origins that fill in the same
        record: those whose stores follow each other at once, in time and in memory."""
        writes, lines = self._writes, self.lines
        follows = (
            (np.diff(writes.step) == 1) & (abs(np.diff(writes.word)) <= 2) & (np.diff(lines) != 0)
        )
        pairs = Counter(zip(lines[:-1][follows].tolist(), lines[1:][follows].tolist(), strict=True))
        entered = np.bincount(lines[np.diff(lines, prepend=-1) != 0], minlength=len(self._numbers))
        records = list(range(len(entered)))
        for (first, second), count in pairs.items():
            if 2 * count > entered[second]:
                records = [records[first] if each == records[second] else each for each in records]
        return records

    def writes_of_record(self, origin: int, left_out: int) -> NDArray[np.intp]:
        """Those of an origin and of its fellows, but for one of these."""
        lines, records = self.lines, self.records
        fellows = np.array(records)[lines] == records[origin]
        return np.flatnonzero(fellows & ((lines != left_out) | (lines == origin)))

    def place(self, write: int) -> Place:
        return self.path(self._writes.site.item(write))[0]

    def function(self, write: int) -> _Function:
        return _function_of(self.place(write))

    def persists_itself(self, write: int) -> bool:
        """Whether the function that makes this store ever flushes or fences."""
        return self.function(write) in self._persisting

    def has_one_store(self, write: int) -> bool:
        """Whether its function stores on no other line."""
        return len(self._store_lines[self.function(write)]) == 1

    def callers(self, site: int) -> list[Place]:
        """The calls that tell this use of a setter from its other uses, innermost first."""
        path, depth = self.path(site), 0
        for level, place in enumerate(path[:-1]):
            function = _function_of(place)
            is_plain = function not in self._persisting
            if not self._is_small(place) or (level and not is_plain):
                break
            has_one_store = len(self._store_lines[function]) == 1 and not depth
            if not (has_one_store or (is_plain and self._is_persisted_by_callers(function))):
                break
            if len(self._calling_lines[function]) > 1:
                if is_plain and self._does_more_than_store(place):
                    break
                depth = level + 1
        return path[1 : depth + 1]

    def _find_path(self, site: int) -> list[Place]:
        """The user's own line, and those that called it, whether or not they were inlined."""
        found, path = self._recording.places.call_path(site), list[Place]()
        for place in found.places[found.depth :]:
            while not (path and place.is_library):
                path.append(place)
                frames = place.frames
                outer = frames[frames.index(place.own_frame) + 1 :] if frames else ()
                if all(map(libraries.is_library_frame, outer)):
                    break
                place = replace(place, frames=outer)
        return path

    def _is_small(self, place: Place) -> bool:
        """With no name, nothing says where one function ends and the next begins."""
        binary = self._recording.places.binaries.get(place.module)
        is_inlined = bool(place.frames) and place.own_frame != place.frames[-1]
        return is_inlined or bool(place.symbol and binary and binary.body(place.address))

    def _find_other_calls(self, place: Place) -> bool:
        """Whether its function calls something on a line that stores nothing, as to allocate."""
        modules = [module.path for module in self._recording.trace.modules]
        found = self._recording.code.locate(Frame(modules.index(place.module), place.address))
        if found is None or not place.own_frame.line:
            return False
        program, holder, _ = found
        calls = [call.address for call in calls_in(holder) if call.address not in holder.dead_ends]
        binary, stores = Binary(program.image, calls), self._store_lines[_function_of(place)]
        return any(
            frame.function == place.own_frame.function and (place.module, frame) not in stores
            for call in calls
            for frame in binary.describe(call)[1]
        )

    @cached_property
    def _store_lines(self) -> dict[_Function, set[Hashable]]:
        """The lines of each function that store, or call something that does."""
        lines: dict[_Function, set[Hashable]] = defaultdict(set)
        for site in self._sites:
            for place in self.path(site):
                lines[_function_of(place)].add(place.source_line)
        return lines

    @cached_property
    def _calling_lines(self) -> dict[_Function, dict[Hashable, list[int]]]:
        """Of each function that stores: the lines that call it, with the sites under each."""
        callers: dict[_Function, dict[Hashable, list[int]]] = defaultdict(dict)
        for site in self._sites:
            path = self.path(site)
            for place, caller in pairwise(path):
                callers[_function_of(place)].setdefault(caller.source_line, []).append(site)
        return callers

    @cached_property
    def _persisting(self) -> set[_Function]:
        barriers = self._recording.barriers
        sites = np.unique(barriers.site[barriers.kind != Kind.LOCKED.value]).tolist()
        return {
            (place.module, name)
            for site in sites
            for place in self._recording.places.path(site)
            for name in (place.symbol, *(frame.function for frame in place.frames))
        }

    def _find_persisting_caller(self, function: _Function) -> bool:
        """Whether some caller always persists what the function stores, so that this is its job."""
        return any(
            self._is_persisted_at_once[np.isin(self._writes.site, sites)].all()
            for sites in self._calling_lines[function].values()
        )

    @cached_property
    def _is_persisted_at_once(self) -> NDArray[np.bool_]:
        """For each write, whether it is durable before its operation ends or any output."""
        recording = self._recording
        until, exchange = Timeline(recording).last_unsafe, recording.exchange
        told = np.array(sorted({*exchange.request_steps, *exchange.output_steps, recording.steps}))
        is_soon: NDArray[np.bool_] = until < told[told.searchsorted(self._writes.step)]
        return is_soon


def _function_of(place: Place) -> _Function:
    return place.module, place.own_frame.function
