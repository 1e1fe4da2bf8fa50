"""The flushes and fences that each idiom executes once patched, and near misses of each rule.

rdi points to the start of a line, rdx 8 bytes further and rcx two lines further, but only an `and`
in the code can prove any of that. A function's entry and its return are unknown to the rewriter.
A full fence that follows flushes is split: `sfence; lock` before them, and `sfence` after.
"""

from functools import cache
from typing import NamedTuple

import pytest

from tests.rewriting.rewriter.building import (
    ALONE,
    ASSUMPTIONS,
    LINE_ORDER,
    case,
    function,
    patched,
    stepped_assembly,
    unconverted,
)
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.rewriter.guarantees import assert_kept
from tests.rewriting.rewriter.random_programs import HELPERS


class Idiom(NamedTuple):
    """`fences` counts sfence and mfence. `full` counts mfence and locked instructions."""

    body: str
    clwb: int
    fences: int
    full: int | None = None
    assume: tuple = ()


def framed(body):
    """Keeps the pointer in rbx, across calls."""
    return f"push rbx; .cfi_def_cfa_offset 16; mov rbx, rdi; {body}; xor eax, eax; pop rbx"


def calls(helper, *offsets):
    return "; ".join(f"lea rdi, [rbx+{offset}]; call {helper}" for offset in offsets)


def loop(body, pointer="rdi"):
    """Runs over eight lines."""
    return f"lea r8, [{pointer}+512]; 2: {body}; add {pointer}, 64; cmp {pointer}, r8; jb 2b"


def hop(arriving, leaving):
    """Visits two lines. One name stands for both, on either side of the jump back."""
    return f"mov r9d, 2; 2: xor rdi, 64; {arriving}; dec r9d; jz 1f; {leaving}; jmp 2b; 1:"


FREE = "xor r10d, r10d"
ALIGN = "and rdi, -64"
FILL = "mov [rdi], rsi; mov [rdi+8], rsi; mov [rdi+16], rsi"
THREE = "clflush [rdi]; clflush [rdi+8]; clflush [rdi+16]"
TWO_COMMITS = "sfence; mov [rdi], rsi; clflush [rdi]; {}; clflush [rdi+8]; mfence"

