"""Crash tests of programs that keep ordinary files: the judges, the causes and the reports."""

import json
import os
import re
from pathlib import Path

import pytest

import bento
from bento.judging.crash import State, Workload, recorded
from bento.judging.crash.growing import grower
from bento.judging.crash.recording import file_events
from tests import tools

SAVE = "echo new > tmp && sync tmp && mv tmp value && sync ."


@pytest.fixture(autouse=True)
def _files(_in_an_empty_folder):
    Path("value").write_text("start\n")
    Path("script").write_text("set a\nget\nset b\nget\n")


@pytest.fixture
def saver(program):
    def test(steps, *text, **options):
        judge = {"observe": "cat value"} if text else {"script": "script"}
        return bento.crashtest([program("saver"), "value", steps, *text], **judge | options)

    return test


def causes(result):
    return sorted((f.cause.kind, f.cause.place.own_frame.line) for f in result.failures)


def shell(command, **options):
    return bento.crashtest(["sh", "-c", command], **options)


@pytest.mark.parametrize("text", [(), ("new",)], ids=["script", "observer"])
@pytest.mark.parametrize(
    ("steps", "bugs"),
    [
        ("tfd", []),
        ("td", [("missing-sync", "write")]),
        ("tf", [("missing-directory-sync", "rename")]),
        ("t", [("missing-directory-sync", "rename"), ("missing-sync", "write")]),
    ],
)
def test_each_missing_sync_is_one_bug_at_its_line(saver, line_of, steps, bugs, text):
    result = saver(steps, *text, all=True)
    assert causes(result) == [(kind, line_of("saver", line)) for kind, line in bugs]
    assert (result.exhaustive, result.fs, result.warnings) == (True, "linux", [])
    assert Path("value").read_text() == "start\n" and not Path("tmp").exists()


def test_the_cause_says_which_sync_to_add_where(saver, line_of):
    cause = saver("td").to_json()["failure"]["cause"]
    write, rename = (f"save (saver.c:{line_of('saver', name)})" for name in ("write", "rename"))
    assert (cause["path"], cause["call"]) == (os.path.abspath("tmp"), "write")
    assert cause["fix"] == (
        f"fsync tmp after the write at {write}, and before the rename of tmp to value at {rename}"
    )


@pytest.mark.parametrize("text", [(), ("new",)], ids=["script", "observer"])
def test_a_prefix_may_lose_an_operation_but_not_break_one(saver, text):
    assert saver("tf", *text, promise="prefix").passed
    assert saver("t", *text, promise="prefix").failure.cause.kind == "missing-sync"


@pytest.mark.parametrize(
    ("steps", "kind"),
    [
        ("afck", "missing-sync"),
        ("afck>", "missing-sync"),
        ("afc1", "wrong-order"),
        ("afce", None),
        ("afcp", None),
        ("afcb", None),
    ],
)
def test_an_early_answer_counts_but_no_echo_or_note_does(saver, steps, kind):
    failure = saver(steps).failure
    assert (failure and failure.cause.kind) == kind


def test_a_log_line_before_the_sync_passes_with_a_note(saver):
    result = saver("afcn")
    assert result.passed and "prints 'wrote 2 bytes' before it has persisted" in result.notes[0]


def test_an_early_answer_counts_for_a_pool_too_unless_it_is_ignored(saver):
    assert not saver("mfk", pm=["*/value"]).passed
    assert saver("mfk", pm=["*/value"], ignore_lines=["ok"]).passed


def test_a_prefix_serves_pools(saver):
    assert not saver("m").passed
    assert saver("m", promise="prefix").pools and saver("m", promise="prefix").passed


def test_keeping_what_is_unsynced_is_said(saver):
    result = saver("t", lose_unsynced=False)
    assert (result.passed, result.fs) == (True, None)
    assert any("--keep-unsynced" in note for note in result.notes)


def test_posix_also_wants_the_folder_of_a_new_file_synced(saver, line_of):
    Path("value").unlink()
    assert saver("afc").passed and saver("afcd", fs="posix").passed
    assert causes(saver("afc", fs="posix")) == [
        ("missing-directory-sync", line_of("saver", "open"))
    ]


