import json
import re
from pathlib import Path

import pytest

import bento
from bento.binary.elf import load_image, read_record
from bento.support.host import read_host
from tests import tools

ORDERING = ["unflushed-text", "late-value", "unfenced-square", "unflushed-commit"]


@pytest.mark.parametrize("flags", [(), ("-O0",), ("-O2", "-fno-plt", "-D_FORTIFY_SOURCE=2")])
def test_every_ordering_bug_is_mended_and_nothing_is_lost(program, script, line_of, flags):
    path = program("shelf", "-fno-builtin", *flags)
    result = bento.repair(path, "out", ["pool", *ORDERING], script=script, budget=250)
    assert result.passed, result.to_json()
    flushed = {edit.place.own_frame.line for edit in result.edits if edit.kind == "flush"}
    assert flushed == {line_of("shelf", name) for name in ("text", "value", "commit")}
    assert not result.tests[-1].failures and result.tests[-1].seed > 0
    assert bento.verify(path, "out", static=True).passed
    assert "as good as the workload" in read_record(load_image("out")).extra["repaired"]["caveat"]
    outputs = [
        tools.run(each, f"pool{n}", *ORDERING, input=script.read_text()).stdout
        for n, each in enumerate([path, "./out"])
    ]
    assert outputs[0] == outputs[1]


def test_a_repaired_file_can_be_patched(program, script):
    bento.repair(
        program("shelf", "-fno-builtin"), "out", ["pool", *ORDERING], script=script, budget=250
    )
    bento.patch("out", "fast")
    assert bento.verify("out", "fast", static=True).passed
    assert bento.crashtest(["./fast", "pool", *ORDERING], script=script, budget=150, seed=9).passed
    tools.bento("trace", "-o", "trace", "--", "./fast", "pool", *ORDERING, input=script.read_text())
    assert bento.report("trace").totals["clflush"] == 0


def test_a_bug_that_no_flush_mends_does_not_stop_the_others(program, script, line_of):
    words = "repair", program("shelf"), "-o", "out", "--script", script, "--budget=200"
    text = tools.bento(*words, "--", "pool", "late-value", "two-counts", status=1).stdout
    assert f"shelf.c:{line_of('shelf', 'value')}): flush" in text
    assert "no flush can mend it" in text and "as good as the workload" in text
    assert bento.crashtest(["./out", "pool", "late-value"], script=script, budget=100).passed
    document = json.loads(tools.bento(*words, "--json", "--", "pool").stdout)
    assert (document["passed"], document["edits"]) == (True, [])
    assert Path("out").read_bytes() == program("shelf").read_bytes()


@pytest.mark.parametrize(
    "bug",
    [
        "missing-flush",
        "missing-fence",
        "unfenced-non-temporal",
        "missing-commit-flush",
        "early-acknowledgement",
    ],
)
def test_with_a_checker(program, bug):
    path = program("journal")
    result = bento.repair(
        path, "out", ["run", "pool", bug, "3"], checker=[path, "check", "{}"], budget=200
    )
    assert result.passed and result.edits, result.to_json()


@pytest.mark.parametrize("command", ["repair", "minimize"])
def test_a_go_program_is_refused_as_by_patch(program, script, command):
    tools.run("objcopy", "--add-section", f".go.buildinfo={script}", program("shelf"), "go")
    words = command, "go", "-o", "out", "--script", script, "--", "pool", "late-value"
    assert "Go program" in tools.bento(*words, status=2).stderr
    assert not Path("out").exists()


@pytest.fixture
def masked(program):
    if "avx2" not in read_host().flags:
        pytest.skip("needs AVX2")
    path = program("masked", "-mavx2")
    Path("pool").write_bytes(bytes(4096))
    result = bento.repair(path, "out", ["pool", "120"], checker=[path, "{}", "check"])
    assert result.passed and result.edits
    return path


def test_the_flush_of_a_masked_store_stays_within_what_it_stores(masked):
    tools.run("./out", "pool", "4080")


def test_a_cpu_without_clwb_gets_the_repair_too(masked):
    bento.patch("out", "fast")

    def flushes_run(build):
        """Each flush instruction that the emulator had to translate."""
        tools.run(
            "qemu-x86_64", "-cpu", "Haswell", "-d", "in_asm", "-D", "log", build, "pool", "120"
        )
        return re.findall(r"\b(clflush|clwb)", Path("log").read_text())

    original, repaired, patched = map(flushes_run, [masked, "./out", "./fast"])
    assert set(original + repaired + patched) == {"clflush"}
    assert len(repaired) == len(patched) == len(original) + 2
