"""The stores of the softpm suite."""

from dataclasses import replace

from bench.ycsb.operations import write_phases
from bench.ycsb.workload import standard_workload
from tests.tools import BUILD, run

STORES = ["sync-each-write", "sync-each-second", "user-directed", "transparent", "in-place"]


def test_all_answer_alike_and_the_pools_save_in_the_background(tmp_path):
    sizes = {"recordcount": 600, "operationcount": 300, "insertorder": "ordered"}
    phases = write_phases([replace(standard_workload(each), **sizes) for each in "adf"], tmp_path)
    answers = set()
    for store in STORES:
        command = [BUILD / "bench/softpm/softpm-store", store, tmp_path / store, 128 << 10]
        output = run(*command, *(phase.path for phase in phases)).stdout
        _, digests, saved, _ = zip(*map(str.split, output.splitlines()), strict=True)
        answers.add(digests)
        assert (sum(map(int, saved)) > 400_000) == (not store.startswith("sync"))
    (digests,) = answers
    assert len(set(digests)) == len(phases)
