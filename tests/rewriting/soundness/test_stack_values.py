"""A stack slot changes out of sight, and the branch that depends on it still goes the right way."""

import pytest

from tests.rewriting.rewriter.building import case, function
from tests.rewriting.soundness import checking

COMMIT = function("commit", "test esi, esi; jz 1f; mov [rdi], rsi; clflush [rdi]; mfence; 1: ret")
HELPERS = COMMIT + function("clear_argument", "mov qword ptr [rsp+8], 0; ret")

# Each clears the slot at rsp, which was set to 1. rsi is 0.
CHANGES = {
    "by a callee": "call clear_argument",
    "by a narrower store": "mov byte ptr [rsp], 0",
    "by a wider store": "movups [rsp-8], xmm0",
    "by an index": "mov [rsp+rsi*8], rsi",
    "by a copy of rsp in a vector": "movq xmm1, rsp; movq rax, xmm1; mov [rax], rsi",
    "by a string store": "mov rdx, rdi; lea rdi, [rsp-16]; mov ecx, 3; xor eax, eax; rep stosq\n"
    "mov rdi, rdx",
    "by a bit offset": "mov eax, 64; btr [rsp-8], rax",
    "by a pop": "push rsi; pop qword ptr [rsp]",
    "by a system call": "mov r8, rdi; mov edi, 2; mov rsi, rsp; mov eax, 157; syscall; mov rdi, r8",
    "after many slots": "".join(f"mov qword ptr [rsp+{8 * n}], 1\n" for n in range(1, 300))
    + "lea rax, [rsp+rsi]; mov [rax], rsi",
}


@pytest.mark.parametrize("change", CHANGES)
def test_assembly(tmp_path, stepper, change):
    """The system call is prctl(PR_GET_PDEATHSIG), which stores a zero."""
    body = f"""sub rsp, 2408; mov qword ptr [rsp], 1; {CHANGES[change]}
        mov rsi, [rsp]; call commit; clflush [rdi]; mfence; add rsp, 2408; xor eax, eax; ret"""
    program = checking.build_assembly(tmp_path, HELPERS + case("subject", body), stepper)
    _, before, _ = checking.check_by_stepping(program, [0])
    assert checking.executed(before)["clflush"] == 1


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O2 -DMANY=1",
        "gcc -O0 -DMANY=64",
        "gcc -O1 -DMANY=512 -fno-pie -no-pie",
        "gcc -O2 -DMANY=8 -fno-plt",
        "gcc -O2 -DMANY=8 -mcmodel=large",
        "clang -O2 -DMANY=64",
    ],
)
def test_compiled(tmp_path, command):
    checking.check_by_running(checking.build(tmp_path, "stack_values.c", command))
