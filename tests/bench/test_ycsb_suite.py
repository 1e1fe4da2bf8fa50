from dataclasses import replace

import pytest

from bench.harness import Settings
from bench.suites.ycsb import chosen_workloads
from bench.ycsb import figures
from bench.ycsb.builds import FLUSH_FENCE_PAIRS, INDEXES, make_builds
from bench.ycsb.evidence import gather, traced_phases
from bench.ycsb.operations import write_phases, write_warm_up
from bench.ycsb.results import Bench, Row, headline_ratios, worst_upper_bound
from bench.ycsb.workload import standard_workload
from bento import BentoError
from tests.targets.programs import target


def settings_for(folder, files=None, keys=None):
    for name, text in (files or {}).items():
        (folder / name).write_text(text)
    paths = [folder / name for name in files or {}]
    return Settings(True, folder, folder, {"workload": paths, "keys": keys, "operations": None})


def row_of(**speeds):
    return Row({build: {"a": [speed] * 6, "load": [1.0] * 6} for build, speed in speeds.items()})


def test_the_standard_workloads_run_with_the_scans_last(tmp_path):
    assert [each.name for each in chosen_workloads(settings_for(tmp_path))] == list("abcdfe")


def test_a_files_counts_hold_unless_an_option_overrides_them(tmp_path):
    files = {"one": "recordcount=7\noperationcount=9", "two": "recordcount=8"}
    with pytest.raises(BentoError, match="share one load"):
        chosen_workloads(settings_for(tmp_path, files))
    first, _ = chosen_workloads(settings_for(tmp_path, files, keys=25_000_000))
    assert (first.recordcount, first.operationcount) == (25_000_000, 9)


@pytest.mark.parametrize(("keys", "loaded"), [(None, 50), (5000, 5000)])
def test_a_files_share_of_the_records_holds_unless_overridden(tmp_path, keys, loaded):
    files = {"share": "recordcount=1000\ninsertstart=900\ninsertcount=50"}
    phases = write_phases(chosen_workloads(settings_for(tmp_path, files, keys)), tmp_path)
    assert phases[0].operations == loaded


def test_the_ratios_are_geometric_means_and_the_worst_upper_bound():
    rows = [
        row_of(original=1, paper=2, safe=2, single=3, expert=2, host=0.9),
        row_of(original=1, paper=2, safe=8, single=12, expert=32, host=5),
    ]
    assert headline_ratios(rows, "a") == pytest.approx(
        {
            "a_safe_over_original": 4,
            "a_safe_over_paper": 2,
            "a_safe_over_expert": 0.5,
            "a_single_over_original": 6,
        }
    )
    assert worst_upper_bound(rows) == pytest.approx(0.9)


def test_a_build_with_other_answers_stops_the_suite(tmp_path):
    liar = tmp_path / "liar"
    liar.write_text("#!/bin/sh\nfor phase in 1 2 3; do echo 1 1 0000000000000000; done\n")
    liar.chmod(0o755)
    workload = replace(standard_workload("a"), recordcount=50, operationcount=50)
    phases = write_phases([workload], tmp_path)
    bench = Bench(tmp_path / "pool", write_warm_up(workload, tmp_path))
    bench.measure({index: target(index) for index in INDEXES}, phases, 1)
    with pytest.raises(BentoError, match="different answers in workload a"):
        bench.measure({"liar": liar}, phases, 1)


def test_the_figures_are_drawn(tmp_path):
    settings = settings_for(tmp_path)
    row = row_of(original=1, paper=2, safe=3.25, single=4, expert=5)
    figures.draw_main(settings, {"woart": row}, "a")
    figures.draw_figure_1(settings, {"levelhash": row_of(**dict.fromkeys(FLUSH_FENCE_PAIRS, 1))}, 9)
    figures.draw_figure_2(settings, {"woart": row}, ["a"])
    assert ">3.25<" in (tmp_path / "ycsb.svg").read_text()
    assert len(list(tmp_path.glob("ycsb-figure-?.svg"))) == 2


@pytest.mark.parametrize("index", ["fastfair", "woart"])
def test_an_update_is_one_flush_and_the_patched_build_verifies(index, tmp_path):
    updates = replace(standard_workload("a"), readproportion=0)
    programs = make_builds(index, ["original", "safe", "expert"], tmp_path)
    found = gather(programs, traced_phases(updates, tmp_path), tmp_path, quick=True)
    assert {build: str(each.per_operation["a"]) for build, each in found.items()} == {
        "original": "1.00 / 2.00",
        "safe": "1.00 / 2.00",
        "expert": "1.00 / 2.00",
    }
    assert found["safe"].check == "verified"


def test_level_hashings_three_flushes_become_the_experts_one(tmp_path):
    updates = replace(standard_workload("a"), readproportion=0)
    programs = make_builds("levelhash", ["original", "safe", "expert"], tmp_path)
    found = gather(programs, traced_phases(updates, tmp_path), tmp_path, quick=True)
    flushes = {build: each.per_operation["a"].flushes for build, each in found.items()}
    assert flushes["original"] > flushes["safe"] == flushes["expert"] == 1
