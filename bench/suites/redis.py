"""Redis on YCSB: a sync for every write, one a second, and every write under `bento window`."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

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
_WINDOW = ["window", "--size", "64M", "--files", "*.aof", "--"]
OPTIONS = [
    click.Option(
        ["--against"],
        type=click.Path(exists=True, dir_okay=False, resolve_path=True),
        help="Another `bento` program, whose window runs in place of a sync for every write.",
    )
]


def run(settings: Settings) -> Result:
    if not shutil.which("redis-server"):
        raise BentoError("this suite needs redis-server")
    keys, operations, rounds = (5_000, 10_000, 3) if settings.quick else (20_000, 40_000, 11)
    workloads = [
        replace(standard_workload(name).loading(keys), operationcount=operations)
        for name in _WORKLOADS
    ]
    phases = write_phases(workloads, settings.pool / "phases")
    other = settings.options.get("against")
    rival = "other_window" if other else "always"
    modes = {
        rival: ([other, *_WINDOW] if other else [], "always"),
        "everysec": ([], "everysec"),
        "window": ([sys.executable, "-m", "bento", *_WINDOW], "always"),
    }
    folder = settings.pool / "redis"
    samples = interleave(
        {name: partial(_serve, *mode, phases, folder) for name, mode in modes.items()}, rounds
    )
    ratios, rows = dict[str, float](), []
    for name in sorted(_WORKLOADS):
        rates = {mode: [each[name] for each in samples[mode]] for mode in modes}
        always, window = (
            paired_ratio(rates[mode], rates["everysec"]) for mode in (rival, "window")
        )
        rows.append([name.upper(), f"{estimate(rates['everysec']).median:,.0f}", always, window])
        suffix = "" if name == "a" else f"_{name}"
        ratios |= {
            f"window_over_everysec{suffix}": window.median,
            f"{rival}_over_everysec{suffix}": always.median,
        }
    header = ["workload", "everysec, operations a second", rival, "always under a window"]
    print_table(f"Redis with {_CLIENTS} clients, relative to everysec", header, rows)
    return Result(ratios, {"rounds": rounds, "operations_a_second": samples})


def _serve(wrapper: list[str], policy: str, phases: list[Phase], folder: Path) -> dict[str, float]:
    """A new server, so that no run pays for another's log."""
    folder.mkdir()
    # A socket's path is short, so it goes by a descriptor of its folder.
    place = os.open(folder, os.O_RDONLY)
    socket = f"/proc/{os.getpid()}/fd/{place}/socket"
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
