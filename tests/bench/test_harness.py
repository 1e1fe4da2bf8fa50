import json
import sys

import pytest

from bento.support.timing import FEWEST_ROUNDS, estimate, interleave, paired_ratio
from tests.tools import ROOT, run

SUITE = '''"""A suite for the test."""
import click
from bench.harness import Result, estimate
from bench.harness.charts import bars, chart, lines

OPTIONS = [click.Option(["--size"], type=int)]

def run(settings):
    (settings.pool / "pool").touch()
    found = estimate([1, 2, 4])
    with chart(settings, "toy", "Toy", panels=2) as (left, right):
        bars(left, ["x", "y"], {"one": [found, found], "two": [found, found]}, label="{:.1f}")
        lines(right, [1, 2], {"one": [found, found]})
    return Result({"size": settings.options["size"]}, {"found": found})
'''


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (9, 2, 8), (20, 6, 15)])
def test_interval_has_the_ranks_of_the_sign_test(count, low, high):
    found = estimate(range(count, 0, -1))
    assert (found.low, found.median, found.high) == (low, (count + 1) / 2, high)
    assert found.confidence >= 0.95


def test_too_few_samples_admit_a_lower_confidence():
    assert estimate(range(FEWEST_ROUNDS - 1)).confidence == 0.9375
    assert estimate([3]).confidence == 0


def test_pairing_cancels_drift():
    assert str(paired_ratio([2, 20, 200], [1, 10, 100])) == "2.00 [2.00, 2.00]"


def test_every_round_runs_each_once_in_changing_order():
    clock = iter(range(1000))
    samples = interleave(dict.fromkeys("abc", lambda: next(clock)), 10, warm_up=True)
    for times in samples.values():
        assert [time // 3 for time in times] == list(range(1, 11))
        assert len({time % 3 for time in times}) > 1


def test_a_suite_gets_its_options_and_leaves_json_and_a_chart_but_no_pool(tmp_path):
    (tmp_path / "toy.py").write_text(SUITE)
    (tmp_path / "pools").mkdir()
    start = f"from bench.__main__ import *; suites.__path__.append({str(tmp_path)!r}); main()"
    options = ["--size=3", "--json=out.json", "--pool=pools", "--charts=charts"]
    run(sys.executable, "-c", start, "toy", *options, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["schema"], document["ratios"]) == (1, {"size": 3})
    assert document["found"]["high"] == 4
    assert document["machine"]["cpu"] in (tmp_path / "charts/toy.svg").read_text()
    assert not list((tmp_path / "pools").iterdir())


def test_an_unknown_suite_is_one_line():
    done = run(sys.executable, "-m", "bench", "nonesuch", status=2, cwd=ROOT)
    assert done.stderr.startswith("bench: there is no suite nonesuch")
