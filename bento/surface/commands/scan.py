"""`bento scan`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bento.binary.elf import Image, debug_file, load_image, resolve_libraries, source_frames
from bento.binary.flow import Program
from bento.rewriting.plan.request import Request
from bento.rewriting.rewriter.results import (
    ALREADY_PATCHED,
    SiteList,
    call_reports,
    prefetch_reports,
    site_reports,
)
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.memory import collector_paused

SCHEMA = 1


@dataclass(frozen=True)
class Library:
    """A needed library that holds flushes, or that could not be looked into."""

    name: str
    path: str | None
    flushes: dict[str, int]
    problem: str | None = None


@dataclass
class ScanResult(SiteList):
    binary: Path
    libraries: list[Library] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        record = self.record
        stated = ("version", "rules", "backend", "cpu", "assume", "requires")
        return {
            "schema": SCHEMA,
            "binary": str(self.binary),
            **self._sites_json(),
            "record": record and {name: getattr(record, name) for name in stated},
            "libraries": [asdict(library) for library in self.libraries],
        }


def scan(
    binary: StrPath,
    *,
    rules: StrPath = "safe",
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    assume: Iterable[str] = (),
    cpu: str | None = None,
    force: bool = False,
    profile: StrPath | None = None,
) -> ScanResult:
    """List every flush and fence, with what `patch` would do there and why."""
    request = Request.parse(rules, only, skip, assume, cpu or "any", force)
    image = load_image(binary)
    with collector_paused():
        program = Program(image)
        result = ScanResult(image.path, undecoded=program.undecoded, record=program.layout.record)
        if (
            reason := ALREADY_PATCHED
            if result.record and not result.record.has_only_repairs
            else request.refusal(program)
        ):
            result.sites = site_reports(program, reason)
        else:
            planner = request.planner(program)
            result.sites = site_reports(program, planner)
            result.calls = call_reports(program, planner)
            result.prefetches = prefetch_reports(planner)
            if profile is not None:
                # Loaded only here, since it needs the whole of the trace machinery.
                from bento.surface.commands.profiles import load_profile

                result.profile = load_profile(profile)(program, request, result)
        found = (_library(name, library) for name, library in resolve_libraries(image).items())
        result.libraries = [library for library in found if library.flushes or library.problem]
    origins = [
        result.record.origin_of(s.address) if result.record else s.address for s in result.sites
    ]
    frames = source_frames(debug_file(image), origins)
    for site, origin in zip(result.sites, origins, strict=True):
        # An intrinsic's header says nothing, so take the first frame outside one.
        for frame in frames.get(origin, []):
            site.file, site.line = frame.file, frame.line
            if not frame.file.endswith("intrin.h"):
                break
    return result


def _library(name: str, image: Image | None) -> Library:
    if image is None:
        return Library(name, None, {}, "it was not found")
    try:
        kinds = Counter(site.kind.value for site in Program(image).sites if site.kind.is_flush)
    except BentoError as error:
        return Library(name, str(image.path), {}, str(error))
    return Library(name, str(image.path), dict(sorted(kinds.items())))
