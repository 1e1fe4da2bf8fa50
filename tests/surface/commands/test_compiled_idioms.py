from pathlib import Path

import pytest

from tests.rewriting.rewriter.building import (
    case,
    function,
    patched,
    stepped_assembly,
    stepped_program,
    unconverted,
)
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.rewriter.guarantees import assert_kept

SOURCE = Path(__file__).parent / "programs" / "compiled_idioms.c"
LINES = {
    "loop_over_a_helper_that_asserts": 8,
    # The spin waits, and no flush is put off across a wait.
    "three_calls_with_a_spin": 3,
    "three_ranges": 3,
    "word_by_word": 8,
}
# Lines are compared at run time only where a register is free.
OTHERWISE = {
    "gcc -O0": {"word_by_word": 64},
    "clang -O0": {"word_by_word": 64},
    "clang -O2": {"three_ranges": 1},
}


@pytest.mark.parametrize(
    "build", ["gcc -O0", "gcc -O2 -fstack-protector-all", "clang -O0", "clang -O2"]
)
def test_each_line_is_written_back_once_between_two_fences(tmp_path, build):
    compiler, *flags = build.split()
    program = stepped_program(tmp_path / "idioms", *flags, SOURCE, compiler=compiler)
    output, result = patched(program)
    assert not unconverted(result)
    after = execute(output, [0])
    counts = {
        name: (after[name, 0].counts["clwb"], after[name, 0].counts["sfence"]) for name in LINES
    }
    expected = LINES | OTHERWISE.get(build, {})
    assert counts == {name: (lines, 2) for name, lines in expected.items()}


OPTIONAL_FENCE = "clflush [rdi]; test sil, sil; je 1f; sfence; 1: ret"
STACK_POINTERS = {
    # The slot's address is only dereferenced, so a store to it does not end the window.
    "dereferenced": ("lea r8, [rsp-8]", 2),
    "published": ("lea r8, [rsp-8]; mov [rcx], r8", 4),
    "published_from_a_slot": (
        "lea r8, [rsp-8]; mov [rsp-16], r8; mov r9, [rsp-16]; mov [rcx], r9",
        4,
    ),
    "published_by_a_vector": (
        "lea r8, [rsp-8]; mov [rsp-16], r8; movq xmm0, [rsp-16]; movq [rcx], xmm0",
        4,
    ),
    "published_after_a_join": (
        "lea r8, [rsp-8]; mov r9, r8; test rsi, rsi; je 1f; mov r9, rdi; 1: mov [rcx], r9",
        4,
    ),
}


@pytest.mark.parametrize("name", STACK_POINTERS)
def test_a_stack_slot_is_private_until_its_address_is_published(tmp_path, name):
    set_up, fences = STACK_POINTERS[name]
    # The address is wiped at the end, since it differs from run to run.
    body = f"{set_up}; clflush [rdi]; mov [r8], rsi; clflush [rdi+64]; mov qword ptr [rcx], 0"
    program = stepped_assembly(tmp_path / name, case(name, f"{body}; xor eax, eax; ret"))
    assert execute(patched(program)[0], [0])[name, 0].counts["sfence"] == fences


@pytest.mark.parametrize("argument", ["xor esi, esi", "mov esi, 1", "mov esi, 256", "nop"])
def test_a_constant_argument_picks_the_helpers_own_path(tmp_path, argument):
    body = f"{argument}; call persist; mov qword ptr [rcx], 1; xor eax, eax; ret"
    text = function("persist", OPTIONAL_FENCE) + case("caller", body)
    program = stepped_assembly(tmp_path / "program", text)
    output, result = patched(program)
    assert_kept(execute(program, [0, 1]), execute(output, [0, 1]), ())
    (fence,) = [site for site in result.sites if site.kind == "sfence"]
    assert len(fence.copies) == (argument in ("mov esi, 1", "nop"))


def test_a_constant_is_not_trusted_across_a_call(tmp_path):
    """`set_mode` changes r15, as a function does to a global register variable."""
    helpers = function("set_mode", "mov r15d, 1; mov rax, [rip+onward]; jmp rax")
    helpers += function("done", "ret") + ".data\nonward: .quad done\n"
    helpers += function(
        "persist", "clflush [rdi]; xor eax, eax; test r15, r15; je 1f; inc eax; 1: ret"
    )
    body = "push r15; xor r15d, r15d; call set_mode; call persist; pop r15; ret"
    program = stepped_assembly(tmp_path / "program", helpers + case("caller", body))
    assert_kept(execute(program, [0]), execute(patched(program)[0], [0]), ())


def test_a_switch_target_that_reaches_its_jump_through_memory(tmp_path):
    body = (
        "lea r8, [rip+8f]; movsxd rax, dword ptr [r8+rsi*4]; add rax, r8; mov [rsp-8], rax; "
        "cmp esi, 5; je 1f; jmp [rsp-8]; 1: clflush [rdi]; 2: mov byte ptr [rcx], 1; "
        "xor eax, eax; ret; .pushsection .rodata; 8: .long 1b-8b, 2b-8b; .popsection"
    )
    program = stepped_assembly(tmp_path / "program", case("switch", body))
    assert_kept(execute(program, [0, 1]), execute(patched(program)[0], [0, 1]), ())
