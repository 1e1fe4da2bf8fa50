import fcntl
import gzip
import random
import re
from pathlib import Path

import pytest

from bench.ycsb.crash_script import crash_steps, write_script
from tests.targets.programs import INDEXES, VARIANTS, answers, reference_answers, target
from tests.tools import run

PAIRS = [
    (flush, fence) for flush in ["clflush", "clflushopt", "clwb"] for fence in ["mfence", "sfence"]
]
BUILDS = {
    name if pair == PAIRS[0] else "-".join([name, *pair]): pair
    for name in INDEXES + VARIANTS
    for pair in PAIRS
} | {f"{name}-expert": ("clwb", "sfence") for name in INDEXES}

KEY_SHAPES = {
    "random": lambda chance, count: [chance.getrandbits(64) | 1 for _ in range(count)],
    "ascending": lambda chance, count: list(range(1, count + 1)),
    "descending": lambda chance, count: [2**64 - 1 - number for number in range(count)],
    "few bytes": lambda chance, count: [
        int.from_bytes(chance.choices([0, 1, 255], k=8), "big") or 1 for _ in range(count)
    ],
}


def churn(chance, keys, weights, scans):
    steps = []
    for key in keys:
        verb = chance.choices(["put", "remove"], weights)[0]
        value = chance.choice([0, 7, 2**64 - 1, chance.getrandbits(64)])
        steps += [("put", key, value) if verb == "put" else ("remove", key)]
        steps += [("get", chance.choice(keys))]
        if scans and chance.random() < 0.01:
            steps += [("scan", chance.choice(keys), chance.randrange(100))]
    return steps


@pytest.mark.parametrize("shape", KEY_SHAPES)
@pytest.mark.parametrize("index", INDEXES)
def test_matches_a_dictionary_while_growing_and_shrinking_across_reopenings(index, shape, tmp_path):
    chance, pairs = random.Random(1), {}
    keys = KEY_SHAPES[shape](chance, 5000)
    for weights in [(1, 0), (1, 1), (0, 1), (3, 1)]:
        steps = churn(chance, keys, weights, scans=index == "fastfair")
        assert answers(target(index), tmp_path / "pool", steps) == reference_answers(pairs, steps)
        chance.shuffle(keys)


@pytest.mark.parametrize("build", BUILDS)
def test_every_build_has_only_its_pair_and_answers_alike(build, tmp_path):
    listing = run("objdump", "-d", "--no-show-raw-insn", target(build)).stdout
    assert set(re.findall(r"\t(clflushopt|clflush|clwb|[sm]fence)\b", listing)) == {*BUILDS[build]}
    steps, pairs = crash_steps(300)[:500], {}
    reads = [("get", step[1]) for step in steps]
    for part in [steps, reads]:
        assert answers(target(build), tmp_path / "pool", part) == reference_answers(pairs, part)


@pytest.mark.parametrize("index", INDEXES)
def test_a_full_pool_is_an_error_that_loses_nothing_and_space_is_reused(index, tmp_path):
    pool, keys = tmp_path / "pool", KEY_SHAPES["random"](random.Random(2), 6000)
    script = write_script(tmp_path / "fill", [("put", key, 5) for key in keys])
    done = run(target(index), "run", "--keys", 1, pool, script, status=2)
    assert "the pool is full" in done.stderr
    stored = keys[: done.stdout.count("\n")]
    found = answers(target(index), pool, [("get", key) for key in keys])
    assert found == ["5"] * len(stored) + ["missing"] * (len(keys) - len(stored))
    cycle = [("remove", key) for key in stored] + [("put", key, 6) for key in stored[::2]]
    assert answers(target(index), pool, cycle * 5)[-1] == "ok"


@pytest.mark.parametrize("index", INDEXES)
def test_a_pool_of_format_1_opens(index, tmp_path):
    pool, samples = tmp_path / "pool", Path(__file__).parent / "samples"
    pool.write_bytes(gzip.decompress((samples / f"{index}-1.pool.gz").read_bytes()))
    keys = range(1, 101)
    found = answers(target(index), pool, [("get", key**3) for key in keys])
    assert found == [str(key) for key in keys]


@pytest.mark.parametrize("index", INDEXES)
def test_a_damaged_pool_never_crashes_or_hangs_the_program(index, tmp_path):
    pool, chance = tmp_path / "pool", random.Random(3)
    answers(target(index), pool, crash_steps()[:160])
    sound = pool.read_bytes()
    words = [at for at in range(0, len(sound), 8) if any(sound[at : at + 8])]
    script, statuses = write_script(tmp_path / "more", crash_steps(seed=1)), set()
    for at in words[:12] + chance.sample(words, 90):
        other = chance.choice(words[:40])
        word = chance.choice([bytes(8), chance.randbytes(8), sound[other : other + 8]])
        pool.write_bytes(sound[:at] + word + sound[at + 8 :])
        statuses.add(run(target(index), "run", pool, script, status=None, timeout=20).returncode)
    assert statuses == {0, 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"notes", "too small to be a pool"),
        (bytes(8) + b"x" * 9000, "not a pool of this index"),
        (b"FASTFA01" + bytes(9000), "not a pool of this index"),
        (b"WOARTR99" + bytes(9000), "unknown version"),
    ],
    ids=["small", "foreign", "other index", "later version"],
)
def test_a_foreign_file_is_refused_and_left_alone(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    script = write_script(tmp_path / "script", [("put", 1, 1)])
    assert cause in run(target("woart"), "run", tmp_path / "file", script, status=2).stderr
    assert (tmp_path / "file").read_bytes() == content


def test_a_pool_in_use_is_refused(tmp_path):
    script = write_script(tmp_path / "script", [])
    with (tmp_path / "pool").open("w") as pool:
        fcntl.flock(pool, fcntl.LOCK_EX)
        assert "another process" in run(target("woart"), "run", pool.name, script, status=2).stderr


@pytest.mark.parametrize(
    "line", ["put 1", "put 1 2 3", "get -1", "get 0", f"get {2**64}", "scan 1 1", "frob 1", "get\0"]
)
def test_a_bad_script_names_its_line_and_creates_no_pool(line, tmp_path):
    (tmp_path / "script").write_text(f"\ufeff# comment\r\nPUT 0x10 2  # fine\r\n{line}\n")
    done = run(target("levelhash"), "run", "pool", "script", status=2, cwd=tmp_path)
    assert done.stderr.startswith("script:3: ")
    assert not (tmp_path / "pool").exists()
