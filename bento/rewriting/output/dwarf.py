"""Writes the numbers of the unwind tables."""

from bento.binary.elf.reader import FIXED_SIZES, PC_RELATIVE

RELATIVE_32 = PC_RELATIVE | 0x0B


def leb128(value: int, *, signed: bool = False) -> bytes:
    octets = bytearray()
    while not (-64 <= value < 64 if signed else value < 128):
        octets.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*octets, value & 0x7F])


def encoded(value: int, encoding: int, place: int = 0) -> bytes:
    """A field at `place`. Zero stays zero."""
    size = FIXED_SIZES[encoding & 15]
    if value and encoding & 0x70 == PC_RELATIVE:
        return (value - place).to_bytes(size, "little", signed=True)
    return value.to_bytes(size, "little")
