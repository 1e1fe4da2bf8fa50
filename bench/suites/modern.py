"""Programs that already use clwb and sfence, beside the best source edit for each assumption."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import bento
from bench.harness import (
    BUILD,
    Result,
    Settings,
    built,
    interleave,
    one_core,
    paired_ratio,
    print_table,
    run_program,
)
from bench.ycsb.builds import TITLES, WITHOUT_PREFETCH
from bench.ycsb.operations import time_phases, write_phases
from bench.ycsb.workload import standard_workload

Runs = dict[str, Callable[..., float]]  # each gives operations in a second of CPU time

_PATCHES: dict[str, dict[str, Any]] = {
    "any": {},
    "no prefetch": {"rules": WITHOUT_PREFETCH},
    "caches": {"assume": ["persistent-caches"]},
    "copies": {"assume": ["unordered-copies"]},
    "overlap": {"rules": "overlap"},
    "overlap, one thread": {"rules": "overlap", "assume": ["single-threaded"], "force": True},
}
_COMMON = ["any", "no prefetch", "overlap", "caches"]
_TARGETS = ["levelhash", "fastfair", "woart", "fptree"]
_ARGUMENTS = {
    "journal": (20_000, 64),
    "store": (60_000, 0),
    "transactions": (15_000,),
    "allocations": (20_000,),
}
_STREAMING = ["journal", "store"]
_CLFLUSH = {"PMEM_NO_CLWB": "1", "PMEM_NO_CLFLUSHOPT": "1"}


def run(settings: Settings) -> Result:
    rounds = 7 if settings.quick else 31
    # The pool's folder may not allow running programs.
    with tempfile.TemporaryDirectory(prefix="modern-", dir=BUILD) as scratch:
        programs = dict(_programs(settings, Path(scratch)))
        with one_core():
            rates = {
                name: interleave(runs, rounds, warm_up=True) for name, runs in programs.items()
            }
    columns = [
        "any",
        "no prefetch",
        "overlap",
        "overlap, one thread",
        "caches",
        "caches edit",
        "copies",
        "copies edit",
    ]
    speedups = {
        name: {build: paired_ratio(samples, each["original"]) for build, samples in each.items()}
        for name, each in rates.items()
    }
    rows = [[name, *(each.get(build, "") for build in columns)] for name, each in speedups.items()]
    print_table(f"Speed-up over the original, in {rounds} rounds", ["", *columns], rows)

    def mean(build: str, over: str) -> float:
        having = (each for each in rates.values() if {build, over} <= each.keys())
        pairs = (paired_ratio(each[build], each[over]) for each in having)
        return geometric_mean(pair.median for pair in pairs)

    ratios = {
        "caches_over_original": mean("caches", "original"),
        "caches_over_source_edit": mean("caches", "caches edit"),
        "copies_over_original": mean("copies", "original"),
        "copies_over_source_edit": mean("copies", "copies edit"),
        "worst_any_over_original": min(each["any"].median for each in speedups.values()),
        "prefetch_over_without": mean("any", "no prefetch"),
        "overlap_over_original": mean("overlap", "original"),
    }
    return Result(ratios, {"rounds": rounds, "speedups": speedups})


def _programs(settings: Settings, folder: Path) -> Iterator[tuple[str, Runs]]:
    keys, operations = (50_000, 50_000) if settings.quick else (100_000, 200_000)
    workload = replace(standard_workload("a").loading(keys), operationcount=operations)
    phases = write_phases([workload], folder / "phases")

    def ycsb(program: Path) -> float:
        return time_phases(program, settings.pool / "index", phases)["a"].cpu_throughput

    for target in _TARGETS:
        builds = _builds(built(f"targets/{target}-expert"), _COMMON, folder)
        builds["caches edit"] = built(f"targets/{target}-caches")
        yield TITLES[target], {name: partial(ycsb, program) for name, program in builds.items()}

    def rate(name: str, program: Path, **env: str) -> float:
        variables = {"PMEM_IS_PMEM_FORCE": "1", **env}
        return float(run_program(program, settings.pool / name, *_ARGUMENTS[name], env=variables))

    for name in ("journal", "store", "transactions"):
        extra = "copies" if name in _STREAMING else "overlap, one thread"
        builds = _builds(built(f"bench/modern/{name}"), [*_COMMON, extra], folder)
        if name in _STREAMING:
            builds["copies edit"] = built(f"bench/modern/{name}-copies")
        runs: Runs = {build: partial(rate, name, program) for build, program in builds.items()}
        if name == "journal":
            yield (
                name,
                runs | {"caches edit": partial(rate, name, built("bench/modern/journal-caches"))},
            )
            continue
        yield name, runs | {"caches edit": partial(runs["original"], PMEM_NO_FLUSH="1")}
        yield (
            f"{name}, libpmem's clflush",
            {build: partial(runs[build], **_CLFLUSH) for build in ("original", "any")},
        )

    # It is in no mean but that of prefetch.
    builds = _builds(built("bench/modern/allocations"), ["any", "no prefetch"], folder)
    yield (
        "allocations",
        {build: partial(rate, "allocations", program) for build, program in builds.items()},
    )


def _builds(program: Path, names: list[str], folder: Path) -> dict[str, Path]:
    builds = {"original": program}
    for number, name in enumerate(names):
        bento.patch(
            program, folder / f"{program.name}{number}", with_libraries=True, **_PATCHES[name]
        )
        builds[name] = folder / f"{program.name}{number}" / program.name
    return builds
