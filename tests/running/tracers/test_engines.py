"""What both built-in engines must do alike."""

import os
import signal

import pytest

import bento
from bento.running.events import Flag, Kind
from tests.running.tracers.tracing import counts, functions, gaps, play, story
from tests.tools import external

BASIC = {"clflush": 6, "mfence": 4, "sfence": 3}


def agreed(program, scene, folder, *arguments):
    """The probe's trace, which must equal the observer's."""
    observed = story(seen := play(program, scene, folder, *arguments, engine="ptrace"))
    trace = play(program, scene, folder, *arguments, engine="probe")
    assert story(trace) == observed
    assert (trace.outcome.status, gaps(trace), gaps(seen)) == (seen.outcome.status, [], [])
    return trace


def test_events_carry_their_place_callers_and_flags(build, engine, tmp_path):
    trace = play(build(), "basic", tmp_path, engine=engine)
    flushes = [event for event in trace.events() if event.kind == Kind.CLFLUSH]
    places = [trace.mappings[event.mapping] for event in flushes]
    assert [place.path for place in places if not place.pm] == ["[stack]"]
    assert {place.path for place in places if place.pm} == {str(tmp_path / "pool")}
    assert [event.offset for event in flushes[:4]] == [64, 64, 64, 72]
    assert [event.flags for event in flushes[:4]] == [0, 0, 0, Flag.UNCHANGED]
    assert functions(trace, flushes[0])[:4] == ["persist", "update", "basic", "main"]
    fences = [event.flags for event in trace.events() if event.kind == Kind.SFENCE]
    assert fences == [Flag.NON_TEMPORAL, 0, 0]


@pytest.mark.parametrize(
    "linking", ["unoptimised", "static", "static-pie", "lld", "runpath", "rpath", "path"]
)
def test_each_way_of_linking(build, tmp_path, linking):
    trace = agreed(build(linking), "basic", tmp_path)
    assert counts(trace) == BASIC
    assert functions(trace, next(trace.events()))[:3] == ["persist", "update", "basic"]


@pytest.mark.parametrize(
    ("scene", "flushes", "threads"),
    [
        ("forks", 215, 3),
        ("spin", 2, 2),
        ("traps", 6, 1),
        ("stops", 101, 1),
        ("faults", 2, 1),
        ("operands", 4, 1),
        ("clones", 4000, 2),
    ],
)
def test_exact_counts(build, tmp_path, scene, flushes, threads):
    trace = agreed(build(), scene, tmp_path)
    assert (trace.outcome.status, counts(trace)["clflush"]) == (0, flushes)
    assert len(story(trace)) == threads


def test_callers_are_found_while_the_stack_pointer_is_moved(build, engine, tmp_path):
    trace = play(build(), "operands", tmp_path, engine=engine)
    paths = [functions(trace, event)[:2] for event in trace.events()]
    assert paths == [["operands", "main"]] * 5


@pytest.mark.parametrize("linking", ["plain", "static"])
def test_threads_keep_their_own_events(build, tmp_path, linking):
    trace = agreed(build(linking), "threads", tmp_path)
    assert [len(events) for events in story(trace)] == [1000] * 6


def test_signal_handlers_are_counted(build, engine, tmp_path):
    trace = play(build(), "signals", tmp_path, engine=engine)
    executed = int((tmp_path / "output").read_text())
    assert counts(trace) == {"clflush": executed, "mfence": executed}
    assert len(trace.threads) == 1


def test_a_reused_address_is_told_from_the_earlier_pool(build, tmp_path):
    trace = agreed(build(), "remaps", tmp_path, tmp_path / "second")
    flushed = [trace.mappings[event.mapping] for event in trace.events() if event.mapping]
    assert [os.path.basename(mapping.path) for mapping in flushed] == ["pool"] * 2 + ["second"] * 4


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV])
def test_a_trace_survives_the_program(build, tmp_path, number):
    trace = agreed(build(), "dies", tmp_path, int(number))
    assert (trace.outcome.status, counts(trace)["clflush"]) == (-number, 25)


@pytest.mark.parametrize("linking", ["plain", "unoptimised", "static"])
def test_a_patched_file(build, tmp_path, linking):
    bento.patch(build(linking), tmp_path / "patched")
    trace = agreed(tmp_path / "patched", "threads", tmp_path)
    assert (counts(trace)["clwb"], counts(trace)["clflush"]) == (3000, 0)
    workers = {event.thread for event in trace.events() if event.kind == Kind.CLWB}
    for event in {e.site: e for e in trace.events() if e.thread in workers}.values():
        assert functions(trace, event)[1:3] == ["update", "work"]


def test_e9patch_trampolines_are_seen(build, engine, tmp_path):
    external("E9PATCH", "an e9patch executable")
    bento.patch(build(), tmp_path / "patched", backend="e9patch")
    trace = play(tmp_path / "patched", "threads", tmp_path, engine=engine)
    assert (counts(trace)["clwb"], counts(trace)["clflush"], gaps(trace)) == (3000, 0, [])


def test_an_exec_is_followed(build, tmp_path):
    trace = agreed(build(), "execs", tmp_path, build("static"), "basic", tmp_path / "pool")
    assert counts(trace)["clflush"] == 7


def test_a_dlopen_is_followed(build, tmp_path):
    assert counts(agreed(build(), "opens", tmp_path, build("library")))["clflush"] == 1


def test_generated_code_is_traced_or_stated(build, engine, tmp_path):
    trace = play(build(), "generates", tmp_path, engine=engine)
    expected = {"ptrace": (0, ["generated"]), "probe": (1, [])}[engine]
    assert (counts(trace)["clflush"], gaps(trace)) == expected


def test_the_heap_can_be_pm(build, engine, tmp_path):
    trace = play(build(), "heap", tmp_path, engine=engine, pm=["all"])
    places = [trace.mappings[event.mapping] for event in trace.events() if event.mapping]
    assert [(place.path, place.pm) for place in places] == [("[heap]", True)] * 4


@pytest.mark.parametrize(("glob", "is_pm"), [("po*", True), ("./pool", True), ("*.pm", False)])
def test_globs_choose_the_pools(build, tmp_path, glob, is_pm):
    trace = play(build(), "basic", tmp_path, pm=[glob], cwd=tmp_path)
    assert trace.mappings[next(trace.events()).mapping].pm == is_pm
    assert gaps(trace) == ([] if is_pm else ["pm"])


def test_more_events_than_a_ring_holds(build, tmp_path):
    trace = play(build(), "floods", tmp_path, engine="probe")
    assert sum(map(len, trace.batches())) == 400_000
    assert not any(batch.flags.any() for batch in trace.batches())
