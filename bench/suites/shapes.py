"""Small ways to persist, each beside its best source edit."""

import itertools
import statistics
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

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


def run(settings: Settings) -> Result:
    rounds, seeds = 7 if settings.quick else 21, itertools.count(1)

    def rate(program: Path, shape: str) -> float:
        # A new seed gives other lines than the last run's, which may still be in the cache.
        arguments = (shape, settings.pool / "shapes", _OPERATIONS[shape], next(seeds))
        return float(run_program(program, *arguments, env={"PMEM_IS_PMEM_FORCE": "1"}))

    rates = {}
    # The pool's folder may not allow running programs.
    with tempfile.TemporaryDirectory(prefix="shapes-", dir=BUILD) as scratch:
        builds = _builds(Path(scratch))
        rate(builds["original"], "blind")
        for shape in _OPERATIONS:
            names = list(builds)[: None if shape in _WITH_MFENCE else 3]
            with nullcontext() if shape in _THREADED else one_core():
                runs = {name: partial(rate, builds[name], shape) for name in names}
                rates[shape] = interleave(runs, rounds)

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
