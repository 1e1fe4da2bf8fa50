"""Real code survives copying, with all that is free overwritten. real_code.py has larger runs."""

import pytest

from bento.binary.facts.liveness import Liveness
from bento.binary.facts.registers import FreeRegisters
from bento.binary.facts.semantics import R8
from bento.judging.proof import prove
from tests.rewriting.soundness.copying import copy_everything
from tests.rewriting.soundness.real_code import PYTHON_LIBRARY, Subject, compare

GZIP = Subject(
    ["gzip"],
    f"cat {PYTHON_LIBRARY}/*.py > text; gzip -9n < text > packed; cksum < packed; "
    "gzip -d < packed | cksum; head -c 9999 packed | gzip -t; gzip -dc < packed | head -3",
    build="cp $(command -v gzip) .",
)
# The templates of the C++ library, with their exceptions, lie in the program itself.
TEMPLATES = Subject(["library"], "library", build="g++ -O2 $WORKLOADS/library.cpp -o library")


@pytest.mark.parametrize("subject", [GZIP, TEMPLATES], ids=["gzip", "templates"])
def test_the_copies_do_the_same(tmp_path, subject):
    outcome = compare(subject, tmp_path)
    assert outcome.passed, outcome
    assert outcome.counts.copied > 0.7 * outcome.counts.functions > 50


@pytest.mark.parametrize(
    ("owner", "name", "guess"),
    [(FreeRegisters, "before", [R8]), (Liveness, "are_flags_dead_before", True)],
    ids=["a register", "the flags"],
)
def test_a_wrong_guess_shows(tmp_path, monkeypatch, owner, name, guess):
    monkeypatch.setattr(owner, name, lambda *_: guess)
    subject = Subject(
        ["cksum"], "cksum -a sha1 < $WORKLOADS/queries.sql", "cp /bin/cksum .", seconds=2
    )
    assert not compare(subject, tmp_path).is_same


def test_the_proof_agrees_on_where_jumps_may_stand(tmp_path):
    counts = copy_everything("/bin/gzip", tmp_path / "gzip", overwrites=False)
    proof = prove("/bin/gzip", tmp_path / "gzip")
    assert len(proof.functions) == counts.copied and not proof.faults
    assert not [each.message for each in proof.unproved]
