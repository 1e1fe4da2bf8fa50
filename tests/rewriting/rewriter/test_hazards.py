"""Inputs of the kinds that have broken other binary rewriters."""

import re
import shutil

import pytest

import bento
from bento.support.errors import BentoError
from tests import tools
from tests.rewriting.rewriter.building import (
    PROGRAMS,
    assembly_file,
    case,
    function,
    patched,
    sites_of,
    stepped_assembly,
    unconverted,
)
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.rewriter.guarantees import assert_kept
from tests.tools import compile_program, run

INPUTS = (0, 1, 2, 59)
SWITCH = """
    and esi, 3; cmp esi, 2; ja 9f
    lea r8, [rip+8f]; movsxd r9, dword ptr [r8+rsi*4]; add r9, r8; jmp r9
    .pushsection .rodata; .p2align 2; 8: .long 1f-8b, 2f-8b, 3f-8b; .popsection
"""
RED_ZONE = range(8, 129, 8)

# These must be converted.
ROOMY = {
    "rex": "mov r9, rdi; clflush [r9]; mov [rcx], rsi",
    "rex_w": ".byte 0x48, 0x0f, 0xae, 0x3f; mov [rcx], rsi",
    "scaled_index": "mov r10d, 16; clflush [rdi+r10*8-0x100]",
    "fs_segment": "sub rdi, fs:[0]; clflush fs:[rdi]; clflushopt fs:[rdi+64]",
    "fs_segment_beside_none": "mov rax, fs:[0]; sub rdi, rax; clflush fs:[rdi]; "
    "clflush [rdi+rax+64]; xor eax, eax",
    "address_of_32_bits": "bts rdi, 40; clflush [edi]; clflushopt [edi+64]; clflush [edi+128]",
    "rip_relative": "mov [rip+shared], rsi; clflush [rip+shared]; clflushopt [rip+shared+64]",
    "rip_relative_neighbours": "mov dword ptr [rip+shared], 9; clflush [rdi]; "
    "cmp dword ptr [rip+shared], 9; sete al",
    "stack_address": "clflush [rsp]; clflush [rsp-64]; clflush [rdi]",
    "live_red_zone": "".join(f"lea r8, [rsi+{n}]; mov [rsp-{n}], r8; " for n in RED_ZONE)
    + "clflush [rdi]; clflush [rdx]; clflush [rcx]; mfence; mov r8, [rip+shared]; "
    + "; ".join(f"imul rax, 3; add rax, [rsp-{n}]" for n in RED_ZONE),
    "red_zone_through_a_pointer": "lea r9, [rsp-128]; mov r8d, 15; "
    "1: mov [r9+r8*8], r8; dec r8; jns 1b; clflush [rdi]; clflush [rdx]; mfence; mov r8d, 15; "
    "2: imul rax, 3; add rax, [r9+r8*8]; dec r8; jns 2b",
    "red_zone_after_a_call": "call nothing; mov r8d, 15; "
    "1: mov [rsp+r8*8-128], r8; dec r8; jns 1b; clflush [rdi]; clflush [rdx]; mov r8d, 15; "
    "2: imul rax, 3; add rax, [rsp+r8*8-128]; dec r8; jns 2b",
    "helper_with_a_stack_argument": "push rdx; call flush_argument; mov [rsp], rcx; "
    "call flush_argument; pop rax",
    "helper_that_reads_its_return_address": "call flush_and_tell; 1: lea r8, [rip+1b]; sub rax, r8",
    # As clang's -mspeculative-load-hardening does.
    "return_address_after_the_call": "call flush; 1: mov rax, [rsp-8]; lea r8, [rip+1b]; "
    "sub rax, r8; clflush [rcx]",
    "helper_that_returns_flags": "call flush_and_compare; call flush_and_compare; setb al",
    "register_variable": "push rbx; mov rbx, rdi; clflush [rbx+8]; call advance_rbx; "
    "clflush [rbx+8]; pop rbx",
    "realigned_stack": "push rbp; mov rbp, rsp; and rsp, -64; mov [rsp-8], rsi; clflush [rdi]; "
    "clflush [rdx]; mfence; mov rax, [rsp-8]; leave",
    "live_flags": "cmp sil, 1; clflush [rdi]; clflush [rdx]; mfence; lahf; seto al",
    "flags_live_in_a_loop": "mov ecx, 3; cmp sil, 1; 1: clflush [rdi]; clflush [rdx]; "
    "adc rax, rax; loop 1b",
    "short_branches": "mov ecx, esi; clflush [rdi]; jrcxz 1f; mov [rdi], rsi; 1: clflush [rdx]",
    "stores_between": "mov [rdi], rsi; clflush [rdi]; mov [rcx], rsi; clflush [rcx]; mfence",
    "flush_in_an_immediate": "mov eax, 0x38ae0f; clflush [rdi]; movabs r8, 0xf8ae0f38ae0f; "
    "add rax, r8",
    "return_address_is_read": "clflush [rdi]; xor eax, eax; call 1f; 1: pop rax; "
    "lea r8, [rip+1b]; sub rax, r8",
}
# These may be kept, with a reason, but must never break.
CRAMPED = {
    "between_branch_targets": "test sil, 1; jnz 1f; test sil, 2; jnz 2f; 1: clflush [rdi]; "
    "2: mov [rcx], rsi",
    "before_table_targets": f"{SWITCH}; 1: clflush [rdi]; 2: clflush [rcx]; 3: inc eax; 9:",
    "before_an_address_taken_label": "lea r8, [rip+1f]; test sil, 1; jz 2f; jmp r8; "
    "2: clflush [rdi]; 1: inc eax; mov [rcx], rax",
    "before_a_target_in_data": "test sil, 1; jz 2f; jmp [rip+3f]; 2: clflush [rdi]; 1: inc eax; "
    "mov [rcx], rax; .pushsection .data; 3: .quad 1b; .popsection",
    "before_a_computed_target": "lea r8, [rip+1f]; and esi, 1; lea rsi, [rsi+rsi*2]; add r8, rsi; "
    "jmp r8; 1: clflush [rdi]; clflush [rcx]; inc eax",
    "entered_from_another_function": "sfence; clflush [rdi]; .Lside_door: clflush [rcx]; inc eax",
    "entering_another_function": "mov [rdi], rsi; jmp .Lside_door",
    "over_a_lock_prefix": "clflush [rdi]; test sil, 1; jz 1f; lock; 1: inc dword ptr [rcx]",
    "table_in_the_function": "clflush [rdi]; mov eax, [rip+1f]; add eax, [rip+1f+4]; jmp 2f; "
    "1: .byte 0x0f, 0xae, 0x38, 0x0f, 0xae, 0xf0, 0xc3, 0xc3; 2: clflush [rcx]",
}
HELPERS = {
    "nothing": "ret",
    "flush": "clflush [rdi]; ret",
    "advance_rbx": ".fill 300, 1, 0x90; add rbx, 64; ret",  # too large to inline
    "flush_argument": "mov rax, [rsp+8]; clflush [rax]; ret",
    "flush_and_tell": "clflush [rdi]; mov rax, [rsp]; ret",
    "flush_and_compare": "cmp esi, 2; clflush [rdi]; ret",
}
TABLE_IN_TEXT = ".text\ntable: .byte 0x0f, 0xae, 0x38, 0x0f, 0xae, 0xf8, 0x90, 0xc3\n"


