"""The lines that patched programs prefetch, as they run."""

import pytest

from tests.rewriting.rewriter.building import PROGRAMS, patched, stepped_program
from tests.rewriting.rewriter.execution import LINE, POOL, execute

SOURCE = PROGRAMS.parents[1] / "rules/programs/prefetched.c"
BUILDS = [
    "gcc -O0",
    "gcc -O2",
    "gcc -O3 -fno-plt -mavx2",
    "gcc -Os -no-pie",
    "clang -O0",
    "clang -O2",
]


def lines_of(event):
    return set(range(event.address & -LINE, event.address + event.size, LINE))


def prefetched(execution):
    return {event.address for event in execution.timeline if event.kind == "prefetch"}


def faults(name, execution):
    """Lines that are written before they are prefetched, or prefetched and never written."""
    seen, written, late = set(), set(), set()
    for event in execution.timeline:
        if event.kind == "prefetch":
            seen.add(event.address)
        elif event.kind in ("store", "rep") and event.address in POOL:
            written |= lines_of(event)
            late |= lines_of(event) - seen
    return seen if name.startswith("plain_") else late | seen - written


@pytest.mark.parametrize("build", BUILDS)
def test_compiled_shapes(build, tmp_path):
    compiler, *flags = build.split()
    arguments = [SOURCE, f"-I{PROGRAMS}", "-mclwb", *flags, "-lpmem"]
    original = stepped_program(tmp_path / "shapes", *arguments, compiler=compiler)
    output, result = patched(original, cpu=None)
    assert result.is_proved and not result.warnings
    before, after = (execute(program, (64, 192)) for program in (original, output))
    assert {key: run.result for key, run in after.items()} == {
        key: run.result for key, run in before.items()
    }
    wrong = {key: lines for key, run in after.items() if (lines := faults(key[0], run))}
    assert not wrong, "; ".join(f"{k}: {sorted(n % 4096 for n in v)}" for k, v in wrong.items())
