"""Compiled code, from each compiler and linker, in each kind of file."""

import re
import shutil
import sys

import pytest
from elftools.elf.elffile import ELFFile

import bento
from bento.rewriting.backends.e9patch import STATIC_PIE
from tests.rewriting.rewriter.building import (
    ALONE,
    PROGRAMS,
    patched,
    sites_of,
    stepped_program,
    unconverted_but_pinned,
)
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.rewriter.guarantees import assert_kept
from tests.tools import compile_program, run

STORE = PROGRAMS / "store.c"
INPUTS = (0, 57)

# Every compiler meets every level, and every linker every kind of file that it can make.
BUILDS = [
    "gcc -O0 -pie -fuse-ld=bfd",
    "gcc -O1 -fno-pie -no-pie -fuse-ld=gold",
    "gcc -O2 -pie -fuse-ld=lld -s",
    "gcc -O3 -static-pie -fuse-ld=bfd",
    "gcc -O2 -fno-pie -static -fuse-ld=bfd -s",
    "gcc -Os -static -fuse-ld=gold",
    "gcc -O2 -pie -fuse-ld=bfd -fcf-protection=full -fstack-protector-all -fno-plt",
    "gcc -O2 -pie -fuse-ld=bfd -fno-asynchronous-unwind-tables",
    "gcc -O2 -pie -fuse-ld=bfd -Wl,-z,max-page-size=0x200000,-z,noseparate-code",
    "clang -O0 -fno-pie -no-pie -fuse-ld=lld",
    "clang -O1 -static -fuse-ld=lld",
    "clang -O2 -pie -fuse-ld=gold -s",
    "clang -O2 -fno-pie -no-pie -fuse-ld=bfd",
    "clang -O3 -static-pie -fuse-ld=lld",
]
LIBRARIES = ["gcc -O2 -fuse-ld=bfd -s", "gcc -O0 -fuse-ld=gold", "clang -O2 -fuse-ld=lld"]
# These stay where they are, as with clang -O0 the switch does, or come back from a cold part to
# short instructions, where no jump fits.
PARTLY_ORIGINAL = ("computed_goto", "dispatch", "cold_path")


def build(folder, command):
    compiler, *flags = command.split()
    return stepped_program(folder / "store", STORE, *flags, compiler=compiler)


def assert_converted(before, after, assume=()):
    assert_kept(before, after, assume)
    for (name, _), execution in after.items():
        if name not in PARTLY_ORIGINAL:
            assert execution.counts["clwb"] and not execution.counts["clflush"], (name, execution)


def assert_loadable(path):
    with path.open("rb") as file:
        elf = ELFFile(file)
        segments = [segment.header for segment in elf.iter_segments()]
        headers_at = elf["e_phoff"]
    loads = [segment for segment in segments if segment.p_type == "PT_LOAD"]
    assert [load.p_vaddr for load in loads] == sorted(load.p_vaddr for load in loads)
    for load in loads:
        assert (load.p_vaddr - load.p_offset) % load.p_align == 0
        assert load.p_flags & 3 != 3, "a segment is both writable and executable"
    # Old kernels find the program headers at the load address plus e_phoff.
    holder = next(s for s in loads if s.p_offset <= headers_at < s.p_offset + s.p_filesz)
    assert holder.p_vaddr - holder.p_offset == loads[0].p_vaddr - loads[0].p_offset


@pytest.fixture(scope="module", params=BUILDS)
def built(request, tmp_path_factory):
    program = build(tmp_path_factory.mktemp("built"), request.param)
    return program, execute(program, INPUTS), request.param


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("program"), "gcc -O2 -g")


def test_executable(built, backend):
    program, before, command = built
    output, result = patched(program, backend)
    assert not unconverted_but_pinned(result)
    is_warned = STATIC_PIE in result.warnings
    assert is_warned == (backend == "e9patch" and "-static-pie" in command)
    # Whether e9patch's loader aborts depends on where the kernel puts the program.
    launcher = ("setarch", "--addr-no-randomize") if is_warned else ()
    assert_converted(before, execute(output, INPUTS, launcher=launcher))
    if backend == "native":
        assert_loadable(output)
        for strip in ("strip", "llvm-strip"):
            run(strip, output, "-o", output.with_name(strip))
            assert_converted(before, execute(output.with_name(strip), INPUTS))


@pytest.mark.parametrize("command", ["gcc -O0", "gcc -O2", "clang -O0", "clang -O3"])
def test_compiled_code_for_one_thread(tmp_path, command):
    program = build(tmp_path, command)
    output, _ = patched(program, assume=ALONE)
    assert_converted(execute(program, INPUTS), execute(output, INPUTS), ALONE)


@pytest.mark.parametrize("command", LIBRARIES)
def test_shared_library(tmp_path, backend, command):
    compiler, *flags = command.split()
    library = tmp_path / "libstore.so"
    stepped_program(library, STORE, "-shared", "-fPIC", *flags, compiler=compiler)
    program = compile_program(tmp_path / "main", library)
    before = execute(program, INPUTS)
    output, result = patched(library, backend)
    assert not unconverted_but_pinned(result)
    output.replace(library)
    assert_converted(before, execute(program, INPUTS))
    if backend == "native":
        assert_loadable(library)
        run("strip", library)
        assert_converted(before, execute(program, INPUTS))


