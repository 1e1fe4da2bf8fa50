"""New code borrows no memory, and no register or flag that the program still needs."""

import pytest

import bento
from bento.binary.facts.registers import FreeRegisters
from tests.judging.proof.pairs import patched_function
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


def test_a_cold_part_keeps_what_its_callers_callers_hold(tmp_path):
    result = checking.check_by_running(checking.build(tmp_path, "cold_switch.c", "gcc -O2"))
    assert checking.flush_actions(result, "apply") == {"rewritten"}


@pytest.mark.parametrize(
    ("compiler", "convention"),
    [
        ("gcc", "ms_abi"),
        *(("clang", name) for name in ("preserve_most", "preserve_all", "regcall")),
    ],
)
def test_no_calling_convention_is_assumed(tmp_path, compiler, convention):
    command = f"{compiler} -O2 -DCONVENTION={convention}"
    result = checking.check_by_running(checking.build(tmp_path, "conventions.c", command))
    assert not building.unconverted(result)
    assert not [warning for warning in result.warnings if "not proved" in warning]


# What follows two flushes whose lines can only be compared in a register, and whether r9 is free.
AFTERWARDS = {
    "overwritten": ("mov r9d, 1", True),
    "loaded": ("mov r9, [rdi]", True),
    "overwritten on both paths": ("jrcxz 1f; xor r9d, r9d; ret; 1: pop r9; push r9", True),
    "overwritten in a helper": ("clflush [rdi+64]; call sets_r9", True),
    "a return": ("nop", False),
    "overwritten on one path": ("jrcxz 1f; xor r9d, r9d; 1:", False),
    "overwritten in part": ("mov r9w, 1", False),
    "overwritten on a condition": ("test esi, esi; cmovz r9, rdi", False),
    "kept by a search that finds nothing": ("bsf r9, rsi", False),
    "read first": ("mov [rdi], r9; xor r9d, r9d", False),
    "flushed first": ("mov [rdi], rsi; clflush [r9]; sfence; xor r9d, r9d", False),
    "a call first": ("call [rdx]; xor r9d, r9d", False),
    "a system call first": ("syscall; xor r9d, r9d", False),
    "a jump away": ("jmp rdx", False),
}


@pytest.mark.parametrize("name", AFTERWARDS)
def test_a_register_is_free_only_if_it_is_overwritten_first(tmp_path, monkeypatch, name):
    code, is_free = AFTERWARDS[name]
    body = f"clflush [rdi]; clflush [rsi]; sfence; mov [rdi], esi; {code}; ret"
    helper = function("sets_r9", "mov r9d, 1; ret")
    program, _ = patched_function(tmp_path, body, helper)
    result = bento.patch(program, cpu="intel")
    assert ("run-time comparison" in result.sites[0].reason) == is_free
    assert not [warning for warning in result.warnings if "not proved" in warning]
    monkeypatch.setattr(FreeRegisters, "before", lambda *_: [9])
    refusals = [w for w in bento.patch(program, cpu="intel").warnings if "changes r9" in w]
    assert bool(refusals) != is_free
