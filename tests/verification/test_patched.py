"""Verification of what `bento patch` writes."""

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
