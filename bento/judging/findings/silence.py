"""Runs that flushed nothing, and so prove nothing."""

import os
import re

from bento.judging.findings.tally import Tally
from bento.running.events import FLUSHES, Trace
from bento.support.text import counted

_POOL_LIBRARY = re.compile(r"libpmem(?:obj|blk|log)\.so")
_POOL_HEADER_BYTES = 4096


def no_flush_seen(trace: Trace, tally: Tally) -> str | None:
    """The words for it, if the run flushed none of the program's data."""
    if not tally.totals["flushes"]:
        instead = f", only {counted(tally.syncs, 'call')} of msync or fsync" if tally.syncs else ""
        return f"no flush was seen{instead}"
    if _flushed_only_pool_headers(trace, tally):
        return "no flush was seen, except PMDK's own of the pool's header"
    return None


def _flushed_only_pool_headers(trace: Trace, tally: Tally) -> bool:
    """PMDK flushes the shutdown state in a pool's header even under PMEM_NO_FLUSH=1."""
    ends = [heat.start + len(heat.rows) * heat.width for heat in tally.heat.values()]
    if not ends or max(ends) > _POOL_HEADER_BYTES:
        return False

    def is_in_pool_library(site: int) -> bool:
        paths = (trace.modules[module].path for module, _ in trace.sites[site].callers)
        return any(_POOL_LIBRARY.match(os.path.basename(path)) for path in paths)

    return all(map(is_in_pool_library, tally.executed_sites(FLUSHES)))
