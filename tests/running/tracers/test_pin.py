import pytest

from bento.running.events import Flag, Kind, TraceWriter, read_trace
from bento.running.tracers import Run
from bento.running.tracers.pin import PinSession, build_tool
from tests.running.tracers.tracing import play, story
from tests.tools import external, run


@pytest.fixture
def kit():
    return external("PIN_ROOT", "an Intel Pin kit")


def test_the_tool_compiles_against_the_kit(kit, tmp_path):
    assert "PIN_Backtrace" in run("nm", "-C", build_tool(tmp_path, "bento_pin.o")).stdout


def test_the_tools_log_becomes_a_trace(tmp_path):
    """Written by the test, since Pin itself may be absent."""
    (log := tmp_path / "log.7").write_text(
        "maps\nmap 10000-12000 rw-s 00001000 08:01 99 /mnt/pool\n"
        "event 7 0 0 10040 aa 500\nevent 7 2 0 10048 aa 500\nevent 8 3 2 0 0 508\nevent 7 0 0 1"
    )
    with TraceWriter(tmp_path / "trace") as writer:
        PinSession(Run(["true"]), writer).read_log(log)
    trace = read_trace(tmp_path / "trace")
    assert [(e.kind, e.thread, e.offset, e.flags) for e in trace.events()] == [
        (Kind.CLFLUSH, 0, 0x1040, Flag.NONE),
        (Kind.CLWB, 0, 0x1048, Flag.UNCHANGED),
        (Kind.SFENCE, 1, 0, Flag.NON_TEMPORAL),
    ]
    assert trace.mappings[1].path == "/mnt/pool"


def test_pin_is_told_to_follow_wrapper_scripts(tmp_path, monkeypatch):
    """With a stand-in for the kit, which prints the arguments that Pin would get."""
    (config := tmp_path / "source/tools/Config").mkdir(parents=True)
    (config / "makefile.config").touch()
    (tmp_path / "pin").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "pin").chmod(0o700)
    monkeypatch.setenv("PIN_ROOT", str(tmp_path))
    monkeypatch.setattr("bento.running.tracers.pin.build_tool", lambda folder: folder / "tool.so")
    play("true", "basic", tmp_path, engine="pin")
    assert (tmp_path / "output").read_text().startswith("-follow_execv -t ")


@pytest.mark.parametrize("scene", ["basic", "threads", "forks"])
def test_pin_agrees_with_ptrace(kit, build, tmp_path, scene):
    if not (kit / "intel64/bin/pinbin").exists():
        pytest.skip("the kit in PIN_ROOT has Pin's headers, but not Pin itself")
    observed = story(play(build(), scene, tmp_path, engine="ptrace"))
    assert story(play(build(), scene, tmp_path, engine="pin")) == observed
