"""Builds a function, patches it, and changes bytes of its new code."""

import bento
from bento.binary.elf import load_image, read_record
from tests import tools
from tests.rewriting.rewriter.building import assembly_file, function

SFENCE, MFENCE, NOP, CLWB, FULL = "0faef8", "0faef0", "0f1f00", "660fae37", "f0830c2400"


def patched_function(folder, body, others="", **options):
    """Returns the program, whose function `commit` has this body, and its patched form."""
    text = function("commit", body) + others
    text += ".globl main\n" + function("main", "xor eax, eax; ret")
    program = tools.compile_program(folder / "main", assembly_file(folder / "main.s", text))
    return program, bento.patch(program, **{"cpu": "intel", **options}).output


def tamper(output, old, new, occurrence=0):
    image, old = load_image(output), bytes.fromhex(old)
    (start, size), data = read_record(image).functions[0].code, bytearray(image.data)
    places = [
        at
        for at in range(image.offset_of(start), image.offset_of(start) + size)
        if data.startswith(old, at)
    ]
    data[places[occurrence] : places[occurrence] + len(old)] = bytes.fromhex(new)
    output.unlink()
    output.write_bytes(data)
