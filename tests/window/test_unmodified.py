"""`bento window`. After a notice, only bytes that programs/synced.c saw synced are kept."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import bento
from bench.redis_client import RedisClient
from tests import tools

PROGRAMS = Path(__file__).parent / "programs"
RECORD = 1000
REDIS = [
    "redis-server",
    "--port",
    "0",
    "--unixsocket",
    "socket",
    "--appendonly",
    "yes",
    "--save",
    "",
]


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unmodified")
    disk = tools.compile_program(folder / "synced.so", "-shared", "-fPIC", PROGRAMS / "synced.c")
    return disk, tools.compile_program(folder / "main", PROGRAMS / "unmodified.c", "-lpmemobj")


@pytest.fixture
def windowed(built, tmp_path, monkeypatch):
    for name in ("work", "synced"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    disk = {"LD_PRELOAD": str(built[0]), "SYNCED": str(tmp_path / "synced"), "SYNCED_POOL": "pool"}

    @contextmanager
    def start(files, *command, size="64K", **variables):
        words = [
            sys.executable,
            "-m",
            "bento",
            "window",
            "--size",
            size,
            "--files",
            files,
            "--",
            *command,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(words, env={**os.environ, **disk, **variables}, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def lose_the_page_cache():
    for path in [path for path in Path().rglob("*") if path.is_file()]:
        kept = Path("../synced", str(path.stat().st_ino))
        path.write_bytes(kept.read_bytes() if kept.exists() else b"")


def records_after(process, notice=None):
    output = process.stdout.read(random.randrange(100, 400)) if notice else b""
    if notice:
        process.send_signal(notice)
    output += process.stdout.read()
    process.wait()
    lose_the_page_cache()
    return output.count(b"."), Path("log").stat().st_size // RECORD


def test_a_notice_saves_every_acknowledged_record(built, windowed):
    with windowed("log", built[1], "log", "-1") as process:
        acknowledged, kept = records_after(process, signal.SIGPWR)
        assert process.stderr.read().count(b"no notice loses") == 1
    assert acknowledged <= kept <= acknowledged + 1


def test_a_cut_with_no_notice_loses_at_most_the_window(built, windowed):
    with windowed("log", built[1], "log", "300") as process:
        acknowledged, kept = records_after(process)
    assert 0 <= acknowledged - kept <= (64 << 10) // RECORD


def test_syncs_are_really_deferred(built, windowed):
    def lost():
        with windowed("log", built[1], "log", "20", size="1M") as process:
            acknowledged, kept = records_after(process)
        os.unlink("log")
        return acknowledged - kept

    # The saver may get there first on a busy machine.
    assert any(lost() == 19 for _ in range(5))


@pytest.mark.parametrize("then", ["rename", "other", "exec", "exit", "dup", "stdio", "term"])
def test_deferred_syncs_complete_before(built, windowed, then):
    with windowed("log", built[1], "log", "20", then, size="1M") as process:
        acknowledged, kept = records_after(process)
    assert acknowledged == kept >= 20


def test_a_counted_write_does_not_hide_those_through_stdio(built, windowed):
    if tools.run("stat", "-fc", "%T", ".").stdout.strip() == "tmpfs":
        pytest.skip("the kernel counts no dirty pages on tmpfs")
    with windowed("log", built[1], "log", "300", "overwrite") as process:
        assert records_after(process) == (301, 301)
        assert b"cannot count" in process.stderr.read()


def test_an_uncounted_write_that_keeps_the_size_gets_a_real_sync(built, windowed):
    with windowed("log", built[1], "log", "20", "rewrite", size="1M") as process:
        assert records_after(process) == (20, 20)
    assert Path("log").read_bytes().startswith(b"x")


def test_a_child_saves_its_own_writes(built, windowed):
    with windowed("log", built[1], "log", "20", "fork", size="1M") as process:
        assert records_after(process) == (25, 25)


def test_a_full_disk_reaches_the_program(built, windowed):
    with windowed("log", built[1], "log", "-1") as process:
        process.stdout.read(50)
        Path("../synced/full").touch()
        process.stdout.read()
        assert process.wait() == 28


def test_a_mapping_stays_the_files_and_can_be_read_into(built, windowed):
    with windowed("log", built[1], "log", "2", "read") as process:
        assert process.wait() == -signal.SIGKILL
    assert Path("log").read_bytes()[:4] == b"\x7fELF"


@pytest.mark.parametrize("flushes", [False, True], ids=["msync", "patched"])
def test_libpmemobj_loses_no_transaction(built, windowed, tmp_path, flushes):
    tools.run("pmempool", "create", "obj", "pool")
    variables = {"PMEMOBJ_CONF": "sds.at_create=0"}
    program = built[1]
    if flushes:
        bento.patch(program, tmp_path / "fast", assume=["persistent-caches"], with_libraries=True)
        program, variables = tmp_path / "fast/main", {"PMEM_IS_PMEM_FORCE": "1"}
    with windowed("pool", program, "pool", "-1", size="128K", **variables) as process:
        output = process.stdout.read(random.randrange(100, 400))
        process.send_signal(signal.SIGPWR)
        output += process.stdout.read()
    lose_the_page_cache()
    assert int(tools.run(built[1], "pool", "0").stdout) - len(output) in (0, 1)


@pytest.mark.parametrize("rewrites", [False, True])
def test_redis_loses_no_acknowledged_write(windowed, rewrites):
    acknowledged = 0
    with windowed("*.aof", *REDIS, "--appendfsync", "always", size="256K") as server:
        client, notice_at = RedisClient.once_ready("socket"), random.randrange(500, 1500)
        with pytest.raises(OSError):
            while client.call("SET", acknowledged, "x" * 200) == b"OK":
                acknowledged += 1
                if rewrites and acknowledged in (100, notice_at - 5):
                    client.call("BGREWRITEAOF")
                if acknowledged == notice_at:
                    server.send_signal(signal.SIGPWR)
        server.wait()
    time.sleep(0.2)  # for the child that rewrites
    lose_the_page_cache()
    with subprocess.Popen(REDIS, stdout=subprocess.DEVNULL) as again:
        try:
            assert RedisClient.once_ready("socket").call("DBSIZE") - acknowledged in (0, 1)
        finally:
            again.kill()


def test_the_library_works_without_python(built, windowed):
    lines = tools.bento(
        "window", "--size", "1M", "--files", "log", "--print-env"
    ).stdout.splitlines()
    settings = [line.split('"')[1] for line in lines if line.startswith("Environment=")]
    variables = dict(setting.split("=", 1) for setting in settings)
    assert "nothing had a window" in tools.run(shutil.which("true"), env=variables).stderr
    assert tools.run(built[1], "log", "3", "exit", env=variables).stderr == ""


@pytest.mark.parametrize(
    ("size", "flags", "cause"),
    [("1M", ["-static"], "statically linked"), ("1Q", [], "not a size"), ("1K", [], "between 16K")],
)
def test_what_cannot_have_a_window_is_refused(tmp_path, size, flags, cause):
    (tmp_path / "main.c").write_text("int main(void) {}")
    program = tools.compile_program(tmp_path / "main", tmp_path / "main.c", *flags)
    assert (
        cause
        in tools.bento("window", "--size", size, "--files", "x", "--", program, status=2).stderr
    )
