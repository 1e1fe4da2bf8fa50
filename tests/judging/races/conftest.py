import pytest

from tests.judging.races.seeded_races import build


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """Gives a program's path, and builds it if need be."""
    folder = tmp_path_factory.mktemp("races")
    return lambda name: build(name, folder)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
