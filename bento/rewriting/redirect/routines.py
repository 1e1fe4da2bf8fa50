"""The primitives, and their machine code from pmruntime/redirect/routines.S."""

from functools import cache
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from iced_x86 import Register

from bento.binary.flow.instructions import Reg
from bento.support.files import shipped


class Primitive(NamedTuple):
    length: Reg | None = None  # the register of its length argument
    copies: bool = False


PRIMITIVES = {
    "persist": Primitive(Register.RSI),
    "persist-line": Primitive(),
    "flush": Primitive(Register.RSI),
    "drain": Primitive(),
    "copy": Primitive(Register.RDX, copies=True),
    "copy-persist": Primitive(Register.RDX, copies=True),
}


@cache
def routine(primitive: str) -> bytes:
    with shipped("pmruntime/redirect.o").open("rb") as file:
        section = ELFFile(file).get_section_by_name(f".text.{primitive.replace('-', '_')}")
        assert section is not None
        return bytes(section.data())
