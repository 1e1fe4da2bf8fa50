"""`bento patch --with-libraries`: a folder with the program and each library that gains."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from bento.binary.elf import Image, abi, load_image, read_record, resolve_libraries
from bento.binary.elf.libraries import with_origin
from bento.binary.facts.opened_libraries import may_open_by_path
from bento.binary.flow import Program
from bento.rewriting.rewriter.results import PatchResult
from bento.support.errors import BentoError
from bento.support.files import atomic_output, copy_attributes, identity
from bento.support.scratch import scratch_folder
from bento.support.sparse import copy_file
from bento.support.userfiles import refuse_to_overwrite

# These must match the dynamic linker exactly, whatever a later upgrade makes of it.
_PARTS_OF_LIBC = re.compile(r"ld-|lib(c|m|dl|rt|pthread)\.")
_ORIGIN = re.compile(rb"\$\{?ORIGIN\b")
_PMDK = re.compile(r"libr?pmem")
# A second copy of these does no harm, since they keep nothing that their callers share.
_STATELESS = re.compile(r"libpmem2?\.so")
# Given a file, where to write, the search path that it needs there, and the files loaded with it.
Patcher = Callable[[Path, Path, str | None, Sequence[Program]], PatchResult]


class _Process:
    """A program and its libraries. One that is needed under two names goes by the first."""

    def __init__(self, image: Image, found: Mapping[str, Image]) -> None:
        self.found = found
        self._program = Program(image)
        first_names = {identity(found[name].path): name for name in reversed(list(found))}
        self.libraries = {
            name: Program(library)
            for name, library in found.items()
            if name in first_names.values() and not _PARTS_OF_LIBC.match(name)
        }

    @cached_property
    def sharing_flushes(self) -> list[Program]:
        """The files that flush, or that may call one that does."""
        flushing = {name for name, library in self.libraries.items() if _has_flush(library)}
        return [self._program] + [
            library
            for name, library in self.libraries.items()
            if name in flushing or self.needs_any(library.image, flushing)
        ]

    def needs_any(self, library: Image, names: Iterable[str]) -> bool:
        wanted = {identity(self.found[name].path) for name in names}
        below = filter(None, resolve_libraries(library).values())
        return any(identity(each.path) in wanted for each in below)

    def why_it_may_load_twice(self, name: str) -> str | None:
        """The dynamic linker knows a loaded file by its inode, which a copy does not share."""
        users = [self._program] + [
            library
            for own, library in self.libraries.items()
            if name in library.image.needed and not _PMDK.match(own)
        ]
        for user in [] if _STATELESS.match(name) else users:
            if may_open_by_path(user, name):
                return (
                    f"{user.image.path.name} may dlopen it by its path, and so load the original "
                    "beside the copy; patch it in its place, or add --force if that never happens"
                )
        return None


def _has_flush(library: Program) -> bool:
    try:
        return any(site.kind.is_flush for site in library.sites)
    except BentoError:
        return False


def patch_with_libraries(image: Image, folder: Path, dry_run: bool, patch: Patcher) -> PatchResult:
    """Nothing appears in the folder until every file has been patched."""
    if folder.exists() and not folder.is_dir():
        raise BentoError(f"--with-libraries writes a folder, and {folder} is a file")
    if reason := _why_it_cannot_move(image) or _why_it_ignores_its_folder(image):
        raise BentoError(f"{image.path} cannot move to a folder: {reason}")
    needed = resolve_libraries(image)
    found = {name: each for name, each in needed.items() if each and "/" not in name}
    warnings = [f"{name} was not found" for name in needed if needed[name] is None]
    process = _Process(image, found)
    with scratch_folder() as scratch:
        results = _patch_libraries(process, scratch, patch, warnings)
        path = _search_path(image, bool(results))
        program = patch(image.path, scratch / image.path.name, path, process.sharing_flushes)
        files = {image.path.name: program, **results}
        links = _links(scratch / image.path.name, found, results)
        if not dry_run:
            _install(files, links, _stale_files(folder, found, {*files, *links}), scratch, folder)
    for name, result in files.items():
        result.output = None if dry_run else folder / name
        warnings += (f"{name}: {warning}" for warning in result.warnings if result is not program)
        if _looks_beside_itself(load_image(result.binary)):
            warnings.append(f"{name} may open files through $ORIGIN, which is now {folder}")
    program.libraries = list(results.values())
    program.warnings += warnings
    return program


def _patch_libraries(
    process: _Process, scratch: Path, patch: Patcher, warnings: list[str]
) -> dict[str, PatchResult]:
    found, results = process.found, dict[str, PatchResult]()

    def move(name: str, even_unchanged: bool = False) -> PatchResult:
        if reason := _why_it_cannot_move(found[name]):
            raise BentoError(f"{name} cannot move to a folder: {reason}")
        path = _search_path(found[name], False)
        result = patch(found[name].path, scratch / name, path, process.sharing_flushes)
        if (result.is_changed or even_unchanged) and not result.request.force:
            if reason := process.why_it_may_load_twice(name):
                raise BentoError(f"{name} cannot move to a folder: {reason}")
        return result

    for name, library in process.libraries.items():
        try:
            may_gain = library.sites or any(map(_PMDK.match, found[name].needed))
            if may_gain and (result := move(name)).is_changed:
                results[name] = result
        except BentoError as error:
            warnings.append(f"{name} is left as it is: {error}")
    # A library's own path comes before the program's, or replaces it, so it must come along too.
    blind = [
        n for n in process.libraries if found[n].dynamic.keys() & {abi.DT_RUNPATH, abi.DT_RPATH}
    ]
    while more := [n for n in blind if n not in results and process.needs_any(found[n], results)]:
        results |= {name: move(name, even_unchanged=True) for name in more}
    for name in process.libraries.keys() - results.keys():
        (scratch / name).unlink(missing_ok=True)
    return results


def _why_it_cannot_move(image: Image) -> str | None:
    if name := next((n for n in image.needed if with_origin(n, image) != n), None):
        return f"it needs {name}; patch each file in its place instead"
    if "glibc-hwcaps" in image.path.parts:
        return "it is the variant for this CPU alone"
    return None


def _why_it_ignores_its_folder(program: Image) -> str | None:
    """The dynamic linker does not trust $ORIGIN in a program that gains privileges."""
    is_privileged = bool(program.path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID))
    with suppress(OSError):
        is_privileged |= "security.capability" in os.listxattr(program.path)
    if not is_privileged:
        return None
    return (
        "it is set-user-ID, set-group-ID or has file capabilities, so it would not look for "
        "libraries there; patch each file in its place instead"
    )


def _looks_beside_itself(image: Image) -> bool:
    paths = (path for tag in (abi.DT_RUNPATH, abi.DT_RPATH) for path in image.dynamic_strings(tag))
    known = sum(len(_ORIGIN.findall(os.fsencode(path))) for path in paths)
    loaded = (_ORIGIN.findall(image.data, s.offset, s.offset + s.file_size) for s in image.loads)
    return sum(map(len, loaded)) > known


def _search_path(image: Image, is_program: bool) -> str | None:
    """The new folder first, and then wherever the file looked before it moved."""
    old = image.dynamic_strings(abi.DT_RUNPATH) or image.dynamic_strings(abi.DT_RPATH)
    kept = [with_origin(path, image) for path in old]
    return ":".join(["$ORIGIN", *kept]) if kept or is_program else None


def _links(program: Path, found: Mapping[str, Image], copied: Iterable[str]) -> dict[str, str]:
    """For each name that would not lead to the library that the original loads, or to its copy."""
    copies = {identity(found[name].path): name for name in copied}
    links: dict[str, str] = {}
    while True:
        now = resolve_libraries(load_image(program))
        wrong = {}
        for name in (now.keys() & found.keys()) - links.keys():
            target = copies.get(identity(found[name].path), os.path.realpath(found[name].path))
            if not (loaded := now[name]) or identity(loaded.path) != identity(
                program.parent / target
            ):
                wrong[name] = target
        if not wrong:
            return links
        for name, target in wrong.items():
            if os.path.lexists(program.parent / name):
                other = loaded.path if (loaded := now[name]) else "nothing"
                raise BentoError(
                    f"the program would load {other} in place of the patched {name}; "
                    "patch each file in its place instead"
                )
            (program.parent / name).symlink_to(target)
        links |= wrong


def _stale_files(folder: Path, found: Mapping[str, Image], written: set[str]) -> Iterator[Path]:
    """What an earlier run left, and the program would load in place of today's library."""
    for name, library in found.items():
        path = folder / name
        if name in written or not os.path.lexists(path) or identity(path) == identity(library.path):
            continue
        is_ours = path.is_symlink()
        with suppress(BentoError):
            is_ours = is_ours or read_record(load_image(path)) is not None
        if not is_ours:
            raise BentoError(f"{path} would be loaded in place of {library.path}: remove it")
        yield path


def _install(
    files: Mapping[str, PatchResult],
    links: Mapping[str, str],
    stale: Iterable[Path],
    scratch: Path,
    folder: Path,
) -> None:
    unwanted = [*stale, *(folder / name for name in links)]
    for name, result in files.items():
        refuse_to_overwrite(folder / name, [result.binary])
    for name in links:
        if (folder / name).is_file() and not (folder / name).is_symlink():
            raise BentoError(f"{folder / name} is in the way of a link: remove it")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        for name in files:
            if (folder / name).is_symlink():
                (folder / name).unlink()
            draft = drafts.enter_context(atomic_output(folder / name))
            copy_file(scratch / name, draft)
            copy_attributes(scratch / name, draft, replaces=False)
    for path in unwanted:
        path.unlink(missing_ok=True)
    for name, target in links.items():
        (folder / name).symlink_to(target)
