from pathlib import Path

import pytest

from tests.tools import BUILD, ROOT, compile_program

PROGRAMS = Path(__file__).parent / "programs"
FLAGS = ["-g", "-O1", "-D_GNU_SOURCE=", "-pthread", f"-I{ROOT}/pmruntime/include"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
LIBRARY = BUILD / "pmruntime/libpmruntime.a"


@pytest.fixture(scope="session")
def disk_library(tmp_path_factory):
    output = tmp_path_factory.mktemp("window") / "disk.so"
    return compile_program(output, *FLAGS, "-shared", "-fPIC", PROGRAMS / "disk.c")


@pytest.fixture(scope="session")
def writers(tmp_path_factory):
    output = tmp_path_factory.mktemp("window") / "writers"
    return compile_program(output, *FLAGS, PROGRAMS / "writers.c", LIBRARY)


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    sources = [PROGRAMS / "cases.c", PROGRAMS / "disk.c", *ROOT.glob("pmruntime/src/window/**/*.c")]
    output = tmp_path_factory.mktemp("window") / "cases"
    return compile_program(output, *FLAGS, *SANITIZERS, *sources, LIBRARY)
