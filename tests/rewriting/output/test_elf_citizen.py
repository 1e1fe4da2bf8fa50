"""The output is as good a file as the input."""

import os
import shutil
from pathlib import Path

import pytest

import bento
from bento.binary import routines, startup
from bento.binary.elf import build_id, load_image, read_record, resolve_libraries
from bento.support.host import read_host
from tests.rewriting.rewriter.building import assembly_file
from tests.tools import ROOT, compile_program, external, run

SOURCE = Path(__file__).parent / "programs/citizen.c"
LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")


def pair(folder, command, *more, **options):
    compiler, *flags = command.split()
    program = compile_program(folder / "main", "-O2", *flags, SOURCE, *more, compiler=compiler)
    result = bento.patch(program, **options)
    assert result.is_changed and not [w for w in result.warnings if "no room" in w]
    return program, result.output


@pytest.mark.parametrize(
    "command",
    [
        "gcc",
        "gcc -static",
        "gcc -static-pie",
        "gcc -no-pie -fcf-protection=full -Wl,-z,ibt,-z,shstk",
        "clang -fuse-ld=lld -Wl,--build-id",
        "gcc -fuse-ld=gold",
        "musl-gcc",
        "musl-gcc -static",
    ],
)
def test_notes_stay_and_the_file_survives_binutils(tmp_path, command):
    program, output = pair(tmp_path, command)
    expected = run(program).stdout
    for tool in (
        ["true"],
        ["objcopy", f"--add-gnu-debuglink={program}"],
        ["strip"],
        ["llvm-strip"],
    ):
        run(*tool, output)
        assert run(output).stdout == expected


def test_it_has_a_build_id_of_its_own_and_knows_the_originals(tmp_path):
    old, new = map(load_image, pair(tmp_path, "gcc -Wl,--build-id"))
    assert build_id(old) == read_record(new).original_build_id != build_id(new) != ""


def test_the_loader_still_refuses_too_old_a_cpu(tmp_path):
    note = '.section .note.gnu.property, "a"; .p2align 3; .long 4, 16, 5; .asciz "GNU"'
    note += "; .long 0xc0008002, 4, 0x10, 0"
    for each in pair(tmp_path, "gcc", assembly_file(tmp_path / "level.s", note)):
        assert "ISA level" in run(each, status=127).stderr


def test_appended_data_stays_at_the_end(tmp_path):
    program, _ = pair(tmp_path, "gcc")
    with program.open("ab") as file:
        file.write(b"PAYLOAD")
    assert run(bento.patch(program).output, "tail").stdout.endswith("PAYLOAD\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_patching_in_place_keeps_the_owner_and_capabilities(tmp_path):
    program, _ = pair(tmp_path, "gcc")
    os.chown(program, 12, 34)
    run("setcap", "cap_net_bind_service=ep", program)
    before = os.getxattr(program, "security.capability")
    assert bento.patch(program, program).is_changed
    assert (program.stat().st_uid, program.stat().st_gid) == (12, 34)
    assert os.getxattr(program, "security.capability") == before


@pytest.mark.parametrize(
    "runner",
    [["valgrind", "-q"], ["qemu-x86_64", "-cpu", "Haswell"], ["qemu-x86_64", "-cpu", "qemu64"]],
)
def test_it_runs_without_clwb(tmp_path, runner):
    program, output = pair(tmp_path, "gcc")
    assert read_record(load_image(output)).requires == []
    assert run(*runner, output).stdout == run(program).stdout


@pytest.mark.parametrize(
    "unwinder",
    [
        ["-DBACKTRACE=backtrace"],
        ["-DBACKTRACE=backtrace", "-static"],
        ["-DBACKTRACE=unw_backtrace", LIBRARIES / "libunwind.so.8"],
    ],
)
def test_a_backtrace_from_a_signal_passes_through_new_code(tmp_path, unwinder):
    for each in pair(tmp_path, "gcc", *unwinder):
        assert run(each).stdout == ""


@pytest.mark.parametrize("library", [None, "libunwind.so.8", "libunwind.so.1"])
def test_an_exception_from_a_signal_passes_through_new_code(tmp_path, library):
    (tmp_path / "main.cpp").write_text(
        """#include <csignal>
        [[gnu::noipa]] void work(char *p) { asm volatile("mfence; clflush %0" : "+m"(*p)); }
        int main() {
            signal(SIGSEGV, [](int) { throw 1; });
            try { work(nullptr); } catch (int) { return 7; }
        }"""
    )
    link = ["-Wl,--no-as-needed", LIBRARIES / library] if library else []
    program = compile_program(
        tmp_path / "main",
        "-O2",
        "-fnon-call-exceptions",
        tmp_path / "main.cpp",
        *link,
        compiler="g++",
    )
    assert (
        run(bento.patch(program).output, status=None).returncode
        == run(program, status=None).returncode
    )
    assert library == "libunwind.so.1" or run(program, status=7)


def test_a_library_is_found_where_the_loader_finds_it(tmp_path):
    if "sse4_2" not in read_host().flags:
        pytest.skip("this CPU is not x86-64-v2")
    (better := tmp_path / "glibc-hwcaps/x86-64-v2").mkdir(parents=True)
    library = compile_program(tmp_path / "libx.so", "-shared", "-fPIC", SOURCE)
    shutil.copy(library, better)
    program = compile_program(tmp_path / "main", f"-L{tmp_path}", "-lx", f"-Wl,-rpath,{tmp_path}")
    assert str(better) in run("ldd", program).stdout
    assert resolve_libraries(load_image(program))["libx.so"].path == better / "libx.so"


def test_e9patch_takes_any_path(tmp_path):
    external("E9PATCH", "an e9patch program")
    (folder := tmp_path / 'bentō "x"').mkdir()
    program, output = pair(folder, "gcc", backend="e9patch")
    assert output.read_bytes() != program.read_bytes() and run(output).stdout.endswith("\n")


@pytest.mark.parametrize(
    ("name", "code"),
    [("routines", routines.CODE), ("startup", startup.TEMPLATE)],
    ids=["routines", "startup"],
)
def test_the_fixed_code_is_what_its_source_says(tmp_path, name, code):
    compile_program(tmp_path / "o", "-c", ROOT / f"bento/binary/{name}.S")
    run("objcopy", "-O", "binary", "-j", ".text", tmp_path / "o", tmp_path / "bytes")
    assert (tmp_path / "bytes").read_bytes()[: len(code)] == code
