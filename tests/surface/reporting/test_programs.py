"""Reports on real runs, the hazards among them."""

import shutil
import sys

import pytest

import bento
from tests import tools
from tests.surface.reporting import habits
from tests.surface.reporting.sarif_schema import valid_sarif


def found(result, kind):
    return [finding for finding in result.findings if finding["kind"] == kind]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_a_finding_names_the_caller_of_a_flush_helper(tmp_path, level):
    program = habits.build(tmp_path / "habits", level)
    result = bento.report(habits.trace(program, tmp_path, "entry_and_token"))
    findings = found(result, "redundant-flush")
    assert [(f["count"], f["function"]) for f in findings] == [(20, "write_back")] * 2
    assert {(f["caller"]["function"], f["caller"]["line"]) for f in findings} == {
        ("entry_and_token", habits.line_of("the needed flush") + later) for later in (1, 2)
    }
    assert [frame["function"] for frame in findings[0]["inlined"]] == ["clflush", "write_back"]
    assert "called from entry_and_token (habits.c:" in result.render()


def test_a_function_that_stores_is_no_helper(program, tmp_path):
    (finding,) = found(
        bento.report(habits.trace(program, tmp_path, "fenced_twice")), "redundant-fence"
    )
    assert (finding["function"], finding["caller"]) == ("fenced_twice", None)
    assert finding["file"] == str(habits.SOURCE)


def test_sarif_points_into_the_checkout(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tools.ROOT)
    run = valid_sarif(
        bento.report(habits.trace(program, tmp_path, "entry_and_token")).render("sarif")
    )
    place = run["results"][0]["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"] == "tests/surface/reporting/programs/habits.c"
    assert place["region"]["startLine"] == habits.line_of("the needed flush") + 1


def test_a_rebuilt_program_lends_no_wrong_names(program, tmp_path):
    copy = shutil.copy(program, tmp_path / "copy")
    trace = habits.trace(copy, tmp_path, "tidy")
    habits.build(copy, "-O0")
    result = bento.report(trace)
    assert "has changed since it was traced" in result.warnings[0]
    assert [(site["count"], site["function"]) for site in result.sites] == [(20, None)] * 2


@pytest.mark.parametrize("stores", [False, True])
def test_the_fence_after_a_non_temporal_store_is_not_redundant(program, tmp_path, stores):
    result = bento.report(habits.trace(program, tmp_path, "streaming", stores=stores))
    assert (result.totals["sfence"], result.totals["redundant_fences"]) == (20, 0)
    assert not found(result, "unpersisted-store")


def test_a_loop_that_flushes_the_stack_is_reported_once(program, tmp_path):
    (finding,) = bento.report(habits.trace(program, tmp_path, "pointer_not_data")).findings
    assert (finding["kind"], finding["count"], finding["fix"]) == ("flush-outside-pm", 20, "source")
    assert "[stack]" in finding["message"]


def test_no_report_calls_a_program_with_an_unflushed_root_safe(program, tmp_path):
    blind = bento.report(habits.trace(program, tmp_path, "forgotten_root", count=4))
    assert not blind.findings
    for format in ("text", "json", "html", "sarif"):
        text = " ".join(blind.render(format).split())
        assert "not whether the program survives a crash" in text
        assert "data that is never flushed does not show" in text
    (finding,) = bento.report(habits.trace(program, tmp_path, "forgotten_root", 4, True)).findings
    assert (finding["kind"], finding["line"]) == (
        "unpersisted-store",
        habits.line_of("the root */"),
    )
    assert "pool+0x0" in finding["message"]


def test_level_hashing_flushes_twice_in_vain_when_the_token_shares_the_line(tmp_path):
    program = tools.BUILD / "targets" / "levelhash"
    script, trace = tmp_path / "script", tmp_path / "trace"

    def redundant(updates):
        (tmp_path / "pool").unlink(missing_ok=True)
        script.write_text("".join(f"put 1 {value}\n" for value in range(1, updates + 2)))
        bento.trace([program, "run", tmp_path / "pool", script], trace, engine="ptrace")
        return sum(f["count"] for f in found(bento.report(trace), "redundant-flush"))

    assert redundant(50) - redundant(0) == 2 * 50


@pytest.mark.parametrize(
    ("habit", "kind", "fix"),
    [
        ("two_stores_two_flushes", "redundant-flush", "patch"),
        ("store_flush_store_flush", "redundant-flush", "source"),
        ("entry_and_token", "redundant-flush", "patch"),
        ("fenced_twice", "redundant-fence", "patch"),
        ("entry_and_token", "evicting-flush", "patch"),
        ("store_flush_store_flush", "evicting-flush", "patch"),
    ],
)
def test_a_patch_removes_just_the_findings_that_the_report_promises(
    program, tmp_path, habit, kind, fix
):
    before = found(bento.report(habits.trace(program, tmp_path, habit)), kind)
    assert {finding["fix"] for finding in before} == {fix}
    patched = bento.patch(program, tmp_path / "patched").output
    after = bento.report(habits.trace(patched, tmp_path, habit))
    total = {"redundant-flush": "redundant_flushes", "redundant-fence": "redundant_fences"}
    assert after.totals[total.get(kind, "clflush")] == (20 if fix == "source" else 0)
    assert not found(after, "redundant-fence")
    assert {(site["caller"] or site)["function"] for site in after.sites} == {habit}


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("-DFAULT=NO_FENCE",), 1)])
def test_pmreorder_finds_a_missing_fence_in_the_store_log(tmp_path, flags, status):
    pmreorder = tools.external("PMREORDER", "PMDK's pmreorder.py")
    source = tools.ROOT / "tests" / "judging" / "verification" / "programs" / "ledger.c"
    program, pool = tools.compile_program(tmp_path / "ledger", *flags, source), tmp_path / "pool"
    bento.trace([program, pool], tmp_path / "trace", engine="ptrace", stores=True)
    bento.report(tmp_path / "trace").write(tmp_path / "log", "pmemcheck")
    pool.write_bytes(bytes(pool.stat().st_size))
    checker = tmp_path / "checker"
    checker.write_text(
        f"#!{sys.executable} -S\nimport sys\n"
        "lines = open(sys.argv[1], 'rb').read()[::64]\n"
        "sys.exit(not all(lines[2 : 2 + 2 * lines[0]]))\n"
    )
    checker.chmod(0o755)
    options = "-l", tmp_path / "log", "-r", "ReorderReverseAccumulative", "-p", checker
    done = tools.run(sys.executable, pmreorder, *options, status=status)
    assert ("inconsistent" in done.stdout + done.stderr) == bool(status)
