"""`bento patch --redirect`."""

import json

import pytest

import bento
from bento.binary.elf import load_image, read_record
from bento.rewriting.redirect import PRIMITIVES
from tests import tools
from tests.pmruntime.library import PROGRAMS
from tests.tools import compile_program, external, run

HELPERS = {
    "persist": "persist",
    "persist_int": "persist",
    "persist_with_status": "persist",
    "persist_line": "persist-line",
    "write_back": "flush",
    "drain": "drain",
    "copy_persist": "copy-persist",
    "copy": "copy",
}
EVERY_HELPER = [f"{symbol}={primitive}" for symbol, primitive in HELPERS.items()]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    output = tmp_path_factory.mktemp("helpers") / "helpers"
    return compile_program(output, "-O2", PROGRAMS / "helpers.c")


@pytest.fixture(scope="module")
def registers(tmp_path_factory):
    return compile_program(tmp_path_factory.mktemp("registers") / "main", PROGRAMS / "registers.c")


def verify(program, folder, redirect, **options):
    bento.patch(program, folder / "patched", redirect=redirect, **options)
    return bento.verify(program, folder / "patched", [folder / "pool"])


@pytest.mark.parametrize(
    "build", ["gcc -O0", "gcc -O2 -fcf-protection", "gcc -O3 -static", "clang -O2 -no-pie"]
)
def test_verify_accepts_true_assertions(tmp_path, build):
    compiler, *flags = build.split()
    program = compile_program(tmp_path / "main", *flags, PROGRAMS / "helpers.c", compiler=compiler)
    result = verify(program, tmp_path, EVERY_HELPER)
    assert result.passed, result.to_json()
    assert result.before["clflush"] > 0 == result.after["clflush"] == result.after["mfence"]
    assert load_image(tmp_path / "patched").needed == load_image(program).needed


def test_e9patch_carries_the_routines_too(program, tmp_path):
    external("E9PATCH", "the e9patch program")
    result = verify(program, tmp_path, EVERY_HELPER, backend="e9patch")
    assert result.passed and result.after["clflush"] == 0, result.to_json()


@pytest.mark.parametrize(
    "claim",
    ["persist=drain", "persist_int=persist-line", "persist_int=flush", "persist_and_count=persist"],
)
def test_verify_refutes_false_assertions(program, tmp_path, claim):
    result = verify(program, tmp_path, [claim])
    assert result.violations, result.to_json()


@pytest.mark.parametrize("helper", ["wide", "narrow"])
@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_a_routine_keeps_every_register_at_every_alignment(registers, tmp_path, primitive, helper):
    bento.patch(registers, tmp_path / "patched", redirect=[f"{helper}={primitive}"])
    run(tmp_path / "patched", helper, "copies" if PRIMITIVES[primitive].copies else "flushes")


def test_the_register_check_can_fail(registers):
    assert "wrong bytes" in run(registers, "wide", "copies", status=1).stdout


def test_the_command_reports_and_records_a_redirect(program, tmp_path):
    output, again = tmp_path / "patched", tmp_path / "again"
    done = tools.bento("patch", program, "-o", output, "--redirect", "persist=persist", "--json")
    document = json.loads(done.stdout)
    [redirect] = document["redirects"]
    assert (redirect["symbol"], redirect["primitive"]) == ("persist", "persist")
    assert read_record(load_image(output)).extra["redirects"] == [redirect]
    inside = [site for site in document["sites"] if site["function"] == "persist"]
    assert inside and all("redirected" in site["reason"] and not site["copies"] for site in inside)

    bento.patch(output, again, redirect=["persist=persist"])
    assert again.read_bytes() == output.read_bytes()
    with pytest.raises(bento.BentoError, match="patched this file already"):
        bento.patch(output, again, redirect=["drain=drain"])


def test_a_stripped_helper_is_named_by_its_address(program, tmp_path):
    [redirect] = bento.patch(program, dry_run=True, redirect=["copy=copy"]).redirects
    run("strip", program, "-o", tmp_path / "stripped")
    assert verify(tmp_path / "stripped", tmp_path, [f"{redirect['address']:#x}=copy"]).passed


def test_cpp_names_need_their_parameters_only_when_overloaded(tmp_path):
    source = tmp_path / "names.cpp"
    source.write_text(
        "namespace pm { void sync(char *, long) {} void sync(char *) {} void fence() {} }"
    )
    library = compile_program(tmp_path / "libnames.so", "-shared", "-fPIC", source, compiler="g++")
    requests = ["pm::fence=drain", "pm::sync(char*, long)=persist", "_ZN2pm4syncEPc=persist-line"]
    assert len(bento.patch(library, dry_run=True, redirect=requests).redirects) == 3
    with pytest.raises(bento.BentoError, match="ambiguous"):
        bento.patch(library, dry_run=True, redirect=["pm::sync=persist"])


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        (["persist"], "expected SYMBOL=PRIMITIVE"),
        (["persist=presist"], "did you mean 'persist'"),
        (["absent=persist"], "no function has this name"),
        (["printf=persist"], "it is imported"),
        (["0x3=persist"], "no function starts at 0x3"),
        (["persist=persist", "persist=flush"], "two different primitives"),
    ],
)
def test_a_bad_request_is_named_and_writes_nothing(program, tmp_path, requests, message):
    with pytest.raises(bento.BentoError, match=message):
        bento.patch(program, tmp_path / "patched", redirect=requests)
    assert not list(tmp_path.iterdir())
