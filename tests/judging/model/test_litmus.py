import ast
import csv

import pytest

from bento import BentoError
from bento.judging.model import OK, crash_states, litmus_tests, machine, verdict
from tests.tools import ROOT, external

RULES = sorted(path.stem for path in (ROOT / "rules/litmus").glob("*.toml"))


# The examples of Cho et al., "Revamping Hardware Persistency Models", with their state counts.
@pytest.mark.parametrize(
    ("program", "count"),
    [
        ("a=1; b=1", 4),
        ("a=1; FL a; b=1", 3),
        ("a=1; WB a; b=1", 4),
        ("a=1 || r=a; if r==1; FL a; b=1", 3),
        ("a=1 || r=a; if r==1; WB a; b=1", 4),
        ("a=1; b=1; WB a; WB b; SF; c=1", 5),
        ("a=1; FL b; c=1 || b=1; FL a; d=1", 15),
        ("a=1; b=1 || r=b; if r==1; WB a; SF; c=1", 6),
    ],
)
def test_published_state_counts(program, count):
    assert len(crash_states(program)) == count


@pytest.mark.parametrize(
    "test",
    [pytest.param(t, id=f"{rule}: {t.name}") for rule in RULES for t in litmus_tests(rule)],
)
def test_rule_verdicts(test):
    assert verdict(test.program, "px86", test.has_persistent_caches) == test.verdict
    assert verdict(test.program, "per-word", test.has_persistent_caches) == test.per_word
    assert test.name.startswith("near miss") == (test.verdict != OK)


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_has_passing_cases_and_near_misses(rule):
    assert {test.verdict == OK for test in litmus_tests(rule)} == {True, False}


def respelled(expected):
    """The table gives registers as nested tuples."""
    if not expected.startswith("volatile"):
        return expected
    threads = ast.literal_eval(expected.removeprefix("volatile"))
    names = [f"{n}:{name}={value}" for n, own in enumerate(threads) for name, value in own]
    return "volatile{" + ",".join(names) + "}"


def test_an_outside_table_of_verdicts():
    table = external("LITMUS_TABLE", "a TSV file with the columns name, program, px86, per_word")
    with table.open() as lines:
        rows = list(csv.DictReader(lines, delimiter="\t"))
    assert rows
    for row in rows:
        assert verdict(row["program"]) == respelled(row["px86"]), row["name"]
        assert verdict(row["program"], "per-word") == respelled(row["per_word"]), row["name"]


def test_final_memory_is_a_behaviour():
    assert verdict("u=1; [SF >]; nt v=2 || v=1; u=2") == "volatile{u=1,v=1}"


def test_each_thread_has_its_own_stack():
    assert crash_states("s=1 || r=s; if r==1; a=1") == {()}


@pytest.mark.parametrize("text", ["a=", "FL", "a=1; [FL a", "if r==1", "a=1 | b=1", "[a=1>>]"])
def test_bad_notation_is_named(text):
    with pytest.raises(BentoError, match="litmus program"):
        verdict(text)


def test_a_program_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "MAX_STATES", 10)
    with pytest.raises(BentoError, match="machine states"):
        crash_states("a=1; b=1; c=1 || d=1; e=1; f=1")
