"""The user's files are never written, and a recorded program behaves as it does alone."""

import fcntl
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import bento
from bento.running.launch import Launch, View, run
from tests import tools

ROOT_ONLY = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("pool", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 1 << 20)
    return tmp_path / "pool"


def state_of(folder):
    return {
        path: (
            path.is_file() and path.read_bytes(),
            status.st_ino,
            status.st_mode,
            status.st_blocks,
            status.st_mtime_ns,
        )
        for path in folder.rglob("*")
        for status in [path.lstat()]
    }


@pytest.mark.parametrize(
    "script",
    [
        "echo more >> a; cat a",
        ": > a; wc -c a; truncate -s 2 d/b; cat d/b",
        "rm a; ls; mv d/b a; ls d; cat a",
        "mv d e; ls . e; mkdir -p d/f; echo new > d/f/c; cat d/f/c e/b; rm -r e; ls",
        "ln a h; ln -s d/b s; echo 1 >> h; echo 2 >> s; cat a d/b; chmod 600 a; stat -c %a a",
        "cd d; echo x > ../a; mkdir n; cd n; echo y > y; pwd; cat y ../../a; ls ..",
        "exec 3>> a; echo fd >&3; echo proc >> /proc/self/fd/3; cat a; sed -i s/one/two/ a; cat a",
    ],
)
def test_a_view_shows_the_commands_own_changes_and_nobody_elses(tmp_path, script):
    Path("w/d").mkdir(parents=True)
    Path("w/a").write_text("one\n")
    Path("w/d/b").write_text("bee\n")
    before = state_of(tmp_path / "w")
    with View() as view, open("seen", "wb") as seen:
        assert run(Launch(["sh", "-ec", script], cwd="w", view=view, stdout=seen)).status == 0
    assert state_of(tmp_path / "w") == before
    assert Path("seen").read_text() == tools.run("sh", "-ec", script, cwd="w").stdout


def test_no_command_touches_the_pool(builds, tmp_path):
    before = state_of(tmp_path)
    assert bento.verify(*builds, ["plain", "pool"]).passed
    assert bento.crashtest([builds[0], "plain", "pool"], "true {}").passed
    assert state_of(tmp_path) == before


def test_a_second_writer_and_sigkill_lose_nothing(builds, pool, tmp_path):
    Path("scratch").mkdir()
    words = [sys.executable, "-m", "bento", "verify", *builds, "--", "waiting", "pool"]
    with subprocess.Popen(
        words, env={**os.environ, "TMPDIR": "scratch"}, stdin=subprocess.DEVNULL
    ) as verifier:
        while not list(Path("scratch").rglob("up")):
            assert verifier.poll() is None
            time.sleep(0.01)
        tools.run(builds[0], "plain", "pool", 100)
        verifier.kill()
    assert pool.read_bytes()[0] == 100
    assert sorted(os.listdir()) == ["pool", "scratch"]


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_a_pool_that_another_process_has_locked_is_refused(builds, pool, lock):
    with pool.open("r+b") as held:
        lock(held, fcntl.LOCK_EX)
        assert "lock" in tools.bento("verify", *builds, "--", "locking", "pool", status=2).stderr


def test_a_write_that_cannot_be_kept_private_is_never_made(builds, pool):
    if tools.run(builds[0], "ring", "pool", status=None).returncode:
        pytest.skip("this kernel has no io_uring")
    with View() as view:
        assert run(Launch([builds[0], "ring", "pool"], view=view)).status == 5
        assert view.withheld() == ["io_uring_setup"]
    assert pool.read_bytes()[0] == 1


def test_a_ring_that_is_only_mapped_can_be_traced(builds, pool):
    if tools.run(builds[0], "ring", "pool", status=None).returncode:
        pytest.skip("this kernel has no io_uring")
    words = ["trace", "-o", "trace", "--", builds[0], "ring", "pool"]
    assert "1 flush" in tools.bento(*words, timeout=60).stderr


def test_clearing_a_view_follows_no_link(tmp_path):
    (tmp_path / "archive").mkdir()
    (tmp_path / "archive/precious").touch()
    with View() as view:
        view.private_path(tmp_path / "app").symlink_to(tmp_path / "archive")
        view.clear(frozenset([str(tmp_path / "app/pool")]))
        assert view.written() == {}
    assert (tmp_path / "archive/precious").exists()


def test_map_sync_answers_as_on_the_real_file(builds):
    with View() as view, open("seen", "wb") as seen:
        run(Launch([builds[0], "sync", "pool"], view=view, stdout=seen))
    assert Path("seen").read_text() == tools.run(builds[0], "sync", "pool").stdout


@ROOT_ONLY
def test_a_program_may_give_up_root(builds, pool, tmp_path):
    os.chown(pool, 65534, 65534)
    tmp_path.chmod(0o555)
    assert bento.verify(*builds, ["nobody", "pool"]).passed
    assert bento.check([builds[0], "nobody", "pool"], "pm.json", update=True).totals["clflush"] == 1


def test_randomness_time_and_process_ids_are_pinned(builds):
    result = bento.verify(*builds, ["noisy", "pool"])
    assert (result.verdict, result.masked["pm_bytes"]) == ("verified", 0)
    assert result.pinned == ["random", "time", "pid"]


@pytest.mark.parametrize("way", ["dgram", "readv", "recvmsg", "robust", "inheriting", "undumpable"])
def test_the_kernel_may_write_to_a_recorded_pool(builds, way):
    alone = tools.run(builds[0], way, "pool").stdout
    done = tools.bento("trace", "--stores", "-o", "trace", "--", builds[0], way, "pool")
    assert done.stdout == alone
    assert "warning" not in done.stderr
    assert bento.report("trace").totals["clflush"] == 1


def test_more_pools_than_descriptors(builds):
    Path("d").mkdir()
    for number in range(300):
        Path("d", str(number)).write_bytes(bytes(4096))

    def limit():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )

    assert (
        "verified"
        in tools.bento("verify", *builds, "--", "files", "d", 300, preexec_fn=limit).stdout
    )


def test_a_wrapper_script_is_followed(builds):
    Path("wrapper").write_text(
        f"#!/bin/sh\n{builds[0]} plain pool\nexec {builds[0]} plain pool 2\n"
    )
    Path("wrapper").chmod(0o755)
    assert bento.trace(["./wrapper"], "trace").flushes == 3


def test_a_time_out_sends_sigterm_first(capfd):
    bento.trace(
        ["sh", "-c", "trap 'echo clean; exit' TERM; while :; do sleep .02; done"], "t", timeout=1.5
    )
    assert capfd.readouterr().out == "clean\n"


def test_a_running_jvms_counters_are_locked_and_not_refused():
    with tempfile.TemporaryDirectory(prefix="hsperfdata_", dir="/tmp") as folder, View() as view:
        with open(f"{folder}/123", "wb") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            assert run(Launch(["flock", "-n", "-E", "7", held.name, "true"], view=view)).status == 7
        assert not view.written()
