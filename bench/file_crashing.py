"""The cost of crash-testing SQLite, which keeps ordinary files, for the `tool` suite."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bento
from bench.harness import Result, Settings, estimate, interleave, paired_ratio, print_table
from bento.judging.crash import Script, Workload, captured
from bento.support.scratch import scratch_folder

_OPERATIONS, _RECORDED_OPERATIONS, _IMAGES = 50, 5000, 1000
_ROW_BYTES, _MEGABYTE = 4000, 1 << 20


def measure(settings: Settings) -> Result:
    """Time whole crash tests, the recording and the first copies included."""
    if not shutil.which("sqlite3"):
        print("sqlite3 is not installed, so the crash tests of ordinary files are left out")
        return Result({}, {})
    with scratch_folder() as folder:
        small = _database(folder / "small.db", 0)
        large = _database(folder / "large.db", 64 if settings.quick else 1024)
        script = _script(folder, _RECORDED_OPERATIONS)
        runs: dict[str, Callable[[], float]] = {
            "alone": partial(_alone, small, script),
            "recorded": partial(_recorded, small, script),
            "short": lambda: _crash_test(small, _OPERATIONS)[0],
            "long": lambda: _crash_test(small, 10 * _OPERATIONS)[0],
        }
        times = interleave(runs, 1 if settings.quick else 3)
        seconds, megabytes = _crash_test(large, _OPERATIONS)
    ratios = {
        "sqlite_images_per_second": _IMAGES / estimate(times["short"]).median,
        "sqlite_recording_slowdown": paired_ratio(times["recorded"], times["alone"]).median,
        "sqlite_cost_of_ten_times_the_operations": paired_ratio(
            times["long"], times["short"]
        ).median,
        "sqlite_1gb_images_per_second": _IMAGES / seconds,
        "sqlite_1gb_megabytes": megabytes,
    }
    rows = [[name, f"{value:,.2f}"] for name, value in ratios.items()]
    print_table("bento crashtest on SQLite", ["figure", "value"], rows)
    return Result(ratios, {})


def _command(database: Path) -> list[str]:
    return ["sqlite3", "-cmd", "PRAGMA synchronous=FULL", str(database)]


def _database(path: Path, megabytes: int) -> Path:
    rows = f"generate_series(1, {megabytes * _MEGABYTE // _ROW_BYTES})"
    statements = (
        "PRAGMA journal_mode=OFF; CREATE TABLE t (k INTEGER PRIMARY KEY, v); "
        f"INSERT INTO t SELECT -value, randomblob({_ROW_BYTES}) FROM {rows}; "
        "PRAGMA journal_mode=WAL"
    )
    subprocess.run([*_command(path), statements], check=True, stdout=subprocess.DEVNULL)
    return path


def _script(folder: Path, operations: int) -> Path:
    path = folder / f"{operations}.sql"
    lines = [f"INSERT INTO t VALUES ({n}, 'value {n}');\n" for n in range(1, operations)]
    path.write_text("".join(lines) + "SELECT count(*), sum(k) FROM t WHERE k > 0;\n")
    return path


def _alone(database: Path, script: Path) -> float:
    copy = shutil.copyfile(database, database.with_name("copy.db"))
    with script.open() as lines:
        start = time.perf_counter()
        subprocess.run(_command(copy), stdin=lines, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start


def _recorded(database: Path, script: Path) -> float:
    with captured(Workload(_command(database), None, Script(script))) as recording:
        assert recording.trace.outcome is not None
        return recording.trace.outcome.seconds


def _crash_test(database: Path, operations: int) -> tuple[float, float]:
    """The seconds, and the most megabytes that a process held."""
    options = ["--json", f"--budget={_IMAGES}", f"--script={_script(database.parent, operations)}"]
    words = [sys.executable, "-m", "bento", "crashtest", *options, "--", *_command(database)]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, cwd=database.parent) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status or json.loads(output)["tried"] != _IMAGES:
        raise bento.BentoError(f"the crash test of {database} did not try {_IMAGES} images")
    return time.perf_counter() - start, usage.ru_maxrss / 1024
