from dataclasses import replace

import numpy as np
import pytest

from bench.ycsb.distributions import choose_records, fnv_hash, zipfian
from bench.ycsb.operations import Action, generate, time_phases, write_phases
from bench.ycsb.workload import Workload, read_workload, standard_workload
from bento import BentoError
from tests.targets.programs import INDEXES, target

TEXT = """# Café benchmark
recordcount=5000
workload=site.ycsb.workloads.CoreWorkload
readallfields=true
readproportion=0.25
updateproportion=0.75
requestdistribution=zipfian
"""
MEANT = Workload(
    "x", 5000, readproportion=0.25, updateproportion=0.75, requestdistribution="zipfian"
)
SAVED_AS = {
    "plain": TEXT.encode(),
    "notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "mark before a key": TEXT.partition("\n")[2].encode("utf-8-sig"),
    "powershell": TEXT.encode("utf-16"),
    "latin-1": TEXT.encode("latin-1"),
    "old mac": TEXT.replace("\n", "\r").encode(),
    "colons": TEXT.replace("=", " : ").encode(),
    "spaces": TEXT.replace("=", "\xa0").replace("\n", " \t\n  ").encode(),
    "comments": TEXT.replace("\n", "  # why\n! note\n").encode(),
    "continued": TEXT.replace("=", "=\\\n    ").encode(),
    "capitals": TEXT.upper().encode(),
    "quotes": TEXT.replace("zipfian", '"zipfian"').encode(),
    "numbers": TEXT.replace("5000", "5,000").replace("0.", "0,").encode(),
    "overridden": ("readproportion=1\n" + TEXT).rstrip().encode(),
}


def sized(letter, records=1000, operations=100_000):
    return replace(standard_workload(letter), recordcount=records, operationcount=operations)


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_a_file_as_people_save_it(form, tmp_path):
    (tmp_path / "workloadx").write_bytes(SAVED_AS[form])
    assert read_workload(tmp_path / "workloadx") == MEANT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("readproportion=half", "readproportion is 'half'"),
        ("readproportion=nan", "not a number"),
        ("recordcount=-1", "not a whole number"),
        ("recordcount=5.000", "ambiguous"),
        ("readproportion=0\nupdateproportion=0", "every proportion is 0"),
        ("requestdistribution=normal", "choose from"),
        ("readproportoin=1", "did you mean readproportion"),
        ("minscanlength=9\nmaxscanlength=3", "above maxscanlength"),
        ("recordcount=1000\ninsertstart=900\ninsertcount=101", "beyond recordcount"),
        ("recordcount=1000\ninsertstart=1000", "beyond recordcount"),
        ("insertcount=0", "from 1 to"),
        ("name=\\u12", "escape"),
        ("Dear all,", "sets no property"),
    ],
)
def test_a_bad_file_names_the_cause(text, cause, tmp_path):
    (tmp_path / "bad").write_text(text)
    with pytest.raises(BentoError, match=cause):
        read_workload(tmp_path / "bad")


@pytest.mark.parametrize(
    ("counts", "loaded", "first_inserted"),
    [
        ("recordcount=1000\ninsertstart=900\ninsertcount=50", range(900, 950), 1000),
        ("recordcount=1000\ninsertstart=900", range(900, 1000), 1000),
        ("recordcount=1000\ninsertcount=50", range(50), 1000),
        ("insertstart=900\ninsertcount=50", range(900, 950), 950),
    ],
)
def test_a_file_loads_only_its_share_of_the_records(counts, loaded, first_inserted, tmp_path):
    mix = "insertorder=ordered\noperationcount=400\ninsertproportion=0.1"
    (tmp_path / "share").write_text(f"{counts}\n{mix}")
    load, operations = generate([read_workload(tmp_path / "share")])
    assert (load["key"] - 1).tolist() == list(loaded)
    inserted = (operations["key"][operations["action"] == Action.INSERT] - 1).tolist()
    assert inserted == list(range(first_inserted, first_inserted + len(inserted)))
    assert {*(operations["key"] - 1).tolist()} <= {*loaded, *inserted}


def test_keys_are_those_of_ycsb():
    # YCSB's first two records are user6284781860667377211 and user8517097267634966620.
    assert fnv_hash(np.arange(2)).tolist() == [6284781860667377211, 8517097267634966620]


def test_zipfian_follows_its_law():
    ranks = zipfian(np.random.default_rng(0), np.full(400_000, 1000))
    law = np.arange(1, 1001) ** -0.99
    drawn = np.bincount(ranks, minlength=1000).cumsum() / len(ranks)
    assert np.abs(drawn - law.cumsum() / law.sum()).max() < 0.02


def test_scrambling_scatters_the_popular_records():
    chosen = choose_records(np.random.default_rng(0), sized("a", 99_999), np.full(200_000, 99_999))
    shares = np.bincount(chosen) / len(chosen)
    assert shares.argmax() == 6284781860667377211 % 100_000
    assert shares.max() == pytest.approx(1 / 26.469, rel=0.05)


def test_latest_favours_the_newest_record():
    load, operations = generate([sized("d")])
    newest, hits = load["key"][-1], 0
    for key, _, action in operations.tolist():
        hits += action == Action.READ and key == newest
        newest = key if action == Action.INSERT else newest
    assert 0.09 < hits / len(operations) < 0.13


@pytest.mark.parametrize("records", [1, 2, 1000])
@pytest.mark.parametrize(
    "distribution", ["zipfian", "latest", "uniform", "sequential", "hotspot", "exponential"]
)
def test_requests_name_only_records_that_exist(distribution, records):
    load, operations = generate(
        [replace(sized("d", records, 3000), requestdistribution=distribution)]
    )
    keys = set(load["key"].tolist())
    for key, _, action in operations.tolist():
        assert (key in keys) == (action != Action.INSERT)
        keys.add(key)


@pytest.mark.parametrize("letter", "abcdef")
def test_the_mix_is_the_workloads(letter):
    _, operations = generate([sized(letter)])
    shares = np.bincount(operations["action"].astype(int), minlength=5) / len(operations)
    assert shares == pytest.approx(sized(letter).proportions, abs=0.005)


def reference_digest(pairs, operations):
    digest = 0
    for key, argument, action in operations.tolist():
        seen = pairs[key] if action in (Action.READ, Action.READ_MODIFY_WRITE) else 0
        if action == Action.SCAN:
            keys = sorted(each for each in pairs if each >= key)[:argument]
            seen = sum((each ^ pairs[each]) * place for place, each in enumerate(keys, 1))
        elif action != Action.READ:
            pairs[key] = (seen + argument) % 2**64
        digest = (digest * 33 + seen) % 2**64
    return f"{digest:016x}"


@pytest.mark.parametrize("index", INDEXES)
def test_a_timed_run_gives_a_dictionarys_answers(index, tmp_path):
    letters = "abcdfe" if index == "fastfair" else "abcdf"
    workloads, pairs = [sized(letter, 700, 700) for letter in letters], {}
    timings = time_phases(target(index), tmp_path / "pool", write_phases(workloads, tmp_path))
    expected = [reference_digest(pairs, operations) for operations in generate(workloads)]
    assert [timing.digest for timing in timings.values()] == expected
