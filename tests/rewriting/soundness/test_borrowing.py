"""New code borrows no memory, and no register or flag that the program still needs."""

import pytest

from tests.rewriting.rewriter import building
from tests.rewriting.rewriter.building import case, function
from tests.rewriting.soundness import checking
from tests.tools import run

INPUTS = (0, 1, 56, 2**63, 2**64 - 1)
SCRATCH = ["rax", "rcx", "rdx", "rsi", "r8", "r9", "r10", "r11"]
READ_FLAGS = "lahf; seto al; and eax, 0xc501"

# No helper changes a register or a flag. Each invites a rule that could use one.
HELPERS = {
    "neighbours": "clflush [rdi]; clflush [rdi+8]; clflush [rdi+16]; ret",
    "fenced": "mov [rdi], rsi; mfence; clflush [rdi]; clflush [rdi+8]; mfence; ret",
    "fence_alone": "mov [rdi], rsi; mfence; ret",
    "tail_caller": "clflush [rdi+24]; jmp fenced",
    "too_large_to_copy": ".rept 200; lea rdi, [rdi]; .endr; clflush [rdi]; mfence; ret",
}
FILL = "; ".join(f"lea {register}, [rdi+{n}]" for n, register in enumerate(SCRATCH))
SUM = "; ".join(f"lea rax, [{register}+rax*2]" for register in SCRATCH[1:])
CALLERS = {
    "registers": f"{FILL}; call HELPER; call HELPER; {SUM}; ret",
    "registers, by pointer": f"{FILL}; call [rip+pointer_to_HELPER]; {SUM}; ret",
    "vectors": "movq xmm15, rsi; movq xmm0, rdi; call HELPER; paddq xmm0, xmm15; "
    "movq rax, xmm0; ret",
    "flags across a call": f"cmp rsi, 1; call HELPER; {READ_FLAGS}; ret",
    "flags into a callee": "call HELPER; cmp rsi, 1; clflush [rdi]; mfence; call read_flags; ret",
    "flags out of a callee": f"call compare_then_HELPER; {READ_FLAGS}; ret",
    "flags that a shift by zero keeps": (
        f"xor ecx, ecx; cmp rsi, 1; call HELPER; shl rdx, cl; {READ_FLAGS}; ret"
    ),
    "carry that inc keeps": f"cmp rsi, 1; call HELPER; inc rdx; {READ_FLAGS}; ret",
}


@pytest.mark.parametrize("placement", checking.PLACEMENTS)
@pytest.mark.parametrize("live", CALLERS)
def test_what_is_live_across_a_local_call(tmp_path, stepper, live, placement):
    parts = [function("read_flags", f"clflush [rdi+64]; mfence; {READ_FLAGS}; ret")]
    for name, body in HELPERS.items():
        parts += [function(name, body), f".data; pointer_to_{name}: .quad {name}"]
        parts.append(function(f"compare_then_{name}", f"cmp rsi, 1; jmp {name}"))
        parts.append(case(f"calls_{name}", CALLERS[live].replace("HELPER", name)))
    program = checking.build_assembly(tmp_path, "\n".join(parts), stepper, placement)
    checking.check_by_stepping(program, INPUTS)


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O0 -fsplit-stack",
        "gcc -O0 -mfunction-return=thunk-inline -fcf-protection=none",
        "gcc -O1 -fsplit-stack -fno-pie -no-pie",
        "clang -O0",
    ],
)
def test_locals_below_the_stack_pointer(tmp_path, command):
    checking.check_by_running(checking.build(tmp_path, "red_zone.c", command))


@pytest.mark.parametrize("assumption", ["threads", "line-order"])
@pytest.mark.parametrize("command", ["gcc -O2", "gcc -O0", "clang -O2 -fno-pie -no-pie"])
def test_the_same_words_of_a_poisoned_stack_are_written(tmp_path, command, assumption):
    program = checking.build(tmp_path, "poisoned_stack.c", command)
    assume = building.ASSUMPTIONS[assumption]
    result = checking.check_by_running(program, run(program).stdout, assume=assume)
    assert checking.flush_actions(result, "fenced_loop") == {"rewritten"}
