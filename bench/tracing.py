"""What tracing costs: the whole `bento trace` command against the same program run alone."""

import sys
import time
from functools import partial
from statistics import median

from bench.harness import (
    Result,
    Settings,
    built,
    interleave,
    paired_ratio,
    print_table,
    run_program,
)
from bento.running.events import Detail
from bento.running.tracers import Run, record


def _seconds(*command: str, env: dict[str, str] | None = None) -> float:
    start = time.perf_counter()
    run_program(*command, env=env)
    return time.perf_counter() - start


def measure(settings: Settings) -> Result:
    updates, rounds = (3_000_000, 1) if settings.quick else (20_000_000, 5)
    load = [str(built("bench/flushing/flushing")), str(settings.pool / "flushing.pool")]
    output = settings.pool / "flushing.trace"
    trace = [sys.executable, "-m", "bento", "trace", "-o", str(output), "--"]
    # One run first, as a user's second run finds it: bytecode compiled.
    caches = str(settings.pool / "caches")
    env = {"XDG_CACHE_HOME": caches, "PYTHONPYCACHEPREFIX": caches, "PYTHONDONTWRITEBYTECODE": ""}
    traced = partial(_seconds, *trace, env=env)
    traced(*load, "clwb", "1")
    ratios, rows = dict[str, float](), []
    for flush in ("clflush", "clwb"):
        command = [*load, flush, str(updates)]
        runs = {
            "native": partial(_seconds, *command),
            "probe": partial(traced, *command),
            "start-up": partial(traced, *load, flush, "1"),
        }
        samples = interleave(runs, rounds, warm_up=False)
        start_up = median(samples["start-up"])
        whole = paired_ratio(samples["probe"], samples["native"]).median
        running = paired_ratio([t - start_up for t in samples["probe"]], samples["native"]).median
        ratios |= {f"trace_probe_{flush}": whole, f"trace_probe_{flush}_running": running}
        rows.append([flush, f"{min(samples['native']):.2f}", f"{whole:.2f}x", f"{running:.2f}x"])
    header = ["flush", "native, s", "traced", "less start-up"]
    print_table(f"bento trace, {updates:,} updates", header, rows)

    updates //= 500
    traced(*load, "clwb", str(updates))
    details = {
        "probe_start_up_seconds": start_up,
        "trace_bytes_an_event": output.stat().st_size / (2 * updates),
    }
    for detail, events in ((Detail.FLUSHES, 2), (Detail.STORES, 3)):
        outcome = record(
            Run([*load, "clwb", str(updates)], engine="ptrace", detail=detail), output
        ).outcome
        assert outcome is not None
        name = f"ptrace_{detail.name.lower()}_microseconds_an_event"
        details[name] = outcome.seconds / (events * updates) * 1e6
    rows = [[name.replace("_", " "), f"{value:.2f}"] for name, value in details.items()]
    print_table("Fixed and per-event costs", ["what", "cost"], rows)
    return Result(ratios, {"tracing": details})
