import shlex

import pytest

import bento
from tests.judging.races.seeded_races import SCENARIOS, lines, marked, search
from tests.tools import run


def test_there_are_twelve_scenarios():
    assert len(SCENARIOS) == 12


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_seeded_race_is_found_at_its_lines_and_its_image_fails(programs, tmp_path, scenario):
    result = search(programs("seeded"), scenario, "racy", tmp_path, seed=len(scenario))
    (race,) = result.races
    assert (race.kind, lines(race)) == ("unpersisted-read", marked("seeded", scenario))
    is_flushed = scenario != "mutex_unflushed"
    assert race.next_action == ("store" if is_flushed else "output")
    assert (race.persisted_at is not None) == is_flushed
    again = run("env", *shlex.split(race.failure.reproduce), status=1)
    assert again.stderr.strip() == race.failure.message
    assert not (tmp_path / "pool").exists()


@pytest.mark.parametrize("scenario", [each for each in SCENARIOS if each != "dirty_bit"])
def test_a_right_form_passes_even_without_a_checker(programs, scenario):
    result = bento.races([programs("seeded"), scenario, "right", "pool"], budget=2)
    assert (result.races, result.passed, result.unconfirmed) == ([], True, None)
    assert result.pairs >= 1


def test_a_race_whose_image_is_accepted_is_only_counted(programs, tmp_path):
    """The store that clears a dirty bit need not be durable."""
    result = search(programs("seeded"), "dirty_bit", "right", tmp_path)
    assert (result.races, result.unconfirmed, result.pairs, result.pairs_tried) == ([], 1, 2, 2)


def test_libpmemobj_is_blamed_for_nothing_of_its_own(programs):
    bank = programs("bank")
    result = bento.races([bank, "right", "pool"], [bank, "check", "{}"], budget=2)
    assert (result.races, result.unconfirmed) == ([], 0)
    assert result.pairs_tried == result.pairs > 0


def test_a_lock_that_is_freed_before_the_commit_is_a_race(programs):
    bank = programs("bank")
    result = bento.races([bank, "racy", "pool"], [bank, "check", "{}"])
    assert [*map(lines, result.races)] == [marked("bank", "transfers")]


def test_the_start_of_a_transaction_does_not_use_up_a_short_reader(programs):
    result = bento.races([programs("unlocked"), "pool"])
    assert [*map(lines, result.races)] == [marked("unlocked", "value")]
