"""A new flush names only a line that the original flushes or stores to, so it cannot fault."""

import pytest

import bento
from bento.binary.facts.loops import SimpleLoop
from tests.judging.proof.pairs import patched_function, tamper
from tests.rewriting.rewriter import building
from tests.rewriting.soundness import checking

BUILDS = ["gcc -O2", "gcc -Os", "gcc -O3 -funroll-loops", "clang -O2", "clang -Oz"]
TESTED_FIRST = "jmp 2f; 1: clflush [rdi]; add rdi, 32; 2: cmp rdi, rsi; jb 1b; sfence; ret"


@pytest.mark.parametrize("command", BUILDS)
def test_loops_of_every_form_stay_between_the_guard_pages(tmp_path, command):
    result = checking.check_by_running(checking.build(tmp_path, "page_edges.c", command))
    assert not [warning for warning in result.warnings if "not proved" in warning]
    # Where a loop starts within a function's first five bytes, no jump fits.
    sites = [s for s in building.sites_of(result, "clflush") if "no jump" not in s.reason]
    merged = {site.function for site in sites if "run-time test" in site.reason}
    assert merged == {site.function for site in sites if not site.function.endswith("_64")}
    assert len(merged) >= 23


def test_the_proof_refuses_a_flush_on_the_way_out_of_a_loop_that_never_ran(tmp_path, monkeypatch):
    program, _ = patched_function(tmp_path, f"xor eax, eax; mov rdx, rax; {TESTED_FIRST}")
    monkeypatch.setattr(SimpleLoop, "up_to_the_test", property(lambda loop: loop.nodes))
    assert any("may fault" in warning for warning in bento.patch(program, cpu="intel").warnings)


# The new code's last clwb is one more than the original needs, and becomes one of `added`.
@pytest.mark.parametrize(
    ("before", "added", "is_proved"),
    [
        ("mov [rsi], rdx", "660fae7600", True),
        ("mov [rsi], rdx", "660fae7607", True),
        ("mov [rsi], rdx", "660fae7608", False),
        ("mov [rsi], rdx", "660fae7200", False),
        ("and rsi, -64; mov [rsi], rdx", "660fae763f", True),
        ("and rsi, -64; mov [rsi], rdx", "660fae7640", False),
        ("xchg [rsi], rdx", "660fae7600", True),
        ("movnti [rsi], rdx", "660fae7600", True),
        ("test edx, edx; jz 1f; mov [rsi], rdx; 1:", "660fae7600", False),
        ("mov [rsi], rdx; mov eax, 11; syscall", "660fae7600", False),
        ("vmovdqu8 [rsi]{k1}, zmm0", "660fae7600", False),
        ("vpmaskmovd [rsi], ymm1, ymm0", "660fae7600", False),
        ("vpcompressd [rsi]{k1}, zmm0", "660fae7600", False),
        ("bts [rsi], rdx", "660fae7600", False),
    ],
)
def test_an_added_flush_must_name_what_was_stored_to(tmp_path, before, added, is_proved):
    body = f"{before}; clflush [rdi]; prefetcht0 [r8+1]; sfence; ret"
    pair = patched_function(tmp_path, body, rules="paper", assume=["single-threaded"])
    tamper(pair[1], "410f184801", added)
    proof = bento.verify(*pair, static=True)
    assert proof.passed == is_proved
    assert is_proved or "may fault" in proof.unproved[0].message


def test_one_flipped_bit_that_gives_a_wild_flush_is_a_violation(tmp_path):
    """The flush takes the sfence and the ret for its displacement, and runs into the other arm."""
    body = "test esi, esi; nop dword ptr [rax]; jnz 1f; clflush [rdi]; ret; "
    pair = patched_function(tmp_path, body + "1: mfence; clflush [rdi]; mfence; ret")
    tamper(pair[1], "660fae37 0faef8 c3", "660fae35 0faef8 c3")
    assert bento.verify(*pair, static=True).verdict == "violation"
