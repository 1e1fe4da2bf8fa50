"""Verification of what `bento patch` writes."""

from pathlib import Path

import pytest

import bento
from tests import tools

SINGLE = ["single-threaded"]


@pytest.mark.parametrize(
    ("level", "assume"), [("-O0", []), ("-O2", []), ("-O2", [*SINGLE, "line-order"])]
)
def test_a_patch_is_verified_under_the_assumptions_that_it_records(
    ledger, pool, tmp_path, level, assume
):
    original = ledger("-DORIGINAL", level)
    patched = bento.patch(original, tmp_path / "patched", assume=assume, force=True).output
    result = bento.verify(original, patched, [pool])
    assert result.passed, result.to_json()
    assert (result.assume, result.after["clflush"]) == (assume, 0)


def test_an_e9patch_output_is_verified(ledger, pool, tmp_path):
    tools.external("E9PATCH", "an e9patch program")
    original = ledger("-DORIGINAL")
    patched = bento.patch(original, tmp_path / "patched", backend="e9patch").output
    result = bento.verify(original, patched, [pool])
    assert result.passed and result.after["clwb"] == 10, result.to_json()


def test_the_papers_rule_holds_for_one_thread_only(ledger, pool, tmp_path):
    original = ledger("-DORIGINAL")
    patched = bento.patch(original, tmp_path / "patched", rules="paper").output
    violations = bento.verify(original, patched, [pool]).violations
    assert {violation.kind for violation in violations} == {"missing-leading-fence", "unproved"}
    assert bento.verify(original, patched, [pool], assume=SINGLE).passed


@pytest.fixture(scope="module")
def situations(tmp_path_factory):
    source = Path(__file__).parent / "programs" / "situations.c"
    output = tmp_path_factory.mktemp("situations") / "original"
    original = tools.compile_program(output, "-O2", "-D_GNU_SOURCE", "-Wl,-z,now", source)
    return original, bento.patch(original).output


@pytest.mark.parametrize(
    ("name", "flushes"),
    [("threads", 33), ("fork", 6), ("signal", 6), ("lock", 4), ("temporary", 3), ("addresses", 3)],
)
def test_what_differs_between_any_two_runs_is_no_violation(situations, tmp_path, name, flushes):
    result = bento.verify(*situations, [tmp_path / "poolXXXXXX", name])
    assert result.passed and result.after["clwb"] == flushes, result.to_json()
    assert not any(tmp_path.iterdir())


def test_a_run_that_was_cut_short_is_inconclusive(situations, pool):
    pool.write_bytes(b"precious")
    result = bento.verify(*situations, [pool, "hang"], timeout=1)
    assert result.verdict == "inconclusive" and "stopped after 1 s" in result.cause
    assert pool.read_bytes() == b"precious"


def test_a_fence_cut_out_of_a_patched_file_is_named(ledger, pool, tmp_path):
    original = ledger("-DORIGINAL")
    patched = bento.patch(original, tmp_path / "patched", assume=SINGLE, force=True).output
    sfence, nop = bytes.fromhex("0faef8"), bytes.fromhex("0f1f00")
    patched.write_bytes(patched.read_bytes().replace(sfence, nop))
    violation = bento.verify(original, patched, [pool]).to_json()["violations"][0]
    assert violation["kind"] == "missing-fence"
    assert all(site["file"].endswith(("ledger.c", "pm.h")) for site in violation["sites"])


def test_a_wrong_patch_fails_although_its_runs_agree(ledger, pool, tmp_path):
    original = ledger("-DORIGINAL", "-O2")
    patched = bento.patch(original, tmp_path / "patched").output
    steps = []
    result = bento.verify(original, patched, [pool], progress=lambda *step: steps.append(step))
    assert result.passed and {"guarantees", "proof"} <= set(result.evidence)
    assert steps == sorted(steps) and steps[0][0] < steps[-1][0] == steps[-1][1]
    locked_no_op, nop = bytes.fromhex("f0830c2400"), bytes.fromhex("0f1f440000")
    assert locked_no_op in patched.read_bytes()
    patched.write_bytes(patched.read_bytes().replace(locked_no_op, nop))
    assert {each.kind for each in bento.verify(original, patched, [pool]).violations} == {
        "unproved"
    }


def test_fences_for_flushes_is_profiled_and_verified(ledger, pool, tmp_path):
    original, name = ledger("-DORIGINAL", "-O2"), "fences-for-flushes"
    bento.trace([original, pool], tmp_path / "trace")
    assert bento.scan(original, profile=tmp_path / "trace").profile["assumptions_ns"][name] > 0
    result = bento.patch(original, tmp_path / "out", assume=[name], profile=tmp_path / "trace")
    assert result.profile["saved_ns"][name] > 0
    verified = bento.verify(original, result.output, [pool])
    assert verified.passed and verified.assume == [name], verified.to_json()


def test_a_prefetch_is_no_event(pool, tmp_path):
    source = """#include <fcntl.h>
    #include <sys/mman.h>
    #include <unistd.h>
    __attribute__((noipa)) void set(long *p, long value) {
        *p = value, __builtin_ia32_clwb(p), __builtin_ia32_sfence();
    }
    int main(int count, char **words) {
        int file = open(words[1], O_RDWR | O_CREAT, 0600);
        long *pm = ftruncate(file, 4096) ? 0 : mmap(0, 4096, 3, MAP_SHARED, file, 0);
        for (long i = 0; i < 4; i++) set(pm + 8 * i, i + 1);
    }"""
    original = tmp_path / "main"
    tools.run("gcc", "-O2", "-mclwb", "-xc", "-", "-o", original, input=source)
    patched = bento.patch(original).output
    assert "prefetch" in tools.run("objdump", "-d", patched).stdout
    result = bento.verify(original, patched, [pool])
    assert result.passed and result.before == result.after and not result.warnings
