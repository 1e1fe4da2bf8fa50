"""Near misses that no finished run can show: timers, foreign stacks and endless loops."""

import pytest

import bento
from tests.rewriting.rewriter.building import LINE_ORDER, assembly_file, function
from tests.tools import compile_program, run


@pytest.fixture
def scan(tmp_path):
    def sites(body, **options):
        source = assembly_file(tmp_path / "program.s", ".globl main\n" + function("main", body))
        return bento.scan(compile_program(tmp_path / "program", source), **options).sites

    return sites


def test_an_mfence_before_a_timer_read_stays(scan):
    sites = scan("mfence; rdtsc; clflush [rsi]; mfence; rdtsc; ret")
    assert [(site.action, "timer" in site.reason) for site in sites[::2]] == [("kept", True)] * 2


def test_a_timer_read_keeps_the_mfences_on_both_sides(scan):
    sites = scan("clwb [rsi]; mfence; rdtsc; mfence; rdtsc; ret")
    assert [site.action for site in sites[1:]] == ["kept", "kept"]


@pytest.mark.parametrize(
    ("after", "action"),
    [
        ("clflush [rsi]; 1: pause; rdtsc; cmp eax, ecx; jb 1b", "rewritten"),
        ("clflush [rsi]; 1: mov r8, [rdi]; rdtsc; cmp eax, ecx; jb 1b", "kept"),
        ("1: clflush [rsi]; rdtsc; cmp eax, ecx; jb 1b", "kept"),
    ],
    ids=["delay", "timed load", "timed flush"],
)
def test_only_a_delay_loop_lets_a_timers_mfence_change(scan, after, action):
    fence, *_ = scan(f"mov [rdi], rax; mfence; rdtsc; {after}; mfence; xor eax, eax; ret")
    assert fence.action == action


def test_a_spill_to_a_frame_that_escapes_later_hides_no_timer_read(scan):
    fence, *_ = scan(
        "sub rsp, 24; 1: mov [rsi], rax; mfence; mov [rsp+8], rax; rdtsc; clflush [rsi]; sfence;"
        "mov [rdi], rsp; dec ecx; jnz 1b; add rsp, 24; ret"
    )
    assert (fence.action, "timer" in fence.reason) == ("kept", True)


def test_no_locked_no_op_goes_below_a_foreign_stack_pointer(scan):
    fence, *_ = scan("mov rsp, [rdi]; mfence; mov r8, [rdx]; clwb [rsi]; sfence; jmp r8")
    assert (fence.action, "rsp may not point to a stack" in fence.reason) == ("kept", True)


@pytest.mark.parametrize(
    ("body", "assume"),
    [
        ("clwb [rdi]; mov [rdi], rsi; 2: clwb [rdi]; jmp 2b", ()),
        ("and rdi, -64; 2: mov [rdi], rsi; clflush [rdi]; jmp 2b", LINE_ORDER),
    ],
)
def test_a_flush_in_an_endless_loop_does_not_cover_itself(scan, body, assume):
    flush = scan(body, assume=assume)[-1]
    assert flush.action != "removed"
    assert "persist in order" not in flush.reason


TIMED = """
#include <sys/time.h>
#include <time.h>
#include <unistd.h>
#define OPAQUE __attribute__((noinline))
static struct timespec at;
OPAQUE long now(void) { return clock_gettime(CLOCK_MONOTONIC, &at), at.tv_nsec; }
OPAQUE long elapsed(void) { return now() - 1; }
OPAQUE long other(void) { return nanosleep(&at, 0), at.tv_nsec; }
long (*timer)(void) = now, (*action)(void) = other;
volatile long rounds;
int main(int count, char **words) {
    struct timespec end;
    ++**words, __builtin_ia32_clflush(*words), __builtin_ia32_mfence();
    return %s;
}
"""


@pytest.mark.parametrize(
    ("call", "flags", "action"),
    [
        ("clock_gettime(CLOCK_MONOTONIC, &end) + end.tv_nsec", "-O2", "kept"),
        ("clock_gettime(CLOCK_MONOTONIC, &end) + end.tv_nsec", "-O2 -s -fno-plt", "kept"),
        ("gettimeofday((void *)&at, 0)", "-O2", "kept"),
        ("elapsed()", "-O0 -s", "kept"),
        ("elapsed()", "-O2 -s -static-pie", "kept"),
        ("timer() + 1", "-O2 -s", "kept"),
        ("timer() + 1", "-O0 -s", "kept"),
        ("rounds++, now()", "-O2", "kept"),
        ("rounds++, __builtin_ia32_rdtsc()", "-O2", "kept"),
        ("syscall(228, CLOCK_MONOTONIC, &end) + end.tv_nsec", "-O2", "kept"),
        ("other()", "-O2", "rewritten"),
        ("action() + 1", "-O2", "rewritten"),
    ],
)
@pytest.mark.parametrize("assume", [[], ["fences-for-flushes"]], ids=["safe", "assumed"])
def test_an_mfence_before_a_call_for_the_time_stays(tmp_path, call, flags, action, assume):
    run("gcc", *flags.split(), "-xc", "-", "-o", tmp_path / "timed", input=TIMED % call)
    sites = bento.scan(tmp_path / "timed", assume=assume).sites
    flush = next(site for site in sites if site.kind == "clflush")
    fence = sites[sites.index(flush) + 1]
    assert (flush.action, fence.action) == ("rewritten", action)
