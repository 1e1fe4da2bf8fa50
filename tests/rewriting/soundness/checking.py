"""What every output must satisfy: the same results and guarantees, a proof, and whole old code."""

from collections import Counter
from pathlib import Path

import bento
from tests.rewriting.rewriter import building
from tests.rewriting.rewriter.execution import STACK, execute
from tests.rewriting.rewriter.guarantees import assert_kept
from tests.rewriting.soundness.changed_bytes import stray_changes
from tests.tools import compile_program, run

PROGRAMS = Path(__file__).parent / "programs"
PLACEMENTS = ["-pie", "-no-pie"]


def build_stepper(folder):
    """The stepper as an object file, which links into a program of any kind."""
    source = building.PROGRAMS / "stepper.c"
    return compile_program(folder / "stepper.o", "-O1", "-fPIC", "-c", source)


def build(folder, source, command, *more):
    """Compiles a path, or a file of programs/, with a command such as "gcc -O2"."""
    compiler, *flags = command.split()
    return compile_program(folder / "main", *flags, PROGRAMS / source, *more, compiler=compiler)


def build_assembly(folder, text, *arguments):
    source = building.assembly_file(folder / "main.s", text)
    return compile_program(folder / "main", source, *arguments)


def assert_proved(original, output, unstripped=None):
    stray = stray_changes(original, output, unstripped)
    assert not stray, f"original bytes changed at {[hex(address) for address in stray[:8]]}"
    if original.read_bytes() != output.read_bytes():
        proof = bento.verify(original, output, static=True)
        assert proof.passed, proof.to_json()


def check_by_running(program, expected="ok\n", unstripped=None, **options):
    """Patches a program that prints `expected`. Returns the result of `patch`."""
    assert run(program).stdout == expected
    output, result = building.patched(program, **options)
    assert run(output).stdout == expected
    assert_proved(program, output, unstripped)
    return result


def without_locked_no_ops(executions):
    """A locked no-op on the top of the stack is only a fence, even if that slot has escaped."""
    for execution in executions.values():
        kept, locked = [], False
        for event in execution.events:
            locked = event.kind == "lock" or (locked and event.kind != "unlock")
            if not (locked and event.address in STACK):
                kept.append(event)
        execution.events = kept
    return executions


def check_by_stepping(program, inputs, unstripped=None, **options):
    """Patches a program that has the stepper. Returns the result and both files' executions."""
    before = without_locked_no_ops(execute(program, inputs))
    output, result = building.patched(program, **options)
    after = without_locked_no_ops(execute(output, inputs))
    assert_kept(before, after, options.get("assume", ()))
    assert_proved(program, output, unstripped)
    return result, before, after


def executed(executions):
    """How often each kind of event happened."""
    return sum((execution.counts for execution in executions.values()), Counter())


def flush_actions(result, function):
    sites = building.sites_of(result, "clflush", "clflushopt")
    return {site.action for site in sites if site.function.partition(".")[0] == function}
