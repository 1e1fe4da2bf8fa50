"""A detour over several instructions stands only at an entry under which nothing leads."""

import struct

import pytest

import bento
from bento.binary.elf import abi, load_image, read_record
from bento.binary.elf.notes import RECORD_SECTION
from bento.binary.elf.pads import landing_pads
from bento.binary.elf.unwind import UnwindTable
from bento.binary.flow.entrances import Entrances
from bento.judging.proof import prove
from bento.rewriting.plan.detours import Detours
from tests.rewriting.rewriter.building import function, unconverted, unconverted_but_pinned
from tests.rewriting.soundness import checking
from tests.rewriting.soundness.changed_bytes import code_symbols
from tests.tools import run

FIXED = "-no-pie"
SUBJECT = function(
    "subject", "xor eax, eax; .Lsecond: mov [rdi], rax; clflush [rdi]; sfence; .Llast: ret"
)
CALLED = "lea rdi, [rsp-64]; jmp 1f; call subject; 1:"


def data(text, section=".rodata"):
    return f"\n.pushsection {section}; .p2align 3; {text}; .popsection\n"


def table(entry, first="main"):
    rows = f".Ltable: {entry} {first} - .Ltable, .Llast - .Ltable, .Lsecond - .Ltable"
    return "lea rax, [rip+.Ltable]" + data(rows)


# What `main` holds, and how the program is linked.
WAYS_IN = {
    "a long branch": ("jmp 1f; {disp32} jz .Lsecond; 1:", "-pie"),
    "a short branch": ("jmp 1f; jz .Lsecond; 1:", "-pie"),
    "a table of offsets": (table(".long"), "-pie"),
    "a table of long offsets": (table(".quad"), "-pie"),
    "a table that an immediate names": (
        table(".long").replace("lea rax, [rip+.Ltable]", "mov eax, offset .Ltable"),
        FIXED,
    ),
    "a table in the large code model": (
        table(".long").replace("lea rax, [rip+.Ltable]", "movabs rax, offset .Ltable@GOTOFF"),
        "-pie",
    ),
    "a taken address": ("lea rax, [rip+.Lsecond]", "-pie"),
    "an immediate": ("mov eax, offset .Lsecond", FIXED),
    "a read-only pointer": (data(".quad .Lsecond"), FIXED),
    "a packed pointer": (data(".byte 1; .quad .Lsecond", ".data"), FIXED),
    "a short pointer": (data(".long 1, .Lsecond, 1"), FIXED),
    "a relocated pointer": (data(".quad .Lsecond", ".data"), "-pie"),
    "a packed relocation": (data(".quad .Lsecond", ".data"), "-Wl,-z,pack-relative-relocs"),
    "an export": (".globl inner; .set inner, .Lsecond", "-rdynamic"),
    "another function's landing pad": (
        ".cfi_lsda 0x1b, .Lpads"
        + data(
            ".Lpads: .byte 0x1b; .long subject - .; .byte 0xff, 1, 4, 0, 1, 2, 0",
            '.gcc_except_table, "a"',
        ),
        "-pie",
    ),
}


def program_with(folder, body, *flags, subject=SUBJECT):
    text = subject + ".globl main\n" + function("main", f"{body}\nxor eax, eax; ret")
    return checking.build_assembly(folder, text, *flags)


def stripped(program):
    run("strip", "-o", output := program.with_name("stripped"), program)
    return output


def detours(result):
    record = read_record(load_image(result.output))
    return [at for each in record.functions for at in each.detours] if record else []


@pytest.fixture
def careless_planner(monkeypatch):
    """It sees no way in, so that only the proof stands in a detour's way."""
    monkeypatch.setattr(Entrances, "is_entry", lambda *_: True)
    monkeypatch.setattr(Entrances, "is_entered", lambda *_: False)
    monkeypatch.setattr(Detours, "_targets", frozenset())
    monkeypatch.setattr("bento.binary.flow.pinning.Pinning.reason", lambda *_: None)
    monkeypatch.setattr("bento.binary.facts.analyser.Analyser._find_helper", lambda *_: None)


def refusals(result):
    return " ".join(site.reason for site in result.sites if "not proved that way" in site.reason)