def test_only_what_no_sync_would_mend_is_a_torn_write(saver, line_of):
    write = line_of("saver", "write")
    assert causes(saver("af", all=True)) == [("torn-write", write)]
    assert causes(saver("ac", all=True)) == [("missing-sync", write)]


def test_rewriting_in_place_is_one_bug(saver, line_of):
    assert causes(saver("f", "new", all=True)) == [("not-atomic", line_of("saver", "open"))]


def test_a_mapping_that_is_synced_is_a_files_pages_unless_it_is_named(saver):
    assert (saver("mf").passed, saver("mf").pools) == (True, [])
    assert saver("mf", pm=["*/value"]).pools == [os.path.abspath("value")]
    assert saver("m").failure.cause.kind == "missing-flush"


def test_a_pool_is_an_ordinary_file_until_it_is_mapped(program):
    Path("script").write_text("add\nadd\nget\n")
    creation = program("creation")
    for judge in {"script": "script"}, {"script": "script", "checker": [creation, "check", "{}"]}:
        assert (
            bento.crashtest([creation, "write", "pool"], **judge).failure.cause.kind == "torn-write"
        )


def test_a_checker_gets_a_folder_with_the_files_beside_the_changed_ones():
    Path("data/deep").mkdir(parents=True)
    Path("data/deep/other").write_text("other\n")
    Path("data/value").write_text("start\n")
    test = 'grep -q other "$0/data/deep/other" && grep -qE "start|new" "$0/data/value"'
    checker = ["sh", "-c", test, "{}"]
    assert shell(f"cd data && {SAVE}", checker=checker).passed
    image = shell("cd data && echo new > tmp && mv tmp value", checker=checker).failure.image
    assert (image / "data/deep/other").read_text() == "other\n"
    assert not (image / "data/value").read_bytes().strip(b"\0")


def test_an_absolute_link_in_a_checkers_folder_leads_to_the_image():
    os.symlink(os.path.abspath("value"), "link")
    checker = "grep -qE start|new {}/link"
    assert shell(SAVE, checker=checker).passed
    assert not shell("echo new > link", checker=checker).passed


@pytest.mark.parametrize(
    "command",
    [
        "mv old new && sync .",
        "ln -s value link && sync .",
        "ln value second && sync .",
        "mkfifo pipe && sync .",
        "chmod 600 value && sync value",
        "mv old gone && sync . && rm -r gone",
        "truncate -s 0 old/inner/file && sync old/inner/file",
        "mkdir -m 700 gone && cp value gone && sync gone/value gone && mv gone new && sync .",
    ],
)
def test_atomic_updates_pass_and_the_users_files_stay(command):
    Path("old/inner").mkdir(parents=True)
    Path("old/inner/file").write_text("the user's")
    survey = "find . -name gone -prune -o -printf '%p %y %m %l\\n' -type f -exec cksum {} + | sort"
    before = tools.run("sh", "-c", survey).stdout
    result = shell(command, observe=survey, fs="posix")
    assert (result.passed, result.notes, result.exhaustive) == (True, [], True)
    assert tools.run("sh", "-c", survey).stdout == before


def test_an_image_starts_from_the_files_that_the_run_found():
    Path("beside").write_text("beside\n")
    workload = Workload(["sh", "-c", "echo more >> value"], None, observer="cat value beside")
    with recorded(workload, 1) as oracle:
        Path("value").write_text("changed since")
        Path("beside").unlink()
        oracle.require_clean_image_accepted()
        assert oracle.rejection(State(0)) is None


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ("cat value", {"observe": "cat value"}, "changed nothing"),
        (SAVE, {"observe": "cat missing"}, "observer fails with no crash.*No such file"),
        (SAVE, {"observe": "date +%N"}, "observer varies with no crash"),
        (SAVE, {"observe": "sleep 9", "timeout": 0.2}, "observer fails .* did not end"),
        (SAVE, {"checker": "true {}", "promise": "prefix"}, "needs --script or --observe"),
        (SAVE, {"observe": "true", "fs": "ext2"}, "use linux or posix"),
    ],
)
def test_a_test_that_cannot_be_made_is_refused(command, options, cause):
    with pytest.raises(bento.BentoError, match=cause):
        shell(command, **options)


