"""A pass means what it says, a failure is real, and each bug gets one report."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import bento
from bento.judging.crash.diagnosis.known_bugs import which_are_known
from bento.judging.crash.recording import capture, file_tree, splitting
from bento.running.launch import Server
from tests import tools

PMEM = {"PMEM_IS_PMEM_FORCE": "1"}


def script_of(*lines):
    Path("script").write_text("".join(f"{line}\n" for line in lines))
    return "script"


def found(result):
    return [(each.cause.kind, each.cause.place.own_frame.line) for each in result.failures]


def test_a_clients_first_line_is_tested(program):
    path = program("client_first_line")
    for lines in (["bug", "add", "get"], ["bug", "get"]):
        result = bento.crashtest(
            [path, "serve", "pool"], script=script_of(*lines), server=Server(f"{path} ask")
        )
        assert result.failure.cause.operation == {"line": 1, "text": "bug"}


def test_minimize_keeps_what_a_clients_first_line_needs(program):
    path = program("client_first_line", "-DCORRECT")
    options = {"server": Server(f"{path} ask"), "budget": 40}
    script = script_of("bug", "add", "get")
    assert bento.minimize(path, "out", None, [["serve", "pool"]], script=script, **options).passed
    script = script_of("get", "bug", "add", "get")
    assert bento.crashtest(["./out", "serve", "pool"], script=script, **options).passed


def test_an_operation_may_take_two_round_trips(program):
    path = program("two_round_trips")
    result = bento.crashtest(
        [path, "server"], script=script_of("add", "add", "get"), server=Server(f"{path} client 2")
    )
    assert result.passed and result.exhaustive


@pytest.mark.parametrize(
    ("server", "client", "passes"),
    [
        ("replies-first", "reads", False),
        ("replies-first", "waits-for-close", True),
        ("slow", "polls", True),
        ("slow", "reads", True),
    ],
)
def test_an_operation_ends_when_its_client_can_ask_for_the_next(program, server, client, passes):
    path = program("counter")
    result = bento.crashtest(
        [path, "serve", server],
        script=script_of("add", "get"),
        server=Server(f"{path} ask {client}"),
    )
    assert result.passed == passes


def test_a_half_made_store_that_never_opens_is_a_bug(program, line_of):
    command, script = [program("creation"), "stores", "pool"], script_of("add", "add", "get")
    done = tools.bento("crashtest", "--all", "--script", script, "--", *command, status=1)
    assert "a crash during start-up" in done.stdout and "create it before the run" in done.stdout
    assert f"creation.c:{line_of('creation', 'magic')}" in done.stdout.splitlines()[1]
    tools.run(*command, input="")
    result = bento.crashtest(command, script=script)
    assert result.passed and "creation was not tested" in result.notes[0]


@pytest.mark.parametrize(("way", "passes"), [("rename", True), ("link", True), ("direct", False)])
def test_a_pool_has_its_name_only_once_it_is_given_it(program, way, passes):
    result = bento.crashtest([program("maker"), way], script=script_of("add", "get"), all=True)
    assert result.passed == passes and result.exhaustive
    assert [each.cause.kind for each in result.failures] == ["not-atomic"] * (not passes)


def test_a_file_that_start_up_leaves_half_made_is_blamed(program, line_of):
    result = bento.crashtest([program("maker"), "manifest"], script=script_of("add"), all=True)
    assert found(result) == [("not-atomic", line_of("maker", "manifest"))]
    assert "the openat that creates manifest" in result.failure.cause.summary


def test_a_servers_replies_stay_out_of_its_files(program):
    path = program("reply_bytes_in_file")
    server = Server(f"{path} client")
    assert bento.crashtest([path, "server"], script=script_of(*"abc"), server=server).passed


def test_a_replay_that_differs_is_not_blamed_on_the_program(program, monkeypatch):
    command, script = [program("maker"), "manifest"], script_of("add")
    with monkeypatch.context() as broken:
        broken.setattr(file_tree.Pages, "_apply", lambda *_: None)
        with pytest.raises(bento.BentoError, match=r"manifest differs.*no bug of the program"):
            bento.crashtest(command, script=script)
    monkeypatch.setattr(splitting, "_LOW_BYTES", splitting._LOW_BYTES << 1)
    with pytest.raises(bento.BentoError, match=r"pool differs.*no bug of the program"):
        bento.crashtest(command, script=script)


def test_what_recovery_prints_is_no_answer(program):
    result = bento.crashtest(
        [program("recovery_message"), "pool"], script=script_of("put 1", "put 2", "get"), all=True
    )
    assert result.passed and result.exhaustive


@pytest.mark.parametrize("habit", ["unfinished-line", "counts-in-banner", "silent", "late-note"])
def test_only_answers_are_compared(program, habit):
    lines = ["add", "add", "get"]
    result = bento.crashtest([program("talker"), habit], script=script_of(*lines), all=True)
    assert result.passed == (habit != "late-note")
    if result.failure:
        assert result.failure.ignore_lines == (r"^mended -?\w+ \(slots\)$",)
        again = bento.crashtest(
            [program("talker"), habit], script="script", ignore_lines=result.failure.ignore_lines
        )
        assert again.passed


@pytest.mark.parametrize("habit", ["unfinished-line", "counts-in-banner", "silent"])
def test_start_up_text_hides_no_wrong_answer(program, habit):
    command = [program("talker"), habit, "unflushed"]
    failure = bento.crashtest(command, script=script_of("add", "add", "get")).failure
    assert (failure.cause.kind, failure.ignore_lines) == ("missing-flush", ())


def test_a_reader_that_takes_all_there_is_gets_one_line_at_a_time(program):
    command = [program("talker"), "greedy", "unflushed"]
    failure = bento.crashtest(command, script=script_of("add", "get")).failure
    assert failure.cause.operation == {"line": 1, "text": "add"}


def test_a_failure_that_does_not_come_again_is_no_bug(program):
    os.mkfifo("once")
    with open("once", "r+b", buffering=0) as fifo:
        fifo.write(b".")
        result = bento.crashtest([program("talker"), "flaky"], script=script_of("add", "get"))
    assert result.passed and "1 image failed once" in result.warnings[0]


def test_a_failure_that_the_reference_shares_is_no_bug(program):
    command = [program("reference_also_crashes"), "pool"]
    result = bento.crashtest(command, script=script_of("put 7", "pop"), all=True)
    assert result.passed and "SIGSEGV, also with no crash" in result.notes[0]


def test_sqlite_may_create_its_table_on_the_first_line():
    sqlite = shutil.which("sqlite3") or pytest.skip("sqlite3 is not installed")
    script = script_of(
        "CREATE TABLE t(x);",
        "INSERT INTO t VALUES(1);",
        "INSERT INTO t VALUES(2);",
        "SELECT * FROM t;",
    )
    command = [sqlite, "-cmd", "PRAGMA journal_mode=WAL", "db"]
    assert bento.crashtest(command, script=script, budget=60, all=True).passed


@pytest.mark.parametrize("wait", ["exec sleep 600", "while :; do :; done"])
def test_a_program_that_outlives_its_script_is_stopped(monkeypatch, wait):
    monkeypatch.setattr(capture, "_LEAST_PATIENCE", 0)
    with pytest.raises(bento.BentoError, match="so bento stopped it"):
        bento.crashtest(["sh", "-c", f"read line; {wait}"], script=script_of("a"), timeout=0.3)


def test_a_run_past_the_limit_is_refused(program, monkeypatch):
    monkeypatch.setattr(capture, "MAX_WRITES", 100)
    with pytest.raises(bento.BentoError, match="more than 100 words"):
        bento.crashtest([program("hang_window"), "pool"], script=script_of("put 1"))


def test_a_slow_recovery_is_no_hang(program):
    path = program("slow_server")
    result = bento.crashtest(
        [path, "serve", "pool"],
        script=script_of("add", "get"),
        server=Server(f"{path} ask"),
        timeout=60,
        budget=2,
    )
    assert result.passed


@pytest.mark.parametrize("size", ["100k", "400k", "2m"])
def test_a_full_disk_is_no_bug(program, size):
    Path("small").mkdir()
    mounted = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size={size} none small && "$@"',
        "-",
    ]
    if tools.run(*mounted, "true", status=None).returncode:
        pytest.skip("no file system can be mounted here")
    words = ["crashtest", "--script", script_of("add", "get"), program("recovery_file"), "pool"]
    small = {"TMPDIR": str(Path("small").absolute())}
    done = tools.run(*mounted, sys.executable, "-m", "bento", *words, env=small, status=2)
    assert "space" in done.stderr and "small" in done.stderr


def test_recovery_may_write_a_file_where_there_is_room(program):
    command = [program("recovery_file"), "pool"]
    assert bento.crashtest(command, script=script_of("add", "get")).passed


@pytest.mark.parametrize("env", [PMEM, {}], ids=["flushes", "msync"])
def test_a_store_that_is_not_logged_is_one_bug(program, line_of, env):
    command = [program("missing_tx_add", "-lpmemobj"), "pool"]
    script = script_of("put 1", "put 2", "get")
    result = bento.crashtest(command, script=script, all=True, budget=80, env=env)
    assert found(result) == [("missing-log", line_of("missing_tx_add", "bug"))]
    assert not result.failure.cause.mendable
    older = {"kind": "not-atomic", "function": "main", "line": 3}
    assert which_are_known(result.failures, [older]) == [True]
    assert which_are_known(result.failures, [older | {"caller": None}]) == [False]
    assert sum("pmemobj_create" in note for note in result.notes) == 1


def test_repair_does_not_call_a_missing_log_mended(program):
    path, script = program("missing_tx_add", "-lpmemobj"), script_of("put 1", "put 2", "get")
    result = bento.repair(path, "out", ["pool"], script=script, budget=80, env=PMEM)
    assert (result.mended, [failure.cause.kind for failure, _ in result.unmended]) == (
        [],
        ["missing-log"],
    )


def test_a_long_window_of_hangs_is_one_bug(program, line_of):
    command, script = [program("hang_window"), "pool"], script_of("put 1", "put 2", "put 3", "get")
    result = bento.crashtest(command, script=script, all=True, timeout=0.5, budget=30)
    assert found(result) == [("not-atomic", line_of("hang_window", "bug"))]
    assert result.failure.reason == "did not end within 0.5 s"


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_two_callers_of_one_setter_are_two_bugs(program, level):
    command = [program("shared_setter", level), "pool"]
    script = script_of("a 1", "get", "b 2", "get", "a 3", "b 4", "get")
    result = bento.crashtest(command, script=script, baseline="known", update=True)
    causes = [failure["cause"] for failure in result.to_json()["failures"]]
    assert sorted((c["kind"], c["function"], c["caller"]["function"]) for c in causes) == [
        ("missing-flush", "set", "put_a"),
        ("missing-flush", "set", "put_b"),
    ]
    baseline = json.loads(Path("known").read_text())
    del baseline["bugs"][1]
    Path("known").write_text(json.dumps(baseline))
    result = bento.crashtest(command, script=script, baseline="known")
    assert {f.cause.callers[0].owner: f.known for f in result.failures} == {
        "put_a": True,
        "put_b": False,
    }
    del baseline["bugs"][0]["caller"]
    Path("known").write_text(json.dumps(baseline | {"schema": 1}))
    assert bento.crashtest(command, script=script, baseline="known").passed


def test_the_program_gets_the_scripts_own_bytes(program):
    Path("script").write_bytes(b"\xef\xbb\xbfcaf\xe9 a\xc2\xa0b\r\nx\ry\x1a\nadd")
    Path("wanted").write_bytes(b"caf\xe9 a\xc2\xa0b\nx\ry\x1a\nadd\n")
    only_its_lines = 'LC_ALL=C grep -avxFf wanted "$BENTO_OUTPUT"; test $? = 1'
    checker = ["sh", "-c", only_its_lines, "{}"]
    result = bento.crashtest(
        [program("talker"), "echoes"], checker, script="script", keep_all="all"
    )
    assert result.passed
    assert (
        max(each.read_bytes() for each in Path("all").glob("*/output"))
        == Path("wanted").read_bytes()
    )


@pytest.mark.parametrize("flags", [("-O0",), ("-O2",), ("-O2", "-DWITH_LIBPMEM", "-lpmem")])
def test_the_result_names_what_the_run_never_reached(program, line_of, flags):
    def lines(*faults):
        command = [program("shelf", *flags), "pool", *faults]
        result = bento.crashtest(command, script=script_of("put 1 2", "move 1", "get 1"), budget=1)
        return {(site["function"], site["line"]) for site in result.to_json()["unreached"]}

    needless = ("put", line_of("shelf", "needless persist"))
    assert needless in lines() and {function for function, _ in lines()} == {"put", "move"}
    assert ("put", line_of("shelf", "length persist")) not in lines()
    assert needless not in lines("wasteful")
