"""Reading ELF files."""

from bento.binary.elf.image import Image, Span, load_image
from bento.binary.elf.libraries import resolve_libraries
from bento.binary.elf.notes import Moved, PatchedFunction, Record, build_id, read_record
from bento.binary.elf.source import SourceFrame, debug_file, source_frames
from bento.binary.elf.symbols import Symbol, Symbols, demangle

__all__ = [
    "Image",
    "Moved",
    "PatchedFunction",
    "Record",
    "SourceFrame",
    "Span",
    "Symbol",
    "Symbols",
    "build_id",
    "debug_file",
    "demangle",
    "load_image",
    "read_record",
    "resolve_libraries",
    "source_frames",
]
