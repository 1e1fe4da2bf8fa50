import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from bento.binary.elf import Image, Record
from bento.rewriting.backends.e9patch import E9patchBackend
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.backends.placed import Written
from bento.rewriting.plan.planner import OUT_OF_REACH, Planner
from bento.support.version import __version__

Backend = NativeBackend | E9patchBackend
# Given a written file, says what is wrong with each function, by its start.
Check = Callable[[Path], Mapping[int, str]]


def new_record(rules: str, backend: str = "native") -> Record:
    return Record(__version__, rules, backend)


def write_checked(
    image: Image,
    backend: Backend,
    planner: Planner,
    make_record: Callable[[], Record],
    check: Check,
    path: Path,
) -> Written:
    """Write to `path`, asking less of each function that fails, until none does."""
    while plans := planner.plans:
        try:
            written = backend.write(plans, make_record(), path)
        except OverflowError:
            for plan in plans:
                planner.retreat(plan.function, OUT_OF_REACH, is_final=True)
            continue
        failures = {} if written.missed else check(path)
        if not (written.missed or failures):
            return written
        for plan, detours in written.missed:
            planner.avoid(plan.function, detours)
        for plan in plans:
            if plan.function.start in failures:
                planner.retreat(plan.function, failures[plan.function.start])
    if isinstance(backend, NativeBackend) and backend.search_path is not None:
        return backend.write([], make_record(), path)
    shutil.copyfile(image.path, path)
    return Written([])
