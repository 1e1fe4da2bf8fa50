"""Nothing outlives bento, and when bento stops a command it says why."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from threading import Event

import pytest

from bento.running.launch import Launch, Repeater, Server, ServingError, View, run, serving, start
from bento.support.errors import BentoError
from bento.support.files import draft_in
from bento.support.scratch import scratch_folder
from tests import tools

SMALL_DISK = pytest.mark.skipif(
    tools.run("unshare", "-m", "true", status=None).returncode, reason="it takes a mount namespace"
)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def command_lines_with(word):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [line for line in [file.read_bytes()] if word.encode() in line]
    return found


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize("sleeper", ["program", "checker"])
def test_nothing_is_left_after_a_signal(builds, tmp_path, sleeper, number):
    (scratch := tmp_path / "scratch").mkdir()
    (pool := tmp_path / "pool").write_bytes(bytes(1 << 20))
    # Only the child has this number in its command line.
    seconds = f"999.{os.getpid()}{number}"
    script = "setsid sleep $SECONDS_TO_SLEEP & wait"
    command = ["sh", "-c", script] if sleeper == "program" else [builds[0], "plain", pool]
    words = ["crashtest", "--timeout=900", f"--checker=sh -c '{script}' {{}}", "--", *command]
    with subprocess.Popen(
        [sys.executable, "-m", "bento", *words],
        env={**os.environ, "TMPDIR": str(scratch), "SECONDS_TO_SLEEP": seconds},
        preexec_fn=lambda: number == signal.SIGKILL or signal.signal(number, signal.SIG_DFL),
    ) as bento:
        wait_until(lambda: bento.poll() is not None or command_lines_with(f"sleep\0{seconds}"))
        bento.send_signal(number)
    assert bento.returncode == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not command_lines_with(f"sleep\0{seconds}"))
    if number == signal.SIGKILL:
        assert os.listdir(scratch)
        tools.bento("verify", *builds, "--", "plain", pool, env={"TMPDIR": str(scratch)})
    assert os.listdir(scratch) == []


def test_a_later_run_removes_only_what_is_abandoned(tmp_path):
    (tmp_path / "bento-scratch-notes").mkdir()
    later = (
        "import pathlib, sys; from bento.support import files, scratch\n"
        "with scratch.scratch_folder(sys.argv[1]), files.draft_in(pathlib.Path(sys.argv[1])): pass"
    )
    with scratch_folder(tmp_path) as folder, draft_in(tmp_path) as draft:
        (tmp_path / "bento-scratch-0123456789ab/files").mkdir(parents=True)
        (tmp_path / ".bento-0123456789ab.tmp").touch()
        tools.run(sys.executable, "-c", later, tmp_path)
        assert set(os.listdir(tmp_path)) == {folder.name, draft.name, "bento-scratch-notes"}


def test_the_environment_reaches_the_command_and_no_command_line():
    env = {"SECRET": f"hidden-{os.getpid()}", "PATH": os.defpath}
    reader, writer = os.pipe()
    with View() as view, open(reader, "rb") as output:
        script = "echo $SECRET; exec sleep 900"
        process = start(Launch(["sh", "-c", script], env=env, view=view, stdout=writer))
        os.close(writer)
        try:
            assert output.readline().decode().strip() == env["SECRET"]
            assert command_lines_with(env["SECRET"]) == []
        finally:
            process.kill()
            process.wait()


@SMALL_DISK
@pytest.mark.parametrize("case", ["fill", "allocate"])
def test_a_full_disk_is_status_two(calls, tmp_path, case):
    (tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=4m none small && TMPDIR=$PWD/small exec "$@"'
    bento = [sys.executable, "-m", "bento", "crashtest", "--checker=true {}", "--", calls, case]
    done = tools.run("unshare", "-m", "sh", "-c", script, "sh", *bento, cwd=tmp_path, status=2)
    assert "no space is left" in done.stderr
    assert "SIGBUS" not in done.stderr


def test_three_hundred_pools_fit_a_soft_limit_that_the_command_keeps(builds, tmp_path):
    for number in range(300):
        (tmp_path / str(number)).write_bytes(bytes(4096))
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wrapper = ["sh", "-c", 'test $(ulimit -n) = 1024 && exec "$@"', "sh"]
    words = ["--checker=true {}", "--budget=4", "--", *wrapper, builds[0], "files", tmp_path, 300]
    done = tools.bento(
        "crashtest",
        *words,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
    )
    assert "passed" in done.stdout


@pytest.mark.parametrize("kilobytes", [100_000, 400_000])
def test_too_little_address_space_is_named(builds, tmp_path, kilobytes):
    (pool := tmp_path / "pool").write_bytes(bytes(1 << 20))
    bento = [sys.executable, "-m", "bento", "crashtest", "--checker=true {}", "--", builds[0]]
    script = f'ulimit -v {kilobytes}; exec "$@"'
    assert (
        "ulimit -v" in tools.run("sh", "-c", script, "sh", *bento, "plain", pool, status=2).stderr
    )


def test_a_server_may_take_as_long_as_the_time_out_allows(calls, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "_LISTENING_SECONDS", 0.1)
    launch = Launch([calls, "slow_server", "1"], cwd=tmp_path, server=Server("test -S socket"))
    assert run(launch).status == 0
    with pytest.raises(ServingError, match=r"not ready after 0\.5 s: it listens on no socket"):
        run(Launch([calls, "slow_server", "900"], server=Server("true"), timeout=0.5))


def test_a_server_with_no_socket_is_ready_once_it_waits_for_input(tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "_LISTENING_SECONDS", 0.1)
    os.mkfifo(tmp_path / "fifo")
    server = Server("echo text > fifo")
    assert run(Launch(["sh", "-c", "cat fifo; sleep 900"], cwd=tmp_path, server=server)).status == 0


def test_a_command_that_idles_is_stopped_with_the_reason():
    with pytest.raises(BentoError, match=r"did not exit, and did nothing for 0\.3 s"):
        run(Launch(["sleep", "900"], idle_timeout=0.3))
    busy = Launch(["sh", "-c", "while :; do :; done"], idle_timeout=2, timeout=2.5)
    assert run(busy).timed_out


def test_each_repeated_run_is_like_the_first(tmp_path):
    (tmp_path / "d").mkdir()
    script = "cd d; mv ../d ../e; echo $WORD >> new; cat new; sleep 900 & eval $WORD"
    with View() as view, tempfile.TemporaryFile("a+") as output:
        repeater = Repeater(Launch(["sh", "-c", script], cwd=tmp_path, view=view, stdout=output))
        statuses = []
        for word in ("true", "exit 3", "kill 0"):
            view.clear()
            statuses.append(repeater.run({"WORD": word}).status)
        (cancel := Event()).set()
        with pytest.raises(CancelledError):
            repeater.run({"WORD": "wait"}, cancel)
        output.seek(0)
        assert output.read().startswith("true\nexit 3\nkill 0\n")
    assert statuses == [0, 3, -signal.SIGTERM]


def test_a_repeated_run_can_time_out():
    repeater = Repeater(Launch(["sleep", "900"], timeout=0.1))
    assert [repeater.run().timed_out for _ in range(2)] == [True, True]
