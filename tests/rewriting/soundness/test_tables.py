"""A jump table is longer than it looks, and no target loses the fence that it needs."""

import pytest

from tests.rewriting.rewriter import building
from tests.rewriting.soundness import checking

INPUTS = range(6)
TARGETS = ".Lsync: sfence; ret; .Lcommit: mov [rcx], rsi; ret"

# Each is (the jump, its table). Some input reaches .Lcommit, which stands last.
TABLES = {
    "check on another register": (
        "mov eax, esi; and eax, 1; xor edx, edx; cmp edx, 0; ja .Lsync; jmp [.Ltable+rax*8]",
        ".quad .Lsync, .Lcommit",
    ),
    "check on one path only": (
        "mov eax, esi; and eax, 1; test sil, 2; jnz 1f; cmp eax, 0; ja .Lsync\n"
        "1: jmp [.Ltable+rax*8]",
        ".quad .Lsync, .Lcommit",
    ),
    "index changed after its check": (
        "mov eax, esi; cmp eax, 1; ja .Lsync; inc eax; jmp [.Ltable+rax*8]",
        ".quad .Lsync, .Lsync, .Lcommit",
    ),
    "signed check": (
        "lea rax, [rsi-1]; cmp rax, 1; jg .Lsync; jmp [.Ltable+8+rax*8]",
        ".quad .Lcommit, .Lsync, .Lsync",
    ),
    "check on the low byte": (
        "mov eax, esi; and eax, 1; shl eax, 8; cmp al, 1; ja .Lsync; jmp [.Ltable+rax*8]",
        ".rept 256; .quad .Lsync; .endr; .quad .Lcommit",
    ),
    "a symbol within the table": (
        "lea rdx, [rip+rest]; mov eax, esi; and eax, 1; jmp [.Ltable+rax*8]",
        ".quad .Lsync; .type rest, @object; rest: .quad .Lcommit",
    ),
}


@pytest.mark.parametrize("table", TABLES)
def test_assembly(tmp_path, stepper, table):
    jump, entries = TABLES[table]
    text = building.case("subject", f"mov [rdi], rsi; clflush [rdi]; {jump}; {TARGETS}")
    text += f".section .rodata; .p2align 3; .Ltable: {entries}"
    program = checking.build_assembly(tmp_path, text, stepper, "-no-pie")
    _, before, _ = checking.check_by_stepping(program, INPUTS)
    assert {execution.counts["store"] for execution in before.values()} == {1, 2}


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O2 -fno-pie -no-pie",
        "gcc -O2",
        "gcc -O0 -fno-pie -no-pie",
        "gcc -O2 -mcmodel=large",
        "clang -O2 -fno-pie -no-pie",
        "clang -O1",
    ],
)
def test_compiled(tmp_path, stepper, command):
    program = checking.build(tmp_path, "tables.c", command, stepper, f"-I{building.PROGRAMS}")
    checking.check_by_stepping(program, INPUTS)
