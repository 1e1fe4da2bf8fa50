"""Files in which no code may change, whichever command asks."""

from bento.binary.elf import Image
from bento.binary.elf.notes import is_go_program


def why_unwritable(image: Image) -> str | None:
    if image.overlays:
        return "e9patch has rewritten it; patch the original instead"
    if is_go_program(image):
        return "it is a Go program, whose runtime must find all code in its own tables"
    return None
