"""Runs that flushed nothing, and so prove nothing."""

import os
import re

from bento.judging.findings.sync_tally import SyncTally
from bento.judging.findings.tally import Tally
from bento.running.events import FLUSHES, Trace
from bento.support.text import counted

_POOL_LIBRARY = re.compile(r"libpmem(?:obj|blk|log)\.so")
_POOL_HEADER_BYTES = 4096
_CAUSES = {
    "libpmem2": (
        "libpmem2 uses msync on an ordinary file, and flushes only with "
        "PMEM2_FORCE_GRANULARITY=CACHE_LINE."
    ),
    "libpmem": (
        "libpmem flushes an ordinary file only with PMEM_IS_PMEM_FORCE=1, and never with "
        "PMEM_NO_FLUSH=1."
    ),
    "libjvm": (
        "Java flushes only a buffer that is mapped with ExtendedMapMode.READ_WRITE_SYNC, which "
        "needs a DAX file system; force() on any other calls msync."
    ),
}
_NO_POOL = "The command mapped no file as PM: check that it reaches the code that persists."
_UNKNOWN_CAUSE = (
    "Check that the command reaches the code that persists, and that flushing is not switched off. "
    "If PMDK is linked in, it flushes an ordinary file only with PMEM_IS_PMEM_FORCE=1."
)


def no_flush_seen(trace: Trace, tally: Tally) -> str | None:
    """The words for it, if the run flushed none of the program's data."""
    if tally.patches.persistent_caches:
        return None
    if not tally.totals["flushes"]:
        instead = f", only {counted(tally.syncs, 'call')} of msync or fsync" if tally.syncs else ""
        return f"no flush was seen{instead}"
    if _flushed_only_pool_headers(trace, tally):
        return "no flush was seen, except PMDK's own of the pool's header"
    return None


def keeps_ordinary_files(trace: Trace, files: SyncTally) -> bool:
    """Whether a run that flushes nothing is of a program that has no need to."""
    has_pool = any(mapping.pm for mapping in trace.mappings)
    if trace.header.pm or (has_pool and not loaded_libraries(trace).isdisjoint(_CAUSES)):
        return False
    return files.writes_files or bool(files.calls)


def loaded_libraries(trace: Trace) -> set[str]:
    paths = {module.path for module in trace.modules} | {area.path for area in trace.areas}
    return {os.path.basename(path).partition(".so")[0] for path in paths}


def no_flush_advice(trace: Trace) -> str:
    """The likeliest cause, from the libraries that the run loaded."""
    loaded = loaded_libraries(trace)
    causes = [cause for library, cause in _CAUSES.items() if library in loaded]
    if not any(mapping.pm for mapping in trace.mappings):
        causes.append(_NO_POOL)
    return " ".join(causes) or _UNKNOWN_CAUSE


def _flushed_only_pool_headers(trace: Trace, tally: Tally) -> bool:
    """PMDK flushes the shutdown state in a pool's header even under PMEM_NO_FLUSH=1."""
    ends = [heat.start + len(heat.rows) * heat.width for heat in tally.heat.values()]
    if not ends or max(ends) > _POOL_HEADER_BYTES:
        return False

    def is_in_pool_library(site: int) -> bool:
        paths = (trace.modules[module].path for module, _ in trace.sites[site].callers)
        return any(_POOL_LIBRARY.match(os.path.basename(path)) for path in paths)

    return all(map(is_in_pool_library, tally.executed_sites(FLUSHES)))
