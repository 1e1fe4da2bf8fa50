from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from bento.binary.elf import Image, Moved, Record, Span, load_image
from bento.rewriting.audit.headers import header_problems
from bento.rewriting.audit.walk import Placed, Walk
from bento.rewriting.backends.e9patch import E9patchBackend
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.backends.writer import copy_file
from bento.rewriting.plan import FunctionPlan, Unfit
from bento.support.errors import BentoError
from bento.support.version import __version__

Backend = NativeBackend | E9patchBackend


class Plans(Protocol):
    @property
    def plans(self) -> list[FunctionPlan]: ...

    def retreat(self, failures: list[Unfit]) -> None: ...


class Written(NamedTuple):
    placed: dict[FunctionPlan, list[Placed]]
    warnings: list[str]

    @property
    def uses_clwb(self) -> bool:
        return any(p.line.mnemonic == "clwb" for lines in self.placed.values() for p in lines)

    @property
    def moved(self) -> list[Moved]:
        runs: list[Moved] = []
        for line, origin, call, _ in sorted(p for lines in self.placed.values() for p in lines):
            last = runs[-1] if runs else None
            if last and (last.start + last.size, last.origin + last.size, last.caller) == (
                line.address,
                origin,
                call,
            ):
                runs[-1] = last._replace(size=last.size + line.size)
            elif line.address != origin:
                runs.append(Moved(line.address, line.size, origin, call))
        return runs


def new_record(rules: str, backend: str = "native", requires: Iterable[str] = ()) -> Record:
    return Record(__version__, rules, backend, requires=list(requires))


def fit(backend: Backend, source: Plans) -> None:
    """Retreat until the back end has a place for every edit."""
    while failures := backend.prepare(source.plans):
        source.retreat(failures)


def write_checked(image: Image, backend: Backend, source: Plans, path: Path) -> Written:
    """Write to `path`, a draft that the caller keeps only if this returns."""
    while True:
        fit(backend, source)
        if not source.plans and not backend.added.code:
            copy_file(image, path)
            return Written({}, [])
        warnings = backend.write(path)
        output = load_image(path)
        plans = source.plans + backend.bystanders
        walks = {plan: Walk(output, plan, backend.added.address) for plan in plans}
        mismatches = [(plan, m) for plan, walk in walks.items() for m in walk.mismatches]
        if isinstance(backend, NativeBackend):
            added = Span(backend.added.address, backend.added.address + len(backend.added.code))
            for problem in (*(str(m) for _, m in mismatches), *header_problems(image, path, added)):
                raise BentoError(
                    f"{image.path}: the audit failed, so nothing was written: {problem}"
                )
        if isinstance(backend, NativeBackend) or not mismatches:
            placed = {p: sorted(walk.placed.values()) for p, walk in walks.items() if walk.placed}
            return Written(placed, warnings)
        # e9patch leaves a site as it was when none of its tactics applies.
        reason = "e9patch could not place a jump"
        missed = [Unfit(plan, plan.nearest_edit(m.address), reason) for plan, m in mismatches]
        source.retreat(backend.try_harder(missed))
