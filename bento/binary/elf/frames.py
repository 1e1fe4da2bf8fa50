"""Call frame information: where the caller's registers are, at each instruction of a function."""

from bisect import bisect_right
from typing import NamedTuple

from bento.binary.elf.image import Image, Span
from bento.binary.elf.reader import Reader
from bento.binary.elf.unwind import FrameEntry, UnwindTable

RBP, RSP, RETURN_ADDRESS = 6, 7, 16
_ADVANCE_SIZES = {0x02: 1, 0x03: 2, 0x04: 4}


class Row(NamedTuple):
    """The caller's stack begins at `register` plus `offset`, or where `expression` says."""

    register: int = -1
    offset: int = 0
    expression: bytes = b""  # the whole instruction that defines it
    # Each register's distance from there, or the whole instruction that gives another rule.
    saved: dict[int, int | bytes] = {}  # noqa: RUF012 - never changed in place
    argument_size: int = 0


UNKNOWN_ROW = Row(RSP, 8, saved={RETURN_ADDRESS: bytes([0x07, RETURN_ADDRESS])})


class CallFrames:
    def __init__(self, image: Image, unwind: UnwindTable) -> None:
        self._image = image
        self._unwind = unwind
        self._tables: dict[int, tuple[list[int], list[Row]]] = {}
        self._last = Span(0, 0)

    def initial_row(self, entry: FrameEntry) -> Row:
        return self._interpret(entry, entry.common.program, Row())[1][-1]

    def rows_in(self, start: int, end: int) -> list[tuple[int, Row]]:
        """Those that apply in a range of one function. The first applies from `start`."""
        if not self._last.start <= start < self._last.end:
            entry, _ = self._unwind.around(start)
            if (
                entry is None
                or not entry.start <= start < entry.end
                or entry.common.is_signal_frame
            ):
                return [(start, UNKNOWN_ROW)]
            if entry.start not in self._tables:
                initial = self.initial_row(entry)
                self._tables[entry.start] = self._interpret(entry, entry.program, initial)
            self._last = Span(entry.start, entry.end)
        starts, rows = self._tables[self._last.start]
        found = range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1))
        return [(max(starts[index], start), rows[index]) for index in found]

    def _interpret(
        self, entry: FrameEntry, program: Span, initial: Row
    ) -> tuple[list[int], list[Row]]:
        starts, rows, remembered = [entry.start], [initial], list[Row]()
        code = Reader(self._image, program.start) if program.start < program.end else None
        while code and code.address < program.end:
            opcode = code.integer(1)
            if opcode >> 6 == 1 or opcode in _ADVANCE_SIZES:
                distance = opcode & 63 if opcode >> 6 else code.integer(_ADVANCE_SIZES[opcode])
                starts.append(starts[-1] + distance * entry.common.code_unit)
                rows.append(rows[-1])
            elif opcode == 0x0A:
                remembered.append(rows[-1])
            elif opcode == 0x0B and remembered:
                rows[-1] = remembered.pop()._replace(argument_size=rows[-1].argument_size)
            elif opcode:
                row = self._step(code, opcode, rows[-1], initial, entry.common.data_unit)
                rows[-1] = row or UNKNOWN_ROW
                if row is None:
                    break
        return starts, rows

    def _step(self, code: Reader, opcode: int, row: Row, initial: Row, unit: int) -> Row | None:
        first, (family, operand) = code.address - 1, divmod(opcode, 64)

        def with_rule(register: int, rule: int | bytes | None) -> Row:
            saved = {number: old for number, old in row.saved.items() if number != register}
            return row._replace(saved=saved if rule is None else {**saved, register: rule})

        if family == 2 or opcode in (0x05, 0x11):  # offset
            register = operand if family else code.leb128()
            return with_rule(register, code.leb128(signed=opcode == 0x11) * unit)
        if family == 3 or opcode in (0x06, 0x08):  # restore, same_value
            register = operand if family else code.leb128()
            return with_rule(register, None if opcode == 0x08 else initial.saved.get(register))
        if opcode in (0x07, 0x09, 0x10, 0x14, 0x15, 0x16):  # undefined, register, values
            register = code.leb128()
            length = 0 if opcode == 0x07 else code.leb128()
            code.take(length if opcode in (0x10, 0x16) else 0)
            return with_rule(register, self._image.read(first, code.address - first))
        if opcode in (0x0C, 0x0D, 0x12):  # def_cfa and its register
            row = row._replace(register=code.leb128(), expression=b"")
        if opcode in (0x0C, 0x0E):
            return row._replace(offset=code.leb128())
        if opcode in (0x12, 0x13):
            return row._replace(offset=code.leb128(signed=True) * unit)
        if opcode == 0x0F:  # def_cfa_expression
            code.take(code.leb128())
            return row._replace(expression=self._image.read(first, code.address - first))
        if opcode == 0x2E:  # GNU_args_size
            return row._replace(argument_size=code.leb128())
        return row if opcode == 0x0D else None
