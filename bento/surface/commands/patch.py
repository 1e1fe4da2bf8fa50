"""`bento patch`."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bento.binary.elf import Image, Record, load_image
from bento.binary.flow import Program
from bento.judging.proof import prove
from bento.rewriting.backends.e9patch import E9patchBackend
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.plan.request import Request
from bento.rewriting.redirect import Redirect, RedirectingPlanner, find_redirects
from bento.rewriting.rewriter import new_record, write_checked
from bento.rewriting.rewriter.driver import Backend
from bento.rewriting.rewriter.listing import change_of, change_so_far
from bento.rewriting.rewriter.results import (
    ALREADY_PATCHED,
    PatchResult,
    SiteList,
    call_reports,
    site_reports,
)
from bento.rewriting.rules.catalogue import PASS_NAMES
from bento.rewriting.rules.cpu import ANY
from bento.rewriting.rules.draft import Draft
from bento.support.assumptions import (
    PERSISTENT_CACHES,
    SINGLE_THREADED,
    UNORDERED_COPIES,
    names_of,
)
from bento.support.documents import unknown_name
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output, copy_attributes, write_atomically
from bento.support.memory import collector_paused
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
    cpu: str = "intel",
    force: bool = False,
    dry_run: bool = False,
    diff: bool = False,
    emit_e9: StrPath | None = None,
    redirect: Iterable[str] = (),
    dump_after: str | None = None,
    with_libraries: bool = False,
    profile: StrPath | None = None,
) -> PatchResult:
    """Write a faster drop-in replacement for `binary`, by default to `BINARY.bento`."""
    if backend not in BACKENDS:
        raise BentoError(unknown_name("back end", backend, BACKENDS))
    if emit_e9 is not None and backend != "e9patch":
        raise BentoError("--emit-e9 needs --backend e9patch")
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
    options = _Options(request, backend, list(redirect), diff, dump_after, run)
    if not with_libraries:
        return _patch_file(image, None if dry_run else output, options, emit_e9=emit_e9)
    if backend != "native" or options.redirect:
        raise BentoError("--with-libraries needs the native back end, and no --redirect")
    return patch_with_libraries(
        image,
        output,
        dry_run,
        lambda file, to, path: _patch_file(load_image(file), to, options, path),
    )


class _Options(NamedTuple):
    request: Request
    backend: str
    redirect: list[str]
    diff: bool
    dump_after: str | None
    estimate: Callable[[Program, Request, SiteList], dict[str, Any]] | None


def _patch_file(
    image: Image,
    output: Path | None,
    options: _Options,
    search_path: str | None = None,
    emit_e9: StrPath | None = None,
) -> PatchResult:
    result = PatchResult(image.path, output, options.request, options.backend)
    with collector_paused(), _draft_of(output) as draft:
        program = Program(image)
        redirects = find_redirects(program, options.redirect)
        is_native = options.backend == "native"
        writer = NativeBackend(program, search_path) if is_native else E9patchBackend(program)
        result.redirects = [each.to_json() for each in redirects]
        record = program.layout.record
        if record is None or (record.has_only_repairs and is_native):
            _rewrite(program, writer, draft, result, redirects, options.diff, options.dump_after)
            result.profile = (
                options.estimate(program, options.request, result) if options.estimate else None
            )
        elif search_path is not None:
            raise BentoError(f"{image.path}: {ALREADY_PATCHED}; give the original")
        elif any(r not in record.extra.get("redirects", ()) for r in result.redirects):
            raise BentoError(f"{image.path}: {ALREADY_PATCHED}; redirect in the original")
        else:
            result.record, result.sites = record, site_reports(program, ALREADY_PATCHED)
            shutil.copyfile(image.path, draft)
        result.undecoded = program.undecoded
        replaces = output is not None and os.path.realpath(image.path) == os.path.realpath(output)
        result.warnings += copy_attributes(image.path, draft, replaces=replaces)
        if emit_e9 is not None and isinstance(writer, E9patchBackend) and output:
            write_atomically(emit_e9, writer.stream(output))
    return result


def _refuse_choices_at_start_up(request: Request) -> None:
    chosen = request.settings.assumptions & {PERSISTENT_CACHES, UNORDERED_COPIES}
    flags = [f"--assume {name}" for name in sorted(chosen)]
    for flag in flags + ["--cpu any"] * (request.settings.cpu is ANY):
        raise BentoError(f"{flag} chooses code at start-up, which needs the native back end")


def _rewrite(
    program: Program,
    writer: Backend,
    draft: Path,
    result: PatchResult,
    redirects: list[Redirect],
    diff: bool,
    dump_after: str | None,
) -> None:
    request, image = result.request, program.image
    if reason := request.refusal(program):
        raise BentoError(f"{image.path}: {reason}")

    def dump(name: str, draft: Draft) -> None:
        if name == dump_after and (not request.selection.only or draft.flushes() or draft.ops):
            result.dumps.append(change_so_far(draft))

    def record() -> Record:
        result.sites = site_reports(program, planner)
        return _record(result, program.layout.record)

    def check(path: Path) -> dict[int, str]:
        if not writer.has_gates:
            return {}
        # The paper's rule is a baseline, and sound for one thread only.
        is_baseline = "paper" in request.rule_set.rules and not request.settings.one_thread
        proof = prove(image.path, path, [SINGLE_THREADED] * is_baseline)
        for fault in proof.faults or ([] if proof.functions else [str(proof.cause)]):
            raise BentoError(f"{image.path}: the proof failed, so nothing was written: {fault}")
        result.is_proved, result.trusted = proof.passed and not is_baseline, proof.trusted
        return {f.start: f"it was not proved that way ({f.message})" for f in proof.unproved}

    options = {"has_gates": writer.has_gates, "after_pass": dump}
    planner = RedirectingPlanner(program, request, redirects, **options)
    written = write_checked(image, writer, planner, record, check, draft)
    result.sites, result.calls = site_reports(program, planner), call_reports(program, planner)
    result.is_changed = bool(written.placed)
    result.requires = _requires(result) if written.placed else []
    result.warnings = [*request.warnings(program, planner), *written.warnings, *planner.warnings]
    result.changes = list(map(change_of, written.placed)) if diff else []


def _requires(result: PatchResult) -> list[str]:
    """Only the native back end tests the CPU when the output starts."""
    return ["clwb"] if result.backend == "e9patch" else []


def _record(result: PatchResult, repaired: Record | None) -> Record:
    request = result.request
    record = new_record(request.rule_set.name, result.backend)
    if repaired is not None:
        record = replace(deepcopy(repaired), version=record.version, rules=record.rules)
    record.cpu, record.assume = (
        request.settings.cpu.name,
        sorted(names_of(request.settings.assumptions)),
    )
    record.requires = _requires(result)
    record.sites = [
        {"address": s.address, "kind": s.kind, "action": s.action} for s in result.sites
    ]
    if result.redirects:
        record.extra["redirects"] = result.redirects
    return record


@contextmanager
def _draft_of(output: Path | None) -> Iterator[Path]:
    """A dry run writes and proves too, so that it reports exactly what a real one would do."""
    if output is None:
        with tempfile.TemporaryDirectory(prefix="bento-") as folder:
            yield Path(folder, "draft")
    else:
        with atomic_output(output) as draft:
            yield draft
