from pathlib import Path

import pytest

import bento
from tests.targets.programs import target
from tests.tools import BUILD, ROOT, compile_program, run

PROGRAM = target("fptree-interleaved")
PATTERNS = ["random", "ascending", "descending", "repeated"]


@pytest.mark.parametrize(
    ("compiler", "option"), [("g++", "-fsanitize=address,undefined"), ("clang++", "-O1")]
)
def test_a_group_shares_fences_and_resumes_only_after_them(compiler, option, tmp_path):
    source = Path(__file__).parent / "programs/scheduler.cpp"
    flags = ["-std=c++20", option, f"-I{ROOT}/pmruntime/include", "-pthread"]
    library = BUILD / "pmruntime/libpmruntime.a"
    program = compile_program(tmp_path / "scheduler", *flags, source, library, compiler=compiler)
    run(program, tmp_path / "pool")


@pytest.mark.parametrize("group", [1, 7, 64, 300])
@pytest.mark.parametrize("keys", PATTERNS)
def test_inserts_that_meet_in_a_leaf_or_on_a_key_all_arrive(keys, group, tmp_path):
    # A tall tree makes descents pause while nodes split.
    count = 100_000 if group == 64 else 5000
    output = run(PROGRAM, "run", tmp_path / "pool", keys, count, group).stdout
    assert sorted(map(int, output.split())) == list(range(count))
    (tmp_path / "output").write_text(output)
    env = {"BENTO_OUTPUT": str(tmp_path / "output")}
    run(PROGRAM, "check", tmp_path / "pool", keys, count, env=env)


def test_a_full_pool_loses_no_acknowledged_pair(tmp_path):
    (tmp_path / "pool").write_bytes(bytes(8192))
    done = run(PROGRAM, "run", tmp_path / "pool", "random", 1000, 16, status=2)
    assert "the pool is full" in done.stderr
    (tmp_path / "output").write_text(done.stdout)
    env = {"BENTO_OUTPUT": str(tmp_path / "output")}
    run(PROGRAM, "check", tmp_path / "pool", "random", 1000, env=env)
    assert "lacks" in run(PROGRAM, "check", tmp_path / "pool", "random", 1000, status=1).stderr


def crashtest(program, keys, folder):
    command = [str(program), "run", str(folder / "pool"), keys, "130", "8"]
    checker = [str(PROGRAM), "check", "{}", keys, "130"]
    return bento.crashtest(command, checker, budget=250, keep=folder / "kept")


@pytest.mark.parametrize("keys", ["random", "ascending", "repeated"])
def test_every_crash_state_recovers(keys, tmp_path):
    result = crashtest(PROGRAM, keys, tmp_path)
    assert result.passed, result.failure
    assert result.tried > 100


def test_a_crash_test_fails_without_the_fences(tmp_path):
    sfence, nop = bytes.fromhex("0faef8"), bytes.fromhex("0f1f00")
    unfenced = tmp_path / "unfenced"
    unfenced.write_bytes(PROGRAM.read_bytes().replace(sfence, nop))
    unfenced.chmod(0o755)
    assert not crashtest(unfenced, "random", tmp_path).passed
