"""The libpmemobj walk-through, run as docs/verifying.md prints it."""

import re
import shutil

import pytest

import bento
from tests import tools

PAGE = tools.ROOT / "docs" / "verifying.md"


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("walkthrough")
    shutil.copy(tools.ROOT / "docs" / "examples" / "counter.c", folder)
    section = PAGE.read_text().partition("## A libpmemobj program")[2].partition("\n## ")[0]
    return folder, tools.run_page(section, folder)


def test_the_program_is_traced_reported_patched_and_verified(walked):
    folder, output = walked
    assert "called from visit (counter.c:18)" in output
    assert "verified: " in output
    assert re.search(r"^clflush +\d+ +0 +-100%$", output, re.MULTILINE)
    # Two traced runs added 20 visits each; verification added none.
    assert "40 visits" in output
    assert "Before and after" in (folder / "report.html").read_text()


def test_a_run_with_flushing_switched_off_is_no_clean_pass(walked, tmp_path, monkeypatch):
    folder, _ = walked
    command = [folder / "counter", shutil.copy(folder / "counter.pool", tmp_path)]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PMEM_IS_PMEM_FORCE", "1")
    monkeypatch.setenv("PMEM_NO_FLUSH", "1")
    bento.trace(command, "trace")
    assert "no flush was seen" in bento.report("trace").render()
    assert bento.report("trace").findings[0]["kind"] == "no-flush"
    (failure,) = (c for c in bento.check(command, "pm.json", update=True).checks if not c.passed)
    assert "no flush was seen" in failure.message