def main_program(folder, text, *flags):
    return compile_program(folder / "program", assembly_file(folder / "program.s", text), *flags)


@pytest.fixture(scope="module", params=["symbols", "stripped"])
def shapes(request, tmp_path_factory, backend):
    text = "".join(case(name, f"{body}\nret") for name, body in (ROOMY | CRAMPED).items())
    text += "".join(function(name, body) for name, body in HELPERS.items())
    text += TABLE_IN_TEXT + case("table_in_text", "clflush [rdi]; mov rax, [rip+table]; ret")
    flags = ["-s"] if request.param == "stripped" else []
    program = stepped_assembly(tmp_path_factory.mktemp("shapes") / "shapes", text, *flags)
    output, result = patched(program, backend)
    return execute(program, INPUTS), execute(output, INPUTS), result


@pytest.mark.parametrize("name", [*ROOMY, *CRAMPED, "table_in_text"])
def test_shape(shapes, name):
    before, after = ({key: runs[key] for key in runs if key[0] == name} for runs in shapes[:2])
    assert_kept(before, after)
    if any(e.counts["clflush"] or e.counts["clflushopt"] for e in after.values()):
        result = shapes[2]
        assert name in CRAMPED
        assert result.undecoded or any(site.reason for site in unconverted(result))


def test_encodings_are_classified_as_the_assembler_does(tmp_path, backend):
    operands = ["[rax]", "[r12]", "[r13+r9*2+8]", "fs:[rax]", "[eax]", "[rip+main]", "[0x1000]"]
    flushes = [(kind, op) for op in operands for kind in ("clflush", "clflushopt", "clwb")]
    others = ["xsaveopt [rsi]", "xsaveopt64 [r8]", "lfence", "stmxcsr [rsi]", "tpause eax"]
    others += ["clrssbsy [rsi]", "rdfsbase rax"]
    lines = [f"{kind} {operand}; mov [rbx], rax" for kind, operand in flushes] + others
    text = function("unused", "\n".join([*lines, "sfence; mov [rbx], rax; mfence; ret"]))
    program = main_program(tmp_path, text + ".globl main\n" + function("main", "ret"))
    output, result = patched(program, backend)
    assert [site.kind for site in result.sites] == [k for k, _ in flushes] + ["sfence", "mfence"]
    assert not unconverted(result)
    if backend == "native":
        listing = run("llvm-objdump", "-d", "-M", "intel", output).stdout
        for operand in ["[r12]", "[r13 + 2*r9 + 8]", "fs:[rax]", "[eax]", "[4096]"]:
            assert listing.count(f"clwb\tbyte ptr {operand}") >= 3
        assert len(re.findall(r"clwb\t.*rip.*<main>", listing)) >= 3


