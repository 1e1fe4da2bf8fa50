"""No backtrace is lost in new code, and its frames can be named."""

import re
from pathlib import Path

import pytest

import bento
from bento.binary.elf import load_image
from bento.binary.elf.frames import RSP, UNKNOWN_ROW, Row
from bento.binary.flow import Program
from bento.rewriting.output.unwinding import _lowered
from tests.tools import compile_program, run

SOURCE = Path(__file__).parent / "programs/realigned.c"


def test_a_pointer_is_tested_in_a_realigned_frame(tmp_path):
    program = compile_program(tmp_path / "main", "-O2", "-rdynamic", SOURCE)
    output = bento.patch(program, cpu="intel").output
    (old_frame, before), (frame, after) = (run(p).stdout.splitlines() for p in (program, output))
    (_, old_steps), (lost, steps) = (map(int, re.findall(r"\d+", each)) for each in (before, after))
    assert lost == 0 and steps > old_steps
    # As the manual says, only the symbol table has the copy's name.
    offset = re.search(r"\(\+(0x\w+)\)", frame)[1]
    assert "(update+" in old_frame
    assert run("addr2line", "-f", "-e", output, offset).stdout.startswith("update.bento\n")


def test_code_that_is_unwound_by_its_address_stays(tmp_path):
    program = Program(load_image(compile_program(tmp_path / "main", "-O2", SOURCE)))
    (update,) = program.layout.functions_matching(re.compile(b"update"))
    assert "unwind entry" in program.function_at(program.image.section(".plt").address).pinned
    assert not program.function_at(update.address).pinned


@pytest.mark.parametrize(
    ("old", "new"),
    [("0f03767806", "0f03767806"), ("0f057710062308", "0f0777102308062308"), ("0f0377101a", None)],
    ids=["through rbp", "through rsp", "in some other way"],
)
def test_a_frame_that_an_expression_finds_below_a_saved_register(old, new):
    expected = Row(RSP, expression=bytes.fromhex(new)) if new else UNKNOWN_ROW
    assert _lowered(Row(RSP, expression=bytes.fromhex(old)), 8) == expected
