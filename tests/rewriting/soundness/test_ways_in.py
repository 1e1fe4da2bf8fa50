"""Control reaches code by a way that is hard to see, and the program works as before."""

import pytest

from tests.rewriting.rewriter.building import case, function
from tests.rewriting.soundness import checking
from tests.tools import run

FIXED = "-fno-pie -no-pie"
INPUTS = range(4)

# Each shape enters between a flush and a store, where the old bytes and no pending state are due.
SHAPES = {
    "label hidden by a no-op": case(
        "subject",
        """xor ecx, ecx; lea rax, [rip+2f]; mov [rip+resume], rax; nop word ptr [rax+rax]
        1: mov [rdi], rcx; clflush [rdi]
        2: inc ecx; cmp ecx, 3; jb 1b; cmp ecx, 4; jae 3f; jmp [rip+resume]
        3: mov eax, ecx; ret
        .lcomm resume, 8""",
    ),
    "label computed from the function's address": case(
        "subject",
        """lea rax, [rip+subject]; add rax, offset .Ldistance; test sil, 1; jnz 2f
        mov [rdi], rsi; clflush [rdi]
        1: clflush [rdx]; mov [rcx], rsi; xor eax, eax; ret
        2: jmp rax
        .set .Ldistance, 1b - subject""",
    ),
    "label reached by a return": case(
        "subject",
        """mov [rdi], rsi; test sil, 1; jz 1f; clflush [rdi]; lea rax, [rip+2f]; push rax; ret
        1: clflush [rdi]
        2: mov [rcx], rsi; clflush [rcx]; xor eax, eax; ret""",
    ),
    "jump from another function": case(
        "subject", "mov [rdi], rsi; clflush [rdi]; .Lmiddle: clflush [rcx]; mov [rdx], rsi; ret"
    )
    + case("other", "movnti [rcx], rsi; jmp .Lmiddle"),
    "jump into the first five bytes": case(
        "subject", "xor eax, eax; .Lsecond: mov [rdi], rax; clflush [rdi]; mov [rcx], rsi; ret"
    )
    + case("other", "mov eax, 9; jmp .Lsecond"),
    "loop in the first five bytes": case(
        "subject", "xor eax, eax; 1: clflush [rdi]; inc eax; mov [rcx], eax; cmp eax, 3; jb 1b; ret"
    ),
    "falling into the next function": case("subject", "mov [rdi], rsi; clflush [rdi]")
    + case("next", "mov [rcx], rsi; clflush [rcx]; mfence; ret"),
    "jump past a lock prefix": case(
        "subject",
        """mov [rdi], rsi; clflush [rdi]; test sil, 1; jz 1f; .byte 0xf0
        1: inc qword ptr [rcx]; clflush [rcx]; ret""",
    ),
    "call whose return address is data": case(
        "subject",
        """mov [rdi], rsi; clflush [rdi]; call skip_word; .quad 0x06060606f8ae0f06
        mov [rcx], rax; clflush [rcx]; ret""",
    )
    + function("skip_word", "mov rax, [rsp]; mov rax, [rax]; add qword ptr [rsp], 8; ret"),
    "call that reads its own address": case(
        "subject",
        """mov [rdi], rsi; clflush [rdi]; call 1f
        1: pop rax; lea rdx, [rip+subject]; sub rax, rdx; mov [rcx], rax; ret""",
    ),
    "helper that returns to its caller's caller": case(
        "subject", "mov [rdi], rsi; call maybe_leave; clflush [rcx]; mfence; ret"
    )
    + function("maybe_leave", "clflush [rdi]; test sil, 1; jz 1f; add rsp, 8; 1: ret"),
}


@pytest.mark.parametrize("placement", checking.PLACEMENTS)
@pytest.mark.parametrize("shape", SHAPES)
def test_assembly(tmp_path, stepper, shape, placement):
    program = checking.build_assembly(tmp_path, SHAPES[shape], stepper, placement)
    checking.check_by_stepping(program, INPUTS)


@pytest.mark.parametrize(
    "flags", [f"-O0 {FIXED}", f"-O1 {FIXED}", f"-Os {FIXED}", "-O2", "-O1 -mcmodel=large"]
)
def test_a_goto_from_a_nested_function(tmp_path, flags):
    checking.check_by_running(checking.build(tmp_path, "nested_goto.c", f"gcc {flags}"))


@pytest.mark.parametrize("name", ["abort", "exit", "err", "longjmp", "__assert_fail"])
def test_a_function_is_not_known_by_its_name(tmp_path, name):
    program = checking.build(tmp_path, "own_abort.c", f"gcc -O1 -fno-builtin -DNAME={name}")
    assert checking.flush_actions(checking.check_by_running(program), "put") == {"rewritten"}


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O2",
        f"gcc -O2 {FIXED}",
        f"gcc -O2 -mcmodel=large {FIXED}",
        "gcc -O2 -mcmodel=large -fPIC",
        "gcc -O2 -fsplit-stack",
        "gcc -O3 -fcf-protection",
        f"clang -O2 {FIXED}",
    ],
)
def test_split_functions_and_code_models(tmp_path, command):
    program = checking.build(tmp_path, "ways_in.c", command)
    checking.check_by_running(program)
    run("strip", "-o", tmp_path / "stripped", program)
    checking.check_by_running(tmp_path / "stripped", unstripped=program)
