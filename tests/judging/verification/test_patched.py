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
    assert {violation.kind for violation in violations} == {"missing-leading-fence"}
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
