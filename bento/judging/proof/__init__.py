"""Proves, from two files alone, that the patched one keeps the original's results and guarantees.

It shares no analysis with the rules. docs/proof.md gives the argument and what it assumes.
"""

from bento.judging.proof.prover import prove
from bento.judging.proof.results import FunctionProof, PathStep, Proof

__all__ = ["FunctionProof", "PathStep", "Proof", "prove"]