CONVERSION = {
    "lone_clflush": Idiom("clflush [rdi]", 1, 2),
    "lone_clflushopt": Idiom("clflushopt [rdi]", 1, 0),
    "fenced_clflushopt": Idiom("clflushopt [rdi]; sfence", 1, 1),
    "fence_before": Idiom("sfence; clflush [rdi]", 1, 2),
    "fence_after": Idiom("clflush [rdi]; sfence", 1, 2),
    "fences_around": Idiom("mfence; clflush [rdi]; mfence", 1, 2),
    "last_store_to_the_line": Idiom("sfence; mov [rdi], rsi; clflush [rdi]; sfence", 1, 2),
    "stack_store_and_load_are_quiet": Idiom(
        "sfence; mov [rsp-8], rsi; clflush [rdi]; mov [rsp-16], rsi; mov r8, [rcx]; sfence", 1, 2
    ),
    "locked_store_ends_the_window": Idiom("sfence; clflush [rdi]; xchg [rcx], rsi", 1, 1),
    "unrolled_run": Idiom("; ".join(f"clflush [rdi+{64 * n}]" for n in range(8)), 8, 2),
    "flush_loop": Idiom(loop("clflush [rdi]"), 8, 2),
    "flush_loop_between_fences": Idiom(f"sfence; {loop('clflush [rdi]')}; sfence", 8, 2),
    "flush_loop_with_a_spin": Idiom(
        f"sfence; {loop('rdtsc; clflush [rdi]; pause; rdtsc')}; sfence; xor eax, eax", 8, 2
    ),
    "flush_loop_tested_first": Idiom(
        "lea r8, [rdi+512]; jmp 2f; 1: clflush [rdi]; add rdi, 64; 2: cmp rdi, r8; jb 1b", 8, 2
    ),
    "nested_flush_loops": Idiom(f"mov r9d, 2; 1: {loop('clflush [rdi]')}; dec r9d; jnz 1b", 16, 2),
    "miss_loop_that_stores": Idiom("sfence; " + loop("mov [rdi], rsi; clflush [rdi]"), 8, 9),
    "miss_last_store_elsewhere": Idiom("sfence; mov [rcx], rsi; clflush [rdi]; sfence", 1, 3),
    "miss_pointer_moved": Idiom("sfence; mov [rdi], rsi; add rdi, 64; clflush [rdi]; sfence", 1, 3),
    "miss_store_in_the_round_before": Idiom(
        "sfence; " + hop("clflush [rdi]; sfence", "mov [rdi], rsi"), 2, 4
    ),
    "miss_pending_nt_store": Idiom(
        "sfence; movnti [rcx], rsi; mov [rdi], rsi; clflush [rdi]; sfence", 1, 3
    ),
    "miss_store_before_the_fence": Idiom("clflush [rdi]; mov [rcx], rsi; sfence", 1, 3),
    "miss_data_store": Idiom("clflush [rdi]; mov [rip+shared], rsi; sfence", 1, 3),
    "miss_escaped_slot": Idiom(
        "lea r8, [rsp-8]; mov [rcx], r8; clflush [rdi]; mov [rsp-8], rsi; sfence", 1, 3
    ),
    "miss_rbp_is_no_frame_pointer": Idiom(
        "push rbp; mov rbp, rcx; clflush [rdi]; mov [rbp-8], rsi; sfence; pop rbp", 1, 3
    ),
    "miss_system_call": Idiom("clflush [rdi]; mov eax, 39; syscall; sfence; xor eax, eax", 1, 3),
    "miss_lfence_is_no_fence": Idiom("lfence; clflush [rdi]; lfence", 1, 2),
    "miss_fence_on_one_path": Idiom("clflush [rdi]; test sil, 1; jz 1f; sfence; 1:", 1, 2),
}
DEDUPLICATION = {
    "two_sfences": Idiom("clwb [rdi]; sfence; mov r8, [rcx]; sfence", 1, 1),
    "two_mfences": Idiom("clwb [rdi]; mfence; mov r8, [rcx]; mfence", 1, 2, full=1),
    "sfence_then_mfence": Idiom("clwb [rdi]; sfence; mfence; mov r8, [rcx]", 1, 2, full=1),
    "two_persists": Idiom(
        "mfence; clflush [rdi]; mfence; mfence; mov [rcx], rsi; clflush [rcx]; mfence", 2, 3, full=1
    ),
    "miss_store_between_mfences": Idiom(
        "clwb [rdi]; mfence; mov r8, [rcx]; mov [rcx], rsi; mfence", 1, 3, full=2
    ),
    "miss_fence_after_nt_store": Idiom("clwb [rdi]; sfence; movnti [rcx], rsi; sfence", 1, 2),
    "miss_fence_before_clwb": Idiom("sfence; mov [rcx], rsi; sfence; clwb [rdi]; sfence", 1, 3),
    "miss_merged_fence_still_leads": Idiom(
        "mov [rcx], rsi; clwb [rdi]; sfence; clwb [rdi+64]; sfence", 2, 2
    ),
    "miss_merged_fence_before_a_lock": Idiom(
        "sfence; clwb [rdi]; sfence; clwb [rdi+64]; xchg [rcx], rsi", 2, 2
    ),
}
COALESCING = {
    "same_address": Idiom("clflush [rdi]; clflush [rdi]; sfence", 1, 2),
    "aligned_line": Idiom(f"{ALIGN}; sfence; {FILL}; {THREE}; sfence", 1, 2),
    "line_found_at_run_time": Idiom(f"{THREE}; sfence", 1, 2),
    "pointers_compared_at_run_time": Idiom(f"clflush [rdi]; clflush [rdx]; sfence; {FREE}", 1, 2),
    "miss_no_register_to_compare_in": Idiom("clflush [rdi]; clflush [rdx]; sfence", 2, 2),
    "fence_after_each_flush": Idiom(
        f"{ALIGN}; clflush [rdi]; sfence; clflush [rdi+8]; sfence", 1, 2
    ),
    "small_steps": Idiom(
        "lea r8, [rdi+512]; 1: clflush [rdi]; add rdi, 8; cmp rdi, r8; jb 1b; sfence", 8, 2
    ),
    "small_steps_tested_first": Idiom(
        "lea r8, [rdi+512]; jmp 2f; 1: clflush [rdi]; add rdi, 32; 2: cmp rdi, r8; jb 1b; sfence",
        8,
        2,
    ),
    "small_steps_downward": Idiom(
        "mov r8d, 511; 1: test r8, r8; js 2f; clflush [rdi+r8]; dec r8; jmp 1b; 2: sfence", 8, 2
    ),
    "miss_other_line": Idiom("clflush [rdi]; clflush [rcx]; sfence", 2, 2),
    "miss_next_line": Idiom(f"{ALIGN}; clflush [rdi+63]; clflush [rdi+64]; sfence", 2, 2),
    "miss_false_alignment": Idiom(
        "add rdi, 56; and rdi, ~0x40; clflush [rdi]; clflush [rdi+8]; sfence", 2, 2
    ),
    "miss_smaller_alignment": Idiom(
        "add rdi, 32; and rdi, -32; clflush [rdi]; clflush [rdi+32]; sfence", 2, 2
    ),
    "miss_register_changed": Idiom("clflush [rdi]; mov rdi, rcx; clflush [rdi]; sfence", 2, 2),
    "miss_flush_in_the_next_round": Idiom(
        hop("clwb [rdi]; sfence", "mov [rdi], rsi; clwb [rdi]"), 3, 2
    ),
    "miss_load_before_the_later_flush": Idiom(
        f"clflush [rdi]; mov r8, [rcx]; test sil, 1; jnz 1f; clflush [rdi]; 1: sfence; {FREE}", 1, 2
    ),
    "miss_store_between": Idiom(
        f"{ALIGN}; sfence; mov [rdi], rsi; clflush [rdi]; mov [rdi+8], rsi; clflush [rdi]", 2, 3
    ),
    "miss_later_flush_on_one_path": Idiom(
        "clflush [rdi]; test sil, 1; jz 1f; clflush [rdi]; 1: sfence", 1, 2
    ),
}
CALLS = {
    "three_calls_on_one_line": Idiom(framed(f"{calls('flush', 0, 8, 16)}; sfence"), 1, 2),
    "three_calls_then_mfence": Idiom(framed(f"{calls('flush', 0, 8, 16)}; mfence"), 1, 2, full=1),
    "three_unoptimized_calls": Idiom(
        framed(f"{calls('flush_unoptimized', 0, 8, 16)}; sfence"), 1, 2
    ),
    "loop_of_calls": Idiom(framed(loop(calls("flush", 0), "rbx")), 8, 2),
    "fences_in_a_helper": Idiom(framed("call store_fence; clflush [rbx]; call store_fence"), 1, 2),
    "quiet_helper": Idiom(framed("clflush [rbx]; call compute; clflush [rbx+64]"), 2, 2),
    "miss_calls_on_three_lines": Idiom(framed(f"{calls('flush', 0, 64, 128)}; sfence"), 3, 2),
    "miss_helper_waits": Idiom(framed(f"{calls('flush_spin', 0, 8, 16)}; sfence"), 3, 2),
    "miss_helper_stores": Idiom(framed(f"clflush [rbx]; {calls('store_only', 64)}; sfence"), 1, 3),
    "miss_unknown_callee": Idiom(framed("clflush [rbx]; call [rip+pointer]; sfence"), 1, 3),
}
FULL_FENCES = {
    "no_load_before_the_next_mfence": Idiom("mfence; clflush [rdi]; mfence", 1, 2, full=1),
    "miss_load_before_the_next_mfence": Idiom(
        "mfence; mov r8, [rcx]; mov [rdi], rsi; clflush [rdi]; mfence", 1, 2, full=2
    ),
    "miss_unknown_return": Idiom("clwb [rdi]; mfence", 1, 2, full=1),
}
ONE_THREAD = {
    "no_leading_fence": Idiom("mov [rcx], rsi; clflush [rdi]; mfence", 1, 1, 0, ALONE),
    "no_full_fence": Idiom("clflush [rdi]; mfence; mov r8, [rcx]", 1, 1, 0, ALONE),
    "dram_store_passes": Idiom(
        "clflush [rdi]; mov [rip+shared], rsi; clflush [rcx]; mfence", 2, 1, 0, ALONE
    ),
    "across_a_store_to_the_line": Idiom(
        f"{ALIGN}; " + TWO_COMMITS.format("mov [rdi+8], rsi"), 1, 2, 0, LINE_ORDER
    ),
    "miss_without_line_order": Idiom(
        f"{ALIGN}; " + TWO_COMMITS.format("mov [rdi+8], rsi"), 2, 3, 0, ALONE
    ),
    "miss_store_to_another_line": Idiom(
        f"{ALIGN}; " + TWO_COMMITS.format("mov [rdi+64], rsi"), 2, 3, 0, LINE_ORDER
    ),
    "miss_store_over_the_end_of_the_line": Idiom(
        f"{ALIGN}; " + TWO_COMMITS.format("mov [rdi+60], rsi"), 2, 3, 0, LINE_ORDER
    ),
    "miss_nt_store_to_the_line": Idiom(
        f"{ALIGN}; " + TWO_COMMITS.format("movnti [rdi+8], rsi"), 2, 3, 0, LINE_ORDER
    ),
    "miss_store_that_may_be_to_pm": Idiom("clflush [rdi]; mov [rcx], rsi; mfence", 1, 2, 0, ALONE),
    "miss_later_flush_is_weak": Idiom(
        f"{ALIGN}; clflush [rdi]; mov [rdi+8], rsi; clwb [rdi]; mov [rcx], rsi", 2, 1, 0, LINE_ORDER
    ),
    "miss_store_in_the_next_round": Idiom(
        hop(f"{ALIGN}; mov [rdi+8], rsi; clflush [rdi]", "mov [rcx], rsi; clflush [rdi]"),
        clwb=3,
        fences=3,
        assume=LINE_ORDER,
    ),
}
IDIOMS = {**CONVERSION, **DEDUPLICATION, **COALESCING, **CALLS, **FULL_FENCES, **ONE_THREAD}
UNRELATED_FENCES = {
    "store_buffering": "mov [rip+shared], rsi; mfence; mov rax, [rip+shared+64]",
    "streaming": "movnti [rdi], rsi; sfence; mov [rcx], rsi",
    "timing": "mfence; rdtsc; xor eax, eax",
}
# Every place in a line at which the pointers' guesses change, and both ways at each branch.
INPUTS = (0, 49, 56)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    bodies = {name: idiom.body for name, idiom in IDIOMS.items()} | UNRELATED_FENCES
    text = "".join(function(name, body) for name, body in HELPERS.items())
    text += "".join(case(name, f"{body}; ret") for name, body in bodies.items())
    text += ".data\npointer: .quad compute\n"
    program = stepped_assembly(tmp_path_factory.mktemp("idioms") / "idioms", text)
    return program, execute(program, INPUTS)


