"""YCSB on the targets: the original, the paper's rule, bento, and an expert's edit."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from bench.harness import BUILD, Result, Settings, print_table
from bench.ycsb import figures
from bench.ycsb.builds import INDEXES, PATCHES, TITLES, make_builds, with_every_pair
from bench.ycsb.evidence import Evidence, gather, traced_phases
from bench.ycsb.figures import phase_title
from bench.ycsb.operations import LOAD, Phase, write_phases, write_warm_up
from bench.ycsb.results import (
    HEADLINE_BUILDS,
    ORIGINAL,
    Bench,
    Row,
    headline_ratios,
    worst_upper_bound,
)
from bench.ycsb.workload import LARGEST_COUNT, Workload, read_workload, standard_workload
from bento import BentoError
from bento.support.timing import FEWEST_ROUNDS

OPTIONS = [
    click.Option(
        ["--workload"],
        type=click.Path(path_type=Path),
        multiple=True,
        help="A YCSB property file to run in place of A to F. May be repeated.",
    ),
    click.Option(["--keys"], type=click.IntRange(1, LARGEST_COUNT), help="Records to load."),
    click.Option(
        ["--operations"], type=click.IntRange(1, LARGEST_COUNT), help="Operations a workload."
    ),
    click.Option(["--rounds"], type=click.IntRange(FEWEST_ROUNDS), help="Runs of each build."),
]

_EVERY_BUILD = [ORIGINAL, *PATCHES, "expert", "minimized"]
_BASIC_BUILDS = [ORIGINAL, "paper", "safe"]
_BUILDS = {
    "levelhash": _EVERY_BUILD,
    "levelhash-optimized": _BASIC_BUILDS,
    "levelhash-sff": [*_BASIC_BUILDS, "minimized"],
    "fastfair": _EVERY_BUILD,
    "fastfair-unaware": [*_BASIC_BUILDS, "minimized"],
    "woart": _EVERY_BUILD,
    "fptree": [*_BASIC_BUILDS, "expert"],
}
_FIGURE_1 = ["levelhash", "levelhash-ff", "levelhash-sff"]
_FIGURE_2 = ["levelhash", "levelhash-optimized", "fastfair", "fastfair-unaware", "woart"]


def chosen_workloads(settings: Settings) -> list[Workload]:
    """Those with scans come last, since only some indexes run them."""
    options = settings.options
    keys, operations = (20_000, 40_000) if settings.quick else (100_000, 200_000)
    workloads = [read_workload(path) for path in options["workload"]] or [
        standard_workload(letter) for letter in "abcdef"
    ]
    workloads = [
        replace(
            workload.loading(options["keys"] or keys)
            if options["keys"] or not workload.loaded
            else workload,
            operationcount=options["operations"] or workload.operationcount or operations,
        )
        for workload in workloads
    ]
    if len({LOAD, *(workload.name for workload in workloads)}) <= len(workloads):
        raise BentoError(f"each workload file needs a name of its own, other than {LOAD}")
    if len({(each.loaded, each.insertorder, each.insertstart) for each in workloads}) > 1:
        raise BentoError(
            "the workloads share one load, so they must agree on insertorder, insertstart "
            "and the number of records (which --keys overrides)"
        )
    return sorted(workloads, key=lambda workload: workload.scanproportion > 0)


def run(settings: Settings) -> Result:
    workloads = chosen_workloads(settings)
    main_phase = workloads[0].name
    rounds = settings.options["rounds"] or (FEWEST_ROUNDS if settings.quick else 9)
    headline_rounds = settings.options["rounds"] or (11 if settings.quick else 51)
    print(f"{workloads[0].loaded:,} keys, {rounds} interleaved rounds")
    print("Patching, minimizing, tracing and verifying the targets...", flush=True)
    # The pool's folder may be small, or may not allow running programs.
    with tempfile.TemporaryDirectory(prefix="ycsb-", dir=BUILD) as scratch:
        folder = Path(scratch)
        prepare = partial(_prepare, workloads[0], folder, settings.quick)
        with ProcessPoolExecutor(min(len(_BUILDS), os.cpu_count() or 1)) as workers:
            prepared = dict(zip(_BUILDS, workers.map(prepare, _BUILDS), strict=True))
        phases = write_phases(workloads, folder / "timed")
        bench = Bench(settings.pool / "pool", write_warm_up(workloads[0], folder))
        rows, evidence = {}, {}
        for target, (programs, evidence[target]) in prepared.items():
            rows[target] = bench.measure(programs, _runnable(target, phases), rounds)
            _print_row(target, rows[target], evidence[target])
        # Builds a few percent apart need many rounds, short enough to share the machine's drift.
        headline = {
            target: bench.measure(
                {build: prepared[target][0][build] for build in HEADLINE_BUILDS},
                phases[:2],
                headline_rounds,
            )
            for target in INDEXES
            if _runnable(target, phases[1:2])
        }
        _print_headline(headline, main_phase, headline_rounds)
        inserts = max(workloads[0].loaded // (10 if settings.quick else 4), 1)
        load = write_phases([workloads[0].loading(inserts)], folder / "pairs")[:1]
        pairs = {
            target: bench.measure(with_every_pair(target), load, rounds) for target in _FIGURE_1
        }

    figures.draw_main(settings, headline, main_phase)
    figures.draw_figure_1(settings, pairs, inserts)
    common = rows["woart"].phases
    shown = [name for name in "abd" if name in common] or common[-3:]
    figures.draw_figure_2(settings, {name: rows[name] for name in _FIGURE_2}, shown)
    ratios = headline_ratios(list(headline.values()), main_phase)
    ratios["worst_safe_over_original"] = worst_upper_bound(rows[name] for name in INDEXES)
    return Result(
        ratios,
        {
            "rounds": rounds,
            "workloads": workloads,
            "headline_rounds": headline_rounds,
            "headline": {name: _summary(row, ORIGINAL) for name, row in headline.items()},
            "targets": {name: _summary(row, ORIGINAL) for name, row in rows.items()},
            "evidence": evidence,
            "pairs": {name: _summary(row, "clflush-mfence") for name, row in pairs.items()},
        },
    )


def _prepare(
    workload: Workload, scratch: Path, quick: bool, target: str
) -> tuple[dict[str, Path], dict[str, Evidence]]:
    folder = scratch / target
    folder.mkdir()
    programs = make_builds(target, _BUILDS[target], folder, quick)
    phases = _runnable(target, traced_phases(workload, folder, quick))
    return programs, gather(programs, phases, folder, quick)


def _runnable(target: str, phases: Sequence[Phase]) -> list[Phase]:
    return [phase for phase in phases if not phase.scans or target.startswith("fastfair")]


def _summary(row: Row, baseline: str) -> dict[str, object]:
    return {
        build: {
            phase: {
                "million_operations_a_second": row.throughput(build, phase),
                "speedup": row.speedup(build, phase, baseline),
            }
            for phase in row.phases
        }
        for build in row.samples
    }


def _print_headline(rows: Mapping[str, Row], phase: str, rounds: int) -> None:
    builds = HEADLINE_BUILDS[1:]
    lines = [
        [TITLES[target], *(row.speedup(build, phase) for build in builds)]
        for target, row in rows.items()
    ]
    print_table(f"{phase_title(phase)} alone, in {rounds} rounds: speed-up", ["", *builds], lines)


def _print_row(target: str, row: Row, evidence: Mapping[str, Evidence]) -> None:
    others = [build for build in row.samples if build != ORIGINAL]
    lines: list[list[object]] = [
        [
            phase_title(phase),
            row.throughput(ORIGINAL, phase),
            *(row.speedup(build, phase) for build in others),
        ]
        for phase in sorted(row.phases, key=lambda phase: (phase != LOAD, phase))
    ]
    for phase in evidence[ORIGINAL].per_operation:
        counts = [evidence[build].per_operation[phase] for build in row.samples]
        lines.append([f"{phase_title(phase)}: flushes / fences", *counts])
    lines.append(["guarantees", *(evidence[build].check for build in row.samples)])
    title = (
        f"{TITLES[target]}: speed-up as median [95% interval], and traced counts for one operation"
    )
    print_table(title, ["", "original, Mop/s", *others], lines)
