import pytest

from tests.tools import external


@pytest.fixture(scope="session", params=["native", "e9patch"])
def backend(request):
    if request.param == "e9patch":
        external("E9PATCH", "the e9patch program")
    return request.param
