import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import bento
from bento.judging.model import crash_states, parse_program
from tests import tools
from tests.judging.crash.synthetic import as_model_state, offset_of, random_program

INCOMPLETE = "a committed record is incomplete"
MISSING = "an acknowledged record is missing"
BUGS = {
    "missing-flush": (INCOMPLETE, "missing-flush", "record"),
    "missing-fence": (INCOMPLETE, "missing-fence", "record"),
    "missing-last-line": (INCOMPLETE, "missing-flush", "record"),
    "wrong-line": (INCOMPLETE, "missing-flush", "record"),
    "flush-before-store": (INCOMPLETE, "missing-flush", "record"),
    "fence-before-flush": (INCOMPLETE, "missing-fence", "record"),
    "lfence-for-sfence": (INCOMPLETE, "missing-fence", "record"),
    "fence-in-another-thread": (INCOMPLETE, "missing-fence", "record"),
    "swapped-stores": (INCOMPLETE, "wrong-order", "record"),
    "unfenced-non-temporal": (INCOMPLETE, "missing-fence", "stream"),
    "unflushed-string": (INCOMPLETE, "missing-flush", "string"),
    "torn-16-bytes": ("the pair is torn", "not-atomic", "pair"),
    "missing-commit-flush": (MISSING, "missing-flush", "commit"),
    "missing-commit-fence": (MISSING, "missing-fence", "commit"),
    "early-acknowledgement": (MISSING, "missing-fence", "commit"),
}
PMEM = {"PMEM_IS_PMEM_FORCE": "1"}


@pytest.fixture
def journal(program):
    def test(bug, count=3, **options):
        path = program("journal")
        return bento.crashtest(
            [path, "run", "pool", bug, str(count)], [path, "check", "{}"], **options
        )

    return test


@pytest.fixture
def command(program):
    def run(bug, *options, status, checker=None):
        path = program("journal")
        checker = checker or f"{shlex.quote(str(path))} check {{}}"
        words = ["--checker", checker, *options, "--", path, "run", "pool", bug]
        return tools.bento("crashtest", *words, status=status)

    return run


@pytest.mark.parametrize("bug", BUGS)
def test_a_seeded_bug_is_caught(journal, line_of, bug):
    failure, (message, kind, comment) = journal(bug).failure, BUGS[bug]
    assert (failure.message, failure.cause.kind) == (message, kind)
    assert failure.cause.place.own_frame.line == line_of("journal", comment)


@pytest.mark.parametrize("way", ["", "-non-temporal", "-string", "-msync", "-locked"])
def test_a_correct_program_passes(journal, way):
    result = journal(f"none{way}", count=2, budget=250)
    assert result.passed
    assert result.tried > 50


def test_a_small_sample_finds_one_missing_flush_among_many(journal):
    result = journal("rarely-missing-flush", count=100, budget=60)
    assert result.states > 5000
    assert result.failure.output_bytes == 77


def test_a_failure_is_shrunk_and_kept(journal, line_of):
    failure = journal("missing-flush", keep="kept").failure
    [lost] = failure.not_persisted
    assert (lost.size, lost.place.own_frame.line) == (8, line_of("journal", "record"))
    assert failure.persisted[-1].place.own_frame.line == line_of("journal", "commit")
    assert failure.image == Path("kept/000001/pool")
    assert INCOMPLETE in tools.run("sh", "-c", failure.reproduce, status=1).stdout
    assert journal("missing-flush", keep="kept").failure.image == Path("kept/000002/pool")


@pytest.mark.parametrize("seed", range(6))
def test_the_images_of_a_real_run_equal_the_models_states(program, seed):
    text = random_program(seed)
    words = [
        str(word)
        for operation, name, value, _ in parse_program(text)[0]
        for word in (("out", 0, 0) if name == "out" else (operation, offset_of(name or "a"), value))
    ]
    result = bento.crashtest([program("litmus"), "pool", *words], "true {}", keep_all="all")
    found = [as_model_state(each / "pool", each / "output") for each in Path("all").iterdir()]
    assert sorted(found) == sorted(crash_states(text))
    assert (result.exhaustive, result.states, result.tried) == (True, len(found), len(found))