def test_an_observer_may_fail_on_a_file_that_is_not_there_yet():
    assert shell(SAVE.replace("value", "fresh"), observe="cat fresh").passed


def test_a_run_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(file_events, "MAX_FILE_EVENTS", 3)
    with pytest.raises(bento.BentoError, match="more than 3 times"):
        shell(SAVE, observe="cat value")


def test_a_large_file_is_copied_once_and_never_read(monkeypatch):
    with open("large", "wb") as file:
        file.truncate(1 << 30)
    update = "printf x | dd of=large bs=1 seek={} conv=notrunc,fsync status=none"
    look = "python3 -c \"import os; f = os.open('large', os.O_RDWR); " + (
        "print(os.pread(f, 1, 5000), os.pread(f, 1, 9000000)); os.pwrite(f, b'y', 9000000)\""
    )
    workload = Workload(["sh", "-c", update.format(5000)], None, observer=look)
    with recorded(workload, 1) as oracle:
        sizes, pread = [], os.pread
        monkeypatch.setattr(os, "pread", lambda *a: sizes.append(a[1]) or pread(*a))
        assert oracle.rejection(State(0)) is oracle.rejection(State(oracle.recording.steps)) is None
    assert 0 < sum(sizes) < 1 << 20


def test_the_reports_and_the_baseline(program):
    def run(*options):
        words = [*options, "--script", "script", "--", program("saver"), "value", "t"]
        return tools.bento("crashtest", *words, status=None)

    reports = ["--sarif", "s", "--junit", "j", "--html", "h"]
    failed = run("--all", *reports)
    assert failed.returncode == 1 and "under --fs linux" in failed.stdout
    assert "fix: open the folder . and fsync it after the rename" in failed.stdout
    results = json.loads(Path("s").read_text())["runs"][0]["results"]
    assert {each["ruleId"] for each in results} == {"missing-sync", "missing-directory-sync"}
    assert 'type="missing-sync"' in Path("j").read_text()
    assert "write to tmp in save" in Path("h").read_text()
    assert run("--baseline", "known", "--update").returncode == 0
    assert run("--baseline", "known").stdout.count("known: ") == 2


def test_the_kept_image_shows_the_failure_again(saver):
    assert "[]" in tools.run("sh", "-c", saver("td").failure.reproduce).stdout
    assert not tools.run("sh", "-c", saver("td", "new").failure.reproduce).stdout.strip("\0")


def test_exploring_reaches_a_sync_that_is_seldom_left_out(saver, monkeypatch):
    monkeypatch.setattr(grower, "MAX_RUNS", 8)
    monkeypatch.setattr(grower, "_SIZES", (31, 32))
    checker = "grep -q [[:alnum:]] {}/value"  # a later `set` would hide the loss from a `get`
    assert saver("tfdr", checker=checker).passed
    result = saver("tfdr", checker=checker, explore=True, budget=100)
    assert result.failure.cause.kind == "missing-sync"


def test_minimize_removes_only_the_sync_that_nothing_needs(program, line_of):
    def minimize(**options):
        workloads = [["value", "tf2d"]]
        return bento.minimize(
            program("saver"), "out", workloads=workloads, script="script", **options
        )

    result = minimize()
    actions = {site.place.own_frame.line: site.action for site in result.sites}
    twins = {actions[line_of("saver", name)] for name in ("fsync", "again")}
    assert (twins, actions[line_of("saver", "folder")]) == ({"removed", "kept"}, "kept")
    assert (result.executed_syncs_before, result.executed_syncs_after) == (6, 4)
    assert {site.action for site in minimize(lose_unsynced=False).sites} == {"kept"}


def test_repair_prints_the_change_to_make(program):
    result = bento.repair(program("saver"), "out", arguments=["value", "td"], script="script")
    [(_, why)] = result.unmended
    assert why.startswith("change the source: fsync tmp after the write at save")


def test_the_page_goes_from_a_failure_to_a_pass(tmp_path):
    page = (tools.ROOT / "docs/files.md").read_text()
    printed = tools.run_page(page, tmp_path)
    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)).splitlines()
    assert len(shown) == 5 and [line for line in shown if line not in printed] == []
