"""Code whose addresses the kernel or a signal handler knows stays where it is."""

import pytest

from tests.rewriting.soundness import checking
from tests.tools import run

NO_RSEQ = 77


def assert_left_with_a_reason(result, function):
    assert checking.flush_actions(result, function) == {"skipped"}
    assert all(site.reason for site in result.sites if site.function == function)


@pytest.mark.parametrize(
    "flags", ["-O2", "-O0", "-O2 -fno-pie -no-pie", "-O2 -Wl,-z,pack-relative-relocs"]
)
def test_a_restartable_sequence(tmp_path, flags):
    program = checking.build(tmp_path, "restartable.c", f"gcc {flags}")
    if run(program, status=None).returncode == NO_RSEQ:
        pytest.skip("restartable sequences are not available")
    assert_left_with_a_reason(checking.check_by_running(program), "append")


@pytest.mark.parametrize("entries", ["-DABSOLUTE", "-DRELATIVE"])
@pytest.mark.parametrize(
    "command", ["gcc -O2", "gcc -O0", "gcc -O2 -fno-pie -no-pie", "clang -O2 -fuse-ld=lld"]
)
def test_a_table_of_faults(tmp_path, command, entries):
    """lld leaves an absolute entry zero in the file, with its value only in the relocation."""
    keep_table = ["-Wl,-z,nostart-stop-gc"] * ("lld" in command)
    program = checking.build(tmp_path, "fault_table.c", command, entries, *keep_table)
    result = checking.check_by_running(program)
    assert_left_with_a_reason(result, "load_between_flushes")
    assert_left_with_a_reason(result, "flush_that_faults")
    assert checking.flush_actions(result, "unrelated") == {"rewritten"}
