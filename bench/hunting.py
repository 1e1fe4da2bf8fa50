"""Crash tests with no checker, and the time to find the tests' seeded bugs."""

import re
import time

import bento
from bench.harness import ROOT, Result, Settings, built, print_table, run_program
from bench.ycsb.crash_script import crash_steps, write_script

_JOURNAL = ROOT / "tests/judging/crash/programs/journal.c"


def measure(settings: Settings) -> Result:
    steps, images = crash_steps(), 300 if settings.quick else 2000
    script = write_script(settings.pool / "script", [*steps, *(("get", step[1]) for step in steps)])
    command = [built("targets/fastfair"), "shell", "--keys", "1000", settings.pool / "index"]
    started = time.perf_counter()
    rate = bento.crashtest(command, script=script, budget=images).tried / (
        time.perf_counter() - started
    )

    journal = built("bench").joinpath("seeded-journal")
    run_program("cc", "-O1", "-g", "-pthread", _JOURNAL, "-o", journal)
    names = set(re.findall(r'seeded\("([\w-]+)"\)', _JOURNAL.read_text()))
    bugs = [name for name in sorted(names) if not name.startswith("none")]
    started = time.perf_counter()
    for bug in bugs:
        words = [journal, "run", settings.pool / "journal", bug, "100" if "rarely" in bug else "3"]
        if bento.crashtest(words, [journal, "check", "{}"], keep=settings.pool / "kept").passed:
            raise bento.BentoError(f"the seeded bug {bug} was not found")
    seconds = time.perf_counter() - started
    rows = [
        ["images a second, with a script", f"{rate:,.0f}"],
        [f"seconds to find {len(bugs)} seeded bugs", f"{seconds:.1f}"],
    ]
    print_table("Finding bugs", ["", ""], rows)
    return Result({"crash_script_images_per_second": rate, "crash_seeded_bugs_seconds": seconds})
