"""The one path by which `patch`, `repair` and `minimize` write a binary: guard, write, prove."""

import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from bento.binary.elf import Image, Record
from bento.binary.flow import Function
from bento.judging.proof import Proof, prove
from bento.rewriting.backends.e9patch import E9patchBackend
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.backends.placed import Written
from bento.rewriting.plan import FunctionPlan
from bento.rewriting.plan.guards import why_unwritable
from bento.rewriting.plan.planner import OUT_OF_REACH
from bento.support.assumptions import Assumption
from bento.support.errors import BentoError
from bento.support.progress import Progress
from bento.support.version import __version__

Backend = NativeBackend | E9patchBackend


class Plan(Protocol):
    """What is to change, from the rules or from a test. It gives up what cannot be had."""

    @property
    def plans(self) -> list[FunctionPlan]: ...

    def retreat(self, function: Function, why: str, *, is_final: bool = False) -> None: ...

    def avoid(self, function: Function, detours: list[int]) -> None: ...


class Output(NamedTuple):
    written: Written
    proof: Proof | None  # None for a plain copy, and for e9patch's output


def new_record(rules: str, backend: str = "native") -> Record:
    return Record(__version__, rules, backend)


def require_writable(image: Image) -> None:
    if reason := why_unwritable(image):
        raise BentoError(f"{image.path}: {reason}")


def write_binary(
    image: Image,
    plan: Plan,
    backend: Backend,
    make_record: Callable[[], Record],
    path: Path,
    *,
    overwrites: Mapping[int, bytes] | None = None,
    assume: Collection[Assumption] = (),
    progress: Progress | None = None,
) -> Output:
    """Write to `path`, asking less of each function that the proof refuses, until it refuses none.

    `overwrites` are instructions that change where they stand. `assume` adds to the record's.
    """
    sets_search_path = isinstance(backend, NativeBackend) and backend.search_path is not None
    while (plans := plan.plans) or overwrites or sets_search_path:
        if plans or overwrites:
            require_writable(image)
        try:
            if isinstance(backend, NativeBackend):
                written = backend.write(plans, make_record(), path, dict(overwrites or {}))
            else:
                written = backend.write(plans, make_record(), path)
        except OverflowError:
            if not plans:
                raise BentoError(f"{image.path}: {OUT_OF_REACH}") from None
            for each in plans:
                plan.retreat(each.function, OUT_OF_REACH, is_final=True)
            continue
        for each, detours in written.missed:
            plan.avoid(each.function, detours)
        if written.missed:
            continue
        if not backend.has_gates:
            return Output(written, None)
        proof = prove(image.path, path, assume, progress)
        _require_sound_file(image, proof, has_code=bool(plans))
        refused = {function.start: function.message for function in proof.unproved}
        if not refused:
            return Output(written, proof)
        for each in plans:
            if (why := refused.get(each.function.start)) is not None:
                plan.retreat(each.function, f"it was not proved that way ({why})")
    shutil.copyfile(image.path, path)
    return Output(Written([]), None)


def _require_sound_file(image: Image, proof: Proof, has_code: bool) -> None:
    """No weaker plan mends a fault of the file as a whole."""
    unjudged = [str(proof.cause)] * (has_code and not proof.functions)
    for fault in proof.faults or unjudged:
        raise BentoError(f"{image.path}: the proof failed, so nothing was written: {fault}")