@pytest.mark.parametrize(
    ("mode", "passes", "env"),
    [("run", True, PMEM), ("run", True, {}), ("careless", False, PMEM)],
    ids=["flushes", "msync", "careless"],
)
def test_libpmemobj_transactions(program, mode, passes, env):
    bank = program("bank", "-lpmemobj")
    tools.run(bank, "create", "pool", env=PMEM)
    result = bento.crashtest([bank, mode, "pool"], [bank, "check", "{}"], env=env, budget=150)
    assert result.passed == passes
    assert result.tried == 150 or not passes


def test_the_users_pool_is_left_as_it_was(journal, program):
    assert journal("none").passed
    assert not os.listdir()
    tools.run(program("journal"), "run", "pool", "none")
    before = Path("pool").read_bytes(), Path("pool").stat().st_mtime_ns
    assert not journal("missing-flush").passed
    assert (Path("pool").read_bytes(), Path("pool").stat().st_mtime_ns) == before


def test_a_run_can_start_from_a_kept_image(journal):
    image = journal("swapped-stores").failure.image
    with pytest.raises(bento.BentoError, match=INCOMPLETE):
        journal("none", pm=["pool"], start_from=image)
    with pytest.raises(bento.BentoError, match="needs one --pm"):
        journal("none", start_from=image)
    assert not Path("pool").exists()


def test_the_command_reports_a_pass(command):
    assert command("none", "--budget", "40", status=0).stdout.startswith("passed: tried 40 of ")


def test_the_command_reports_a_failure(command, line_of):
    text = command("missing-fence", status=1).stdout
    assert f"journal.c:{line_of('journal', 'record')}" in text.partition("not persisted:")[2]
    document = json.loads(command("missing-fence", "--json", status=1).stdout)
    assert (document["schema"], document["passed"]) == (1, False)
    assert document["failure"]["not_persisted"][0]["line"] == line_of("journal", "record")
    assert Path(document["failure"]["image"]).is_file()


@pytest.mark.parametrize(
    ("options", "checker", "cause"),
    [
        ([], "false {}", "rejects the clean final image"),
        (["--pm", "other"], None, "mapped no PM file"),
        (["--pm", "all"], None, "needs a pool file"),
        (["--keep", "/dev/null/x"], None, "cannot keep images"),
        (["--timeout", "0"], None, "time-out"),
    ],
)
def test_bad_usage_gets_one_line(command, options, checker, cause):
    [line] = command("none", *options, checker=checker, status=2).stderr.splitlines()
    assert cause in line


def test_a_run_that_fails_or_stores_nothing_is_no_pass(program):
    with pytest.raises(bento.BentoError, match="exited with status 9"):
        bento.crashtest([program("litmus"), "absent/pool"], "true {}")
    with pytest.raises(bento.BentoError, match="changed nothing"):
        bento.crashtest([program("litmus"), "pool"], "true {}")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_found_and_nothing_else(program, tmp_path, number):
    """The checker rejects some images at once, and hangs on one with more output."""
    Path("scratch").mkdir()
    os.mkfifo("started")
    journal = program("journal")
    hangs = "test $BENTO_OUTPUT_BYTES = 2 && { echo $$ > started; exec sleep 600; }"
    checker = shlex.join(["sh", "-c", f'{hangs}; exec {journal} check "$0"', "{}"])
    words = ["crashtest", "--all", "-j1", "--timeout=500", "--junit=r.xml", "--checker", checker]
    with subprocess.Popen(
        [sys.executable, "-m", "bento", *words, "--", journal, "run", "pool", "missing-flush", "3"],
        env={**os.environ, "TMPDIR": str(tmp_path / "scratch")},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        checker_pid = Path("started").read_text().strip()
        process.send_signal(number)
        printed = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number
    assert "before the interruption" in printed and "missing-flush: the store at" in printed
    assert "missing-flush" in Path("r.xml").read_text() and Path("bento-crash/000001").is_dir()
    assert not Path("/proc", checker_pid).exists()
    assert not os.listdir("scratch")


def test_a_time_limit_keeps_what_was_found(journal, monkeypatch):
    timers = []

    class Timer(threading.Timer):
        def start(self):
            timers.append(self)

    monkeypatch.setattr(threading, "Timer", Timer)
    options = {"all": True, "time_limit": 900, "progress": lambda *_: timers[-1].function()}
    failed, passed = (journal(bug, count=30, **options) for bug in ("missing-flush", "none"))
    assert (failed.stopped, failed.failure.cause.kind) == ("time-limit", "missing-flush")
    assert (passed.stopped, passed.passed, passed.exhaustive) == ("time-limit", True, False)
    assert 800 < timers[0].interval < 900
