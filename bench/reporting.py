"""How long `bento report` takes, as a whole command, and how much memory it needs."""

import json
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from bench.harness import Result, Settings, print_table
from bench.harness.programs import time_bento
from bento import BentoError
from bento.running.events import (
    LINE,
    Batch,
    Detail,
    Flag,
    Header,
    Kind,
    Mapping,
    Module,
    Site,
    Thread,
    TraceWriter,
)

_POOL_BYTES = 1 << 30
_THREADS, _SITES = 4, 200
_CHUNK = 100_000
_MOST_EVENTS_REPEATED = 10_000_000
_UPDATE = (Kind.CLFLUSH, Kind.CLFLUSH, Kind.CLWB, Kind.MFENCE)
_STORING_UPDATE = (Kind.STORE, Kind.STORE, Kind.CLWB, Kind.SFENCE)


def measure(settings: Settings) -> Result:
    """Random lines of a 1 GiB pool, which is the worst case for the passes that sort."""
    few = 1_000_000 if settings.quick else 10_000_000
    cases = [(few, Detail.FLUSHES), (10 * few, Detail.FLUSHES), (few, Detail.STORES)]
    small, large, stores = runs = [_report(settings, *case) for case in cases]
    rows = [
        (f"{events:,}", detail.name.lower(), f"{seconds:.2f}", f"{peak:.0f}")
        for (events, detail), (seconds, peak) in zip(cases, runs, strict=True)
    ]
    print_table("bento report", ["events", "recorded", "seconds", "peak MB"], rows)
    seconds, peak = large if settings.quick else small
    ratios = {
        "report_10m_events_seconds": seconds,
        "report_10m_events_peak_mb": peak,
        "ten_times_events_time_ratio": large[0] / small[0],
        "ten_times_events_memory_ratio": large[1] / small[1],
    }
    with_stores = {"events": few, "seconds": stores[0], "peak_mb": stores[1]}
    return Result(ratios, {"report_with_stores": with_stores})


def _report(settings: Settings, events: int, detail: Detail) -> tuple[float, float]:
    trace, output = settings.pool / "synthetic.trace", settings.pool / "report.json"
    _write_trace(trace, events, detail)
    rounds = 1 if settings.quick or events > _MOST_EVENTS_REPEATED else 3
    costs = [time_bento("report", trace, "--format", "json", "-o", output) for _ in range(rounds)]
    trace.unlink()
    if json.loads(output.read_text())["events"] != events:
        raise BentoError(f"the report did not count all {events:,} events")
    return median(seconds for seconds, _ in costs), max(peak for _, peak in costs)


def _write_trace(path: Path, events: int, detail: Detail) -> None:
    random = np.random.default_rng(0)
    update = _STORING_UPDATE if detail == Detail.STORES else _UPDATE
    updates = _CHUNK // len(update)
    kind = np.tile(np.array(update, np.uint8), updates)
    is_store, has_line = kind == Kind.STORE.value, kind != update[-1].value
    repeats = (np.arange(_CHUNK) % len(update) == 1) & ~is_store
    flags = (repeats * Flag.UNCHANGED.value).astype(np.uint8)
    size = (is_store * 8).astype(np.uint32)

    def for_each_update(limit: int) -> NDArray[np.uint32]:
        return np.repeat(random.integers(0, limit, updates, np.uint32), len(update))

    with TraceWriter(path, Header(detail=detail)) as writer:
        module, pool = writer.define(Module("")), writer.define(Mapping("pool"))
        for number in range(_SITES):
            writer.define(Site(module, 16 * number))
        for number in range(_THREADS):
            writer.define(Thread(1, number + 1))
        mapping, data = (has_line * pool).astype(np.uint32), bytes(int(size.sum()))
        for _ in range(events // _CHUNK):
            offset = for_each_update(_POOL_BYTES // LINE).astype(np.uint64) * LINE * has_line
            thread, site = for_each_update(_THREADS), for_each_update(_SITES) + 1
            writer.add_batch(Batch(kind, thread, site, mapping, offset, size, flags, data))
