"""`bento window` keeps libc's promises, stops every writer, and says when it gains nothing."""

import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from bento.running.syscalls import Effect, calls_with
from bento.support.files import shipped
from bento.surface.commands.window import LIBRARY, SaveWindow
from tests import tools

PROGRAMS = Path(__file__).parent / "programs"
CONTRACTS = re.findall(r" {4}CASE\((\w+)\)", (PROGRAMS / "contracts.c").read_text())
PRINT_ENV = ("window", "--size", "1M", "--files", "log", "--print-env")


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contracts")
    for name in ("contracts", "workers"):
        tools.compile_program(folder / name, "-pthread", PROGRAMS / f"{name}.c")
    return folder


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def windowed(*files):
    return SaveWindow.parse("64M", files).variables({})


def installed(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


@pytest.mark.parametrize("name", CONTRACTS)
@pytest.mark.parametrize("has_window", [False, True], ids=["alone", "window"])
def test_libcs_contract(programs, name, has_window):
    tools.run(programs / "contracts", name, env=windowed("log*") if has_window else {})


def test_a_deferred_write_and_sync_cost_two_more_calls(programs):
    variables = [f"-E{name}={value}" for name, value in windowed("log").items()]
    command = [programs / "contracts", "syncs_after_a_jump"]
    tools.run(installed("strace"), "-o", "calls", *variables, *command)
    calls = re.findall(r"^\w+", Path("calls").read_text(), re.M)
    writes = [index for index, call in enumerate(calls) if call == "write"]
    steady = [call for call in calls[writes[5] : writes[45]] if call not in ("getrusage", "futex")]
    assert steady == ["write", "lseek", "statx"] * 40


@pytest.mark.parametrize(
    ("master", "worker", "count"),
    [
        ("blocks", "syncs", 2),
        ("signalfd", "syncs", 1),
        ("sigwait", "syncs", 2),
        ("grandparent", "syncs", 2),
        ("plain", "never-syncs", 2),
        ("plain", "syncs", 300),
        ("blocks", "syncs", 300),
    ],
)
def test_the_notice_stops_every_writer(programs, master, worker, count):
    command = [programs / "workers", master, worker, str(count)]
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, env=windowed("log"), **options) as process:
        try:
            assert process.stdout.read(count) == b"." * count
            process.send_signal(signal.SIGPWR)
            # Only the workers hold the pipe open.
            assert select.select([process.stdout], [], [], 60)[0] and not process.stdout.read()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_survivor_of_the_notice_can_start_new_writers():
    script = "trap : PWR; kill -s PWR $$; dd if=/dev/zero of=log count=1 conv=fsync status=none"
    tools.run("sh", "-ec", script, env=windowed("log"))
    assert Path("log").stat().st_size == 512


@pytest.mark.parametrize(
    ("mode", "files", "is_futile"),
    [("delete", "*-journal", True), ("delete", "a.db*", True), ("wal", "*-wal", False)],
)
def test_a_window_that_saves_no_sync_says_so(mode, files, is_futile):
    sql = f"pragma journal_mode={mode}; pragma synchronous=full; create table t(x);"
    sql += "insert into t values(1);" * 10
    done = tools.run(installed("sqlite3"), "a.db", sql, env=windowed(files))
    assert done.stderr.count("saved almost no sync") == is_futile


def test_a_shell_also_says_that_nothing_matched():
    assert "nothing had a window" in tools.run("sh", "-c", ":", env=windowed("log")).stderr


def test_the_risk_of_corruption_is_stated():
    assert "corrupt" in tools.bento(*PRINT_ENV[:-1], "--", "true").stderr
    assert "corrupt" in (tools.ROOT / "docs/window.md").read_text()


def test_a_unit_may_map_the_library_or_else_does_not_start():
    printed = tools.bento(*PRINT_ENV).stdout
    settings = dict(line.split("=", 1) for line in printed.splitlines())
    *check, library = shlex.split(settings["ExecStartPre"])
    assert shlex.split(settings["ExecPaths"]) == [library] == [str(shipped(LIBRARY))]
    tools.run(*check, library, env=windowed("log"))
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("a mount namespace is not to be had")
    forbid = 'mount --bind "$0" "$0" && mount -o remount,bind,noexec "$0" && exec "$@"'
    inside = ["unshare", "-rm", "sh", "-c", forbid, library]
    assert "failed to map" in tools.run(*inside, *check, library, status=127).stderr
    refusal = tools.run(*inside, sys.executable, "-m", "bento", *PRINT_ENV, status=2)
    assert "mounted noexec" in refusal.stderr


def test_systemd_accepts_the_lines():
    Path("a.service").write_text(
        f"[Service]\nExecStart=/bin/true\n{tools.bento(*PRINT_ENV).stdout}"
    )
    assert "a.service" not in tools.run(installed("systemd-analyze"), "verify", "a.service").stderr


def test_each_call_that_changes_a_file_is_wrapped_or_left_for_a_reason():
    def exported(library):
        return set(re.findall(r" [TWi] (\w+)", tools.run("nm", "-D", library).stdout))

    left = {
        *("sendto", "sendmsg", "sendmmsg", "tee"),  # They reach only sockets and pipes.
        *("mkdir", "mkdirat", "mknod", "mknodat"),  # Like a new file, they replace no data.
        "sync_file_range",  # It promises nothing.
        "openat2",  # A newer libc's, and no more than a raw system call.
    }
    changing = calls_with(
        *(Effect.OPEN, Effect.WRITE, Effect.COPY, Effect.TRUNCATE, Effect.ALLOCATE),
        *(Effect.MKDIR, Effect.MKNOD, Effect.SYMLINK, Effect.LINK, Effect.RENAME, Effect.UNLINK),
        *(Effect.RMDIR, Effect.SYNC, Effect.SYNC_ALL, Effect.MSYNC, Effect.WRITEBACK),
        *(Effect.EXEC, Effect.DUP),
    ).values()
    libc = exported(tools.run("cc", "-print-file-name=libc.so.6").stdout.strip())
    spellings = {each for name in changing for each in (name, f"{name}64", f"__{name}_2")} & libc
    assert {"write", "open64", "renameat2"} < spellings
    assert spellings - exported(shipped(LIBRARY)) == left & libc
