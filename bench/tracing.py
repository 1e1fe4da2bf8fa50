"""What tracing costs: the whole `bento trace` command against the same program run alone."""

import sys
import time
from functools import partial

from bench.harness import (
    Result,
    Settings,
    built,
    interleave,
    paired_ratio,
    print_table,
    run_program,
)
from bento.events import Detail
from bento.tracers import Run, record


def _seconds(*command: str, env: dict[str, str] | None = None) -> float:
    start = time.perf_counter()
    run_program(*command, env=env)
    return time.perf_counter() - start


def measure(settings: Settings) -> Result:
    updates, rounds = (3_000_000, 1) if settings.quick else (10_000_000, 3)
    load = [str(built("bench/flushing/flushing")), str(settings.pool / "flushing.pool")]
    output = settings.pool / "flushing.trace"
    trace = [sys.executable, "-m", "bento", "trace", "-o", str(output), "--"]
    # One run first, as a user's second run finds it: bytecode compiled, and libc instrumented.
    caches = str(settings.pool / "caches")
    env = {"XDG_CACHE_HOME": caches, "PYTHONPYCACHEPREFIX": caches, "PYTHONDONTWRITEBYTECODE": ""}
    traced = partial(_seconds, *trace, env=env)
    traced(*load, "clwb", "1")
    ratios, rows = {}, []
    for flush in ("clflush", "clwb"):
        command = [*load, flush, str(updates)]
        runs = {"native": partial(_seconds, *command), "probe": partial(traced, *command)}
        samples = interleave(runs, rounds, warm_up=False)
        ratio = paired_ratio(samples["probe"], samples["native"])
        ratios[f"trace_probe_{flush}"] = ratio.median
        size = output.stat().st_size / (2 * updates)
        rows.append([flush, f"{min(samples['native']):.2f}", f"{ratio.median:.2f}x", f"{size:.1f}"])
    header = ["flush", "native, s", "traced", "bytes an event"]
    print_table(f"bento trace, {updates:,} updates, start-up included", header, rows)

    details = {"probe_start_up_seconds": traced(*load, "clwb", "1")}
    updates //= 500
    for detail, events in ((Detail.FLUSHES, 2), (Detail.STORES, 3)):
        outcome = record(Run([*load, "clwb", str(updates)], detail=detail), output).outcome
        assert outcome is not None
        name = f"ptrace_{detail.name.lower()}_microseconds_an_event"
        details[name] = outcome.seconds / (events * updates) * 1e6
    rows = [[name.replace("_", " "), f"{value:.2f}"] for name, value in details.items()]
    print_table("Fixed and per-event costs", ["what", "cost"], rows)
    return Result(ratios, {"tracing": details})
