"""Compiler options that break the usual picture of a call."""

from pathlib import Path

import pytest

import bento
from bento.binary.facts.registers import FreeRegisters
from tests import tools

PROGRAMS = Path(__file__).parent / "programs"
NO_CET = "-fcf-protection=none"
GCC_MODES = [
    f"-mfunction-return=thunk {NO_CET}",
    f"-mfunction-return=thunk-inline {NO_CET}",
    f"-mforce-indirect-call -mindirect-branch=thunk {NO_CET}",
    "-mforce-indirect-call",
    "-mforce-indirect-call -fno-pie -no-pie",
    "-mcmodel=large",
    "-mcmodel=large -fno-pie -no-pie",
]
RECORDS = """
#include <cstdio>
#include <cstring>
#include <immintrin.h>
#include <libpmem.h>
#include <stdexcept>
#include <vector>
alignas(64) char pool[8192], record[4096] = "kept";
[[gnu::noinline]] void flush_one(std::vector<char> &lines, size_t at) {
    _mm_clflush(&lines.at(at));
}
[[gnu::noinline]] void save(size_t size) {
    memcpy(pool, record, size); pmem_persist(pool, size); puts(pool);
}
[[gnu::noinline]] void flush_all(std::vector<char> &lines, size_t size) {
    for (size_t at = 0; at < size; at += 64) flush_one(lines, at);
    _mm_mfence();
}
int main(int count, char **) {
    std::vector<char> lines(128);
    save(4096 * count);
    try { flush_all(lines, 192 * count); }
    catch (const std::out_of_range &) { _mm_mfence(); puts("caught"); }
}
"""


def records(folder, compiler, *options):
    (folder / "records.cpp").write_text(RECORDS)
    words = ["-O2", folder / "records.cpp", *options, "-lpmem"]
    return tools.compile_program(folder / "records", *words, compiler=compiler)


def patched_like(program, **options):
    result = bento.patch(program, **options)
    assert tools.run(result.output).stdout == tools.run(program).stdout
    return result


@pytest.mark.parametrize("mode", GCC_MODES)
@pytest.mark.parametrize("guard", ["the rule", "the proof"])
def test_r11_survives_a_call_that_gcc_can_see_through(tmp_path, monkeypatch, mode, guard):
    source = PROGRAMS / "kept_registers.c"
    program = tools.compile_program(tmp_path / "main", "-O2", source, *mode.split())
    if guard == "the proof":
        monkeypatch.setattr(FreeRegisters, "before", lambda *_: [11])
    result = patched_like(program)
    assert result.is_changed
    assert guard == "the proof" or not any("stronger form" in w for w in result.warnings)


@pytest.mark.parametrize("assumption", ["unordered-copies", "persistent-caches"])
def test_load_hardening_still_finds_its_return_addresses(tmp_path, assumption):
    patched_like(records(tmp_path, "clang++", "-mspeculative-load-hardening"), assume=[assumption])


def test_a_section_for_each_block(tmp_path):
    program = records(tmp_path, "clang++", "-fbasic-block-sections=all")
    assert patched_like(program, cpu="intel").is_changed


@pytest.mark.parametrize(("mark", "inlined"), [("-Wl,-z,shstk", False), (NO_CET, True)])
def test_a_helper_that_throws_is_not_inlined_under_a_shadow_stack(tmp_path, mark, inlined):
    sites = patched_like(records(tmp_path, "g++", mark)).sites
    assert [bool(site.copies) for site in sites if site.kind == "clflush"] == [inlined]


def test_libpmem_linked_in_and_stripped_keeps_its_deep_flushes(tmp_path):
    source = "#include <libpmem.h>\nint main(int n, char **w) { pmem_deep_flush(w, n); }"
    libraries = ["-l:libpmem.a", "-l:libndctl.so.6", "-l:libdaxctl.so.1"]
    tools.run("gcc", "-s", "-xc", "-", *libraries, "-o", tmp_path / "main", input=source)
    with pytest.raises(bento.BentoError, match="deep flushes"):
        bento.patch(tmp_path / "main", assume=["persistent-caches"])
