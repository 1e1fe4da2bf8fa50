import pytest

from tests.rewriting.soundness.checking import build_stepper


@pytest.fixture(scope="session")
def stepper(tmp_path_factory):
    return build_stepper(tmp_path_factory.mktemp("stepper"))
