"""The original's code stays whole: only jumps to the new code are written into it."""

import pytest

from tests.rewriting.rewriter import building
from tests.rewriting.rewriter.random_programs import random_program
from tests.rewriting.soundness import checking
from tests.rewriting.soundness.changed_bytes import JUMP, JUMP_OPCODE, code_symbols, stray_changes

FAR_JUMP = JUMP.pack(JUMP_OPCODE, 0x1234567)


@pytest.mark.parametrize("assumption", ["threads", "line-order"])
@pytest.mark.parametrize("placement", checking.PLACEMENTS)
def test_random_functions(tmp_path, stepper, placement, assumption):
    text = random_program(3000, 12, position_independent=placement == "-pie")
    program = checking.build_assembly(tmp_path, text, stepper, placement)
    output, result = building.patched(program, assume=building.ASSUMPTIONS[assumption])
    assert result.counts["rewritten"] > 50
    assert not stray_changes(program, output)


@pytest.mark.parametrize("flags", ["-O0", "-O2 -fcf-protection", "-O2 -static"])
def test_compiled_functions(tmp_path, flags):
    program = checking.build(tmp_path, "poisoned_stack.c", f"gcc {flags}")
    output, result = building.patched(program)
    assert checking.flush_actions(result, "fenced_loop") == {"rewritten"}
    assert not stray_changes(program, output)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Has instructions at 0, 4, 7, 10 (five bytes), 15 and 18, and a loop at 2 in `looping`."""
    body = "endbr64; clflush [rdi]; clflush [rsi]; mov eax, 0x12345678; mfence; ret"
    text = ".globl main\n" + building.function("main", body)
    text += building.function("looping", "xor eax, eax; 1: inc al; clflush [rdi]; jnz 1b; ret")
    return checking.build_assembly(tmp_path_factory.mktemp("sample"), text, "-pie")


@pytest.mark.parametrize(
    ("function", "offset", "written", "allowed"),
    [
        ("main", 4, FAR_JUMP, True),
        ("main", 10, FAR_JUMP, True),
        ("main", 0, FAR_JUMP, False),
        ("main", 7, FAR_JUMP, False),
        ("main", 4, FAR_JUMP + b"\xcc", False),
        ("main", 4, JUMP.pack(JUMP_OPCODE, 1), False),
        ("main", 17, b"\xf8", False),
        ("looping", 0, FAR_JUMP, False),
    ],
)
def test_the_check_tells_a_jump_from_other_changes(sample, function, offset, written, allowed):
    """In this file, the addresses of code are its offsets."""
    code, start = bytearray(sample.read_bytes()), code_symbols(sample)[function].start + offset
    code[start : start + len(written)] = written
    sample.with_name("changed").write_bytes(code)
    assert (not stray_changes(sample, sample.with_name("changed"))) == allowed
