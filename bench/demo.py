"""`make demo`: patches a real library, and then measures a patched index."""

import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import bento
from bench.harness import BUILD, ROOT, print_table, run_program
from bench.harness.machine import describe
from bench.harness.suite import default_pool_folder
from bench.ycsb.builds import INDEXES, TITLES, make_builds
from bench.ycsb.operations import write_phases, write_warm_up
from bench.ycsb.results import ORIGINAL, Bench
from bench.ycsb.workload import standard_workload
from bento import BentoError
from bento.surface.cli.output import BAD_INPUT

_OUTPUT = BUILD / "demo"
_KEYS, _OPERATIONS, _ROUNDS = 100_000, 200_000, 7
_COLUMNS = {"paper": "the paper's rule", "safe": "bento patch", "expert": "an expert's edit"}


def _show(*arguments: object) -> None:
    words = [str(word) for word in arguments]
    print(f"\n$ bento {shlex.join(words)}", flush=True)
    if subprocess.run([sys.executable, "-m", "bento", *words], cwd=ROOT).returncode != 0:
        raise BentoError(f"bento {words[0]} failed")


def _patch_libpmem() -> None:
    library = Path(run_program("cc", "-print-file-name=libpmem.so.1").strip())
    if not library.is_absolute():
        raise BentoError("libpmem is not installed: run `make setup`")
    library = library.parent.resolve() / library.name
    print("1. Patch the system's libpmem, with no source.")
    _show("patch", library, "-o", _OUTPUT.relative_to(ROOT) / library.name)
    print("\nOne of those changes, before and after:")
    first = next(site for site in bento.scan(library).sites if site.kind == "clflush")
    _show("patch", library, "--dry-run", "--diff", "--only", hex(first.address))


def _measure_targets() -> None:
    workload = replace(standard_workload("a"), recordcount=_KEYS, operationcount=_OPERATIONS)
    with tempfile.TemporaryDirectory(prefix="bento-demo-", dir=default_pool_folder()) as scratch:
        folder = Path(scratch)
        print("\n2. Patch three indexes, and run YCSB workload A (half reads, half updates).")
        print(f"   On: {describe(folder)}", flush=True)
        phases = write_phases([workload], folder)
        bench = Bench(folder / "pool", write_warm_up(workload, folder))
        lines = []
        for index in INDEXES:
            row = bench.measure(make_builds(index, [ORIGINAL, *_COLUMNS], _OUTPUT), phases, _ROUNDS)
            lines.append([TITLES[index], *(row.speedup(build, "a") for build in _COLUMNS)])
    title = f"Throughput over the original's: the median [95% interval] of {_ROUNDS} paired runs"
    print_table(title, ["", *_COLUMNS.values()], lines)
    print(f"\nEvery run gave the same answers. The patched files are in {_OUTPUT}.")


def main() -> None:
    try:
        _OUTPUT.mkdir(parents=True, exist_ok=True)
        _patch_libpmem()
        _measure_targets()
    except (BentoError, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)


if __name__ == "__main__":
    main()
