"""`bento patch --with-libraries`: a folder with the program and each library that gains."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from bento.binary.elf import Image, abi, resolve_libraries
from bento.binary.flow import Program
from bento.rewriting.rewriter.results import PatchResult
from bento.support.errors import BentoError
from bento.support.files import atomic_output, copy_attributes
from bento.support.sparse import copy_file
from bento.support.userfiles import refuse_to_overwrite

# These must match the dynamic linker exactly, whatever a later upgrade makes of it.
_PARTS_OF_LIBC = re.compile(r"ld-|lib(c|m|dl|rt|pthread)\.")
# Given a file, where to write, and the search path that it needs there, if any.
Patcher = Callable[[Path, Path, str | None], PatchResult]


def patch_with_libraries(image: Image, folder: Path, dry_run: bool, patch: Patcher) -> PatchResult:
    """Nothing appears in the folder until every file has been patched."""
    if folder.exists() and not folder.is_dir():
        raise BentoError(f"--with-libraries writes a folder, and {folder} is a file")
    needed = resolve_libraries(image)
    found = {
        name: each
        for name, each in needed.items()
        if each and "/" not in name and not _PARTS_OF_LIBC.match(name)
    }
    with TemporaryDirectory(prefix="bento-") as scratch:
        results, warnings = dict[str, PatchResult](), list[str]()
        for name, library in found.items():
            try:
                if Program(library).sites or "libpmem.so.1" in library.needed:
                    result = patch(
                        library.path, Path(scratch, name), _search_path(library, is_program=False)
                    )
                    results |= {name: result} if result.is_changed else {}
            except BentoError as error:
                warnings.append(f"{name} is left as it is: {error}")
        # A library with a DT_RUNPATH ignores the program's path, so it must come along too.
        while blind := [
            name
            for name, each in found.items()
            if name not in results
            and abi.DT_RUNPATH in each.dynamic
            and results.keys() & resolve_libraries(each).keys()
        ]:
            results |= {
                n: patch(found[n].path, Path(scratch, n), _search_path(found[n], False))
                for n in blind
            }
        program = patch(
            image.path, Path(scratch, image.path.name), _search_path(image, bool(results))
        )
        files = {image.path.name: program, **results}
        if not dry_run:
            _install(files, Path(scratch), folder)
    for name, result in files.items():
        result.output = None if dry_run else folder / name
    program.libraries = list(results.values())
    program.warnings += warnings + [
        f"{name} was not found" for name in needed if needed[name] is None
    ]
    program.warnings += (
        f"{name}: {warning}" for name in results for warning in results[name].warnings
    )
    return program


def _search_path(image: Image, is_program: bool) -> str | None:
    """The new folder first, and then wherever the file looked before it moved."""
    home = os.path.dirname(os.path.realpath(image.path))
    old = image.dynamic_strings(abi.DT_RUNPATH) or image.dynamic_strings(abi.DT_RPATH)
    kept = [path.replace("${ORIGIN}", home).replace("$ORIGIN", home) for path in old]
    return ":".join(["$ORIGIN", *kept]) if kept or is_program else None


def _install(files: dict[str, PatchResult], scratch: Path, folder: Path) -> None:
    for name, result in files.items():
        refuse_to_overwrite(folder / name, [result.binary])
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        for name in files:
            draft = drafts.enter_context(atomic_output(folder / name))
            copy_file(scratch / name, draft)
            copy_attributes(scratch / name, draft, replaces=False)
