"""Checks the output's program headers, as pyelftools reads them."""

from collections.abc import Iterator
from pathlib import Path

from elftools.elf.structs import ELFStructs

from bento.binary.elf import Image, Span


def header_problems(original: Image, path: Path, added: Span) -> Iterator[str]:
    structs = ELFStructs(little_endian=True, elfclass=64)
    structs.create_basic_structs()
    structs.create_advanced_structs()
    with path.open("rb") as file:
        header = structs.Elf_Ehdr.parse_stream(file)
        file.seek(header.e_phoff)
        headers = [structs.Elf_Phdr.parse_stream(file) for _ in range(header.e_phnum)]
    loads = [
        (h.p_vaddr, h.p_offset, h.p_filesz, h.p_memsz, h.p_flags)
        for h in headers
        if h.p_type == "PT_LOAD"
    ]
    kept = [(s.address, s.offset, s.file_size, s.memory_size, s.flags) for s in original.loads]
    if loads[: len(kept)] != kept:
        yield "an original segment has changed"
    if added.start < added.end:
        address, _, size, _, _ = loads[-1]
        if not address <= added.start < added.end <= address + size:
            yield "the added code is not in the last segment"
        if address < max(start + memory for start, _, _, memory, _ in kept):
            yield "the added segment overlaps an original one"
