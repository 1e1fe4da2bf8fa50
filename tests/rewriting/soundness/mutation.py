"""Breaks one condition or one piece of machine code at a time, and patches random programs.

    python -m tests.rewriting.soundness.mutation 100

Each broken bento must write a right output, or none. It goes on until that many mutants have
changed what bento does, and prints those that escape.
"""

import ast
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path

from tests.rewriting.rewriter import building, random_programs
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.rewriter.guarantees import faults
from tests.rewriting.soundness import campaign, checking
from tests.tools import ROOT

FOLDERS = ["binary/flow", "binary/facts", "rewriting/rules", "rewriting/plan"]
FOLDERS += ["rewriting/backends", "rewriting/output"]
OUTCOMES = ["no effect", "still right", "refused by the proof", "bento stopped", "ESCAPED"]
INPUTS = (0x9E3779B97F4A7C00, 0x61C8864680B583F8, 0xD1B54A32D192ED2B)
SECONDS = 40


def conditions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp):
            yield node, "test", None
        elif isinstance(node, ast.BoolOp):
            yield from ((node, "values", index) for index in range(len(node.values)))


def machine_code(tree):
    """The literals that hold bytes, as such or in hexadecimal."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, bytes) and node.value:
            yield node
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "fromhex":
            yield from (text for text in node.args if isinstance(text, ast.Constant))


def mutants():
    """A value is the truth that a condition gets, or "flipped" for one bit of machine code."""
    for path in sorted(p for folder in FOLDERS for p in (ROOT / "bento" / folder).glob("*.py")):
        if path.name == "e9patch.py":  # its output is not proved
            continue
        tree = ast.parse(path.read_text())
        for number, (node, *_) in enumerate(conditions(tree)):
            values = (
                [isinstance(node.op, ast.And)] if isinstance(node, ast.BoolOp) else [False, True]
            )
            yield from ((path, node.lineno, number, value) for value in values)
        for number, node in enumerate(machine_code(tree) if path.parent.name == "backends" else ()):
            yield path, node.lineno, number, "flipped"


def break_condition(tree, number, value):
    node, field, index = list(conditions(tree))[number]
    if index is None:
        setattr(node, field, ast.Constant(value))
    else:
        node.values[index] = ast.Constant(value)


def flip_bit(tree, number):
    node, rng = list(machine_code(tree))[number], random.Random(number)
    is_text = isinstance(node.value, str)
    code = bytearray.fromhex(node.value) if is_text else bytearray(node.value)
    code[rng.randrange(len(code))] ^= 1 << rng.randrange(8)
    node.value = code.hex() if is_text else bytes(code)


def install(path, number, value):
    """Has the next import of `path` load its mutant."""
    tree, get_code = ast.parse(path.read_text()), SourceFileLoader.get_code
    if value == "flipped":
        flip_bit(tree, number)
    else:
        break_condition(tree, number, value)
    code = compile(ast.fix_missing_locations(tree), path, "exec")
    SourceFileLoader.get_code = lambda self, name: (
        code if Path(self.path) == path else get_code(self, name)
    )
    for name in [name for name in sys.modules if name.startswith("bento.")]:
        del sys.modules[name]


def corpus(folder):
    """Each program with its options, its executions, and the unbroken bento's output."""
    programs = []
    for seed, assume in enumerate([(), building.LINE_ORDER]):
        text = random_programs.random_program(seed, 24, position_independent=not seed)
        flag = "-no-pie" if seed else "-pie"
        programs.append((building.stepped_assembly(folder / f"asm{seed}", text, flag), assume))
    stepper = checking.build_stepper(folder)
    for seed in (0, 5, 12):
        (home := folder / str(seed)).mkdir()
        programs.append(
            (
                campaign.compile_random(
                    random.Random(seed), campaign.MODES[seed], home, stepper, INPUTS
                ),
                (),
            )
        )
    for program, assume in programs:
        output, result = building.patched(program, assume=assume)
        yield program, assume, run(program), output.read_bytes(), fallbacks(result)


def run(program):
    return checking.without_locked_no_ops(execute(program, INPUTS))


def fallbacks(result):
    return sum("not proved" in warning for warning in result.warnings)


def outcome(samples):
    worst = 0
    for program, assume, before, usual, usual_fallbacks in samples:
        try:
            output, result = building.patched(program, assume=assume)
        except Exception as error:
            worst = max(worst, 2 if "proof failed" in str(error) else 3)
            continue
        is_changed = output.read_bytes() != usual
        is_right = not is_changed
        with suppress(Exception):
            is_right = is_right or not faults(before, run(output), assume)
        worst = max(
            worst, 4 * (not is_right), 2 * (fallbacks(result) > usual_fallbacks), is_changed
        )
    return worst


def judge(mutant, samples):
    """In a child, which a mutant may send into an endless loop."""
    if not (child := os.fork()):
        signal.alarm(SECONDS)
        status = 3
        with suppress(BaseException):
            install(mutant[0], *mutant[2:])
            status = outcome(samples)
        os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return OUTCOMES[status if status >= 0 else 3]


def main(wanted, seed=0):
    chosen, counts = list(mutants()), Counter()
    random.Random(seed).shuffle(chosen)
    with tempfile.TemporaryDirectory() as scratch:
        samples = list(corpus(Path(scratch)))
        while chosen and counts.total() - counts["no effect"] - counts["bento stopped"] < wanted:
            counts[found := judge(mutant := chosen.pop(), samples)] += 1
            print(
                f"{found}: {mutant[0].relative_to(ROOT)}:{mutant[1]} #{mutant[2]} as {mutant[3]}",
                flush=True,
            )
    print(*(f"{counts[name]:6} {name}" for name in OUTCOMES), sep="\n")
    return bool(counts["ESCAPED"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
