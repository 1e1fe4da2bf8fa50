"""Crash tests with no checker."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

import bento
from bench.ycsb.crash_script import crash_steps, write_script
from tests import tools
from tests.surface.reporting import sarif_schema

BUGS = {
    "unflushed-text": ("missing-flush", "text"),
    "late-value": ("wrong-order", "value"),
    "unfenced-square": ("missing-fence", "square"),
    "unflushed-commit": ("missing-flush", "commit"),
    "two-counts": ("not-atomic", "first count"),
}


@pytest.fixture
def shelf(program, script):
    def test(*faults, budget=150, **options):
        return bento.crashtest(
            [program("shelf"), "pool", *faults], script=script, budget=budget, **options
        )

    return test


def causes(result):
    return sorted((each.cause.kind, each.cause.place.own_frame.line) for each in result.failures)


@pytest.mark.parametrize("habit", ["plain", "greets"])
def test_a_correct_program_passes(shelf, habit):
    result = shelf(habit, budget=40)
    assert (result.passed, result.tried) == (True, 40)
    assert not Path("pool").exists()


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_gets_its_kind_and_line(shelf, line_of, bug):
    kind, comment = BUGS[bug]
    assert causes(shelf(bug)) == [(kind, line_of("shelf", comment))]


def test_each_bug_is_reported_once(shelf, line_of):
    result = shelf(*BUGS, all=True, budget=400)
    assert causes(result) == sorted((kind, line_of("shelf", at)) for kind, at in BUGS.values())
    document = result.to_json()
    assert document["failure"] == document["failures"][0]
    (cause,) = (f["cause"] for f in document["failures"] if f["cause"]["kind"] == "wrong-order")
    assert (cause["function"], Path(cause["file"]).name) == ("put", "shelf.c")
    assert cause["overtaken_by"]["line"] == line_of("shelf", "commit")
    assert cause["operation"]["text"].startswith("put") and Path(cause["image"]).is_file()


def test_an_atomicity_bug_hides_no_ordering_bug_at_the_same_store(shelf, line_of):
    assert causes(shelf("two-counts", "late-stamp", all=True, budget=400)) == [
        ("not-atomic", line_of("shelf", "first count")),
        ("wrong-order", line_of("shelf", "stamp")),
    ]


def test_the_kept_image_shows_the_failure_again(shelf):
    failure = shelf("late-value").failure
    wrong = failure.message.split("'")[1]
    assert wrong in tools.run("sh", "-c", failure.reproduce).stdout


def test_a_hang_in_recovery_is_a_failure(shelf):
    assert "did not end" in shelf("two-counts", "hangs", timeout=0.3).failure.reason


def test_a_checker_judges_as_well(shelf):
    checker = "sh -c 'test $BENTO_OUTPUT_BYTES != 0' {}"
    assert shelf(checker=checker).failure.judge == "checker"
    assert shelf("late-value", checker="true {}").failure.judge == "restarted program"


def test_lines_can_be_ignored(shelf):
    assert shelf("timed", ignore_lines="^took", budget=20).passed
    assert not shelf("timed", "late-value", ignore_lines="^took").passed


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        ("timed", "two clean runs of the script differ"),
        ("forgets", "loses data on a clean restart"),
        ("looks-ahead", "reads ahead"),
        ("deaf", "never read its standard input"),
    ],
)
def test_a_program_that_a_script_cannot_judge_is_named(shelf, habit, cause):
    with pytest.raises(bento.BentoError, match=cause):
        shelf(habit)


def test_a_program_that_reads_all_before_it_works_is_named(tmp_path):
    script = write_script(tmp_path / "script", crash_steps(8))
    with pytest.raises(bento.BentoError, match="reads ahead"):
        bento.crashtest([tools.BUILD / "targets/woart", "run", "pool", "/dev/stdin"], script=script)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b"put 1 2\n\x7fELF\x02\0\0", "line 2 holds binary"),
        (b"get 1\n" * 300_000, "the limit is"),
        (b"get 1\n", "changed nothing"),
    ],
    ids=["empty", "binary", "huge", "idle"],
)
def test_a_bad_script_gets_one_line(program, script, content, cause):
    script.write_bytes(content)
    done = tools.bento("crashtest", "--script", script, "--", program("shelf"), "pool", status=2)
    assert cause in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_script_from_another_editor_is_the_same(shelf, script):
    expected = shelf("late-value").failure.cause.operation
    script.write_text(script.read_text().rstrip(), "utf-16", newline="\r\n")
    assert shelf("late-value").failure.cause.operation == expected


def test_a_baseline_excuses_only_the_known_bugs(shelf):
    assert shelf("late-value", baseline="known.json", update=True).passed
    samples = (Path(__file__).parent / f"samples/crash-baseline-{n}.json" for n in (1, 2))
    for baseline in ("known.json", *samples):
        result = shelf("late-value", "two-counts", baseline=baseline)
        assert {f.cause.kind: f.known for f in result.failures} == {
            "wrong-order": True,
            "not-atomic": False,
        }
        assert not result.passed
    with pytest.raises(bento.BentoError, match="not a baseline"):
        shelf(baseline="script", update=True)


def test_the_reports(program, script, line_of):
    script.write_text(script.read_text().replace("\n", " <b>\n"))
    reports = "--sarif", "r.sarif", "--junit", "r.xml", "--html", "r.html"
    command = program("shelf"), "pool", "late-value", "two-counts"
    done = tools.bento(
        "crashtest", "--all", "--budget=150", "--script", script, *reports, "--", *command, status=1
    )
    assert "found 2 bugs" in done.stdout
    results = sarif_schema.valid_sarif(Path("r.sarif").read_text())["results"]
    lines = {
        r["ruleId"]: r["locations"][0]["physicalLocation"]["region"]["startLine"] for r in results
    }
    assert lines["wrong-order"] == line_of("shelf", "value")
    assert len(ElementTree.parse("r.xml").findall(".//failure")) == 2
    page = Path("r.html").read_text()
    assert page.count("power cut") == 2 and "&lt;b&gt;" in page


@pytest.mark.parametrize("index", ["levelhash", "fastfair", "woart", "fptree"])
def test_no_false_alarm_on_the_targets(tmp_path, index):
    steps = [*crash_steps(40), *(("get", step[1]) for step in crash_steps(40))]
    command = [tools.BUILD / "targets" / index, "shell", "--keys", "200", "pool"]
    result = bento.crashtest(
        command, script=write_script(tmp_path / "s", steps), all=True, budget=120
    )
    assert (result.failures, result.tried) == ([], 120)


def test_no_false_alarm_on_pmruntimes_store(script):
    script.write_text("".join(f"put k{n % 7} {n}\nremove k{n % 5}\n" for n in range(40)) + "list\n")
    result = bento.crashtest(
        [tools.BUILD / "pmruntime/kvstore", "pool", "-"], script=script, all=True, budget=120
    )
    assert (result.failures, result.tried) == ([], 120)


def test_persistent_caches_excuse_only_ordering_bugs(shelf):
    result = shelf(*BUGS, all=True, assume=["persistent-caches"])
    assert [each.cause.kind for each in result.failures] == ["not-atomic"]


def test_minimize_removes_and_weakens_calls_to_libpmem(program, script, line_of):
    path = program("shelf", "-DWITH_LIBPMEM", "-lpmem")
    result = bento.minimize(
        path, "out", workloads=[["pool", "wasteful"]], script=script, budget=120
    )
    calls = {s.place.own_frame.line: s.action for s in result.sites if s.kind == "pmem_persist"}
    action = {
        name: calls[line_of("shelf", f"{name} persist")]
        for name in ("text", "length", "needless", "commit")
    }
    assert sorted([action["length"], action["needless"]]) == ["removed", "weakened"]
    assert (action["text"], action["commit"], result.passed) == ("weakened", "kept", True)
    assert result.executed_fences_after <= result.executed_fences_before / 2
