import pytest

from bento.running.tracers.pin import build_tool
from tests.running.tracers.tracing import play, story
from tests.tools import external, run


@pytest.fixture
def kit():
    return external("PIN_ROOT", "an Intel Pin kit")


@pytest.mark.parametrize(("target", "symbol"), [("bento_pin.o", "U"), ("probe.o", "T")])
def test_the_tool_compiles_against_the_kit(kit, tmp_path, target, symbol):
    assert f"{symbol} probe_instruction" in run("nm", build_tool(tmp_path, target)).stdout


@pytest.mark.parametrize("scene", ["basic", "threads", "forks"])
def test_pin_agrees_with_ptrace(kit, build, tmp_path, scene):
    if not (kit / "intel64/bin/pinbin").exists():
        pytest.skip("the kit in PIN_ROOT has Pin's headers, but not Pin itself")
    observed = story(play(build(), scene, tmp_path, engine="ptrace"))
    assert story(play(build(), scene, tmp_path, engine="pin")) == observed
