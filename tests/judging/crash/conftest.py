from functools import cache

import pytest

from tests.tools import ROOT, compile_program

PROGRAMS = ROOT / "tests/judging/crash/programs"


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")

    @cache
    def build(name, *options):
        output = folder / "".join([name, *options])
        return compile_program(output, "-g", "-O1", PROGRAMS / f"{name}.c", "-pthread", *options)

    return build


@pytest.fixture(scope="session")
def line_of():
    def find(name, comment):
        lines = (PROGRAMS / f"{name}.c").read_text().splitlines()
        return next(n for n, line in enumerate(lines, 1) if line.endswith(f"/* {comment} */"))

    return find


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def script(tmp_path):
    """For programs/shelf.c."""
    rounds = [f"put {n % 4} {n + 7}\nget {n % 3}\nmove {n % 2}\n" for n in range(6)]
    (tmp_path / "script").write_text("".join(rounds) + "".join(f"get {n}\n" for n in range(4)))
    return tmp_path / "script"