def test_an_unknown_instruction_before_a_flush_is_reported(tmp_path):
    body = "test edi, edi; jnz 1f; .byte 0x0f, 0x04; clflush [rsi]; 1: xor eax, eax; ret"
    program = main_program(tmp_path, ".globl main\n" + function("main", body))
    main = int(re.search(r"(\w+) T main", run("nm", program).stdout)[1], 16)
    output, result = patched(program)
    assert any(gap.start <= main + 6 < gap.end and gap.reason for gap in result.undecoded)
    run(output)
    for command in (["scan"], ["patch", "--dry-run"]):
        done = tools.bento(*command, program, status=None)
        assert "decod" in done.stdout + done.stderr


def test_landing_pads_and_the_cet_note_survive(tmp_path):
    body = "endbr64; clflush [rsi]; xor eax, eax; call callee; 1: xor eax, eax; ret"
    callee = "endbr64; lea rax, [rip+1b]; cmp rax, [rsp]; jne 2f; mov [rsi], rax; ret; 2: ud2"
    text = ".globl main\n" + function("main", body) + function("callee", callee)
    program = main_program(tmp_path, text, "-fcf-protection=full", "-Wl,-z,ibt,-z,shstk")
    output, result = patched(program)
    assert not unconverted(result)
    run(output)
    assert "IBT, SHSTK" in run("readelf", "--notes", output).stdout
    assert "GNU_PROPERTY" in run("readelf", "--segments", output).stdout
    old, new = (run("objdump", "-d", binary).stdout for binary in (program, output))
    assert re.search(r"<main>:\n.*endbr64", new)
    # A shadow stack accepts only a real call.
    assert re.search(r"\n.*call .*<callee>", old)[0] in new


@pytest.mark.parametrize("command", ["g++ -O0", "g++ -O2 -s", "clang++ -O2 -no-pie"])
def test_exceptions_and_backtraces(tmp_path, backend, command):
    compiler, *flags = command.split()
    source = PROGRAMS / "throws.cpp"
    program = compile_program(tmp_path / "throws", *flags, source, compiler=compiler)
    output, result = patched(program, backend)
    assert sites_of(result, "clflush")
    assert backend != "native" or not unconverted(result)
    assert run(output).stdout == run(program).stdout
    assert run(output).stdout.count("caught odd") == 2


def test_flushes_in_a_constructor_and_an_ifunc_resolver(tmp_path, backend):
    source = PROGRAMS / "plugin.c"
    library = compile_program(tmp_path / "plugin.so", "-O2", "-shared", "-fPIC", source)
    loader = compile_program(tmp_path / "loader", "-DLOADER", source)
    output, result = patched(library, backend)
    assert len(sites_of(result, "clflush")) == 2
    assert backend != "native" or not unconverted(result)
    run(loader, output, status=42)


def test_a_call_through_the_plt_stays_unknown(tmp_path, backend):
    """The library's own `hook` is quiet, but the program's, which wins, stores."""
    body = "push rdi; clflush [rdi]; call hook@PLT; pop rdi; clflush [rdi]; sfence; ret"
    text = ".globl hook, persist\n" + function("hook", "ret") + function("persist", body)
    source = assembly_file(tmp_path / "library.s", text)
    library = compile_program(tmp_path / "library.so", "-shared", source)
    text = ".globl hook\n" + function("hook", "mov [rdi], rsi; ret")
    text += case("interposed", "jmp persist@PLT")
    program = stepped_assembly(tmp_path / "program", text, library)
    before = execute(program)
    patched(library, backend)[0].replace(library)
    after = execute(program)
    assert_kept(before, after)
    assert after["interposed", 0].counts == {"clwb": 2, "store": 1, "sfence": 4}


@pytest.mark.skipif(not shutil.which("go"), reason="needs the Go compiler")
def test_a_go_program_is_refused(tmp_path):
    (tmp_path / "go.mod").write_text("module flush\n")
    (tmp_path / "main.go").write_text(
        "package main\nfunc flush(p *int)\nfunc main() { flush(new(int)) }\n"
    )
    (tmp_path / "flush_amd64.s").write_text(
        "TEXT ·flush(SB),4,$0-8\n\tMOVQ p+0(FP), AX\n\tCLFLUSH (AX)\n\tRET\n"
    )
    run("go", "build", "-buildvcs=false", cwd=tmp_path)
    assert "Go" in tools.bento("patch", tmp_path / "flush", status=2).stderr
    assert not (tmp_path / "flush.bento").exists()


