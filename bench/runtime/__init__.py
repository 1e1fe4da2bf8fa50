"""The programs that the runtime and wal suites measure, and how to run them."""

from collections.abc import Mapping
from pathlib import Path

from bench.harness import run_program

# Both libraries flush and fence, whatever the file system, and fault their pages in beforehand.
AS_PM = {
    "PMR_ASSUME_PM": "1",
    "PMEM_IS_PMEM_FORCE": "1",
    "PMEMBLK_CONF": "prefault.at_create=1",
    "PMEMLOG_CONF": "prefault.at_create=1",
    "PMEMOBJ_CONF": "prefault.at_create=1",
}


def measure(
    program: Path, folder: Path, command: str, *arguments: object, env: Mapping[str, str] = AS_PM
) -> list[float]:
    """The figures that one command of `pmr_measure` prints."""
    output = run_program(program, command, folder / "measured.pool", *arguments, env=env)
    return [float(word) for word in output.split()]
