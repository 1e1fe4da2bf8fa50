"""Each seeded race must be found at its two lines with every seed, and no right form may fail.

python -m tests.judging.races.seeded_races SEEDS
"""

import re
import sys
import tempfile
from pathlib import Path

import bento
from tests.tools import compile_program

SOURCES = Path(__file__).parent / "programs"
SCENARIOS = re.findall(r'^    \{"(\w+)", \w+, \w+\},$', (SOURCES / "seeded.c").read_text(), re.M)


def build(name, folder):
    if not (folder / name).exists():
        flags = "-O1", "-g", "-pthread", "-mclwb", "-mclflushopt"
        libraries = ["-lpmemobj"] * (name in ("bank", "unlocked"))
        compile_program(folder / name, *flags, SOURCES / f"{name}.c", *libraries)
    return folder / name


def line_of(program, access, name):
    """The line whose comment is such as `load: name, other`."""
    lines = (SOURCES / f"{program}.c").read_text().splitlines()
    marks = (re.search(rf"/\* {access}: (.*) \*/", line) for line in lines)
    (number,) = (n for n, mark in enumerate(marks, 1) if mark and name in mark[1].split(", "))
    return number


def marked(program, name):
    return line_of(program, "store", name), line_of(program, "load", name)


def lines(race):
    return race.store.own_frame.line, race.load.own_frame.line


def search(program, scenario, form, folder, **options):
    checker = [program, scenario, "check", "{}"]
    command = [program, scenario, form, folder / "pool"]
    return bento.races(command, checker, keep=folder / "images", **options)


def main(seeds):
    wrong = 0
    with tempfile.TemporaryDirectory() as name:
        program = build("seeded", folder := Path(name))
        for scenario in SCENARIOS:
            results = [search(program, scenario, "racy", folder, seed=n) for n in range(seeds)]
            runs = [
                each.races[0].run
                for each in results
                if [*map(lines, each.races)] == [marked("seeded", scenario)]
            ]
            false = len(search(program, scenario, "right", folder).races)
            print(f"{scenario}: {len(runs)} of {seeds}, in runs {runs}; {false} when right")
            wrong += seeds - len(runs) + false
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
