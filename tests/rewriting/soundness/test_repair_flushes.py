"""A repair flushes just the lines that a store wrote, and changes no register that is in use."""

import re
from pathlib import Path

import pytest
from iced_x86 import MemorySizeExt

import bento
from bento.binary.elf import Symbols, load_image
from bento.binary.flow import Program
from bento.editing import edits
from bento.editing.edits import Edit, apply_edits
from bento.editing.writing import new_record
from bento.rewriting.rules.ops import Clwb, FlushedCopy, FlushedString
from tests.rewriting.rewriter.building import case
from tests.rewriting.rewriter.execution import LINE, POOL, execute
from tests.rewriting.soundness import checking

FIRST_LINE = POOL.start + 4096
SAVE = bytes.fromhex("488d642480")  # lea rsp, [rsp-128]
# So that a changed register changes the result.
USE_ALL = "; ".join(f"lea rax, [{r}+rax*2]" for r in "rcx rdx rsi rdi r8 r9 r10 r11".split())
ENDINGS = {"nothing free": USE_ALL, "r10 free": f"xor r10d, r10d; {USE_ALL}"}
# The input is the mask, or the count. A setup, the store, and the lines that each input writes.
BYTES = {0: [], 1: [0], 1 << 31: [0], 1 << 32: [1], 1 << 63 | 2: [0, 1]}
WORDS = {0: [], 0xF0: [], 1: [0], 8: [1], 0xF6: [0, 1]}
PAIR = {0: [], 4: [], 1: [0], 2: [1], 3: [0, 1]}
SIGNS = {0: [], 1 << 31: [0], 1 << 63: [1], 1 << 63 | 1 << 31: [0, 1]}
COUNTS = {0: [], 1: [0], 4: [0], 5: [0, 1], 13: [0, 1, 2]}
STORES = {
    "bytes": ("kmovq k1, rsi", "vmovdqu8 [rdi+32]{k1}, zmm0", BYTES),
    "indexed words": ("kmovq k2, rsi; mov r8d, 5", "vmovdqu64 [rdi+r8*8+8]{k2}, ymm0", WORDS),
    "two words": ("kmovq k1, rsi", "vmovdqu64 [rdi+56]{k1}, xmm0", PAIR),
    "one double": ("kmovq k1, rsi", "vmovsd [rdi+64]{k1}, xmm0", {0: [], 2: [], 1: [1]}),
    "by signs": ("vmovq xmm1, rsi", "vpmaskmovd [rdi+60], ymm1, ymm0", SIGNS),
    "string": ("add rdi, 32; mov rcx, rsi", "rep stosq", COUNTS),
}


def repaired(folder, stepper, setup, store, ending):
    """Returns the program, its repaired form, and the reasons why that could not be made."""
    body = f"mov eax, 0; and rdi, -64; {setup}; the_store: {store}; {ending}; ret"
    original = checking.build_assembly(folder, case("writes", body), stepper)
    program, output = Program(load_image(original)), folder / "repaired"
    (symbol,) = Symbols(program.image).matching(re.compile(b"the_store"))
    instruction = program.function_at(symbol.address).instructions[symbol.address]
    size = MemorySizeExt.size(instruction.decoded.memory_size)
    if "stos" in store:
        edit = Edit(instruction, replaces=True, op=FlushedString())
    elif "call" in store:
        edit = Edit(instruction, replaces=True, op=FlushedCopy("strcpy" in store))
    else:
        edit = Edit(instruction, after=(Clwb(instruction), Clwb(instruction, size - 1)))
    failed = apply_edits(program, [edit], output, new_record("repair"), for_any_cpu=True)
    return original, output, list(failed.values())


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("name", STORES)
def test_only_the_lines_that_were_written_are_flushed(tmp_path, stepper, name, ending):
    setup, store, lines = STORES[name]
    original, output, failed = repaired(tmp_path, stepper, setup, store, ENDINGS[ending])
    proof = bento.verify(original, output, static=True)
    assert not failed and proof.passed
    assert ("flush_string" if name == "string" else "flush_element") in proof.trusted
    assert (SAVE in output.read_bytes()) == (ending == "nothing free")
    if "kmov" in setup and "avx512bw" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512")
    before, after = execute(original, lines), execute(output, lines)
    for value, written in lines.items():
        run = after["writes", value]
        flushed = {event.address for event in run.events if event.kind == "clwb"}
        assert flushed == {FIRST_LINE + LINE * line for line in written}
        assert run.result == before["writes", value].result


@pytest.mark.parametrize(
    ("setup", "store", "ending", "reason"),
    [
        ("nop", "vpcompressd [rdi]{k1}, zmm0", "nop", "could fault"),
        ("nop", "bts [rdi], rsi", "nop", "could fault"),
        ("cmp rsi, 1", "rep stosb", "setb al", "flags are in use"),
        ("nop", "addr32 rep stosb", "nop", "32 bits"),
    ],
)
def test_what_cannot_be_flushed_safely_is_refused(tmp_path, stepper, setup, store, ending, reason):
    (why,) = repaired(tmp_path, stepper, setup, store, ending)[2]
    assert reason in why


def test_the_proof_refuses_a_plain_flush_after_a_masked_store(tmp_path, stepper, monkeypatch):
    monkeypatch.setattr(edits, "fitted", lambda draft, node, op: op)
    (why,) = repaired(tmp_path, stepper, *STORES["bytes"][:2], "nop")[2]
    assert "may fault" in why


@pytest.mark.parametrize("name", ["memcpy", "memmove", "memset", "strcpy", "strncpy"])
def test_the_range_of_each_copying_function_is_flushed(tmp_path, stepper, name):
    """Each writes eight bytes, and only the last of them lies in the second line."""
    setup = "mov qword ptr [rdi+512], -1; mov byte ptr [rdi+519], 0; lea rsi, [rdi+512]"
    setup += "; add rdi, 57; mov edx, 8; push rbx"
    original, output, failed = repaired(tmp_path, stepper, setup, f"call {name}@PLT", "pop rbx")
    assert not failed and "flush_range" in bento.verify(original, output, static=True).trusted
    before, after = (execute(each)["writes", 0] for each in (original, output))
    flushed = {event.address for event in after.events if event.kind == "clwb"}
    assert flushed == {FIRST_LINE, FIRST_LINE + LINE} and after.result == before.result
