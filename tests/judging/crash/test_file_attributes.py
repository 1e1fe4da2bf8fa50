"""Crash tests of what is known about a file besides its bytes: modes, times, links, identity."""

import os
import sys
from pathlib import Path

import pytest

import bento
from tests import tools

REPLACE = "mv tmp value && sync ."
STATUS = "stat -c '%a %u %Y' value; cat value"


@pytest.fixture(autouse=True)
def _files(_in_an_empty_folder):
    Path("value").write_text("start\n")


def shell(command, observe="cat value", **options):
    return bento.crashtest(["sh", "-c", command], observe=observe, **options)


def python(code, observe="cksum value", **options):
    command = [sys.executable, "-S", "-c", f"from os import *\n{code}"]
    return bento.crashtest(command, observe=observe, budget=30, **options)


def kind(result):
    return result.failure and result.failure.cause.kind


@pytest.mark.parametrize("change", ["chmod 600", "touch -d @5", "touch -d @-5", "chown 5"])
def test_a_change_of_attributes_is_lost_until_it_is_synced(change):
    if "chown" in change and os.geteuid():
        pytest.skip("needs root")
    assert kind(shell(f"{change} value", STATUS)) == "missing-sync"
    synced = shell(f"{change} value && sync value", STATUS, fs="posix")
    assert (synced.passed, synced.notes) == (True, [])


def test_so_is_that_of_a_folder_of_the_users():
    Path("folder").mkdir(0o755)
    Path("folder/inner").write_text("inner\n")
    observe = "stat -c %a folder && cat folder/inner"
    assert kind(shell("chmod 700 folder", observe)) == "missing-sync"
    assert shell("chmod 700 folder && sync folder", observe).passed


def test_on_linux_a_rename_carries_the_attributes():
    command = f"echo new > tmp && sync tmp && chmod 600 tmp && {REPLACE}"
    assert shell(command, STATUS).passed
    assert shell(command, STATUS, fs="posix").failure.cause.store.kind == "fchmodat"


def test_a_write_outdates_the_time_that_was_set():
    command = f"touch -d @5 tmp && echo new > tmp && sync tmp && {REPLACE}"
    assert shell(command, "test $(stat -c %Y value) != 5").passed


def test_a_change_shows_under_the_files_other_names():
    Path("far").mkdir()
    os.link("value", "far/same")
    assert kind(shell("printf S 1<> value", "cat far/same")) == "missing-sync"
    assert Path("far/same").read_text() == "start\n"


def test_images_keep_extended_attributes_and_a_change_to_them_is_refused():
    try:
        os.setxattr("value", "user.note", b"kept")
    except OSError:
        pytest.skip("the file system has no extended attributes")
    assert shell("printf S 1<> value && sync value", "getfattr -n user.note value").passed
    with pytest.raises(bento.BentoError, match=r"calls setxattr on .*value"):
        shell("setfattr -n user.note -v new value")


def test_a_program_that_checks_inode_numbers_can_be_tested():
    code = """
before, file = stat("value"), open("value", O_WRONLY)
assert (fstat(file).st_ino, fstat(file).st_mtime) == (before.st_ino, 5)
write(file, b"S")"""
    os.utime("value", (5, 5))
    assert kind(python(code)) == "missing-sync"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_program_that_drops_root_can_make_files_in_its_image():
    os.chown(".", 5, 5)
    os.chown("value", 5, 5)
    Path("script").write_text("a\nb\n")
    loop = f"while read line; do cat value; echo same > tmp && sync tmp && {REPLACE} || exit; done"
    Path("value").write_text("same\n")
    command = ["setpriv", "--reuid=5", "--regid=5", "--clear-groups", "sh", "-c", loop]
    assert bento.crashtest(command, script="script", budget=4).passed


def test_an_archive_with_a_link_can_be_unpacked():
    os.symlink("value", "link")
    tools.run("tar", "cf", "archive", "link")
    command = "mkdir tmp && tar xpf archive -C tmp && sync tmp && mv tmp out && sync ."
    assert shell(command, "readlink out/link").passed


def test_a_sync_of_a_descriptor_that_is_only_a_path_is_refused():
    with pytest.raises(bento.BentoError, match="opened with O_PATH"):
        python('mkdir("new"); fsync(open("new", O_PATH))')


def test_a_file_with_no_name_goes_by_the_one_that_it_gets():
    code = """
file = open(".", O_TMPFILE | O_WRONLY)
write(file, b"new")
link(str(file), "new", src_dir_fd=open("/proc/self/fd", O_RDONLY), follow_symlinks=True)
fsync(open(".", O_RDONLY))"""
    assert python(code, "cat new").failure.cause.fix.startswith("fsync new after the write")


@pytest.mark.parametrize(("sync", "bug"), [("fsync(file)", None), ("", "missing-sync")])
def test_a_mapped_file_may_be_cut_and_is_no_pool_in_a_run_that_syncs(sync, bug):
    code = f"""
import mmap
file = open("tmp", O_RDWR | O_CREAT)
ftruncate(file, 600)
mmap.mmap(file, 600)[:] = b"x" * 600
ftruncate(file, 100)
ftruncate(file, 300)
{sync}
rename("tmp", "value")
fsync(open(".", O_RDONLY))"""
    result = python(code)
    assert (kind(result), result.pools, result.warnings) == (bug, [], [])


def test_a_hole_costs_nothing(monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: sizes.append(given[1]) or pread(*given))
    assert shell(f"truncate -s 4G tmp && sync tmp && {REPLACE}", "wc -c value").passed
    assert sum(sizes) < 4 << 20


def test_a_bug_that_other_file_systems_have_too_is_not_put_down_to_btrfs():
    command = "echo new > tmp && sync tmp && : > marker && mv tmp value && sync ."
    fix = shell(command, "grep -q start value || ls marker", promise="prefix").failure.cause.fix
    assert fix.endswith("though not ext4 or XFS")
    command = "echo 1 > tmp && sync tmp && ln tmp new && rm tmp && printf S 1<> value && sync value"
    fix = shell(command, "grep -q start value || ls new", promise="prefix").failure.cause.fix
    assert "after the linkat" in fix and "btrfs" not in fix


def test_a_go_programs_own_line_is_named(program, line_of):
    built = program("like_go", "-O0", "-fno-asynchronous-unwind-tables")
    tools.run("objcopy", "--add-section", ".go.buildinfo=value", built, "go")
    cause = bento.crashtest(["./go"], observe="cat value").failure.cause
    assert cause.place.own_frame.line == line_of("like_go", "write")
