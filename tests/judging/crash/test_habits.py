"""Verdicts on programs whose habits could pass for a bug, or hide one."""

import os
import signal
import sys
from pathlib import Path

import pytest

import bento
from bento.judging.crash.growing import series
from bento.judging.crash.judges.references import UnfitScriptError
from tests import tools
from tests.judging.crash.test_verdicts import found, script_of

ADDS = "add 1", "add 2", "add 3", "add 4"


@pytest.mark.parametrize("ending", [("get",), ("get", "clear", "add 5", "get")])
def test_an_image_has_the_length_that_its_pool_had_then(program, ending):
    result = bento.crashtest([program("appender"), "resizes"], script=script_of(*ADDS, *ending))
    assert result.passed and result.exhaustive


def test_a_pool_that_shrinks_too_soon_is_a_bug(program):
    command = [program("appender"), "resizes", "unflushed"]
    result = bento.crashtest(command, script=script_of("add 0", "clear", "get"), all=True)
    (failure,) = result.failures
    assert "ftruncate of pool" in failure.cause.summary and "SIGBUS" in failure.reason


@pytest.mark.parametrize(("habit", "ending"), [("dumps", ()), ("forks", ("get",))])
def test_a_lost_entry_shows(program, line_of, habit, ending):
    command, script = [program("appender"), habit], script_of(*ADDS[:2], *ending)
    result = bento.crashtest(command, script=script)
    assert result.passed and not result.notes
    result = bento.crashtest([*command, "unflushed"], script=script, all=True)
    assert found(result) == [("missing-flush", line_of("appender", "entry"))]


def test_a_pass_says_so_if_no_answer_could_have_shown_a_loss(program):
    command = [program("appender"), "mutters", "unflushed"]
    result = bento.crashtest(command, script=script_of("add 1", "get"))
    assert result.passed and "no answer on standard output depends" in result.notes[0]


def test_a_report_says_if_only_the_order_differs(program):
    result = bento.crashtest([program("appender"), "turns"], script=script_of("add 1"))
    assert "only the order of the words differs" in result.failure.message


def test_a_function_with_a_helpers_name_is_blamed_for_its_own_stores(program, line_of):
    result = bento.crashtest([program("draining")], script=script_of("add", "get"), all=True)
    assert found(result) == [("missing-flush", line_of("draining", "unflushed"))]


def test_a_recorded_run_that_is_unlike_the_clean_ones_is_no_bug(program):
    os.mkfifo("once")
    with open("once", "r+b", buffering=0) as fifo:
        fifo.write(b".")
        with pytest.raises(bento.BentoError, match="two clean runs of the script differ"):
            bento.crashtest([program("appender"), "seeded"], script=script_of("add 1", "get"))


@pytest.fixture
def second_script_meets(program, monkeypatch):
    """Tests a buggy program with two scripts, and calls `trouble` as the second is recorded."""

    def run(trouble, **options):
        recorded, turns = series.recorded, iter([lambda: None, trouble])

        def grow(workload, *_):
            return series.Growth([series.Grown(workload, 1)] * 2, runs=1)

        monkeypatch.setattr(series, "recorded", lambda *given: next(turns)() or recorded(*given))
        monkeypatch.setattr(sys.modules[bento.crashtest.__module__], "grow", grow)
        command, script = [program("appender"), "plain", "unflushed"], script_of("add 1", "get")
        return bento.crashtest(command, script=script, explore=True, all=True, **options)

    return run


def test_ctrl_c_between_two_scripts_keeps_what_was_found(second_script_meets, request):
    results = []
    # A shell's background job starts with the signal ignored.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    with pytest.raises(KeyboardInterrupt):
        second_script_meets(lambda: signal.raise_signal(signal.SIGINT), on_interrupt=results.append)
    assert [(len(each.failures), each.stopped) for each in results] == [(1, "interrupted")]


def test_a_grown_script_that_cannot_be_judged_loses_no_bug(second_script_meets):
    def refuse():
        raise UnfitScriptError("two clean runs differ")

    result = second_script_meets(refuse)
    assert len(result.failures) == 1 and "two clean runs differ" in result.notes[-1]


def test_a_bug_that_two_scripts_show_is_worked_out_once(second_script_meets):
    result = second_script_meets(lambda: None, keep="kept")
    assert len(result.failures) == 1 and len(result.explored["scripts"]) == 2
    assert len(list(Path("kept").iterdir())) == 1


@pytest.mark.parametrize("habit", ["replaces", "journals", "plain", "backs-up", "links"])
@pytest.mark.parametrize("exists", [False, True])
def test_pools_may_be_removed_and_replaced(program, line_of, habit, exists):
    command, script = [program("replacer"), habit], script_of("add", "add", "get", "clear", "get")
    if exists:
        tools.run(*command, input="add\n")
    result = bento.crashtest(command, script=script)
    assert result.passed and result.exhaustive
    if not exists:
        result = bento.crashtest([*command, "unflushed"], script=script, all=True)
        assert found(result) == [("missing-flush", line_of("replacer", "total"))]


@pytest.mark.parametrize("habit", ["replaces", "backs-up", "links"])
def test_a_checker_gets_the_pool_that_has_the_name(program, line_of, habit):
    path, script = program("replacer"), script_of("add", "add", "add")
    assert bento.crashtest([path, habit], [path, "check", "{}"], script=script).passed
    result = bento.crashtest([path, habit, "unflushed"], [path, "check", "{}"], script=script)
    assert found(result) == [("missing-flush", line_of("replacer", "total"))]
