"""The source lines behind a run's accesses. What one run has looked up serves the next."""

import os
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from bento.judging.crash import Recording
from bento.judging.crash.recording.code import callee_name
from bento.judging.findings import libraries
from bento.judging.findings.places import CallPath, Places
from bento.judging.model.bulk import Steps
from bento.judging.races.accesses import Accesses
from bento.running.tracers.holds import PathKey, path_key

NO_LINE = -1  # for an access that is a library's own business

# Locks and allocators keep state in PM that no recovery reads.
_BOOKKEEPING = re.compile(
    r"_*(?:pthread_|sem_|mtx_|cnd_|lll_|libc_(?:m|c|re)alloc|libc_free)\w*"
    r"|(?:m|c|re|v|aligned_)alloc|free|(?:posix_)?memalign|_Z(?:n[wa]|d[la])\w+"
    r"|operator (?:new|delete).*"
)
_BUFFERING = re.compile(r"_*(?:v?f?printf(?:_chk)?|f?put[sc]|putchar|fwrite|fflush)")
_ALLOCATOR = re.compile(r"lib(?:vmmalloc|vmem|memkind|jemalloc|tcmalloc\w*|tbbmalloc\w*)\.so")


@dataclass(frozen=True)
class _Source:
    path: CallPath
    as_load: int
    as_store: int


class Sources:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._known: dict[PathKey, _Source] = {}
        self._numbers: dict[Hashable, int] = {}

    def of(self, accesses: Accesses, more_sites: Iterable[int] = ()) -> "RunSources":
        recording = accesses.recording
        trace, tables = recording.trace, (recording.writes, recording.barriers, accesses.outputs)
        sites = {*accesses.load_sites, *accesses.store_sites, *more_sites}
        sites.update(*(np.unique(table.site).tolist() for table in tables))
        modules = {number: module.path for number, module in enumerate(trace.modules)}
        keys = {site: path_key(trace.sites[site], modules) for site in sorted(sites)}
        new = [site for site, key in keys.items() if key not in self._known]
        places = Places(trace, new)
        self.warnings += [each for each in places.warnings if each not in self.warnings]
        for site in new:
            self._known[keys[site]] = self._source(recording, site, places.call_path(site))
        return RunSources(len(trace.sites), keys, {s: self._known[key] for s, key in keys.items()})

    def _source(self, recording: Recording, site: int, path: CallPath) -> _Source:
        place = path.accessor
        inner = path.places[: path.places.index(place)]
        names = [each.symbol for each in inner] + [_library_call(recording, site)]
        if (
            path.library
            or place.is_library
            or _ALLOCATOR.match(os.path.basename(place.module))
            or any(map(_BOOKKEEPING.fullmatch, names))
        ):
            return _Source(path, NO_LINE, NO_LINE)
        _, file, line = place.own_frame
        key = (file, line) if line else (place.module, place.address)
        number = self._numbers.setdefault(key, len(self._numbers))
        return _Source(path, number, NO_LINE if any(map(_BUFFERING.fullmatch, names)) else number)


class RunSources:
    """By the sites of one run. A line has the same number in every run."""

    def __init__(self, count: int, keys: dict[int, PathKey], sources: dict[int, _Source]) -> None:
        self.keys = keys
        self.paths = {site: source.path for site, source in sources.items()}
        self.load_lines: Steps = np.full(count, NO_LINE)
        self.store_lines: Steps = np.full(count, NO_LINE)
        for site, source in sources.items():
            self.load_lines[site], self.store_lines[site] = source.as_load, source.as_store


def _library_call(recording: Recording, site: int) -> str:
    """The function by which the program entered the library that a site is in. A library's inner
    functions have no names, so it is read from the call."""
    modules = recording.trace.modules
    for depth, frame in enumerate(recording.code.frames(site)):
        if not libraries.is_library_file(modules[frame.module].path):
            call = recording.code.locate(frame) if depth else None
            return callee_name(call[0], call[2]) if call else ""
    return ""
