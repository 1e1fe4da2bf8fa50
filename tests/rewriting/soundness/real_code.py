"""Copies every function of other people's programs, and compares what they then do.

    python -m tests.rewriting.soundness.real_code [SUBJECT ...]

Each workload runs on the originals and on the copies, while a timer's handler unwinds the stack.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bento.binary.elf import load_image
from tests.rewriting.soundness.checking import PROGRAMS
from tests.rewriting.soundness.copying import Counts, copy_everything
from tests.tools import compile_program, run

WORKLOADS = Path(__file__).parent / "workloads"
LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
PYTHON_LIBRARY = "$(dirname $(ls /usr/lib/python3*/argparse.py | head -1))"


class Subject(NamedTuple):
    """The script finds the `files` in the folder $FILES, which comes first in each search path."""

    files: list[str]
    script: str
    build: str = ""
    seconds: int = 30  # of CPU time, for each process


SUBJECTS = {
    "sqlite3": Subject(
        ["/usr/bin/sqlite3", f"{LIBRARIES}/libsqlite3.so.0"],
        "sqlite3 -init /dev/null database < $WORKLOADS/queries.sql; echo status $?",
    ),
    "python3": Subject(
        ["/usr/bin/python3"],
        "PYTHONHOME=/usr PYTHONHASHSEED=0 python3 -B $WORKLOADS/interpreter.py",
    ),
    "redis-server": Subject(["/usr/bin/redis-server"], "sh $WORKLOADS/commands.sh"),
    "git": Subject(
        ["/usr/bin/git"], f"GIT_EXEC_PATH=$FILES sh $WORKLOADS/history.sh {PYTHON_LIBRARY}"
    ),
    "libstdc++": Subject(
        [f"{LIBRARIES}/libstdc++.so.6"],
        "../library",
        build="g++ -O1 $WORKLOADS/library.cpp -o library",
    ),
    "cc1plus": Subject(
        ["cc1plus"],
        "g++ -B $FILES/ -O2 -g -gno-record-gcc-switches -fdebug-prefix-map=$PWD=. -S -o - "
        "$WORKLOADS/library.cpp && "
        "! g++ -B $FILES/ -std=c++11 -fsyntax-only $WORKLOADS/library.cpp",
        build="cp $(g++ -print-prog-name=cc1plus) .",
        seconds=300,
    ),
    "rust": Subject(["panics"], "panics", build="rustc -O --edition 2021 $WORKLOADS/panics.rs"),
}


class Outcome(NamedTuple):
    counts: Counts
    is_same: bool
    lines: int  # of output
    samples: int  # of the timer, that interrupted a copy
    lost: int  # backtraces that ended in a copy

    @property
    def passed(self):
        return self.is_same and self.samples > 0 and not self.lost


def compare(subject, folder):
    """Works in an empty `folder`, and leaves each run's output there."""
    run("sh", "-ec", subject.build, cwd=folder, env={"WORKLOADS": str(WORKLOADS)})
    compile_program(folder / "sampler.so", "-O1", "-shared", "-fPIC", PROGRAMS / "sampler.c")
    counts, ends = [], {}
    for name in ("original", "copied"):
        (folder / name).mkdir()
    for file in (folder / name for name in subject.files):
        shutil.copy(file, folder / "original")
        counts.append(copy_everything(file, folder / "copied" / file.name))
        ends[file.name] = max(s.address + s.memory_size for s in load_image(file).loads)
    before, after = (_work(subject, folder, name) for name in ("original", "copied"))
    assert before.returncode == 0, before.stdout[-2000:]
    samples = [line.split() for line in (folder / "copied.samples").read_text().splitlines()]

    def in_copies(column):
        pairs = (sample[column : column + 2] for sample in samples)
        return sum(int(at) >= ends.get(os.path.basename(name), 1 << 64) for name, at in pairs)

    is_same = (before.returncode, before.stdout) == (after.returncode, after.stdout)
    total = Counts(*map(sum, zip(*counts, strict=True)))
    return Outcome(total, is_same, before.stdout.count("\n"), in_copies(0), in_copies(2))


def _work(subject, folder, name):
    (place := folder / f"{name}.work").mkdir()
    (samples := folder / f"{name}.samples").touch()
    variables = {
        "WORKLOADS": WORKLOADS,
        "FILES": folder / name,
        "PATH": f"{folder / name}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": folder / name,
        "LD_PRELOAD": folder / "sampler.so",
        "SAMPLES": samples,
    }
    environment = {key: str(value) for key, value in variables.items()}
    # A wrong copy may loop for ever.
    script = f"ulimit -t {subject.seconds}; exec 2>&1; {subject.script}"
    done = run("sh", "-c", script, cwd=place, env=environment, status=None, timeout=None)
    (folder / f"{name}.out").write_text(done.stdout)
    return done


def main(names):
    if unknown := set(names) - SUBJECTS.keys():
        sys.exit(f"unknown subject {min(unknown)}; choose from {', '.join(SUBJECTS)}")
    failures = 0
    for name in names or SUBJECTS:
        folder = Path(tempfile.mkdtemp(prefix="bento-copies-"))
        outcome = compare(SUBJECTS[name], folder)
        functions, copied, overwrites = outcome.counts
        print(
            f"{name}: {copied:,} of {functions:,} functions copied, {overwrites:,} overwrites; "
            f"{outcome.lines:,} lines {'agree' if outcome.is_same else 'DIFFER'}; "
            f"{outcome.samples:,} signals in copies, {outcome.lost} backtraces lost",
            flush=True,
        )
        if outcome.passed:
            shutil.rmtree(folder)
        else:
            failures += 1
            print(f"  see {folder}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