@pytest.mark.parametrize("size", ["1 << 28", "3ul << 30"])
def test_large_bss(tmp_path, size):
    source = tmp_path / "large.c"
    source.write_text(
        f"char large[{size}];\n"
        "int main(int argc, char **argv) {\n"
        "    char *volatile last = &large[sizeof large - argc];\n"
        "    *last = 42; __builtin_ia32_clflush(last); return *last + !argv;\n"
        "}\n"
    )
    program = compile_program(tmp_path / "large", "-O1", "-no-pie", "-mcmodel=medium", source)
    output, result = patched(program)
    run(output, status=42)
    assert_loadable(output)
    assert output.stat().st_size < 1 << 20
    [site] = sites_of(result, "clflush")
    # No jump reaches past 2 GiB, so the larger program may keep its flush.
    assert site.action == "rewritten" or (size != "1 << 28" and site.reason)


def test_every_site_that_objdump_sees_is_accounted_for(program, backend):
    listing = run("objdump", "-d", "--no-show-raw-insn", program).stdout
    seen = re.findall(r"^ *(\w+):\t(clflush|[sm]fence)\b", listing, re.MULTILINE)
    _, result = patched(program, backend)
    assert [(site.address, site.kind) for site in result.sites] == [
        (int(address, 16), kind) for address, kind in seen
    ]
    for site in result.sites:
        assert site.action in ("rewritten", "removed", "kept", "skipped")
        assert site.reason and site.function


def test_output_is_reproducible(program, backend, tmp_path):
    elsewhere = shutil.copy(program, tmp_path / "other-name")
    for seed, binary in enumerate([program, elsewhere]):
        run(
            *(sys.executable, "-m", "bento", "patch", binary, "--backend", backend),
            *("-o", tmp_path / f"out{seed}"),
            env={"PYTHONHASHSEED": str(seed)},
        )
    assert (tmp_path / "out0").read_bytes() == (tmp_path / "out1").read_bytes()


def test_patching_twice_changes_nothing(program, backend):
    once, _ = patched(program, backend)
    twice, _ = patched(once, backend)
    assert twice.read_bytes() == once.read_bytes() != program.read_bytes()


def test_permissions_are_kept_and_the_input_is_untouched(program, backend, tmp_path):
    binary = shutil.copy(program, tmp_path / "private")
    binary.chmod(0o510)
    output, _ = patched(binary, backend)
    assert output.stat().st_mode & 0o7777 == 0o510
    assert binary.read_bytes() == program.read_bytes()


def test_patching_in_place(program, tmp_path):
    binary = shutil.copy(program, tmp_path / "store")
    bento.patch(binary, binary, cpu="intel")
    assert binary.read_bytes() == patched(program)[0].read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_existing_addresses_stay(program):
    output, _ = patched(program)
    assert set(run("nm", program).stdout.splitlines()) <= set(run("nm", output).stdout.splitlines())


def test_objdump_and_readelf_read_the_output(program):
    output, _ = patched(program)
    assert "clwb" in run("objdump", "-d", output).stdout
    described = run("readelf", "--all", output)
    assert "bento" in described.stdout and not described.stderr


def test_gdb_stops_in_new_code_and_finds_its_callers(program, tmp_path):
    output, _ = patched(program)
    listing = run("objdump", "-d", output).stdout
    start = int(re.search(r"^(\w+) <main>:", listing, re.MULTILINE)[1], 16)
    flushes = re.findall(r"^ *(\w+):.*\tclwb", listing, re.MULTILINE)
    commands = ["break main", "run", "delete"]
    commands += [f"break *((char *) main + {int(address, 16) - start})" for address in flushes]
    commands += ["break step_call", "continue"]
    commands += ["call commit_with_a_token((char *) shared, 0, 0, 0)", "x/i $pc", "backtrace"]
    options = [word for command in commands for word in ("-ex", command)]
    session = run("gdb", "-nx", "-batch", *options, "--args", output, tmp_path / "log", 0)
    assert re.search(r"=> .*clwb", session.stdout), session.stdout + session.stderr
    assert re.search(r"#0 .*(commit_with_a_token|flush)", session.stdout), session.stdout
    assert "<function called from gdb>" in session.stdout, session.stdout


@pytest.mark.parametrize(
    "command", ["gcc -O0", "gcc -O2 -static-pie", "gcc -O2 -static", "clang -O2"]
)
def test_the_stack_unwinds_from_every_new_instruction(tmp_path, command):
    program = build(tmp_path, f"{command} -DUNWIND_EVERY_STEP")
    output, _ = patched(program)
    before = execute(program, INPUTS)
    assert_converted(before, execute(output, INPUTS))
    run("strip", output)
    assert_converted(before, execute(output, INPUTS))
