"""Syncs, and bytes that are not synced in time, in `trace`, `report` and `check`."""

import json
from pathlib import Path

import pytest

import bento
from tests import tools

SOURCE = tools.ROOT / "tests/judging/crash/programs/saver.c"
SAMPLES = tools.ROOT / "tests/judging/gate/samples"


@pytest.fixture(scope="module")
def saver(tmp_path_factory):
    program = tools.compile_program(tmp_path_factory.mktemp("saver") / "saver", "-g", "-O1", SOURCE)
    return lambda steps: ["sh", "-c", f"printf 'set a\\nset bb\\n' | {program} value {steps}"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line(comment):
    lines = SOURCE.read_text().splitlines()
    return next(n for n, text in enumerate(lines, 1) if text.endswith(f"/* {comment} */"))


def report_on(command, **options):
    bento.trace(command, "trace", **options)
    return bento.report("trace")


@pytest.mark.parametrize("stores", [False, True])
def test_each_line_has_its_syncs_and_those_with_nothing_to_sync(saver, stores):
    report = report_on(saver("tf2d"), stores=stores)
    assert {row["line"]: (row["kind"], row["count"], row["redundant"]) for row in report.syncs} == {
        line("fsync"): ("fsync", 2, 0),
        line("again"): ("fsync", 2, 2),
        line("folder"): ("fsync", 2, 0),
    }
    assert all(row["time_ns"] > 0 for row in report.syncs)
    assert [(f["kind"], f["line"]) for f in report.findings] == [("redundant-sync", line("again"))]
    for format in ("text", "html", "csv", "sarif"):
        assert "fsync" in report.render(format)


def test_bytes_are_unsynced_at_a_reply_and_at_the_exit(saver):
    [row] = report_on(saver("t")).to_json()["unsynced"]
    # The second file replaces the first.
    assert (row["line"], row["bytes"], row["at_reply"], row["at_exit"]) == (line("write"), 5, 5, 3)


@pytest.mark.parametrize(
    ("command", "totals"),
    [
        ("printf abc > f", (0, 0, 3)),
        ("printf abc > f; rm f; echo done", (0, 0, 0)),
        ("printf abc > f; echo done; sync f", (1, 0, 3)),
        ("printf abc > f; mv f g; sync -d g; sync -d g", (2, 1, 0)),
        ("printf abc | dd of=f oflag=dsync status=none", (1, 0, 0)),
        ("printf abc > f; sync f; chmod 600 f; sync f; sync .; sync .", (4, 1, 0)),
    ],
)
def test_what_counts(command, totals):
    assert tuple(report_on(["sh", "-c", command]).to_json()["sync_totals"].values()) == totals


def test_trace_sums_them_up_and_misses_no_flush(saver):
    said = tools.bento("trace", "-o", "trace", "--", *saver("tf2")).stderr
    assert "4 syncs" in said and "2 had nothing to sync" in said and "no flush" not in said


@pytest.mark.parametrize(
    ("steps", "failed"),
    [("tfd", []), ("tf", []), ("tf2d", ["syncs", "redundant_syncs"]), ("td", ["unsynced_bytes"])],
)
def test_check_fails_when_they_grow(saver, steps, failed):
    assert bento.check(saver("tfd"), "base.json", update=True).passed
    checks = bento.check(saver(steps), "base.json").checks
    assert [check.name for check in checks if not check.passed] == failed


def test_a_suppressed_function_may_leave_more_unsynced(saver):
    bento.check(saver("tfd"), "base.json", update=True)
    Path("bento.toml").write_text('[[suppress]]\nkind = "unsynced-write"\nfunction = "save"\n')
    assert bento.check(saver("td"), "base.json").passed


def test_an_older_baseline_guards_what_it_did(saver):
    failed = [
        c for c in bento.check(saver("tf2"), SAMPLES / "baseline-2.json").checks if not c.passed
    ]
    assert [check.rule for check in failed] == ["no-flush"]


def test_the_sample_of_version_3_is_what_is_written(saver):
    bento.check(saver("tf2"), "base.json", update=True)
    sample = SAMPLES / "baseline-3.json"
    assert json.loads(Path("base.json").read_text()) == json.loads(sample.read_text())
    assert bento.check(saver("tf2"), sample).passed
