"""Random C programs, compiled in many ways, keep their results and guarantees, and are proved."""

from collections import Counter

from tests.rewriting.soundness.campaign import MODES, check_seed


def test_one_program_in_each_mode(tmp_path, stepper):
    counts = Counter()
    for seed, mode in enumerate(MODES):
        print(f"seed {seed}: {mode}")  # shown with a failure
        (tmp_path / str(seed)).mkdir()
        counts.update(check_seed(seed, tmp_path / str(seed), stepper))
    # Leaving everything alone would pass too. Functions with a computed goto may stay.
    assert counts["flush sites converted"] > counts["flush sites"] / 2, counts
    assert counts["clflush executed after"] < counts["clflush executed before"] / 2, counts
