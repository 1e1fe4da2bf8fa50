"""Where in the program an event comes from, and which line of the user's own asked for it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bento.binary.elf import SourceFrame
from bento.judging.findings import libraries
from bento.judging.findings.binaries import Binary, open_traced
from bento.running.events import Trace
from bento.support.errors import BentoError
from bento.support.names import short_name

_VERB = "p?flush|clflush(?:opt)?|clwb|persist|[sm]?fence|drain|barrier"
_MENTIONS_PERSISTING = re.compile(_VERB, re.IGNORECASE)
_PLAINLY_A_HELPER = re.compile(
    rf"_*(?:mm_|pm\w*?_|asm_|do_|cache_|nvm_)?(?:{_VERB})(?:_(?:range|lines?|buffer|data))?"
    r"|\w*mem(?:cpy|move|set)\w*",
    re.IGNORECASE,
)
_COPIES = re.compile("mem(?:cpy|move|set)", re.IGNORECASE)
_MOST_STORES_OF_A_HELPER = 2  # its own, and one to count it
_SETTER = re.compile(
    r"_*(?:atomic_|nt_)?(?:store|write_once)(?:_?(?:word|release|relaxed|u?\d+))?", re.IGNORECASE
)
_CLONE = re.compile(r" \[clone [^]]*\]|\.(?:isra|constprop|part|cold|lto_priv|llvm)\b[.\d]*")


@dataclass(frozen=True)
class Place:
    module: str
    address: int
    symbol: str = ""
    frames: tuple[SourceFrame, ...] = ()
    """The source lines, the innermost inlined one first."""

    @cached_property
    def own_frame(self) -> SourceFrame:
        """The innermost frame that is neither a library's nor an inlined flush helper."""
        frames = [f for f in self.frames if not libraries.is_library_frame(f)] or self.frames[-1:]
        for frame in frames[:-1]:
            if not (_is_helper_name(frame.function) or _is_setter(frame)):
                return frame
        return frames[-1] if frames else SourceFrame(self.symbol, "", 0)

    @cached_property
    def is_library(self) -> bool:
        if libraries.is_library_file(self.module):
            return True
        if self.frames:
            return all(map(libraries.is_library_frame, self.frames))
        return libraries.is_library_function(self.symbol)

    @property
    def library_file(self) -> str | None:
        """Such as `libpmem`, if the code is in a shared library that is not the user's."""
        name = os.path.basename(self.module).partition(".so")[0]
        return name if libraries.is_library_file(self.module) else None

    @property
    def source_line(self) -> tuple[str, object]:
        """Equal for the instructions that one line of source became."""
        return self.module, self.own_frame if self.own_frame.line else self.address

    @property
    def owner(self) -> str:
        """A name that outlives a rebuild: the function's, or else the file's."""
        library = re.sub(r"(?<=\.so)[.\d]+$|\.bento$", "", os.path.basename(self.module))
        return _CLONE.sub("", self.own_frame.function) or f"({library or 'unknown'})"

    def __str__(self) -> str:
        function, file, line = self.own_frame
        binary = f"{os.path.basename(self.module)}+{self.address:#x}"
        where = f"{os.path.basename(file)}:{line}" if file else binary
        return f"{short_name(function)} ({where})" if function else where

    def to_json(self) -> dict[str, Any]:
        function, file, line = self.own_frame
        return {
            "module": self.module,
            "address": self.address,
            "function": function or None,
            "file": file or None,
            "line": line or None,
            "inlined": [frame._asdict() for frame in self.frames] if len(self.frames) > 1 else [],
        }


def describe(place: Place, caller: Place | None) -> str:
    return f"{place}, called from {caller}" if caller else str(place)


@dataclass(frozen=True)
class CallPath:
    places: tuple[Place, ...]
    """The instruction, then its callers up to `main` or the thread's own function."""
    depth: int
    """The first that is the user's own code and no flush helper; 0 if none is."""
    library: str | None
    """The library that did this of its own accord, so that no caller is to blame."""

    @property
    def origin(self) -> Place:
        return self.places[self.depth]

    @property
    def caller(self) -> Place | None:
        return self.origin if self.depth else None

    @property
    def accessor(self) -> Place:
        """The user's line that makes a load or a store. A function that only loads is no helper."""
        inner = (place for place in self.places[: self.depth] if not place.is_library)
        own = (p for p in inner if not (_is_helper_name(p.symbol) or _is_setter(p.own_frame)))
        return next(own, self.origin)


