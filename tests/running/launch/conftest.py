from pathlib import Path

import pytest

import bento
from tests import tools

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(scope="session")
def calls(tmp_path_factory):
    return tools.compile_program(tmp_path_factory.mktemp("c") / "calls", PROGRAMS / "calls.c")


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    program = tmp_path_factory.mktemp("c") / "counter"
    tools.compile_program(program, "-O1", "-pthread", PROGRAMS / "counter.c")
    return program, bento.patch(program).output
