"""No flush is put off across a wait, a call or a store that a signal handler could read."""

import pytest

import bento
from bento.binary.facts import waits
from bento.binary.facts.semantics import Effect
from bento.rewriting.rules import coalesce, held_lines, line_order
from tests.judging.proof.pairs import patched_function, tamper
from tests.rewriting.rewriter import building
from tests.rewriting.rewriter.building import ALONE, LINE_ORDER, case, function
from tests.rewriting.soundness import checking

FREE = "xor r10d, r10d"
# Each ends after a few rounds, which its code cannot show.
POLL = "mov r9d, 3; 1: dec r9d; mov r8, [rcx]; and r8d, 0; add r8d, r9d; jnz 1b"
CLOCK = "rdtsc; mov r9d, eax; 1: rdtsc; sub eax, r9d; cmp eax, 2; jb 1b; xor eax, eax"
COUNT = "mov r9d, 3; 1: dec r9d; jnz 1b"
LOAD = "mov r8, [rcx]"  # so that the later flush cannot be the one that goes
SAME_LINE = "and rdi, -64; clflush [rdi]; mov [rdi+8], rsi"
# A body, what is assumed, and how many of its flushes must run.
BODIES = {
    "poll": (f"clflush [rdi]; sfence; {POLL}; clflush [rdi]; sfence", (), 2),
    "clock": (f"clflush [rdi]; {LOAD}; {CLOCK}; clflush [rdi]; sfence", (), 2),
    "clock_and_no_load": (f"clflush [rdi]; {CLOCK}; clflush [rdi]; sfence", (), 2),
    "pause": (
        f"clflush [rdi]; {LOAD}; mov r9d, 3; 1: pause; dec r9d; jnz 1b; clflush [rdi]",
        (),
        2,
    ),
    "poll_before_a_neighbour": (f"clflush [rdi]; {POLL}; clflush [rdi+8]; sfence", (), 2),
    "poll_before_a_pointer": (f"clflush [rdi]; {POLL}; clflush [rdx]; sfence; {FREE}", (), 2),
    "flusher": (
        f"mov r9d, 4; 1: mov r8, [rcx]; and r8d, 0; clwb [rdi+r8]; sfence; "
        f"sub r9d, 1; jnz 1b; {FREE}",
        (),
        4,
    ),
    "quiet_callee": ("clflush [rip+shared]; call large; clflush [rip+shared]; sfence", (), 2),
    "store": ("clwb [rdi]; mov [rcx], rsi; clwb [rdi]; sfence", (), 2),
    "store_to_data": ("clflush [rdi]; mov [rip+shared], rsi; clflush [rdi]; sfence", ALONE, 2),
    "count_in_data": (
        "lea r8, [rdi+256]; 1: clflush [rdi]; sfence; mov [rip+shared], rdi; add rdi, 16; "
        "cmp rdi, r8; jb 1b",
        ALONE,
        16,
    ),
    "poll_in_line_order": (f"{SAME_LINE}; {POLL}; clflush [rdi]", LINE_ORDER, 2),
    "data_in_line_order": (f"{SAME_LINE}; mov [rip+shared], rsi; clflush [rdi]", LINE_ORDER, 2),
}
MERGED = {
    "load": (f"clflush [rdi]; {LOAD}; clflush [rdi]; sfence", (), 1),
    "counting": (f"clflush [rdi]; {LOAD}; {COUNT}; clflush [rdi]; sfence", (), 1),
    "counting_before_a_pointer": (f"clflush [rdi]; {COUNT}; clflush [rdx]; sfence; {FREE}", (), 1),
    "steps_to_a_loaded_end": (
        f"lea r9, [rdi+128]; 1: clflush [rdi]; add rdi, 16; {LOAD}; cmp rdi, r9; jb 1b; sfence",
        (),
        2,
    ),
    "store_in_line_order": (f"{SAME_LINE}; clflush [rdi]", LINE_ORDER, 1),
}
LARGE = function("large", f".rept 300; lea r8, [r8]; .endr; {POLL}; ret")


@pytest.fixture(scope="module")
def program(tmp_path_factory, stepper):
    cases = (case(name, f"{body}; ret") for name, (body, *_) in (BODIES | MERGED).items())
    return checking.build_assembly(
        tmp_path_factory.mktemp("waits"), LARGE + "".join(cases), stepper
    )


def flushes(program, assume):
    result, _, after = checking.check_by_stepping(program, [0], assume=assume, cpu="intel")
    names = [name for name, (_, needed, _) in (BODIES | MERGED).items() if needed == assume]
    refused = {w.split()[0] for w in result.warnings if "not proved" in w}.intersection(names)
    return {name: after[name, 0].counts["clwb"] for name in names}, refused


@pytest.mark.parametrize("assume", [(), ALONE, LINE_ORDER])
def test_the_rules_make_each_flush_in_time(program, assume):
    counts, refused = flushes(program, assume)
    assert counts == {name: (BODIES | MERGED)[name][2] for name in counts} and not refused


@pytest.mark.parametrize("assume", [(), ALONE, LINE_ORDER])
def test_the_proof_refuses_rules_that_put_a_flush_off(program, monkeypatch, assume):
    def crosses_too_much(node):
        return node.effect in (*waits.QUIET_EFFECTS, Effect.STORE)

    for rule in (coalesce, held_lines, line_order):
        monkeypatch.setattr(rule, "without_waits", lambda graph, passes: passes)
        monkeypatch.setattr(rule, "lets_flush_pass", crosses_too_much)
    counts, refused = flushes(program, assume)
    late = counts.keys() & BODIES.keys()
    assert refused == late
    assert all(counts[name] == BODIES[name][2] for name in late)


def test_no_flush_is_left_to_the_far_side_of_a_loop_that_never_ends(tmp_path, monkeypatch):
    body = f"clflushopt [rdi]; {LOAD}; test r8, r8; jz 2f; 1: inc r9; jmp 1b; "
    body += "2: clflushopt [rdi]; sfence"
    text = function("commit", f"{body}; ret") + ".globl main\n" + function("main", "ret")
    program = checking.build_assembly(tmp_path, text)
    sites = building.sites_of(bento.patch(program, cpu="intel"), "clflushopt")
    assert [site.action for site in sites] == ["rewritten"] * 2
    monkeypatch.setattr(coalesce, "without_waits", lambda graph, passes: passes)
    assert "until a wait ends" in " ".join(bento.patch(program, cpu="intel").warnings)


@pytest.mark.parametrize("assume", [(), ALONE])
@pytest.mark.parametrize("wait", [POLL, CLOCK], ids=["poll", "clock"])
def test_a_flush_before_a_wait_does_not_stand_for_one_after_it(tmp_path, wait, assume):
    body = f"clflushopt [rdi+1]; {wait}; clflushopt [rdi+1]; sfence; ret"
    pair = patched_function(tmp_path, body, assume=assume)
    tamper(pair[1], "660fae7701", "0f1f440000", 1)
    assert [each.risk for each in bento.verify(*pair, static=True).unproved] == ["durability"]
