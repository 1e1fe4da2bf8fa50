import json
import os
import signal
import subprocess
import sys

import pytest

from bento.running.events import read_trace
from tests.running.tracers.tracing import PROGRAMS, counts, gaps, play
from tests.tools import bento, compile_program, run


def test_the_command_keeps_its_streams_and_its_status_is_reported(engine, tmp_path):
    options = ["--engine", engine, "-o", tmp_path / "t", "--summary", tmp_path / "json"]
    script = 'read line; echo "$0 $line"; echo problem >&2; exit 7'
    done = bento("trace", *options, "--", "sh", "-c", script, input="in\n", status=1)
    assert done.stdout == "sh in\n" and done.stderr.startswith("problem\n")
    assert "exited with status 7" in done.stderr and "no flush was seen" in done.stderr
    summary = json.loads((tmp_path / "json").read_text())
    assert (summary["schema"], summary["status"], summary["engine"]) == (1, 7, engine)


def test_stores_are_counted(build, tmp_path):
    done = bento("trace", "--stores", "-o", tmp_path / "t", build(), "basic", tmp_path / "pool")
    assert "6 flushes, 7 fences, 4 PM stores" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_only_the_trace(build, engine, tmp_path, number):
    (temporary := tmp_path / "tmp").mkdir()
    command = ["trace", "--engine", engine, "-o", "trace", "--", build(), "hangs", "pool"]
    with subprocess.Popen(
        [sys.executable, "-m", "bento", *command],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as tracer:
        processes = tracer.stdout.readline().decode().split()
        (os.killpg if number == signal.SIGINT else os.kill)(tracer.pid, number)
        assert tracer.wait(60) == 128 + number
    assert len(processes) == 2 and not any(os.path.exists(f"/proc/{pid}") for pid in processes)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["pool", "tmp", "trace"]
    trace = read_trace(tmp_path / "trace")
    assert (counts(trace)["clflush"], gaps(trace)) == (5, ["interrupted"])


def test_a_time_out_is_stated(build, engine, tmp_path):
    trace = play(build(), "hangs", tmp_path, engine=engine, timeout=0.3)
    assert (trace.outcome.status, gaps(trace)) == (-signal.SIGTERM, ["timeout"])


def test_a_time_out_is_not_called_a_signal(tmp_path):
    done = bento("trace", "--timeout", "0.3", "-o", tmp_path / "t", "sleep", "100", status=1)
    assert "was stopped at the time-out" in done.stderr and "SIGTERM" not in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["no-such-command"], "command not found"),
        (["./absent"], "no such file"),
        (["."], "command not found"),
        (["./old"], "not an executable file"),
        (["./script"], "interpreter is missing"),
        (["--engine", "ptrace", "./script"], "interpreter is missing"),
        (["--engine", "pin", "--stores", "true"], "records no stores"),
        (["--engine", "pin", "true"], "PIN_ROOT"),
    ],
)
def test_bad_input_leaves_an_earlier_trace_alone(tmp_path, words, cause):
    (tmp_path / "old").write_text("kept")
    (tmp_path / "script").write_text("#!/no/such/shell\n")
    (tmp_path / "script").chmod(0o700)
    done = bento("trace", "-o", "old", *words, cwd=tmp_path, env={"PIN_ROOT": ""}, status=2)
    assert cause in done.stderr and done.stderr.count("\n") == 1
    assert sorted(os.listdir(tmp_path)) == ["old", "script"]
    assert (tmp_path / "old").read_text() == "kept"


def test_the_trace_never_replaces_the_pool(build, tmp_path):
    done = bento("trace", "-o", "pool", build(), "basic", "pool", cwd=tmp_path, status=2)
    assert "would overwrite the command's pool" in done.stderr
    assert (tmp_path / "pool").read_bytes()[64] == 3


def test_where_ptrace_is_forbidden(build, tmp_path):
    confined = compile_program(tmp_path / "confined", PROGRAMS / "without_ptrace.c")
    trace = [confined, sys.executable, "-m", "bento", "trace", "-o", tmp_path / "t"]
    scene = ["--", build(), "basic", tmp_path / "pool"]
    refusal = run(*trace, "--engine", "ptrace", *scene, status=2).stderr
    assert "SYS_PTRACE" in refusal and "ptrace_scope" in refusal
    assert "6 flushes" in run(*trace, *scene).stderr


def test_a_damaged_cache_is_rebuilt(build, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = counts(play(build(), "basic", tmp_path, engine="ptrace"))
    (libc,) = (tmp_path / "bento").glob("*libc*")
    whole = libc.read_bytes()
    libc.write_bytes(whole[:-5000])
    assert counts(play(build(), "basic", tmp_path, engine="ptrace")) == first
    assert libc.read_bytes() == whole
