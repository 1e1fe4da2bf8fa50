"""A program sees in the view what it would see alone, and the kernel guards the user's files."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bento.running.launch import Launch, View, mounts, run
from bento.support.errors import BentoError
from bento.support.host import landlock_version, persistence_domains, shows_devices
from bento.support.scratch import MEMORY_FOLDER, free_bytes, scratch_folder
from tests import tools
from tests.rewriting.output.test_start_up import HOSTS
from tests.running.launch import random_calls
from tests.running.launch.random_calls import ViewWithout, state_of

NEEDS_LANDLOCK = pytest.mark.skipif(
    landlock_version() < 3, reason="this takes Linux 6.2's Landlock"
)


def fill(folder):
    for name in ("a", "core", "d/b", "d/inner/state", "e/b", "e/inner/state"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}\n")
    return folder


@pytest.fixture
def tree():
    """With a path that is short enough for a socket."""
    with scratch_folder() as folder:
        yield fill(folder)


def seen_in(view, command, folder):
    before = state_of(folder)
    with view, tempfile.TemporaryFile("w+") as output:
        try:
            run(Launch(command, cwd=folder, view=view, stdout=output, stderr=output, timeout=200))
        finally:
            assert state_of(folder) == before
        output.seek(0)
        return output.read()


@pytest.fixture(scope="module")
def file_calls(tmp_path_factory):
    return random_calls.build_program(tmp_path_factory.mktemp("c"))


def test_random_file_calls_answer_as_on_a_copy(file_calls, tmp_path):
    assert random_calls.differences(file_calls, tmp_path, range(300)) == []


@NEEDS_LANDLOCK
@pytest.mark.parametrize(
    "call",
    "openat truncate renameat renameat2 linkat symlinkat mkdirat unlinkat "
    "fchmod fchmodat utimensat setxattr fsetxattr ioctl mmap chdir".split(),
)
def test_a_missing_handler_lets_no_change_through(file_calls, tmp_path, call):
    with ViewWithout(call) as view:
        assert len(random_calls.transcripts(file_calls, tmp_path, range(20), view)) == 20


@NEEDS_LANDLOCK
@pytest.mark.parametrize(
    ("call", "script", "answer"),
    [("unlinkat", "rm a", "Permission denied"), ("fchmodat", "chmod 0 a", "not implemented")],
)
def test_it_is_the_kernel_that_refuses(tree, call, script, answer):
    assert answer in seen_in(ViewWithout(call), ["env", "LC_ALL=C", "sh", "-c", script], tree)


@pytest.mark.parametrize(
    "case",
    [
        "rare_calls",
        "link_in_place_of_folder",
        pytest.param("core_file", marks=NEEDS_LANDLOCK),
        "datagrams",
        "fast_timer",
        "debugger",
    ],
)
def test_calls_answer_as_alone(calls, tree, case):
    assert seen_in(View(), [calls, case], tree) == tools.run(calls, case, cwd=tree).stdout


@pytest.mark.parametrize(
    "script",
    [
        "for i in $(seq 150); do true & for j in 1 2 3 4 5 6; do [ -f a ] || echo no; done; done",
        "echo one > /dev/null; echo name > /proc/self/comm; echo two >> /dev/stdout",
        "cd d/inner; mv ../../d ../../f; echo new > state; cat ../../f/inner/state; ls ..",
        "mkdir n; cd n; echo text > f; cat /proc/$$/cwd/f; readlink /proc/self/cwd",
        "cd $(seq -s / 30); echo more >> f; ln f g; cat h; mv g $OLDPWD/d",
        "exec 3< a; (echo more >> a); cat <&3",
        "chmod 700 d; stat -c %a d; echo new > d/b; cat d/b; flock d ls d",
    ],
)
def test_scripts_run_as_alone(tree, script):
    (deep := tree.joinpath(*map(str, range(1, 31)))).mkdir(parents=True)
    (deep / "f").touch()
    os.link(deep / "f", deep / "h")
    command = ["sh", "-c", script]
    assert seen_in(View(), command, tree) == tools.run(*command, cwd=tree).stdout


RUNTIMES = {
    "python": (
        [sys.executable, "-c"],
        "import os, shutil; shutil.move('d', 'f'); open('f/b', 'a').write('x'); "
        "print(sorted(os.listdir('f')), open('f/b').read())",
    ),
    "node": (
        ["node", "-e"],
        "const f = require('fs').promises; f.rename('d', 'f').then(() => f.appendFile('f/b', 'x'))"
        ".then(() => f.readFile('f/b', 'utf8')).then(console.log)",
    ),
    "java": (["java"], "--version"),
}


@pytest.mark.parametrize("name", RUNTIMES)
def test_runtimes_run_as_alone(tree, name):
    command = [*RUNTIMES[name][0], RUNTIMES[name][1]]
    if not shutil.which(command[0]):
        pytest.skip(f"{name} is not installed")
    assert seen_in(View(), command, tree) == tools.run(*command, cwd=tree).stdout


def test_the_users_fifo_reaches_a_reader_outside(tree):
    os.mkfifo(tree / "fifo")
    with subprocess.Popen(["cat", tree / "fifo"], stdout=subprocess.PIPE) as reader, View() as view:
        run(Launch(["sh", "-c", "echo text > fifo"], cwd=tree, view=view))
        assert reader.communicate(timeout=60)[0] == b"text\n"


def test_the_output_file_keeps_its_mode(tree):
    with View() as view, (tree / "a").open("a") as output:
        run(Launch(["chmod", "0", "/dev/stdout"], view=view, stdout=output))
    assert (tree / "a").stat().st_mode & stat.S_IRUSR


def test_a_file_systems_own_ioctl_is_refused(calls, tree):
    assert "Inappropriate ioctl" in seen_in(View(), [calls, "file_system_ioctl"], tree)


def test_a_device_is_refused_with_no_help_from_sys(tree):
    try:
        # This number is set aside for local use, so no driver has it.
        os.mknod(tree / "dax0.0", stat.S_IFCHR | 0o600, os.makedev(60, 0))
    except PermissionError:
        pytest.skip("only root can make a device")
    with pytest.raises(BentoError, match=r"dax0\.0 is a device"):
        seen_in(View(), ["sh", "-c", "exec 3<> dax0.0"], tree)


def test_the_log_of_writes_covers_each_change(tree):
    script = (
        "import mmap, os; os.pwrite(os.open('a', os.O_RDWR), b'xy', 3); os.truncate('core', 5); "
        "open('d/b', 'a').write('z'); open('e/b', 'w'); open('e/inner/state').read(); "
        "mmap.mmap(os.open('d/inner/state', os.O_RDWR), 1)"
    )
    end = (1 << 63) - 1
    with View() as view:
        assert view.take_writes() is None
        view.logs_writes = True
        run(
            Launch([sys.executable, "-BSc", script], cwd=tree, view=view, stdout=subprocess.DEVNULL)
        )
        names = {
            copy.stat().st_ino: os.path.relpath(path, tree) for path, copy in view.written().items()
        }
        assert {names[inode]: spans for inode, spans in view.take_writes().items()} == {
            "a": [range(3, 5)],
            "core": [range(5, end)],
            "d/b": [range((tree / "d/b").stat().st_size, end)],
            "e/b": [range(end)],
            "d/inner/state": [range(end)],
        }
        assert view.take_writes() == {}


def test_withheld_calls_are_named(calls):
    with View() as view, tempfile.TemporaryFile("w+") as output:
        run(Launch([calls, "unknown_calls"], view=view, stdout=output))
        output.seek(0)
        assert output.read().count("Function not implemented") == 2
        assert view.withheld() == ["io_setup", "system call 999"]


def test_a_pool_in_memory_has_its_copy_there(calls):
    if free_bytes(MEMORY_FOLDER) < 512 << 20:
        pytest.skip("/dev/shm is small")
    with scratch_folder(MEMORY_FOLDER) as folder:
        seen = seen_in(View(), [calls, "file_system"], fill(folder))
        assert seen == tools.run(calls, "file_system", cwd=folder).stdout
    assert "in memory: 1" in seen


def test_a_pool_on_a_dax_mount_has_its_copy_there(monkeypatch, tmp_path):
    with scratch_folder(MEMORY_FOLDER) as mount:
        if mount.stat().st_dev == tmp_path.stat().st_dev:
            pytest.skip("this takes two file systems")
        table = tmp_path / "mountinfo"
        table.write_text(f"9 1 259:0 / {mount} rw - ext4 /dev/pmem0 rw,dax=always\n")
        monkeypatch.setattr(mounts, "MOUNT_TABLE", table)
        with View(tmp_path) as view:
            script = f"echo 1 > {mount}/pool; echo 2 > {tmp_path}/log; ls {mount} > {mount}/names"
            run(Launch(["sh", "-c", script], view=view))
            written = view.written()
            assert written[f"{mount}/pool"].is_relative_to(mount)
            assert written[f"{tmp_path}/log"].is_relative_to(view.folder)
            assert written[f"{mount}/names"].read_text() == "names\npool\n"
        assert os.listdir(mount) == []


@pytest.mark.parametrize("host", HOSTS)
def test_doctor_reads_the_devices_as_a_patched_file_does(tmp_path, host):
    version, entries = HOSTS[host]
    for name, contents in entries.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, Path):
            path.symlink_to(tmp_path / contents)
        else:
            path.mkdir(exist_ok=True) if contents is None else path.write_text(contents)
    holds = shows_devices(tmp_path) and set(persistence_domains(tmp_path).values()) <= {"cpu_cache"}
    assert holds == (version == "fast")


def test_with_no_landlock_the_view_works_and_doctor_says_so(calls, builds, tmp_path):
    (pool := tmp_path / "pool").write_bytes(bytes(1 << 20))
    bento = [calls, "no_landlock", sys.executable, "-m", "bento"]
    assert "no usable Landlock" in tools.run(*bento, "doctor").stdout
    assert "verified" in tools.run(*bento, "verify", *builds, "--", "plain", pool).stdout
    assert not any(Path(pool).read_bytes())
