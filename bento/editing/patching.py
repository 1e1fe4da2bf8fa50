"""Patching one file by the rules."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bento.binary.elf import Image, Record
from bento.binary.flow import Program
from bento.editing.writing import Backend, new_record, write_binary
from bento.rewriting.backends.e9patch import E9patchBackend
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.plan.request import Request
from bento.rewriting.redirect import Redirect, RedirectingPlanner, find_redirects
from bento.rewriting.rewriter.listing import change_of, change_so_far
from bento.rewriting.rewriter.results import (
    ALREADY_PATCHED,
    PatchResult,
    SiteList,
    call_reports,
    prefetch_reports,
    site_reports,
)
from bento.rewriting.rules.draft import Draft
from bento.support.assumptions import (
    SINGLE_THREADED,
    names_of,
)
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output, copy_attributes, write_atomically
from bento.support.memory import collector_paused
from bento.support.progress import Progress
from bento.support.scratch import scratch_folder


class PatchOptions(NamedTuple):
    request: Request
    backend: str
    redirect: list[str]
    diff: bool
    dump_after: str | None
    estimate: Callable[[Program, Request, SiteList], dict[str, Any]] | None
    progress: Progress | None = None  # of the proof
    linked: Sequence[Program] = ()  # the other files of the same process


def patch_file(
    image: Image,
    output: Path | None,
    options: PatchOptions,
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
            _rewrite(program, writer, draft, result, redirects, options)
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


def _rewrite(
    program: Program,
    writer: Backend,
    draft: Path,
    result: PatchResult,
    redirects: list[Redirect],
    options: PatchOptions,
) -> None:
    request, image = result.request, program.image
    if reason := request.refusal(program):
        raise BentoError(f"{image.path}: {reason}")

    def dump(name: str, draft: Draft) -> None:
        if name == options.dump_after and (
            not request.selection.only or draft.flushes() or draft.ops
        ):
            result.dumps.append(change_so_far(draft))

    def record() -> Record:
        result.sites = site_reports(program, planner)
        return _record(result, program.layout.record)

    planning = {
        "has_gates": writer.has_gates,
        "after_pass": dump if options.dump_after else None,
        "linked": options.linked,
    }
    planner = RedirectingPlanner(program, request, redirects, **planning)
    # The paper's rule is a baseline, and sound for one thread only.
    is_baseline = "paper" in request.rule_set.rules and not request.settings.one_thread
    assume = [SINGLE_THREADED] * is_baseline
    written, proof = write_binary(
        image, planner, writer, record, draft, assume=assume, progress=options.progress
    )
    if proof is not None and written.placed:
        result.is_proved, result.trusted = proof.passed and not is_baseline, proof.trusted
    result.sites, result.calls = site_reports(program, planner), call_reports(program, planner)
    result.prefetches = prefetch_reports(planner)
    result.is_changed = bool(written.placed)
    result.requires = _requires(result) if written.placed else []
    result.warnings = [*request.warnings(program, planner), *written.warnings, *planner.warnings]
    result.changes = list(map(change_of, written.placed)) if options.diff else []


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
        with scratch_folder() as folder:
            yield folder / "draft"
    else:
        with atomic_output(output) as draft:
            yield draft
