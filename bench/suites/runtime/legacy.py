"""How close the legacy flavour comes to the tuned one, once bento has patched it."""

import shlex
import sys
from functools import partial
from pathlib import Path

import bento
from bench.harness import (
    BUILD,
    Estimate,
    Result,
    Settings,
    built,
    interleave,
    one_core,
    paired_ratio,
    print_table,
    run_program,
)
from bench.harness.charts import bars, chart
from bench.runtime import AS_PM, measure
from bench.suites.runtime.common import mean_ratio, rounds
from bench.suites.runtime.logs import KINDS

# Each primitive's name in pmr_workload, and the command whose first figure times it.
PRIMITIVES: dict[str, tuple[str, list[object]]] = {
    **{f"log-{kind}-padded": ("append", [kind, 120, 200_000]) for kind in KINDS},
    "pages-cow": ("pages", [2048, 2048, 10_000, "whole:4:1"]),
    "pages-microlog": ("pages", [2048, 2048, 20_000, "microlog:4:1"]),
    **{
        f"cells-{kind}-16": ("cells", [kind, 16, 100_000, 100_000])
        for kind in ("cow", "log", "fam")
    },
}
# Non-temporal stores leave few flushes to patch, so both builds are also run without them.
MODES = {
    "patched_over_tuned": ("non-temporal stores", {"PMR_STREAM": "1"}),
    "patched_over_tuned_cached": ("every line flushed", {"PMR_STREAM": "0"}),
}
CHECKED_STEPS = 3


def _patch(settings: Settings, name: str) -> tuple[Path, Path]:
    original, patched = built(f"bench/runtime/{name}"), settings.pool / f"{name}.bento"
    bento.patch(original, patched)
    return original, patched


def _check_patched(settings: Settings) -> list[str]:
    """Verify and crash-test the patched library, with a workload that is repeatable."""
    original, patched = _patch(settings, "pmr_workload_legacy")
    subjects = list(PRIMITIVES)[::4] if settings.quick else list(PRIMITIVES)
    command = [sys.executable, "-m", "bento"]
    _, cached = MODES["patched_over_tuned_cached"]
    for subject in subjects:
        pool = settings.pool / f"{subject}.pool"
        run_program(original, "init", subject, pool)
        arguments = ["run", subject, pool, CHECKED_STEPS]
        checker = shlex.join([str(original), "check", subject, "{}"])
        run_program(*command, "verify", original, patched, "--", *arguments, env=cached)
        crashtest = [
            "crashtest",
            "--checker",
            checker,
            "--budget",
            200,
            "--keep",
            BUILD / "crashes",
        ]
        run_program(*command, *crashtest, "--", patched, *arguments, env=cached)
    print(f"\nThe patched legacy build passed verify and crashtest on {len(subjects)} primitives")
    return subjects


@one_core()
def _over_tuned(
    settings: Settings, programs: dict[str, Path], env: dict[str, str]
) -> dict[str, list[Estimate]]:
    def nanoseconds(program: Path, primitive: str) -> float:
        command, arguments = PRIMITIVES[primitive]
        return measure(program, settings.pool, command, *arguments, env={**AS_PM, **env})[0]

    times = [
        interleave(
            {build: partial(nanoseconds, path, primitive) for build, path in programs.items()},
            rounds(settings),
        )
        for primitive in PRIMITIVES
    ]
    return {
        build: [paired_ratio(each["tuned"], each[build]) for each in times]
        for build in programs
        if build != "tuned"
    }


def _for_comparison(settings: Settings, legacy: Path) -> dict[str, Path]:
    """The best source build that orders loads as a patch must, and a patch that need not."""
    # Only the program's other commands start threads.
    bento.patch(legacy, settings.pool / "single", assume=["single-threaded"], force=True)
    ordered = built("bench/runtime/pmr_measure_ordered")
    return {"ordered": ordered, "single": settings.pool / "single"}


def run(settings: Settings) -> Result:
    checked = _check_patched(settings)
    legacy, patched = _patch(settings, "pmr_measure_legacy")
    programs = {
        "tuned": built("bench/runtime/pmr_measure"),
        "legacy": legacy,
        "patched": patched,
    }
    if not settings.quick:
        programs |= _for_comparison(settings, legacy)
    speeds = {name: _over_tuned(settings, programs, env) for name, (_, env) in MODES.items()}

    with chart(settings, "runtime-legacy", "The legacy flavour, patched", panels=2) as panels:
        for panel, (name, (title, _)) in zip(panels, MODES.items(), strict=True):
            print_table(
                f"Speed over the tuned build's, {title}",
                ["primitive", *speeds[name]],
                [
                    *zip(PRIMITIVES, *speeds[name].values(), strict=True),
                    ["geometric mean", *map(mean_ratio, speeds[name].values())],
                ],
            )
            bars(panel, [each.removesuffix("-padded") for each in PRIMITIVES], speeds[name])
            panel.set(title=title, ylabel="speed over the tuned build's")
            panel.tick_params(axis="x", labelrotation=90)

    ratios = {name: mean_ratio(speeds[name]["patched"]) for name in MODES}
    for build in () if settings.quick else ("ordered", "single"):
        ratios[f"{build}_over_tuned"] = mean_ratio(speeds["patched_over_tuned"][build])
    return Result(
        ratios,
        {"legacy": {"primitives": list(PRIMITIVES), "checked": checked, "over_tuned": speeds}},
    )
