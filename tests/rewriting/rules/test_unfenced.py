"""Which unfenced clflushes each kind of processor has converted."""

import pytest

import bento
from tests.rewriting.rewriter.building import assembly_file, case, function, stepped_assembly
from tests.rewriting.rewriter.execution import execute
from tests.tools import compile_program

NOWHERE, ON_INTEL, ANYWHERE = (), ("any",), ("any", "amd")
STORE = "mov [rdi], rsi"
ROUNDS = "lea r8, [rdi+512]; 1: {}; cmp rdi, r8; jb 1b"
SHAPES = {
    "blind": (f"{STORE}; clflush [rdi]", NOWHERE),
    "another_line_loaded": (f"mov rsi, [rdi+64]; {STORE}; clflush [rdi]", NOWHERE),
    "two_in_turn": (f"{STORE}; clflush [rdi]; mov [rcx], rsi; clflush [rcx]", NOWHERE),
    "one_in_each_round": (ROUNDS.format(f"{STORE}; clflush [rdi]; add rdi, 64"), NOWHERE),
    "range_of_one_word": (
        f"{STORE}; lea r8, [rdi+8]; and rdi, -64; "
        "1: clflush [rdi]; add rdi, 64; cmp rdi, r8; jb 1b",
        NOWHERE,
    ),
    "loaded": ("add [rdi], rsi; clflush [rdi]", ON_INTEL),
    "neighbour_loaded": (f"mov rsi, [rdi+8]; {STORE}; clflush [rdi]", ON_INTEL),
    "two_at_once": (f"{STORE}; mov [rcx], rsi; clflush [rdi]; clflush [rcx]", ON_INTEL),
    "range": (ROUNDS.format("clflush [rdi]; add rdi, 64"), ON_INTEL),
    "again": (f"{STORE}; clflush [rdi]; mov [rdi+8], rsi; clflush [rdi+8]", ANYWHERE),
    "again_in_each_round": (ROUNDS.format("mov [rcx], rsi; clflush [rcx]; add rdi, 64"), ANYWHERE),
    "word_by_word": (ROUNDS.format(f"{STORE}; clflush [rdi]; add rdi, 8"), ANYWHERE),
    "fenced_after_a_store": (f"{STORE}; clflush [rdi]; mov [rcx], rsi; sfence", ANYWHERE),
    "behind_an_mfence": (f"{STORE}; mfence; clflush [rdi]", ANYWHERE),
}
# A counter, and a caller that gives it one line or a new one in each round.
COUNT = "add [rdi], rsi; mov eax, 0; clflush [rdi]; ret"
DISPATCH = (
    "push rbx; push rbp; push r12; mov rbx, rdi; mov ebp, 9; lea r12, [rip+count]; "
    "1: mov rdi, rbx; call r12; {}; dec ebp; jnz 1b; pop r12; pop rbp; pop rbx; ret"
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    # The first instruction has room for a detour.
    cases = (case(name, f"mov eax, 0; {body}; ret") for name, (body, _) in SHAPES.items())
    return stepped_assembly(tmp_path_factory.mktemp("unfenced") / "shapes", "".join(cases))


def converted(result):
    return {s.function for s in result.sites if s.kind == "clflush" and s.action != "kept"}


@pytest.mark.parametrize("cpu", ["intel", "any", "amd"])
def test_a_flush_is_converted_where_that_pays(program, cpu):
    expected = {name for name, (_, cpus) in SHAPES.items() if cpu in (*cpus, "intel")}
    assert converted(bento.scan(program, cpu=cpu)) == expected


def test_the_default_runs_this_vendors_version(program, tmp_path):
    result = bento.patch(program, tmp_path / "any")
    assert result.is_proved and result.to_json()["cpu"] == "any"
    vendor = "amd" if bento.doctor().profile == "amd" else "any"
    runs = execute(tmp_path / "any")
    assert {name for (name, _), run in runs.items() if not run.counts["clflush"]} == {
        name for name, (_, cpus) in SHAPES.items() if vendor in cpus
    }


@pytest.mark.parametrize(("step", "is_converted"), [("nop", True), ("add rbx, 64", False)])
def test_amd_looks_at_what_the_callers_pass(tmp_path, step, is_converted):
    text = function("count", COUNT) + ".globl main\n" + function("main", DISPATCH.format(step))
    program = compile_program(tmp_path / "counter", assembly_file(tmp_path / "counter.s", text))
    assert bool(converted(bento.scan(program, cpu="amd"))) == is_converted
