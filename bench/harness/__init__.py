"""What every suite shares."""

from bench.harness.programs import BUILD, ROOT, built, one_core, run_program
from bench.harness.suite import Result, Settings
from bench.harness.tables import print_table
from bento.support.timing import Estimate, estimate, interleave, paired_ratio

__all__ = [
    "BUILD",
    "ROOT",
    "Estimate",
    "Result",
    "Settings",
    "built",
    "estimate",
    "interleave",
    "one_core",
    "paired_ratio",
    "print_table",
    "run_program",
]
