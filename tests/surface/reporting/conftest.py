import pytest

from tests.surface.reporting import habits


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return habits.build(tmp_path_factory.mktemp("habits") / "habits")