@pytest.mark.parametrize("way", WAYS_IN)
def test_the_planner_sees(tmp_path, way):
    body, flag = WAYS_IN[way]
    program = program_with(tmp_path, f"{CALLED} {body}", flag)
    result = bento.patch(stripped(program))
    assert code_symbols(program)["subject"].start not in detours(result)
    assert not refusals(result)


@pytest.mark.parametrize("way", WAYS_IN)
def test_the_proof_sees(tmp_path, careless_planner, way):
    body, flag = WAYS_IN[way]
    program = program_with(tmp_path, f"{CALLED} {body}", flag)
    second = code_symbols(program)["subject"].start + 2
    assert f"{second:#x}" in refusals(bento.patch(stripped(program)))


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        (CALLED, "-pie"),
        ("lea rax, [rip+subject]", "-pie"),
        ("mov eax, offset subject", FIXED),
        ("movabs rax, offset subject@GOTOFF", "-pie"),
        (data(".quad subject", ".data"), "-pie"),
        (data(".quad subject, main"), FIXED),
        (".globl subject", "-rdynamic"),
        # The table has left the code before the entry that would lead under the jump.
        (CALLED + table(".long", first=".Ltable"), "-pie"),
    ],
)
def test_an_entry_takes_a_jump_over_several_instructions(tmp_path, body, flag):
    program = program_with(tmp_path, body, flag)
    result = bento.patch(stripped(program))
    assert code_symbols(program)["subject"].start in detours(result) and result.is_proved


NO_ENTRIES = {
    "only jumped to": ("jmp 1f; jz subject; 1:", SUBJECT),
    "a case of a switch": (data(".quad subject, 1f") + "nop; 1:", SUBJECT),
    "in a frame": (CALLED, SUBJECT.replace("xor eax", ".cfi_def_cfa_offset 32; xor eax")),
}


@pytest.mark.parametrize("shape", NO_ENTRIES)
@pytest.mark.parametrize("guard", ["the planner", "the proof"])
def test_a_split_off_part_takes_none(tmp_path, request, shape, guard):
    if guard == "the proof":
        request.getfixturevalue("careless_planner")
    body, subject = NO_ENTRIES[shape]
    result = bento.patch(stripped(program_with(tmp_path, body, FIXED, subject=subject)))
    assert not detours(result)
    assert ("not at a function's entry" in refusals(result)) == (guard == "the proof")


@pytest.mark.parametrize(
    "command",
    ["g++ -O2", "g++ -O2 -fno-pie -no-pie", "g++ -O2 -mcmodel=large -fPIC", "clang++ -O2"],
)
def test_a_table_that_leads_into_a_cold_part(tmp_path, command):
    program = checking.build(tmp_path, "table_into_cold_part.cpp", command)
    for each in (program, stripped(program)):
        result = checking.check_by_running(each, "error 1\nerror -1\n", unstripped=program)
        assert not unconverted_but_pinned(result) and not refusals(result)


@pytest.mark.parametrize("value", ["1", "value"])
def test_a_landing_pad_in_another_part(tmp_path, value):
    command = f"clang++ -O2 -fbasic-block-sections=all -DVALUE={value}"
    program = checking.build(tmp_path, "rollback.cpp", command)
    for each in (program, stripped(program)):
        assert not refusals(checking.check_by_running(each, unstripped=program))


@pytest.mark.parametrize(
    "command",
    [
        "g++ -O2",
        "clang++ -O2",
        "clang++ -Os -fcf-protection -fno-pie -no-pie",
        "clang++ -O2 -static",
    ],
)
def test_a_destructor_is_converted_though_no_jump_fits_in_it(tmp_path, command):
    program = checking.build(tmp_path, "rollback.cpp", f"{command} -DVALUE=value")
    result = checking.check_by_running(program)
    assert not unconverted(result)
    # With the old flushes made traps, it runs only if the exception reaches the new ones.
    image = load_image(result.output)
    contents = bytearray(image.data)
    for site in (site for site in result.sites if site.kind == "clflush"):
        if site.address not in (at + n for at in detours(result) for n in range(5)):
            contents[image.offset_of(site.address)] = 0xCC
    assert run(rewritten(result.output, contents)).stdout == "ok\n"


def rewritten(output, contents):
    (path := output.with_name("changed")).write_bytes(contents)
    path.chmod(0o755)
    return path


