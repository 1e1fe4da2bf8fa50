"""Where a function keeps its return address at one instruction, from its call frame information."""

from typing import NamedTuple

from bento.binary.elf.reader import Reader
from bento.binary.elf.unwind import UnwindTable

_RBP, _RSP, _RETURN_ADDRESS = 6, 7, 16
_BASES = {_RSP: 1, _RBP: 2}  # enum frame_base
_ADVANCE_SIZES = {0x02: 1, 0x03: 2, 0x04: 4}


class FrameRule(NamedTuple):
    """The caller's stack begins at `base` plus `size`. A zero base ends the call path."""

    base: int = 0
    size: int = 0
    saved_rbp: int = 0


AT_ENTRY = FrameRule(_BASES[_RSP], 8)


class _Row(NamedTuple):
    register: int = -1
    offset: int = 0
    saved: dict[int, int | None] = {}  # noqa: RUF012 - never changed in place

    def with_saved(self, register: int, offset: int | None) -> "_Row":
        return self._replace(saved={**self.saved, register: offset})


class CallFrames(UnwindTable):
    def rule_at(self, address: int) -> FrameRule:
        entry, _ = self.around(address)
        if entry is None or not entry.start <= address < entry.end:
            return FrameRule()
        starts, places = self._index
        description = Reader(self._image, int(places[starts.searchsorted(address, "right") - 1]))
        description_end = description.integer(4) + description.address
        common = Reader(self._image, description.address - description.integer(4))
        encoding = self._common[common.address].address_encoding
        common_end = common.integer(4) + common.address
        common.integer(4)
        version, augmentation = common.integer(1), common.text()
        if not augmentation.startswith("z") or "S" in augmentation:
            return FrameRule()
        code_unit, data_unit = common.leb128(), common.leb128(signed=True)
        _ = common.integer(1) if version == 1 else common.leb128()
        common.address = common.leb128() + common.address
        description.encoded(encoding)
        description.encoded(encoding & 15)
        description.address = description.leb128() + description.address

        distance = (address - entry.start) // max(code_unit, 1)
        initial = _interpret(common, common_end, _Row(), 0, data_unit)
        row = _interpret(description, description_end, initial, distance, data_unit)
        saved_rbp = row.saved.get(_RBP, 0)
        if (
            row.saved.get(_RETURN_ADDRESS) != -8
            or saved_rbp is None
            or not 0 <= row.offset < 1 << 30
        ):
            return FrameRule()
        if not -(1 << 16) < saved_rbp <= 0:
            return FrameRule()
        return FrameRule(_BASES.get(row.register, 0), row.offset, saved_rbp)


def _interpret(code: Reader, end: int, initial: _Row, distance: int, unit: int) -> _Row:
    """Run DWARF's call frame instructions. What needs an expression is marked as unknown."""
    row, remembered = initial, []
    while code.address < end and distance >= 0:
        opcode = code.integer(1)
        family, operand = divmod(opcode, 64)
        if family == 1 or opcode in _ADVANCE_SIZES:
            distance -= operand if family else code.integer(_ADVANCE_SIZES[opcode])
        elif family == 2 or opcode in (0x05, 0x11):  # offset
            register = operand if family else code.leb128()
            row = row.with_saved(register, code.leb128(signed=opcode == 0x11) * unit)
        elif family == 3 or opcode in (0x06, 0x08):  # restore, same_value
            register = operand if family else code.leb128()
            row = row.with_saved(register, initial.saved.get(register, 0))
        elif opcode in (0x07, 0x09, 0x10, 0x16):  # undefined, register, expressions
            row = row.with_saved(code.leb128(), None)
            length = 0 if opcode == 0x07 else code.leb128()
            code.address += length if opcode >= 0x10 else 0
        elif opcode == 0x0A:
            remembered.append(row)
        elif opcode == 0x0B and remembered:
            row = remembered.pop()
        elif opcode == 0x0C:  # def_cfa
            row = row._replace(register=code.leb128(), offset=code.leb128())
        elif opcode == 0x0D:
            row = row._replace(register=code.leb128())
        elif opcode == 0x0E:
            row = row._replace(offset=code.leb128())
        elif opcode == 0x0F:  # def_cfa_expression
            code.address = code.leb128() + code.address
            row = row._replace(register=-1)
        elif opcode == 0x2E:  # GNU_args_size
            code.leb128()
        elif opcode:
            return _Row()
    return row
