"""The programs that are compared: a target, what bento makes of it, and the expert's edit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bento
from bench.harness import BUILD, ROOT, built
from bench.ycsb.crash_script import crash_steps, write_script

INDEXES = ["levelhash", "fastfair", "woart"]
TITLES = {
    "levelhash": "Level Hashing",
    "levelhash-optimized": "Level Hashing optimized",
    "levelhash-ff": "Level Hashing FF",
    "levelhash-sff": "Level Hashing SFF",
    "fastfair": "FAST&FAIR",
    "fastfair-unaware": "FAST&FAIR cache-unaware",
    "woart": "WOART",
    "fptree": "FP-Tree",
}
FLUSH_FENCE_PAIRS = [
    f"{flush}-{fence}"
    for flush in ["clflush", "clflushopt", "clwb"]
    for fence in ["mfence", "sfence"]
]
WITHOUT_PREFETCH = ROOT / "bench/harness/no-prefetch.toml"
PATCHES: dict[str, dict[str, Any]] = {
    "paper": {"rules": "paper"},
    "safe": {},
    "no-prefetch": {"rules": WITHOUT_PREFETCH},
    "host": {"cpu": "host"},
    "single": {"assume": ["single-threaded"]},
}


def with_every_pair(target: str) -> dict[str, Path]:
    ordinary, *others = FLUSH_FENCE_PAIRS
    return {ordinary: built(f"targets/{target}")} | {
        pair: built(f"targets/{target}-{pair}") for pair in others
    }


def make_builds(
    target: str, names: Sequence[str], folder: Path, quick: bool = False
) -> dict[str, Path]:
    original, programs = built(f"targets/{target}"), {}
    for name in names:
        programs[name] = folder / f"{target}.{name}"
        if name in PATCHES:
            bento.patch(original, programs[name], **PATCHES[name])
        elif name == "minimized":
            _minimize(original, programs[name], quick)
        else:
            programs[name] = original if name == "original" else built(f"targets/{target}-{name}")
    return programs


def _minimize(original: Path, output: Path, quick: bool) -> None:
    keys, budget = (24, 150) if quick else (120, 400)
    script = write_script(output.with_name("minimize.script"), crash_steps(keys))
    result = bento.minimize(
        original,
        output,
        [original, "check", "{}", script],
        [["run", output.with_name("minimize.pool"), script]],
        budget=budget,
        keep=BUILD / "crash",
    )
    if not result.passed:
        raise bento.BentoError(f"{original.name} fails a crash test: see {BUILD / 'crash'}")
