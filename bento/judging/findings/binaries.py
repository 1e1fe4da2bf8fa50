"""What a report needs from a traced ELF file: names, source lines and instructions."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from iced_x86 import (
    Decoder,
    FlowControl,
    Formatter,
    FormatterSyntax,
    Instruction,
    Mnemonic,
    Register,
)

from bento.binary.elf import (
    Image,
    SourceFrame,
    Symbols,
    debug_file,
    demangle,
    load_image,
    read_record,
    source_frames,
)
from bento.binary.isa import written_memory
from bento.support.errors import BentoError

_LARGEST_HELPER = 1024
_LARGEST_LISTED = 1 << 16
_LONGEST_INSTRUCTION = 15
_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)


class Body(NamedTuple):
    stores: int  # instructions, to anything but its own stack frame
    calls: bool


class Binary:
    """Code that bento moved is described as the code that it came from."""

    def __init__(self, image: Image, addresses: Iterable[int]) -> None:
        self.image = image
        self.record = read_record(image)
        self._symbols = Symbols(image)
        origins = {self._origin(at) for address in addresses for at in self.inlined_path(address)}
        self._frames = source_frames(debug_file(image), origins)
        self._names = {origin: self._name(origin) for origin in origins}
        self._bodies: dict[int, Body | None] = {}

    def inlined_path(self, address: int) -> list[int]:
        """The address, then the call that it replaced if format 1 inlined a helper there."""
        moved = self.record.moved_at(address) if self.record and self.record.format == 1 else None
        return [address, moved.caller] if moved and moved.caller else [address]

    def describe(self, address: int) -> tuple[str, tuple[SourceFrame, ...]]:
        origin = self._origin(address)
        return self._names[origin], tuple(self._frames.get(origin, ()))

    def body(self, address: int) -> Body | None:
        """What the function around an address does, if it is small enough to be a helper."""
        if address not in self._bodies:
            self._bodies[address] = self._read_body(self._origin(address))
        return self._bodies[address]

    def is_store(self, address: int) -> bool:
        code = self._decode(address, _LONGEST_INSTRUCTION) if self.image.is_code(address) else []
        return bool(code and written_memory(code[0]))

    def listing(self, address: int, context: int) -> list[tuple[int, str, bool]]:
        """(address, text, whether it holds `address`) for the instructions around it."""
        if not self.image.is_code(address):
            return []
        symbol = self._symbols.containing(address)
        start = self._start_of_new_code(address) or (symbol.address if symbol else address)
        if address - start > _LARGEST_LISTED:
            start = address
        code = self._decode(start, address - start + (context + 1) * _LONGEST_INSTRUCTION)
        index = sum(instruction.next_ip <= address for instruction in code)
        if index == len(code) or code[index].mnemonic == Mnemonic.INT3:
            return [(address, "(bento patch has replaced this instruction)", True)]
        formatter = Formatter(FormatterSyntax.INTEL)
        formatter.hex_prefix, formatter.hex_suffix, formatter.uppercase_hex = "0x", "", False
        formatter.space_after_operand_separator, formatter.branch_leading_zeros = True, False
        return [
            (instruction.ip, formatter.format(instruction), instruction.ip == code[index].ip)
            for instruction in code[max(index - context, 0) : index + context + 1]
        ]

    def _start_of_new_code(self, address: int) -> int | None:
        """An instruction boundary a little before an address in code that bento wrote."""
        start = None
        while self.record and (run := self.record.moved_at(start - 1 if start else address)):
            start = run.start
            if not 0 < start > address - _LARGEST_HELPER:
                break
        return start

    def _origin(self, address: int) -> int:
        return self.record.origin_of(address) if self.record else address

    def _name(self, address: int) -> str:
        symbol = self._symbols.containing(address) if self.image.is_code(address) else None
        return demangle(symbol.name) if symbol else ""

    def _decode(self, start: int, size: int) -> list[Instruction]:
        return list(Decoder(64, self.image.read(start, size), ip=start))

    def _read_body(self, address: int) -> Body | None:
        symbol = self._symbols.containing(address) if self.image.is_code(address) else None
        if symbol is None or symbol.size > _LARGEST_HELPER:
            return None
        code = self._decode(symbol.address, symbol.size)
        for run in self.record.moved if self.record else ():
            if not (run.caller or run.role) and 0 <= run.origin - symbol.address < symbol.size:
                code += self._decode(run.start, run.size)
        calls = any(instruction.flow_control in _CALLS for instruction in code)
        return Body(sum(map(stores_off_the_stack, code)), calls)


def stores_off_the_stack(instruction: Instruction) -> bool:
    """A guess from the base register, which is good enough to describe code but not to edit it."""
    return any(
        used.base not in (Register.RSP, Register.RBP) for used in written_memory(instruction)
    )


def open_traced(path: str, sha256: str = "") -> Image:
    """Refuse a file that was rebuilt since the trace: its names would be wrong."""
    try:
        image = load_image(path)
    except ValueError as error:
        raise BentoError(f"{path}: it is not a possible path") from error
    if sha256 and hashlib.sha256(image.data).hexdigest() != sha256:
        raise BentoError(f"{path} has changed since it was traced")
    return image
