"""The primitives, and their machine code from pmruntime/redirect/routines.S."""

from functools import cache
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from iced_x86 import Register

from bento.binary.flow.instructions import Reg
from bento.support.files import shipped


class Primitive(NamedTuple):
    arguments: tuple[Reg, ...] = ()
    copies: bool = False

    @property
    def length(self) -> Reg | None:
        """The register of its length argument."""
        return self.arguments[-1] if len(self.arguments) > 1 else None


_RANGE, _COPY = (Register.RDI, Register.RSI), (Register.RDI, Register.RSI, Register.RDX)
PRIMITIVES = {
    "persist": Primitive(_RANGE),
    "persist-line": Primitive((Register.RDI,)),
    "flush": Primitive(_RANGE),
    "drain": Primitive(),
    "copy": Primitive(_COPY, copies=True),
    "copy-persist": Primitive(_COPY, copies=True),
}


@cache
def routine(primitive: str) -> bytes:
    with shipped("pmruntime/redirect.o").open("rb") as file:
        section = ELFFile(file).get_section_by_name(f".text.{primitive.replace('-', '_')}")
        assert section is not None
        return bytes(section.data())
