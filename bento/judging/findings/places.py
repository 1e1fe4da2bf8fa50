"""Where in the program an event comes from, and who called the helper that it is in."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bento.binary.elf import Frame
from bento.judging.findings.binaries import Binary, open_binary
from bento.running.events import Trace
from bento.support.errors import BentoError

_VERB = "p?flush|clflush(?:opt)?|clwb|persist|[sm]?fence|drain|barrier"
_MENTIONS_PERSISTING = re.compile(_VERB, re.IGNORECASE)
_PLAINLY_A_HELPER = re.compile(
    rf"_*(?:mm_|pm\w*?_|asm_|do_|cache_|nvm_)?(?:{_VERB})(?:_(?:range|lines?|buffer|data))?"
    r"|\w*mem(?:cpy|move|set)\w*",
    re.IGNORECASE,
)
_PMDK = re.compile(r"libpmem(?:2|obj|blk|log|pool)?\.so")
_START_UP = re.compile(r"(?:libc|libpthread|libstdc\+\+|ld-linux[-\w]*)\.so")
_CLONE = re.compile(r" \[clone [^]]*\]|\.(?:isra|constprop|part|cold|lto_priv|llvm)\b[.\d]*")


@dataclass(frozen=True)
class Place:
    module: str
    address: int
    symbol: str = ""
    frames: tuple[Frame, ...] = ()
    """The source lines, the innermost inlined one first."""

    @property
    def own_frame(self) -> Frame:
        """The innermost frame that is neither an intrinsic nor an inlined flush helper."""
        for frame in self.frames[:-1]:
            if not (frame.file.endswith("intrin.h") or _is_helper_name(frame.function)):
                return frame
        return self.frames[-1] if self.frames else Frame(self.symbol, "", 0)

    @property
    def owner(self) -> str:
        """A name that outlives a rebuild: the function's, or else the file's."""
        library = re.sub(r"(?<=\.so)[.\d]+$|\.bento$", "", os.path.basename(self.module))
        return _CLONE.sub("", self.own_frame.function) or f"({library or 'unknown'})"

    def __str__(self) -> str:
        function, file, line = self.own_frame
        binary = f"{os.path.basename(self.module)}+{self.address:#x}"
        where = f"{os.path.basename(file)}:{line}" if file else binary
        return f"{function} ({where})" if function else where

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


class Places:
    """The places of some of a trace's sites, looked up together because that is far faster."""

    def __init__(self, trace: Trace, sites: Iterable[int]) -> None:
        self._trace = trace
        self.warnings: list[str] = []
        self.binaries: dict[str, Binary] = {}
        wanted = defaultdict(set)
        for site in sites:
            for module, address in self._call_path(site):
                wanted[module].add(address)
        for module, addresses in wanted.items():
            path, digest = trace.modules[module].path, trace.modules[module].sha256
            try:
                if path:
                    self.binaries[path] = open_binary(path, digest, addresses)
            except BentoError as error:
                self.warnings.append(f"{error}, so its sites have no names")

    def of(self, site: int) -> tuple[Place, Place | None]:
        """The instruction's place, and the caller's if the instruction is in a flush helper."""
        path = []
        for module, address in self._call_path(site):
            name = self._trace.modules[module].path
            binary = self.binaries.get(name)
            if binary is None:
                path.append(Place(name, address))
                continue
            path += [Place(name, at, *binary.describe(at)) for at in binary.inlined_path(address)]
        depth = 0
        while depth + 1 < len(path) and self._is_helper(path[depth], path[depth + 1]):
            depth += 1
        return path[0], path[depth] if depth else None

    def _call_path(self, index: int) -> list[tuple[int, int]]:
        site = self._trace.sites[index]
        # One byte back from a return address is within the call.
        callers = [(module, max(address - 1, 0)) for module, address in site.callers if module]
        return [(site.module, site.address), *callers]

    def _is_helper(self, place: Place, caller: Place) -> bool:
        if place.symbol == "main" or _START_UP.match(os.path.basename(caller.module)):
            return False
        if _PMDK.match(os.path.basename(place.module)) or _is_helper_name(place.symbol):
            return True
        binary = self.binaries.get(place.module)
        body = binary.body(place.address) if binary else None
        if body is None or body.stores:
            return False
        return not body.calls or bool(_MENTIONS_PERSISTING.search(place.symbol))


def _is_helper_name(function: str) -> bool:
    bare = _CLONE.sub("", function).partition("(")[0].rpartition("::")[2]
    return bool(_PLAINLY_A_HELPER.fullmatch(bare))
