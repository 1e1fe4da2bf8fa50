"""Reading ELF files."""

from bento.binary.elf.image import Image, Span, load_image
from bento.binary.elf.libraries import resolve_libraries
from bento.binary.elf.notes import Moved, Record, read_record
from bento.binary.elf.source import Frame, source_frames
from bento.binary.elf.symbols import Symbol, Symbols, demangle

__all__ = [
    "Frame",
    "Image",
    "Moved",
    "Record",
    "Span",
    "Symbol",
    "Symbols",
    "demangle",
    "load_image",
    "read_record",
    "resolve_libraries",
    "source_frames",
]
