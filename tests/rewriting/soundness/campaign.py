"""Compiles, patches and checks one random C program for each seed.

    python -m tests.rewriting.soundness.campaign 0 2000 [--keep FOLDER]

A seed fixes the source, the compiler's flags, bento's options and the inputs.
"""

import argparse
import os
import random
import re
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.rewriting.rewriter import building
from tests.rewriting.soundness import checking
from tests.rewriting.soundness.random_c import random_source
from tests.tools import run

# Seeds take these in turn, so that any run of len(MODES) seeds has them all.
MODES = [
    "gcc -O0",
    "clang -O0",
    "gcc -O1",
    "clang -O1",
    "gcc -O2",
    "clang -O2",
    "gcc -O3",
    "clang -O3",
    "gcc -Os",
    "clang -Os",
    "gcc -Oz",
    "clang -Oz",
    "g++ -O2",
    "clang++ -O2",
    "g++ -O3 -fno-plt",
    "g++ -Os",
    "clang++ -O2 -fbasic-block-sections=all",
    "gcc -O2 -flto -flto-partition=none",
    "clang -O2 -flto -fuse-ld=lld",
    "gcc -O2 -fprofile-use -freorder-blocks-and-partition",
    "clang -O2 -gline-tables-only -fprofile-sample-use=samples -fsplit-machine-functions",
    "clang -O2 -fbasic-block-sections=all",
    "gcc -O2 -mcmodel=large",
    "clang -O1 -mcmodel=large",
    "gcc -O0 -fsplit-stack -DSPLIT_STACK",
    "gcc -O2 -fsplit-stack -DSPLIT_STACK",
    "gcc -O2 -fcf-protection -fno-plt -fstack-protector-all",
    "gcc -O2 -fPIC",
    "gcc -O1 -mindirect-branch=thunk -mfunction-return=thunk-inline -fcf-protection=none",
    "clang -O2 -mretpoline",
    "gcc -Og -fno-asynchronous-unwind-tables",
]
_ASSUMPTIONS = [(), (), (), building.ALONE, building.LINE_ORDER]
_CPUS = ["intel", "intel", "amd", "any", "any"]
_INPUTS = 3
_ABOUT_THE_PROOF = re.compile("not proved that way")


def _random_samples(rng, source):
    """A profile in clang's text format, in which about half of the lines never ran."""
    lines = [f" {n}: {rng.choice([0, 0, 9000, 90000])}\n" for n in range(source.count("\n"))]
    return "".join(f"{name}:900000:9000\n{''.join(lines)}" for name in ("outer", "inner"))


def compile_random(rng, mode, folder, stepper, inputs):
    splits = any(flag in mode for flag in ("-fprofile", "-fbasic-block-sections"))
    source = random_source(rng, label_distances=not splits, throws="++" in mode)
    (folder / "main.c").write_text(source)
    command = mode.split()
    command += rng.choice([[], [], ["-fno-pie", "-no-pie"]])
    command += rng.choice([[], [], [], ["-fno-omit-frame-pointer"]])
    # Random code has unused and misleading parts, so warnings are off.
    command += ["-w", "-pipe", f"-I{checking.PROGRAMS}", f"-I{building.PROGRAMS}"]
    command += ["main.c", stepper, "-o", "main"]
    if "-fprofile-use" in command:
        run(*["-fprofile-generate" if w == "-fprofile-use" else w for w in command], cwd=folder)
        run(folder / "main", os.devnull, inputs[0], cwd=folder)  # the others find cold code
    if "-fprofile-sample-use" in mode:
        (folder / "samples").write_text(_random_samples(rng, source))
    run(*command, cwd=folder)
    return folder / "main"


def check_seed(seed, folder, stepper):
    """Raises an error if the seed's program is patched wrongly. Returns counts of what happened."""
    rng = random.Random(seed)
    inputs = [rng.getrandbits(64) for _ in range(_INPUTS)]
    program = unstripped = compile_random(rng, MODES[seed % len(MODES)], folder, stepper, inputs)
    if rng.random() < 0.3:
        program = folder / "stripped"
        run("strip", "-o", program, unstripped)
    options = {"assume": rng.choice(_ASSUMPTIONS), "cpu": rng.choice(_CPUS), "force": True}
    result, before, after = checking.check_by_stepping(program, inputs, unstripped, **options)

    flushes, left = building.sites_of(result, "clflush", "clflushopt"), building.unconverted(result)
    reasons = {site.function for site in result.sites if _ABOUT_THE_PROOF.search(site.reason)}
    warnings = [warning for warning in result.warnings if _ABOUT_THE_PROOF.search(warning)]
    counts = Counter(
        {
            "programs passed": 1,
            "flush sites": len(flushes),
            "flush sites converted": len(flushes) - len(left),
            "functions with a flush left": len({site.function for site in left}),
            "functions that fell back": max(len(reasons), len(warnings)),
            "clflush executed before": checking.executed(before)["clflush"],
            "clflush executed after": checking.executed(after)["clflush"],
        }
    )
    counts.update(
        "fell back: " + re.sub(r"0x\w+|`.*`", "...", w.partition("(")[2]) for w in warnings
    )
    counts.update("left: " + re.sub(r"0x[0-9a-f]+", "ADDRESS", site.reason) for site in left)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--keep", type=Path, help="copy each failure's files to FOLDER/SEED")
    arguments = parser.parse_args()
    seeds, counts, failed = range(arguments.first, arguments.stop), Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        stepper = checking.build_stepper(Path(scratch))
        for seed in seeds:
            folder = Path(scratch, str(seed))
            folder.mkdir()
            try:
                counts.update(check_seed(seed, folder, stepper))
            except Exception as error:  # a crash in bento is a failure like any other
                failed.append(seed)
                cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
                print(f"seed {seed} ({MODES[seed % len(MODES)]}): {cause}", flush=True)
                if arguments.keep:
                    (folder / "failure.txt").write_text(traceback.format_exc())
                    shutil.copytree(folder, arguments.keep / str(seed), dirs_exist_ok=True)
            shutil.rmtree(folder)
    print(f"{len(seeds):8} programs")
    for name, count in sorted(counts.items(), key=lambda item: item[0].startswith("left: ")):
        print(f"{count:8} {name}")
    print(f"{len(failed):8} failures", *failed)
    print(f"{sum(os.times()[:4]):8.0f} CPU seconds")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
