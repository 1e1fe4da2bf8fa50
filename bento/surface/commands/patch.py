"""`bento patch`."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bento.binary.elf import Image, Record, load_image
from bento.binary.flow import Program
from bento.rewriting.backends.e9patch import E9patchBackend
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.backends.writer import copy_file, write_record
from bento.rewriting.plan.request import Request
from bento.rewriting.redirect import Redirect, RedirectingPlanner, WithoutHelpers, find_redirects
from bento.rewriting.rewriter import Written, new_record, write_checked
from bento.rewriting.rewriter.driver import Backend
from bento.rewriting.rewriter.results import ALREADY_PATCHED, PatchResult, changes_of, site_reports
from bento.support.documents import unknown_name
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output, write_atomically
from bento.support.memory import collector_paused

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
    cpu: str = "intel",
    force: bool = False,
    dry_run: bool = False,
    diff: bool = False,
    emit_e9: StrPath | None = None,
    redirect: Iterable[str] = (),
) -> PatchResult:
    """Write a faster drop-in replacement for `binary`, by default to `BINARY.bento`."""
    if backend not in BACKENDS:
        raise BentoError(unknown_name("back end", backend, BACKENDS))
    if emit_e9 is not None and backend != "e9patch":
        raise BentoError("--emit-e9 needs --backend e9patch")
    request = Request.parse(rules, only, skip, assume, cpu, force)
    image = load_image(binary)
    output = Path(f"{image.path}.bento" if output is None else output)
    if emit_e9 is not None and os.path.realpath(emit_e9) in map(os.path.realpath, (binary, output)):
        raise BentoError(f"--emit-e9 {emit_e9} would overwrite the binary")
    result = PatchResult(image.path, None if dry_run else output, request, backend)
    with collector_paused(), _draft_of(output, dry_run) as draft:
        program = Program(image)
        redirects = find_redirects(program, redirect)
        rest = WithoutHelpers(program, redirects)
        writer = E9patchBackend(rest) if backend == "e9patch" else NativeBackend(rest)
        result.record = program.layout.record
        result.redirects = [each.to_json() for each in redirects]
        if result.record is not None:
            if any(r not in result.record.extra.get("redirects", ()) for r in result.redirects):
                raise BentoError(f"{image.path}: {ALREADY_PATCHED}; redirect in the original")
            result.sites = site_reports(program, ALREADY_PATCHED)
            copy_file(image, draft)
        else:
            _rewrite(program, writer, draft, result, redirects, diff)
        result.undecoded = program.undecoded
        draft.chmod(image.mode if _has_same_owner(image, draft) else image.mode & 0o1777)
        if emit_e9 is not None and isinstance(writer, E9patchBackend) and not dry_run:
            write_atomically(emit_e9, writer.stream(output))
    return result


def _rewrite(
    program: Program,
    writer: Backend,
    draft: Path,
    result: PatchResult,
    redirects: list[Redirect],
    diff: bool,
) -> None:
    request = result.request
    if reason := request.refusal(program):
        raise BentoError(f"{program.image.path}: {reason}")
    planner = RedirectingPlanner(program, request, redirects)
    written = write_checked(program.image, writer, planner, draft)
    result.sites = site_reports(program, planner)
    result.is_changed = bool(written.placed)
    result.requires = ["clwb"] if written.uses_clwb else []
    result.warnings = request.warnings(planner, written.uses_clwb) + written.warnings
    result.warnings += planner.warnings
    result.changes = changes_of(written) if diff else []
    if result.is_changed:
        write_record(draft, _record(result, written))


def _record(result: PatchResult, written: Written) -> Record:
    request = result.request
    record = new_record(request.rule_set.name, result.backend, result.requires)
    record.cpu, record.assume = request.settings.cpu.name, sorted(request.settings.assumptions)
    record.sites = [
        {"address": s.address, "kind": s.kind, "action": s.action} for s in result.sites
    ]
    record.moved = written.moved
    if result.redirects:
        record.extra["redirects"] = result.redirects
    return record


@contextmanager
def _draft_of(output: Path, dry_run: bool) -> Iterator[Path]:
    """A dry run writes and audits too, so that it reports exactly what a real one would do."""
    if dry_run:
        with tempfile.TemporaryDirectory(prefix="bento-") as folder:
            yield Path(folder, "draft")
    else:
        with atomic_output(output) as draft:
            yield draft


def _has_same_owner(image: Image, draft: Path) -> bool:
    """Set-ID bits on a file with another owner would grant that owner's rights."""
    old, new = image.path.stat(), draft.stat()
    return (old.st_uid, old.st_gid) == (new.st_uid, new.st_gid)
