import json
from pathlib import Path

import pytest

from bento import BentoError, doctor, patch
from bento.rewriting.device.measurement import measurement_path
from bento.rewriting.device.payoffs import REWRITES, Payoff
from bento.rewriting.device.stopwatch import Task, stopwatch
from bento.rewriting.rules.catalogue import RULES
from bento.rewriting.rules.cpu import cpu_named
from bento.support.host import read_host
from bento.support.timing import Estimate
from tests.tools import bento, compile_program

SAMPLE = Path(__file__).parent / "samples/host-1.json"
UNFENCED = """
int main(int count, char **lines) {
    volatile char *line = lines[count - 1];
    line[0] += 1;
    __builtin_ia32_clflush((void *)line);
    line[1] = 2;
}
"""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measurement_path().parent.mkdir()


def store_sample(speed_ups=None, **changes):
    document = json.loads(SAMPLE.read_text()) | {"cpu": read_host().identity} | changes
    for name, speed_up in (speed_ups or {}).items():
        for lines in ("hot", "cold"):
            document["rewrites"][name][lines].update(median=speed_up, low=speed_up, high=speed_up)
    measurement_path().write_text(json.dumps(document))


def test_measuring_stores_what_it_reports(tmp_path):
    found = json.loads(bento("doctor", "--measure", "--pool", tmp_path, "--json").stdout)
    assert found["measurement"] == json.loads(measurement_path().read_text())
    assert found["measurement"]["rewrites"].keys() == REWRITES.keys()
    assert found["profile"] == "measured"
    assert [path.name for path in tmp_path.iterdir()] == ["bento"]


def test_a_measurement_of_format_1_is_shown():
    store_sample()
    lines = bento("doctor").stdout.splitlines()
    assert any("with no fence" in line and line.endswith("loses") for line in lines)


def test_each_rewrite_names_a_rule():
    assert {rewrite.rule for rewrite in REWRITES.values()} <= set(RULES)


@pytest.mark.parametrize(("speed_up", "rewritten"), [(0.2, False), (1.5, True)])
def test_cpu_host_follows_the_measurement(speed_up, rewritten, tmp_path):
    store_sample({"unfenced-clflush": speed_up, "locked-fence": speed_up})
    (tmp_path / "p.c").write_text(UNFENCED)
    program = compile_program(tmp_path / "p", "-O2", tmp_path / "p.c")
    assert patch(program, tmp_path / "out", cpu="host").is_changed == rewritten
    assert cpu_named("host").locked_no_op_beats_mfence == rewritten
    assert patch(program, tmp_path / "default").is_changed


@pytest.mark.parametrize(("assume", "warns"), [([], True), (["persistent-caches"], False)])
def test_only_a_flush_that_is_converted_may_be_slower(assume, warns, tmp_path):
    store_sample({"unfenced-clflush": 0.2})
    (tmp_path / "p.c").write_text(UNFENCED)
    program = compile_program(tmp_path / "p", "-O2", tmp_path / "p.c")
    warnings = patch(program, tmp_path / "out", assume=assume, cpu="intel").warnings
    assert any("may be slower" in each for each in warnings) == warns


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cpu": "another"}, "another CPU"),
        ({"schema": 2}, "a later bento"),
        ({"schema": None}, "damaged"),
        ({"rewrites": []}, "damaged"),
        ({"speed_ups": {"batch": float("nan")}}, "damaged"),
        ({"speed_ups": {"batch": "fast"}}, "damaged"),
    ],
)
def test_a_useless_measurement_is_ignored_with_its_cause(change, cause):
    vendors = cpu_named("host")
    store_sample(**change)
    assert cpu_named("host") == vendors
    assert cause in doctor().warnings[0]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe{", b"[]", b"[" * 100_000])
def test_a_file_that_is_no_measurement_is_ignored(content):
    measurement_path().write_bytes(content)
    assert "damaged" in doctor().warnings[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--pool", "."], "needs --measure"), (["--measure", "--pool", "absent"], "No such file")],
)
def test_a_bad_folder_is_one_line_and_keeps_the_stored_measurement(options, cause):
    store_sample()
    before = measurement_path().read_text()
    (line,) = bento("doctor", *options, status=2).stderr.splitlines()
    assert cause in line
    assert measurement_path().read_text() == before


@pytest.mark.parametrize(
    ("hot", "cold", "verdict"),
    [(2, 1, "pays"), (1, 0.5, "loses"), (2, 0.5, "mixed"), (1.1, 0.95, "even")],
)
def test_a_verdict_needs_the_whole_interval(hot, cold, verdict):
    estimates = (Estimate(median, median - 0.1, median + 0.1, 0.95) for median in (hot, cold))
    assert Payoff(*estimates).verdict == verdict


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (Task("unknown"), "no kernel"),
        (Task("load", block_bytes=100), "whole lines"),
        (Task("load", block_bytes=2 << 20), "does not fit"),
        (Task("load", threads=1000), "at most"),
    ],
)
def test_the_stopwatch_names_a_bad_request(task, cause):
    with stopwatch(1 << 20, None, 1) as watch:
        assert watch.rate(Task("load", threads=2), Task("stream", pattern="sequential")) > 0
        with pytest.raises(BentoError, match=cause):
            watch.rate(task)