INVALIDATING = {
    "a_name": function("cache_invalidate_range", "clflush [rdi]; mfence; ret"),
    "a_monitor": function("idle", "mfence; clflush [rax]; mfence; monitor; mwait; ret"),
    "a_bus_probe": function("OPENSSL_instrument_bus", "rdtsc; clflush [rdi]; rdtsc; ret"),
}


@pytest.mark.parametrize("context", INVALIDATING)
def test_a_flush_that_invalidates_is_skipped_unless_asked_for(tmp_path, context):
    main = ".globl main\n" + function("main", "rdtsc; clflush [rsi]; rdtsc; xor eax, eax; ret")
    program = main_program(tmp_path, INVALIDATING[context] + main)
    invalidating, timed = sites_of(bento.patch(program, dry_run=True, cpu="intel"), "clflush")
    assert (invalidating.action, timed.action) == ("skipped", "rewritten")
    assert invalidating.reason
    result = bento.patch(program, dry_run=True, cpu="intel", only=[invalidating.function])
    assert [site.action for site in sites_of(result, "clflush")] == ["rewritten", "skipped"]


def test_a_gpu_driver_is_skipped(tmp_path):
    source = assembly_file(tmp_path / "drm.s", ".globl drmIoctl\n" + function("drmIoctl", "ret"))
    drm = compile_program(tmp_path / "libdrm.so.2", "-shared", "-Wl,-soname,libdrm.so.2", source)
    main = ".globl main\n" + function("main", "clflush [rsi]; mfence; jmp drmIoctl@PLT")
    program = main_program(tmp_path, main, drm)
    output, result = patched(program)
    [site] = sites_of(result, "clflush")
    assert site.action == "skipped" and "drm" in site.reason.lower()
    assert output.read_bytes() == program.read_bytes()


def test_a_relocation_in_the_code_is_never_lost(tmp_path, backend):
    body = "clflush [rsi]; movabs rax, offset answer; clflush [rax]; mov eax, [rax]; ret"
    text = ".data\nanswer: .long 42\n.globl main\n" + function("main", body)
    program = main_program(tmp_path, text, "-pie", "-Wl,-z,notext")
    if backend == "native":
        run(patched(program)[0], status=42)
    else:
        # e9patch's loader would map its pages over the relocated ones.
        with pytest.raises(BentoError, match="relocation"):
            patched(program, backend)


def test_tiny_functions_with_no_padding_stay(tmp_path):
    text = "".join(
        case(f"tiny_{n}", "clflush [rdi]; ret").replace(".p2align 4", "") for n in range(3)
    )
    program = stepped_assembly(tmp_path / "tiny", text)
    output, result = patched(program)
    assert_kept(execute(program), execute(output))
    assert [site.action for site in result.sites[:2]] == ["skipped"] * 2
    assert all("no jump" in site.reason for site in unconverted(result))


@pytest.mark.parametrize("layout", ["separate-code", "noseparate-code"])
def test_a_file_with_nothing_behind_its_headers_that_can_move(tmp_path, layout):
    body = "clflush [rsp]; mov edi, 42; mov eax, 60; syscall; ud2"
    text = ".globl _start\n" + function("_start", body) + ".bss\n.skip 100000\n"
    program = main_program(
        tmp_path, text, "-nostdlib", "-static", f"-Wl,--build-id=none,-z,{layout}"
    )
    assert "NOTE" not in run("readelf", "--segments", program).stdout
    output, result = patched(program)
    assert not unconverted(result)
    run(output, status=42)
    if layout == "separate-code":
        run("strip", output)
        run(output, status=42)
    else:
        assert any("strip" in warning for warning in result.warnings)


def test_a_file_with_no_section_headers(tmp_path, backend):
    program = stepped_assembly(tmp_path / "bare", case("bare", ROOMY["stores_between"] + "; ret"))
    run("llvm-objcopy", "--strip-sections", program)
    output, result = patched(program, backend)
    assert len(sites_of(result, "clflush")) == 2 and not unconverted(result)
    assert_kept(execute(program), execute(output))


def test_a_signal_handler_unwinds_through_moved_code(tmp_path):
    flags = ["-O2", "-fnon-call-exceptions", PROGRAMS / "signals.cpp"]
    program = compile_program(tmp_path / "signals", *flags, compiler="g++")
    output, result = patched(program)
    assert not unconverted(result)
    assert run(output).stdout == run(program).stdout == "unwound\ncaught 7\n"
