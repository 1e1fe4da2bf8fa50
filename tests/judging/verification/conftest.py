from functools import cache
from pathlib import Path

import pytest

from tests.tools import compile_program

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(scope="session")
def ledger(tmp_path_factory):
    @cache
    def build(*flags, name="ledger"):
        output = tmp_path_factory.mktemp("ledger") / name
        # Binding at load time spares the observer from stepping through the dynamic linker.
        return compile_program(output, "-O1", "-g", "-Wl,-z,now", PROGRAMS / "ledger.c", *flags)

    return build


@pytest.fixture
def pool(tmp_path):
    return tmp_path / "pool"
