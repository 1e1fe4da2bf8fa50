"""`bento patch`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from bento.binary.elf import load_image
from bento.binary.flow import Program
from bento.editing.patching import PatchOptions, patch_file
from bento.rewriting.plan.request import Request
from bento.rewriting.rewriter.results import (
    PatchResult,
)
from bento.rewriting.rules.catalogue import PASS_NAMES
from bento.rewriting.rules.cpu import ANY
from bento.support.assumptions import (
    PERSISTENT_CACHES,
    UNORDERED_COPIES,
)
from bento.support.documents import unknown_name
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.progress import Progress
from bento.surface.commands.bundle import patch_with_libraries

BACKENDS = ("native", "e9patch")


def patch(
    binary: StrPath,
    output: StrPath | None = None,
    *,
    rules: StrPath = "safe",
    backend: str = "native",
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    assume: Iterable[str] = (),
    cpu: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    diff: bool = False,
    emit_e9: StrPath | None = None,
    redirect: Iterable[str] = (),
    dump_after: str | None = None,
    with_libraries: bool = False,
    profile: StrPath | None = None,
    progress: Progress | None = None,
) -> PatchResult:
    """Write a faster drop-in replacement for `binary`, by default to `BINARY.bento`."""
    if backend not in BACKENDS:
        raise BentoError(unknown_name("back end", backend, BACKENDS))
    if emit_e9 is not None and backend != "e9patch":
        raise BentoError("--emit-e9 needs --backend e9patch")
    # Only the native back end can choose code at start-up.
    cpu = cpu or ("any" if backend == "native" else "intel")
    request = Request.parse(rules, only, skip, assume, cpu, force)
    if dump_after is not None and dump_after not in PASS_NAMES:
        raise BentoError(unknown_name("pass", dump_after, PASS_NAMES))
    if backend == "e9patch":
        _refuse_choices_at_start_up(request)
    image = load_image(binary)
    output = Path(f"{image.path}.bento" if output is None else output)
    if emit_e9 is not None and os.path.realpath(emit_e9) in map(os.path.realpath, (binary, output)):
        raise BentoError(f"--emit-e9 {emit_e9} would overwrite the binary")
    run = None
    if profile is not None:
        # Loaded only here, since it needs the whole of the trace machinery.
        from bento.surface.commands.profiles import load_profile

        run = load_profile(profile)
    options = PatchOptions(request, backend, list(redirect), diff, dump_after, run, progress)
    if not with_libraries:
        return patch_file(image, None if dry_run else output, options, emit_e9=emit_e9)
    if backend != "native" or options.redirect:
        raise BentoError("--with-libraries needs the native back end, and no --redirect")

    def patch_one(
        file: Path, to: Path | None, search_path: str | None, linked: Sequence[Program] = ()
    ) -> PatchResult:
        return patch_file(load_image(file), to, options._replace(linked=linked), search_path)

    return patch_with_libraries(image, output, dry_run, patch_one)


def _refuse_choices_at_start_up(request: Request) -> None:
    chosen = request.settings.assumptions & {PERSISTENT_CACHES, UNORDERED_COPIES}
    flags = [f"--assume {name}" for name in sorted(chosen)]
    for flag in flags + ["--cpu any"] * (request.settings.cpu is ANY):
        raise BentoError(f"{flag} chooses code at start-up, which needs the native back end")