class Places:
    """The places of some of a trace's sites, looked up together because that is far faster."""

    def __init__(self, trace: Trace, sites: Iterable[int]) -> None:
        self._trace = trace
        self.warnings: list[str] = []
        self.binaries: dict[str, Binary] = {}
        self._places: dict[tuple[int, int], list[Place]] = {}
        self._call_paths: dict[int, CallPath] = {}
        wanted = defaultdict(set)
        for site in sites:
            for module, address in self._addresses(site):
                wanted[module].add(address)
        for module, addresses in wanted.items():
            path, digest = trace.modules[module].path, trace.modules[module].sha256
            try:
                if path:
                    self.binaries[path] = Binary(open_traced(path, digest), addresses)
            except BentoError as error:
                self.warnings.append(f"{error}, so its sites have no names")

    def of(self, site: int) -> tuple[Place, Place | None]:
        """The instruction's place, and the user's call if it is in a library or a flush helper."""
        path = self.call_path(site)
        return path.places[0], path.caller

    def path(self, site: int) -> list[Place]:
        return list(self.call_path(site).places)

    def call_path(self, site: int) -> CallPath:
        if site not in self._call_paths:
            places = [place for at in self._addresses(site) for place in self._places_at(*at)]
            self._call_paths[site] = self._attribute(_without_start_up(places))
        return self._call_paths[site]

    def _addresses(self, index: int) -> list[tuple[int, int]]:
        site = self._trace.sites[index]
        # One byte back from a return address is within the call.
        callers = [(module, max(address - 1, 0)) for module, address in site.callers if module]
        return [(site.module, site.address), *callers]

    def _places_at(self, module: int, address: int) -> list[Place]:
        if (module, address) not in self._places:
            name = self._trace.modules[module].path
            binary = self.binaries.get(name)
            self._places[module, address] = (
                [Place(name, at, *binary.describe(at)) for at in binary.inlined_path(address)]
                if binary
                else [Place(name, address)]
            )
        return self._places[module, address]

    def _attribute(self, places: list[Place]) -> CallPath:
        own = _own_code(places)
        if not own:
            return CallPath(tuple(places), 0, _acting_library(places))
        workers = (
            n
            for n in own[:-1]
            if not self._is_helper(places[n], n == 0)
            or self._stores_at_length(places[n], places[0])
        )
        return CallPath(tuple(places), next(workers, own[-1]), _acting_library(places[: own[0]]))

    def _stores_at_length(self, place: Place, instruction: Place) -> bool:
        """A table's `flush` or `drain` has a helper's name, but its stores are its own work."""
        if not _is_helper_name(place.symbol) or _COPIES.search(place.symbol):
            return False
        binary, innermost = (self.binaries.get(each.module) for each in (place, instruction))
        if not (binary and innermost and innermost.is_store(instruction.address)):
            return False
        body = binary.body(place.address)
        return body is None or body.stores > _MOST_STORES_OF_A_HELPER

    def _is_helper(self, place: Place, is_innermost: bool) -> bool:
        if _is_helper_name(place.symbol) or _is_setter(place.own_frame):
            return True
        binary = self.binaries.get(place.module)
        body = binary.body(place.address) if binary else None
        if (
            not binary
            or not body
            or body.stores
            or (is_innermost and binary.is_store(place.address))
        ):
            return False
        return not body.calls or bool(_MENTIONS_PERSISTING.search(place.symbol))


def _without_start_up(places: list[Place]) -> list[Place]:
    for index, place in enumerate(places):
        if place.symbol == "main":
            return places[: index + 1]
        if index and place.symbol.startswith(("__libc_start_", "start_thread")):
            places = places[:index]
            break
    own = [index for index, place in enumerate(places) if not place.is_library]
    return places[: own[-1] + 1] if own else places


def _own_code(places: list[Place]) -> list[int]:
    """Where PMDK is linked in, its inner functions are known by the entry that led to them."""
    own, entered = [], None
    for index, place in reversed(list(enumerate(places))):
        if libraries.is_library_file(place.module):
            continue
        if libraries.is_pmdk_entry(place.symbol, place.frames):
            entered = place.module
        elif not (
            place.is_library or (entered == place.module and libraries.may_be_pmdk(place.frames))
        ):
            own.append(index)
    return own[::-1]


def _acting_library(inside: list[Place]) -> str | None:
    frames = [(name, p) for p in inside if (name := libraries.pool_library(p.module, p.symbol))]
    if not frames or libraries.does_only_as_told(frames[-1][1].symbol, len(frames)):
        return None
    return frames[-1][0]


def _is_setter(frame: SourceFrame) -> bool:
    """A header's function that makes one store for its caller."""
    return frame.file.endswith(".h") and bool(_SETTER.fullmatch(frame.function.partition("(")[0]))


def _is_helper_name(function: str) -> bool:
    bare = _CLONE.sub("", function).partition("(")[0].rpartition("::")[2]
    return bool(_PLAINLY_A_HELPER.fullmatch(bare))
