"""Redis on YCSB: a sync for every write, one a second, and every write under `bento window`."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.harness import (
    Result,
    Settings,
    built,
    estimate,
    interleave,
    paired_ratio,
    print_table,
    run_program,
)
from bench.redis_client import RedisClient
from bench.ycsb.operations import Phase, write_phases
from bench.ycsb.workload import standard_workload
from bento import BentoError

NEEDS_DISK = True
_WORKLOADS, _CLIENTS = "abcfd", 8
_WINDOW = [sys.executable, "-m", "bento", "window", "--size", "64M", "--files", "*.aof", "--"]
_MODES = {"always": ([], "always"), "everysec": ([], "everysec"), "window": (_WINDOW, "always")}


def run(settings: Settings) -> Result:
    if not shutil.which("redis-server"):
        raise BentoError("this suite needs redis-server")
    keys, operations, rounds = (5_000, 10_000, 3) if settings.quick else (20_000, 40_000, 11)
    workloads = [
        replace(standard_workload(name).loading(keys), operationcount=operations)
        for name in _WORKLOADS
    ]
    phases = write_phases(workloads, settings.pool / "phases")
    samples = interleave(
        {mode: partial(_serve, mode, phases, settings.pool / "redis") for mode in _MODES}, rounds
    )
    ratios, rows = dict[str, float](), []
    for name in sorted(_WORKLOADS):
        rates = {mode: [each[name] for each in samples[mode]] for mode in _MODES}
        always, window = (
            paired_ratio(rates[mode], rates["everysec"]) for mode in ("always", "window")
        )
        rows.append([name.upper(), f"{estimate(rates['everysec']).median:,.0f}", always, window])
        suffix = "" if name == "a" else f"_{name}"
        ratios |= {
            f"window_over_everysec{suffix}": window.median,
            f"always_over_everysec{suffix}": always.median,
        }
    header = ["workload", "everysec, operations a second", "always", "always under a window"]
    print_table(f"Redis with {_CLIENTS} clients, relative to everysec", header, rows)
    return Result(ratios, {"rounds": rounds, "operations_a_second": samples})


def _serve(mode: str, phases: list[Phase], folder: Path) -> dict[str, float]:
    """A new server, so that no run pays for another's log."""
    folder.mkdir()
    # A socket's path is short, so it goes by a descriptor of its folder.
    place = os.open(folder, os.O_RDONLY)
    socket, (wrapper, policy) = f"/proc/{os.getpid()}/fd/{place}/socket", _MODES[mode]
    options = ["--port", "0", "--unixsocket", "socket", "--save", "", "--appendonly", "yes"]
    command = [*wrapper, "redis-server", *options, "--appendfsync", policy]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            RedisClient.once_ready(socket)
            load = partial(run_program, built("bench/redis/redis_load"), socket)
            return {phase.name: float(load(phase.path, _CLIENTS)) for phase in phases}
        finally:
            server.terminate()
            server.wait()
            os.close(place)
            shutil.rmtree(folder)
