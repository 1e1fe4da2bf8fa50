"""What `--assume fences-for-flushes` leaves to execute. Each output is proved, too."""

import pytest

import bento
from tests.rewriting.rewriter.building import case, function, patched, stepped_assembly
from tests.rewriting.rewriter.execution import execute

ASSUME = ["fences-for-flushes"]
STORE, LOAD = "mov [rdi], rsi", "mov rax, [rcx]"
DELAY = "rdtsc; mov r8d, eax; clflush [rdi]; 2: pause; rdtsc; xor eax, eax; jnz 2b"
# Each has its code, and the fences and flushes that then run.
CASES = {
    "persist": (f"{STORE}; mfence; clflush [rdi]; mfence; {LOAD}", "sfence clwb sfence"),
    "written_with_clwb": (f"{STORE}; clwb [rdi]; mfence; {LOAD}", "clwb sfence"),
    "load_in_the_window": (f"{STORE}; mfence; {LOAD}; clwb [rdi]; sfence", "sfence clwb sfence"),
    "in_a_helper": (f"{STORE}; call helper; {LOAD}", "sfence clwb sfence"),
    "delay_loop": (
        f"{STORE}; mfence; {DELAY}; mfence; xor edx, edx; xor r8d, r8d",
        "sfence clwb sfence",
    ),
    "miss_beyond_a_store": (
        f"{STORE}; clwb [rdi]; sfence; mov [rdx], rsi; mfence; {LOAD}",
        "clwb sfence mfence",
    ),
    "miss_before_a_store": (
        f"mov [rdx], rsi; mfence; {LOAD}; {STORE}; clwb [rdi]; sfence",
        "sfence lock clwb sfence",
    ),
    "miss_invalidation": ("clflush [rdi]; mfence; mov rax, [rdi]", "clflush mfence"),
    "miss_measurement": (f"{STORE}; clwb [rdi]; mfence; rdtsc", "clwb mfence"),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    text = function("helper", "mfence; clflush [rdi]; mfence; ret")
    text += "".join(case(name, f"{body}; xor eax, eax; ret") for name, (body, _) in CASES.items())
    return stepped_assembly(tmp_path_factory.mktemp("fences") / "main", text)


def fences_and_flushes(output):
    shown = ("sfence", "mfence", "lock", "clwb", "clflush")
    return {
        name: " ".join(event.kind for event in execution.events if event.kind in shown)
        for (name, _), execution in execute(output).items()
    }


def test_only_an_mfence_beside_a_flush_loses_its_barrier(program):
    output, result = patched(program, assume=ASSUME)
    assert result.is_proved and not result.warnings
    assert fences_and_flushes(output) == {name: left for name, (_, left) in CASES.items()}


def test_without_the_assumption_the_barrier_stays(program):
    assert "lock" in fences_and_flushes(patched(program)[0])["persist"]


def test_it_is_explained_with_its_litmus_tests():
    [text] = bento.explain(*ASSUME).rules
    assert "sfence" in text.summary and {test["verdict"] == "ok" for test in text.litmus} == {
        True,
        False,
    }
