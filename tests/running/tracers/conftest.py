from functools import cache

import pytest

from tests.running.tracers.tracing import PROGRAMS
from tests.tools import compile_program


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Builds scenes.c, once for each way of linking it. "library" is the library alone."""
    folder = tmp_path_factory.mktemp("scenes")
    scenes, library = PROGRAMS / "scenes.c", PROGRAMS / "library.c"

    @cache
    def build(linking="plain"):
        if linking == "library":
            return compile_program(folder / "libscene.so", "-O2", "-shared", "-fPIC", library)
        if linking in ("runpath", "rpath", "path"):
            build("library")
        by_name = [f"-L{folder}", "-lscene", "-Wl,-rpath,$ORIGIN"]
        options = {
            "plain": [library],
            "unoptimised": [library, "-O0", "-no-pie"],
            "static": [library, "-static"],
            "static-pie": [library, "-static-pie"],
            "lld": [library, "-fuse-ld=lld"],
            "runpath": by_name,
            "rpath": [*by_name, "-Wl,--disable-new-dtags"],
            "path": [folder / "libscene.so"],
        }[linking]
        return compile_program(folder / linking, "-O2", "-g", "-pthread", scenes, *options)

    return build


@pytest.fixture(params=["ptrace", "probe"])
def engine(request):
    return request.param
