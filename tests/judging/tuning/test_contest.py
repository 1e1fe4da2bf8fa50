import itertools
import random

import pytest

from bento import BentoError
from bento.judging.tuning.contest import Contest, Observation


def runs(seconds, failure=None, outputs=(b"same",)):
    seconds, outputs = itertools.cycle(seconds), itertools.cycle(outputs)
    return lambda: Observation(next(seconds), failure, next(outputs))


def decide(**entrants):
    return Contest({"original": runs([1.0]), **entrants}, 11, lambda done, total: None).decide()


def test_the_fastest_wins():
    verdict = decide(slow=runs([2.0]), good=runs([0.8]), best=runs([0.5]))
    assert (verdict.winner, verdict.confirmation.median) == ("best", 2)
    assert [each.speedup.median for each in verdict.standings] == [1, 0.5, 1.25, 2]


@pytest.mark.parametrize(
    "seconds",
    [[1.2], [0.995], [0.7, 0.7, 1.3], [0.5] * 12 + [1.0] * 11],
    ids=["slower", "tiny gain", "noisy", "lucky at first"],
)
def test_the_original_stays_without_a_clear_gain(seconds):
    assert decide(other=runs(seconds)).winner == "original"


def test_noise_alone_almost_never_wins():
    chance = random.Random(0)

    def noisy():
        return Observation(chance.lognormvariate(0, 0.2), None, b"")

    winners = [decide(original=noisy, a=noisy, b=noisy, c=noisy).winner for _ in range(300)]
    assert winners.count("original") >= 299


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"failure": "crashed"}, "crashed"), ({"outputs": [b"same", b"odd"]}, "printed something")],
)
def test_a_candidate_that_behaves_differently_is_rejected_however_fast(fault, cause):
    verdict = decide(broken=runs([0.1], **fault), sound=runs([0.9]))
    assert verdict.winner == "sound"
    assert cause in verdict.standings[1].rejection


def test_output_that_varies_anyway_is_not_compared():
    verdict = decide(original=runs([1.0], outputs=[b"1", b"2"]), other=runs([0.5]))
    assert (verdict.winner, verdict.outputs_compared) == ("other", False)


def test_a_failing_original_is_an_error():
    with pytest.raises(BentoError, match="the original crashed"):
        decide(original=runs([1.0], failure="crashed"), other=runs([0.5]))
