"""The structures and numbers of the ELF-64 format that bento uses."""

import struct
from typing import NamedTuple

PAGE = 4096
EM_X86_64 = 62
ET_REL, ET_EXEC, ET_DYN, ET_CORE = 1, 2, 3, 4
PT_NULL, PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_PHDR = 0, 1, 2, 3, 4, 6
PT_GNU_EH_FRAME, PT_GNU_PROPERTY = 0x6474E550, 0x6474E553
PF_X, PF_W, PF_R = 1, 2, 4
SHT_NULL, SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB = 0, 1, 2, 3
SHT_DYNAMIC, SHT_NOTE, SHT_NOBITS, SHT_DYNSYM = 6, 7, 8, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
SHN_LORESERVE = 0xFF00
STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_GNU_IFUNC = 0, 1, 2, 10
STB_LOCAL, STB_GLOBAL = 0, 1
DT_NEEDED, DT_PLTRELSZ, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ, DT_STRSZ = 1, 2, 5, 6, 7, 8, 10
DT_INIT, DT_FINI, DT_SONAME, DT_RPATH, DT_JMPREL, DT_RUNPATH, DT_RELR = 12, 13, 14, 15, 23, 29, 36
DT_PLTGOT, DT_HASH, DT_GNU_HASH, DT_VERSYM = 3, 4, 0x6FFFFEF5, 0x6FFFFFF0
DT_VERDEF, DT_VERNEED, DT_RELACOUNT, DT_SYMENT = 0x6FFFFFFC, 0x6FFFFFFE, 0x6FFFFFF9, 11
DT_TEXTREL, DT_FLAGS_1, DF_1_PIE = 22, 0x6FFFFFFB, 0x08000000
# The tags that give the address of a table which only the dynamic linker reads.
TABLE_TAGS = (DT_HASH, DT_GNU_HASH, DT_SYMTAB, DT_STRTAB, DT_VERSYM, DT_VERDEF, DT_VERNEED)

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
NOTE = struct.Struct("<III")
DYNAMIC = struct.Struct("<qQ")


class ElfHeader(NamedTuple):
    identity: bytes
    type: int
    machine: int
    version: int
    entry: int
    segments_offset: int
    sections_offset: int
    flags: int
    header_size: int
    segment_entry_size: int
    segment_count: int
    section_entry_size: int
    section_count: int
    names_index: int


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    memory_size: int
    align: int


class Section(NamedTuple):
    name: str
    name_index: int = 0
    type: int = SHT_NULL
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    align: int = 0
    entry_size: int = 0


def round_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment
