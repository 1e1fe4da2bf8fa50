"""Building and tracing programs/habits.c."""

from pathlib import Path

import bento
from tests.tools import compile_program

SOURCE = Path(__file__).parent / "programs" / "habits.c"


def build(output, *flags):
    return compile_program(output, "-O2", "-g", *flags, SOURCE)


def trace(program, folder, habit, count=20, stores=False):
    output = folder / f"{program.name}-{habit}.trace"
    command = [program, folder / "pool", habit, str(count)]
    bento.trace(command, output, engine="ptrace", stores=stores)
    return output


def line_of(text):
    return next(n for n, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)
