"""Small ways to persist, each beside its best source edit."""

import itertools
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import bento
from bench.harness import (
    BUILD,
    Result,
    Settings,
    built,
    interleave,
    paired_ratio,
    print_table,
)

# How many operations make a run of some tens of milliseconds.
_OPERATIONS = {
    "blind": 200_000,
    "redo": 100_000,
    "copy": 200_000,
    "unfenced": 1_000_000,
    "counter": 200_000,
    "hot": 200_000,
    "four-lines": 200_000,
    "read-mostly": 20_000_000,
    "libpmem-word": 200_000,
    "libpmem-value": 200_000,
    "legacy-redo": 100_000,
    "tree": 100_000,
}
_WITH_MFENCE = ["legacy-redo", "tree"]
_THREADED = ["tree"]
_ASSUMED = "fences-for-flushes"
# The source edit that makes the same assumption as each patch.
_EDITS = {"default": "edit", _ASSUMED: "its edit"}
_Rates = dict[str, dict[str, list[float]]]


def run(settings: Settings) -> Result:
    sets, rounds = (1, 7) if settings.quick else (3, 45)
    rates: _Rates = {shape: defaultdict(list) for shape in _OPERATIONS}
    # The pool's folder may not allow running programs.
    with tempfile.TemporaryDirectory(prefix="shapes-", dir=BUILD) as scratch:
        builds, seeds = _builds(Path(scratch)), itertools.count(1)
        # Each set is of new processes, since where one lies in memory affects its speed.
        for _ in range(sets):
            _measure(builds, settings.pool / "shapes", rounds // sets, seeds, rates)

    speedups = {
        shape: {name: paired_ratio(samples, each["original"]) for name, samples in each.items()}
        for shape, each in rates.items()
    }
    over_edits = {
        shape: {
            name: paired_ratio(each[name], each[edit])
            for name, edit in _EDITS.items()
            if name in each
        }
        for shape, each in rates.items()
    }
    nanoseconds = {
        shape: 1e9 / statistics.median(each["original"]) for shape, each in rates.items()
    }
    columns = list(builds)[1:]
    rows = [
        [shape, f"{nanoseconds[shape]:.0f}", *(each.get(name, "") for name in columns)]
        for shape, each in speedups.items()
    ]
    print_table(
        f"Speed-up over the original, in {rounds} rounds", ["", "original, ns", *columns], rows
    )
    ratios = {
        "worst_over_original": min(each["default"].median for each in speedups.values()),
        "worst_over_source_edit": min(
            r.median for each in over_edits.values() for r in each.values()
        ),
        "blind_over_original": speedups["blind"]["default"].median,
    }
    details = {"original_ns": nanoseconds, "speedups": speedups, "over_source_edit": over_edits}
    return Result(ratios, {"rounds": rounds, **details})


def _measure(
    builds: dict[str, Path], pool: Path, rounds: int, seeds: Iterator[int], rates: _Rates
) -> None:
    def rate(child: subprocess.Popen[str], shape: str) -> float:
        assert child.stdin and child.stdout
        os.sched_setaffinity(child.pid, cores if shape in _THREADED else {max(cores)})
        # A new seed gives other lines than the last run's, which may still be in the cache.
        print(shape, _OPERATIONS[shape], next(seeds), file=child.stdin, flush=True)
        if not (answer := child.stdout.readline()):
            raise bento.BentoError(f"the shape {shape} ended with status {child.wait()}")
        return float(answer)

    cores, children, pipe = os.sched_getaffinity(0), {}, subprocess.PIPE
    with ExitStack() as running:
        for name, program in builds.items():
            child = subprocess.Popen([program, pool], stdin=pipe, stdout=pipe, text=True)
            children[name] = running.enter_context(child)
            # The first makes the pool, before the next opens it.
            rate(child, "blind")
        for shape in _OPERATIONS:
            names = list(builds)[: None if shape in _WITH_MFENCE else 3]
            runs = {name: partial(rate, children[name], shape) for name in names}
            for name, samples in interleave(runs, rounds, warm_up=True).items():
                rates[shape][name] += samples


def _builds(folder: Path) -> dict[str, Path]:
    original = built("bench/shapes/shapes")
    bento.patch(original, folder / "default")
    bento.patch(original, folder / _ASSUMED, assume=[_ASSUMED])
    return {
        "original": original,
        "default": folder / "default",
        "edit": built("bench/shapes/shapes-edit"),
        _ASSUMED: folder / _ASSUMED,
        "its edit": built("bench/shapes/shapes-fences-edit"),
    }
