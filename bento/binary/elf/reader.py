"""A bounds-checked cursor over the memory image, for the unwind tables' encodings."""

from bento.binary.elf.image import Image

OMITTED = 0xFF
PC_RELATIVE, INDIRECT = 0x10, 0x80
FIXED_SIZES = {0: 8, 2: 2, 3: 4, 4: 8, 10: 2, 11: 4, 12: 8}
_ULEB, _SLEB = 1, 9


class Reader:
    def __init__(self, image: Image, address: int) -> None:
        self._image = image
        segment = image.segment_at(address)
        if segment is None:
            raise image.damaged(f"an unwind table points at {address:#x}, outside the file")
        self._bias = segment.offset - segment.address
        self._end = segment.address + segment.file_size
        self.address = address

    def integer(self, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def take(self, size: int) -> bytes:
        if not 0 <= size <= self._end - self.address:
            raise self._image.damaged(f"an unwind table ends early, at {self.address:#x}")
        offset = self.address + self._bias
        self.address += size
        return self._image.data[offset : offset + size]

    def leb128(self, *, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 140, 7):
            byte = self.integer(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (1 << shift + 7) if signed and byte & 0x40 else value
        raise self._image.damaged(f"an unwind table has an endless number at {self.address:#x}")

    def text(self) -> str:
        characters: list[str] = []
        while len(characters) < 16 and (byte := self.integer(1)):
            characters.append(chr(byte))
        return "".join(characters)

    def encoded(self, encoding: int) -> int:
        """A value in one of DWARF's exception-handling encodings. Zero stays zero."""
        place, form = self.address, encoding & 15
        if form in (_ULEB, _SLEB):
            value = self.leb128(signed=form == _SLEB)
        elif form in FIXED_SIZES and encoding & 0x70 in (0, PC_RELATIVE):
            value = self.integer(FIXED_SIZES[form], signed=form > 8)
        else:
            raise self._image.damaged(f"unknown unwind encoding {encoding:#x} at {place:#x}")
        return (value + place) % (1 << 64) if value and encoding & 0x70 == PC_RELATIVE else value