@pytest.fixture(scope="module")
def after(original, backend):
    @cache
    def executions(**options):
        output, result = patched(original[0], backend, **options)
        assert "rules" in options or not unconverted(result)
        return execute(output, INPUTS)

    return executions


@pytest.mark.parametrize("name", IDIOMS)
def test_executed_counts(after, name):
    idiom = IDIOMS[name]
    execution = after(assume=idiom.assume)[name, 0]
    counts = execution.counts
    assert counts["clflush"] + counts["clflushopt"] == 0, execution
    assert counts["clwb"] == idiom.clwb, str(execution)
    assert counts["sfence"] + counts["mfence"] == idiom.fences, str(execution)
    assert idiom.full in (None, counts["mfence"] + counts["lock"]), str(execution)


@pytest.mark.parametrize("assumption", ASSUMPTIONS)
def test_guarantees_are_kept(original, after, assumption):
    assume = ASSUMPTIONS[assumption]
    assert_kept(original[1], after(assume=assume), assume)


@pytest.mark.parametrize("name", UNRELATED_FENCES)
def test_a_fence_unrelated_to_any_flush_stays(original, after, name):
    for assume in ASSUMPTIONS.values():
        assert after(assume=assume)[name, 0].events == original[1][name, 0].events


def test_the_papers_rule_fences_every_flush(after):
    events = after(rules="paper")["flush_loop", 0].events
    assert [event.kind for event in events] == ["clwb", "sfence"] * 8


def test_amd_leaves_an_unfenced_clflush_alone(original):
    program, before = original
    after = execute(patched(program, cpu="amd")[0], INPUTS)
    assert_kept(before, after)
    assert after["flush_loop", 0].counts == {"clflush": 8}
    assert after["fences_around", 0].counts["clwb"] == 1
