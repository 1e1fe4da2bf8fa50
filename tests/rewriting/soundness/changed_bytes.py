"""Checks that a patched file differs from its original only by jumps to the new code.

Such a jump stands at a function's start, after any endbr64, or within a single instruction. This
reads both files without bento, and takes the function starts from the symbol table.
"""

import struct
from io import BytesIO

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from iced_x86 import Decoder

JUMP = struct.Struct("<Bi")
JUMP_OPCODE = 0xE9
ENDBR64 = bytes.fromhex("f30f1efa")
_DATA_SECTIONS = (".rodata", ".data", ".data.rel.ro", ".gcc_except_table")


def _read(path):
    return ELFFile(BytesIO(path.read_bytes()))


def _loaded_bytes(elf, address, size):
    elf.stream.seek(next(elf.address_offsets(address, size)))
    return elf.stream.read(size)


def code_symbols(path):
    """{name: range of addresses} for each function or global label."""
    return {
        symbol.name: range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])
        for symbol in _read(path).get_section_by_name(".symtab").iter_symbols()
        if symbol["st_info"]["type"] in ("STT_FUNC", "STT_NOTYPE", "STT_LOOS")
    }


def instructions(path, span):
    return list(Decoder(64, _loaded_bytes(_read(path), span.start, len(span)), ip=span.start))


def _room_for_jumps(code, base, starts):
    """The addresses at which a jump may begin."""
    starts = sorted({base, *(start for start in starts if 0 <= start - base < len(code))})
    room, targets = set(), set(starts)
    for start, end in zip(starts, [*starts[1:], base + len(code)], strict=True):
        for instruction in Decoder(64, code[start - base : end - base], ip=start):
            targets.add(instruction.near_branch_target)
            if instruction.len >= JUMP.size:
                room.add(instruction.ip)
        room.add(start + len(ENDBR64) * code.startswith(ENDBR64, start - base))
    return {start for start in room if targets.isdisjoint(range(start + 1, start + JUMP.size))}


def _stray_code(old, new, base, starts, original_end):
    room, checked = _room_for_jumps(old, base, starts), 0
    for offset in (n for n, pair in enumerate(zip(old, new, strict=True)) if pair[0] != pair[1]):
        if offset < checked:
            continue
        # Where the original has a jump too, the first byte that differs is not the opcode.
        for start in range(offset, max(offset - JUMP.size, -1), -1):
            if base + start in room and new[start] == JUMP_OPCODE:
                checked = start + JUMP.size
                if base + checked + JUMP.unpack_from(new, start)[1] >= original_end:
                    break
        else:
            yield base + offset


def stray_changes(original, patched, unstripped=None):
    """The addresses of the bytes of code and data that changed and must not."""
    old_file, new_file = _read(original), _read(patched)
    starts = {span.start for span in code_symbols(unstripped or original).values()}
    end = max(load["p_vaddr"] + load["p_memsz"] for load in old_file.iter_segments("PT_LOAD"))
    found = []
    for section in old_file.iter_sections("SHT_PROGBITS"):
        is_code = section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        if not section["sh_size"] or not (is_code or section.name in _DATA_SECTIONS):
            continue
        base, old = section["sh_addr"], section.data()
        new = _loaded_bytes(new_file, base, len(old))
        if old != new and is_code:
            found += _stray_code(old, new, base, starts, end)
        elif old != new:
            found += [base + n for n in range(len(old)) if old[n] != new[n]]
    return found
