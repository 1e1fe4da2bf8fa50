"""What recording costs on libpmemobj transactions, and how it grows with the work."""

import os
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.harness import Result, Settings, built, interleave, paired_ratio, print_table
from bento.running.events import Detail
from bento.running.launch import Launch, run
from bento.running.tracers import Run, record

_ENVIRONMENT = {**os.environ, "PMEM_IS_PMEM_FORCE": "1"}
_GROWTH = {"events": 100_000, "mappings": 300, "files": 100, "sites": 200}


def measure(settings: Settings) -> Result:
    """Each time is that of the whole recording, with start-up and the check of the replay."""
    transfers, rounds = (100_000, 1) if settings.quick else (1_000_000, 5)
    command: list[Path | str] = [
        built("bench/modern/transactions"),
        settings.pool / "bank",
        str(transfers),
    ]
    traced = partial(_recording_seconds, settings.pool / "trace")
    runs: dict[str, Callable[[], float]] = {
        "native": lambda: run(Launch(command, env=_ENVIRONMENT, stdout=subprocess.DEVNULL)).seconds,
        "flushes": partial(traced, command, Detail.FLUSHES),
        "stores": partial(traced, command, Detail.STORES),
        "loads": partial(traced, command, Detail.STORES, loads=True),
    }
    seconds = interleave(runs, rounds)
    ratios = {
        f"trace_transactions_{name}": paired_ratio(seconds[name], seconds["native"]).median
        for name in ("flushes", "stores", "loads")
    }
    for kind, least in _GROWTH.items():
        growing = [built("bench/flushing/growing"), kind, settings.pool / "growing"]
        sizes = {n: partial(traced, [*growing, str(least * n)], Detail.STORES) for n in (1, 10)}
        times = interleave(sizes, rounds)
        ratios[f"trace_cost_of_10x_{kind}"] = paired_ratio(times[10], times[1]).median
    print_table("The probe", ["", "times as long"], [[n, f"{r:.2f}"] for n, r in ratios.items()])
    return Result(ratios)


def _recording_seconds(
    output: Path, command: list[Path | str], detail: Detail, loads: bool = False
) -> float:
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    record(Run(command, env=_ENVIRONMENT, stdout=quiet, detail=detail, loads=loads), output)
    return time.perf_counter() - started
