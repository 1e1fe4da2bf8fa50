"""patch, scan, explain and doctor, as a user meets them."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import pytest

import bento
from bento.binary.elf import load_image, read_record
from bento.rewriting.rules import cpu
from tests import tools
from tests.rewriting.rewriter.building import PROGRAMS, patched
from tests.tools import compile_program, external, run


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    output = tmp_path_factory.mktemp("names") / "names"
    return compile_program(output, "-O0", "-g", PROGRAMS / "names.cpp", compiler="g++")


@pytest.fixture
def program(built, tmp_path):
    return Path(shutil.copy(built, tmp_path))


def test_patch_writes_beside_its_input_and_reports_in_json(program):
    report = json.loads(tools.bento("patch", program, "--json").stdout)
    run(f"{program}.bento")
    assert report["schema"] == 1 and report["undecoded"] == []
    assert [(site["function"], site["kind"], site["action"]) for site in report["sites"]] == [
        ("store::commit(char*)", "clflush", "rewritten"),
        ("store::erase(char*)", "clflush", "rewritten"),
    ]
    assert report == json.loads(json.dumps(bento.patch(program).to_json()))


def test_a_dry_run_shows_the_change_and_writes_nothing(program):
    shown = tools.bento("patch", program, "--dry-run", "--diff").stdout
    assert shown.index("before") < shown.index("clflush ") < shown.index("after")
    assert "clwb " in shown[shown.index("after") :]
    assert list(program.parent.iterdir()) == [program]


def test_with_nothing_to_do_the_copy_is_identical(tmp_path):
    binary = Path(shutil.which("true"))
    assert "identical" in tools.bento("patch", binary, "-o", tmp_path / "copy").stdout
    assert (tmp_path / "copy").read_bytes() == binary.read_bytes()


@pytest.mark.parametrize("glob", ["_ZN5store6commitEPc", "store::commit*", "*commit*", "address"])
def test_globs_select_sites(program, glob):
    glob = hex(bento.scan(program).sites[0].address) if glob == "address" else glob
    for option, actions in (("only", ["rewritten", "skipped"]), ("skip", ["skipped", "rewritten"])):
        result = bento.patch(program, dry_run=True, **{option: [glob]})
        assert [site.action for site in result.sites] == actions


def test_a_glob_that_matches_nothing_is_pointed_out(program):
    done = tools.bento("patch", program, "--skip", "comit", status=None)
    assert "comit" in done.stderr


def test_scan_gives_source_lines_and_the_libraries_that_flush(program):
    shown = tools.bento("scan", program, shutil.which("pmempool")).stdout
    for expected in ("store::commit", "names.cpp:6", "rewritten", "libpmem.so.1"):
        assert expected in shown


def test_the_note_of_a_patched_file(program, backend):
    output, result = patched(program, backend)
    record = read_record(load_image(output))
    assert (record.rules, record.requires) == ("safe", ["clwb"] if backend == "e9patch" else [])
    assert record.version == bento.__version__
    assert [site["address"] for site in record.sites] == [s.address for s in result.sites]


def test_the_saved_messages_are_json_rpc(program):
    external("E9PATCH", "the e9patch program")
    saved = program.with_name("messages")
    tools.bento("patch", program, "--backend", "e9patch", "--emit-e9", saved)
    methods = [json.loads(line)["method"] for line in saved.read_text().splitlines()]
    assert (methods[0], methods[-1]) == ("binary", "emit") and "patch" in methods


def test_a_cpu_without_clwb_is_named(tmp_path, monkeypatch):
    old = tmp_path / "cpuinfo"
    old.write_text("vendor_id\t: GenuineIntel\nflags\t\t: sse2 clflush\n")
    monkeypatch.setattr(cpu.read_host, "__defaults__", (old,))
    assert bento.doctor().to_json()["instructions"]["clwb"] is False


def test_doctor_agrees_with_the_kernel():
    report = json.loads(tools.bento("doctor", "--json").stdout)
    flags = Path("/proc/cpuinfo").read_text().split()
    names = ("clflush", "clflushopt", "clwb")
    assert report["instructions"] == {name: name in flags for name in names}
    assert report["tools"]["llvm-symbolizer"] == shutil.which("llvm-symbolizer")


def test_explain():
    assert "coalesce" in tools.bento("explain").stdout
    assert "quiet window" in " ".join(tools.bento("explain", "clwb").stdout.split())
    assert "coalesce" in tools.bento("explain", "coalese", status=2).stderr


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal(program, no_color):
    reader, terminal = pty.openpty()
    options = {"capture_output": False, "stdout": terminal, "stderr": subprocess.DEVNULL}
    tools.bento("scan", program, env={"TERM": "xterm", "NO_COLOR": no_color}, **options)
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        shown = screen.read(1 << 16)
    assert b"clflush" in shown
    assert (b"\x1b[3" in shown) == (not no_color)
