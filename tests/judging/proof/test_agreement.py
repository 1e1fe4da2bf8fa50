"""The proof and the brute-force machine agree."""

import re

import pytest

from bento.judging.model import OK, litmus_tests
from tests.judging.model.test_litmus import RULES
from tests.judging.proof.agreement import SKELETONS, check_skeleton, counterexample
from tests.judging.proof.sequence_pairs import Bodies, machine_code


@pytest.mark.parametrize(("skeleton", "assume"), SKELETONS)
def test_what_is_proved_is_sound(skeleton, assume, tmp_path):
    counts, wrong = check_skeleton(skeleton, assume, 16, tmp_path, seed=1)
    assert not wrong
    assert 0 < counts["proved, and different"] < counts["pairs"] / 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("FL a", "WB a; SF"),
        ("a=1; FL a", "a=1; SF; WB a"),
        ("a=1; MF; r=u", "a=1; SF; r=u"),
        ("nt a=1; SF; b=1", "nt a=1; b=1; SF"),
        ("a=1; SF; nt b=1", "a=1; nt b=1; SF"),
        ("r=a3; if r==1; FL a; b=1", "FL a; r=a3; if r==1; b=1"),
        ("a=1; b=1; SF", "a=1; SF; b=1"),
    ],
)
def test_the_contexts_expose_what_is_unsound(old, new):
    assert counterexample(old, new, ())
    assert not counterexample(old, old, ())


def test_a_flush_that_passes_the_originals_fence_covers_nothing(tmp_path):
    old, new = "SF; FL b; WB a; SF", "WB a; SF; FL b"
    assert counterexample(old, new, ())
    assert not any(Bodies(tmp_path, [new], ()).proved([machine_code(old)]))


def sides(thread):
    return [re.sub(r"\[([^>]*)>([^]]*)\]", side, thread) for side in (r"\1", r"\2")]


@pytest.mark.parametrize("rule", RULES)
def test_every_near_miss_is_refused(rule, tmp_path):
    misses = [test for test in litmus_tests(rule) if test.verdict != OK]
    assert misses
    for test in misses:
        olds, news = zip(*map(sides, test.program.split("||")), strict=True)
        bodies = Bodies(tmp_path, news, test.assume)
        assert not all(bodies.proved(list(map(machine_code, olds)))), test.name