def test_the_code_behind_a_moved_landing_pad_is_proved(tmp_path):
    program = checking.build(tmp_path, "rollback.cpp", "clang++ -O2 -DVALUE=value")
    output = bento.patch(program).output
    image = load_image(output)
    gate, contents = landing_pads(image, UnwindTable(image)).targets[-1], bytearray(image.data)
    flush = contents.index(bytes.fromhex("660fae"), image.offset_of(gate))
    contents[flush : flush + 4] = bytes.fromhex("0f1f4000")
    assert [each.risk for each in prove(program, rewritten(output, contents)).unproved] == [
        "durability"
    ]


def test_the_proof_takes_no_bounds_from_the_record(tmp_path):
    """The record says that a function starts in the middle of one, and moves the jump there."""
    body = "nop; nop; nop; nop; nop; xor eax, eax; mov [rdi], rax; clflush [rdi]; sfence; ret"
    program = program_with(tmp_path, "", "-pie", subject=function("subject", body))
    output = bento.patch(program).output
    image, start = load_image(output), code_symbols(program)["subject"].start
    contents, at = bytearray(image.data), image.offset_of(start)
    (distance,) = struct.unpack_from("<i", contents, at + 1)
    contents[at : at + 6] = b"\x90\xe9" + struct.pack("<i", distance - 1)
    note = image.section(RECORD_SECTION)
    text = contents[note.offset : note.offset + note.size]
    for field in ('"start":%d', '"detours":[%d]'):
        text = text.replace((field % start).encode(), (field % (start + 1)).encode())
    contents[note.offset : note.offset + note.size] = text
    (refused,) = prove(program, rewritten(output, contents)).unproved
    assert "not at a function's entry" in refused.message


@pytest.mark.parametrize("flags", ["-pie", "-static", "-static-pie"])
def test_no_segment_gains_a_permission(tmp_path, flags):
    program = program_with(tmp_path, "", flags)
    result = bento.patch(program)
    old, new = load_image(program), load_image(result.output)
    assert [s.flags for s in new.loads] == [*(s.flags for s in old.loads), abi.PF_R | abi.PF_X]
    assert not any("strip" in warning for warning in result.warnings)
    for load, permission in ((new.loads[0], abi.PF_X), (new.loads[-1], abi.PF_W)):
        contents = bytearray(new.data)
        contents[new.header.segments_offset + new.segments.index(load) * abi.SEGMENT.size + 4] |= (
            permission
        )
        proof = prove(program, rewritten(result.output, contents))
        assert proof.verdict == "violation" and f"segment at {load.address:#x}" in proof.faults[0]


def test_the_proof_tells_its_progress_and_what_it_trusts(tmp_path):
    program, told = program_with(tmp_path, "", "-pie"), []
    proof = prove(program, bento.patch(program).output, progress=lambda *now: told.append(now))
    assert told == [(0, 1), (1, 1)] and proof.trusted == ["bento's start-up code"]


@pytest.mark.parametrize(
    ("start", "offset"),
    [("mov eax, esi; mov ecx, 7", 2), ("mov rdx, rdi; mov ecx, 7; mov [rdx], rax", 0)],
    ids=["where it gains as much", "not where it loses what was known"],
)
def test_a_jump_within_one_instruction_is_preferred(tmp_path, start, offset):
    flush = "clflush [rdi]; sfence; ret"
    subject = function("subject", f"{start}; {flush}".replace("; mov [rdx]", "; sfence; mov [rdx]"))
    program = program_with(tmp_path, "", "-pie", subject=subject)
    assert detours(bento.patch(program)) == [code_symbols(program)["subject"].start + offset]


@pytest.mark.parametrize("hashes", ["gnu", "sysv"])
def test_an_export_is_known_without_section_headers(tmp_path, hashes):
    flags = ("-shared", f"-Wl,--hash-style={hashes}")
    library = program_with(tmp_path, ".globl subject", *flags)
    run("llvm-objcopy", "--strip-sections", library, bare := tmp_path / "bare")
    assert detours(bento.patch(bare)) == [code_symbols(library)["subject"].start]


def test_the_proof_refuses_code_that_the_dynamic_linker_writes_to(tmp_path, careless_planner):
    subject = function(
        "subject", "movabs rax, offset main; mov [rdi], rax; clflush [rdi]; sfence; ret"
    )
    program = program_with(tmp_path, "", "-Wl,-z,notext", subject=subject)
    assert "dynamic linker" in refusals(bento.patch(program))
