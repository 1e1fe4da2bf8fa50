"""Whether a file may `dlopen` a library by some other name than the one that it is linked by."""

import os

from bento.binary.facts.invalidation.callers import File
from bento.binary.facts.semantics import RDI, RSI
from bento.binary.flow import Program

_PATH_ARGUMENT = {"dlopen": RDI, "dlmopen": RSI}
_LONGEST_PATH = 4096


def may_open_by_path(program: Program, library: str) -> bool:
    """False only if every call names the program, another library, or `library` as it is linked."""
    file, image = File(program, []), program.image
    for name, register in _PATH_ARGUMENT.items():
        if name not in program.layout.imports.values():
            continue
        sites = list(file.importers({name}))
        calls = [file.accesses(site.function).calls.get(site.address) for site in sites]
        for call in calls or [None]:
            path = call and call.before.registers[register]
            if path is None or path.terms or path.loops:
                return True
            if path.offset and not image.is_read_only(path.offset):
                return True
            text = image.read(path.offset, _LONGEST_PATH) if path.offset else b""
            opened = os.fsdecode(text.partition(b"\0")[0])
            if opened != library and _stem(opened) == _stem(library):
                return True
    return False


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".so")[0]
