"""A recorded program behaves as it does alone, or the result names the cause."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys

import pytest

from bento.running.events import Detail, Kind
from tests.running.tracers.tracing import PROGRAMS, gaps, play
from tests.tools import BUILD, bento, compile_program, run

RUNTIMES = PROGRAMS / "runtimes"
CRASHTEST = ["crashtest", "--jobs", "1", "--budget", "3", "--checker", "true {}", "--"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("alone") / "alone", "-O1", PROGRAMS / "alone.c")


def limited(limit, *words, **options):
    """Runs bento after `ulimit LIMIT`."""
    script = f'ulimit {limit} && exec "$@"'
    return run("bash", "-c", script, "bash", sys.executable, "-m", "bento", *words, **options)


@pytest.mark.parametrize(
    ("detail", "loads"), [(Detail.FLUSHES, False), (Detail.ORDER, False), (Detail.STORES, True)]
)
@pytest.mark.parametrize("scene", ["aligns", "ticks_fast", "datagrams", "limits"])
def test_it_prints_what_it_prints_alone(alone, tmp_path, scene, detail, loads):
    (plain := tmp_path / "plain").mkdir()
    trace = play(alone, scene, tmp_path, detail=detail, loads=loads, cwd=tmp_path)
    assert (trace.outcome.status, gaps(trace)) == (0, [])
    assert (tmp_path / "output").read_text() == run(alone, scene, "pool", cwd=plain).stdout != ""


@pytest.mark.parametrize("scene", ["aligns", "ticks_fast", "datagrams", "limits"])
def test_it_can_be_crash_tested(alone, tmp_path, scene):
    script = f'[ "$({alone} {scene} pool)" = "$EXPECTED" ]'
    (plain := tmp_path / "plain").mkdir()
    env = {"EXPECTED": run(alone, scene, "pool", cwd=plain).stdout.strip()}
    bento(*CRASHTEST, "sh", "-c", script, cwd=tmp_path, env=env)


@pytest.mark.parametrize("runtime", ["java", "go", "node", "python3"])
def test_runtimes(alone, tmp_path, runtime):
    if not shutil.which({"java": "javac"}.get(runtime, runtime)):
        pytest.skip(f"{runtime} is not installed")
    if runtime == "java":
        run("javac", "-d", tmp_path, RUNTIMES / "Counter.java")
    if runtime == "go":
        cache = {"GOCACHE": str(BUILD / "go-cache")}
        run("go", "build", "-o", tmp_path / "counter", RUNTIMES / "counter.go", env=cache)
    command = {
        "java": ["java", "-cp", tmp_path, "Counter"],
        "go": [tmp_path / "counter"],
        "node": ["sh", "-c", f"{alone} none pool && node {RUNTIMES}/counter.js"],
        "python3": [sys.executable, "-S", RUNTIMES / "counter.py"],
    }[runtime]
    folders = [tmp_path / name for name in ("plain", "traced", "crashed")]
    for folder in folders:
        folder.mkdir()
    options = ["--stores", "-o", "trace", "--summary", "json", "--"]
    traced = bento("trace", *options, *command, cwd=folders[1])
    assert traced.stdout == run(*command, cwd=folders[0]).stdout != ""
    assert (folders[1] / "pool").read_bytes() == (folders[0] / "pool").read_bytes()
    summary = json.loads((folders[1] / "json").read_text())
    assert summary["pools"] == [str(folders[1] / "pool")]
    assert summary["counts"]["store"] and {gap["kind"] for gap in summary["gaps"]} <= {"async"}
    bento(*CRASHTEST, *command, cwd=folders[2])
    assert not os.listdir(folders[2])


def test_a_program_finds_its_own_file(tmp_path):
    script = "import os, sys; print(os.path.samefile('/proc/self/exe', sys.executable))"
    assert bento("trace", "-o", tmp_path / "t", sys.executable, "-Sc", script).stdout == "True\n"


def test_prefetches_are_no_events(alone, engine, tmp_path):
    trace = play(alone, "prefetches", tmp_path, engine=engine, detail=Detail.STORES)
    assert [e.kind for e in trace.events() if e.kind < Kind.SYSCALL] == [Kind.STORE, Kind.CLFLUSH]


def test_all_descriptors_under_the_soft_limit_are_the_programs(alone, tmp_path):
    words = ["trace", "--stores", "-o", "t", alone, "fills_descriptors", "pool"]
    assert limited("-Sn 1024", *words, cwd=tmp_path).stdout == "1023\n"


@pytest.mark.parametrize("limit", ["-Sn 1024", "-n 1024", "-n 200"])
def test_many_pools(alone, tmp_path, limit):
    words = ["trace", "--stores", "-o", "t", "--summary", "json", alone, "maps_pools", "pool"]
    limited(limit, *words, cwd=tmp_path)
    summary = json.loads((tmp_path / "json").read_text())
    assert (len(summary["pools"]), summary["gaps"]) == (301, [])


def test_many_pools_are_crash_tested(alone, tmp_path):
    limited("-Sn 1024", *CRASHTEST, alone, "maps_pools", "pool", cwd=tmp_path)


def test_a_limit_on_the_address_space(alone, tmp_path):
    words = ["trace", "--stores", "-o", "t", "--", alone, "none", "pool"]
    assert "1 flush" in limited("-v 2000000", *words, cwd=tmp_path).stderr
    # Only root can raise the hard limit, to make room for the probe.
    done = limited("-v 1000000", *words, cwd=tmp_path, status=None)
    assert (done.returncode, "raise ulimit -v" in done.stderr) in [(0, False), (2, True)]


def test_asynchronous_calls_are_withheld_only_with_stores(alone, engine, tmp_path):
    trace = play(alone, "prefers_rings", tmp_path, engine=engine, detail=Detail.STORES)
    assert (tmp_path / "output").read_text() == "1 1\n"
    assert gaps(trace) == ["async"] and "io_setup, io_uring_setup" in trace.gaps[0].message
    assert gaps(play(alone, "prefers_rings", tmp_path, engine=engine)) == []
    assert (tmp_path / "output").read_text() == run(alone, "prefers_rings", tmp_path / "p").stdout


def test_calls_that_the_table_refuses_or_lacks_are_named(alone, engine, tmp_path):
    (gap,) = play(alone, "is_from_the_future", tmp_path, engine=engine, detail=Detail.STORES).gaps
    assert gap.kind == "refused" and "system call 999, uselib" in gap.message


@pytest.mark.parametrize("serving", [[], ["--client", "true"]], ids=["a command", "a server"])
@pytest.mark.parametrize(("scene", "guards"), [("prefers_rings", True), ("needs_aio", False)])
def test_check_drops_its_guard_only_after_a_failure(alone, tmp_path, serving, scene, guards):
    if run(alone, scene, tmp_path / "pool", status=None).returncode:
        pytest.skip("this kernel has no AIO")
    words = ["check", "--baseline", "b.json", "--update", "--json", *serving, "--", alone, scene]
    result = json.loads(bento(*words, "pool", *serving[:1], cwd=tmp_path).stdout.split("1 1\n")[-1])
    (warning,) = (text for text in result["warnings"] if "ENOSYS" in text)
    assert (result["unpersisted_bytes"] is not None) == guards == ("run again" not in warning)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_bento(engine, tmp_path, kill):
    script = "setsid sh -c 'echo $$; exec sleep 100' & wait"
    command = [sys.executable, "-m", "bento", "trace", "--engine", engine, "-o", tmp_path / "t"]
    with subprocess.Popen(
        [*command, "sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True
    ) as tracer:
        daemon = os.pidfd_open(int(tracer.stdout.readline()))
        kill(tracer.pid, signal.SIGKILL)
    assert select.select([daemon], [], [], 30)[0]
    os.close(daemon)


def test_no_command_line_shows_the_environment(engine, tmp_path):
    script = "cat /proc/$PPID/cmdline /proc/$$/cmdline; echo $MARKER"
    words = ["trace", "--engine", engine, "-o", tmp_path / "t", "sh", "-c", script]
    shown = bento(*words, env={"MARKER": "not-for-ps"}).stdout
    assert "/bento-" in shown and shown.count("not-for-ps") == 1


@pytest.mark.parametrize("full", ["TMPDIR", "output"])
def test_a_full_disk_gives_status_2(build, tmp_path, full):
    confined = ["unshare", "--map-root-user", "--mount"]
    if run(*confined, "true", status=None).returncode:
        pytest.skip("a small file system needs a user namespace")
    (small := tmp_path / "small").mkdir()
    script = f'mount -t tmpfs -o size=8k none {small} && exec "$@"'
    output, scene = (tmp_path / "t", "stores") if full == "TMPDIR" else (small / "t", "floods")
    words = ["-m", "bento", "trace", "--stores", "-o", output, build(), scene, tmp_path / "pool"]
    env = {"TMPDIR": str(small)} if full == "TMPDIR" else {}
    done = run(*confined, "sh", "-c", script, "sh", sys.executable, *words, env=env, status=2)
    assert "No space left on device" in done.stderr and str(small) in done.stderr
