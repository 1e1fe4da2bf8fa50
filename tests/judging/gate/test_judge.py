from xml.etree import ElementTree

import pytest

from bento.judging.findings.counts import site_counts
from bento.judging.gate.baseline import Baseline
from bento.judging.gate.judge import check_durability, check_growth
from bento.judging.gate.settings import ProjectSettings
from bento.surface.reporting.gate import as_junit, as_markdown


def clwb(count, redundant=0):
    return site_counts("clwb", count, redundant)


BEFORE = {"big": clwb(990), "small": clwb(10)}


@pytest.mark.parametrize(
    ("now", "slack", "failed"),
    [
        ({"big": clwb(1009), "small": clwb(10)}, 0, []),
        ({"renamed": clwb(1020)}, 0, []),
        ({"renamed": clwb(1021)}, 0, ["flushes"]),
        ({"small": clwb(1000)}, 0, []),
        ({"big": clwb(500), "small": clwb(10)}, 0, []),
        ({"big": clwb(990), "small": clwb(20)}, 0, ["flushes in small"]),
        ({"big": clwb(990), "small": clwb(20)}, 10, []),
        ({"big": clwb(990, 1), "small": clwb(10)}, 0, ["redundant_flushes"]),
        ({"big": site_counts("clflush", 990), "small": clwb(10)}, 0, ["clflush"]),
    ],
)
def test_growth(now, slack, failed):
    checks = check_growth(BEFORE, now, ProjectSettings(slack=slack))
    assert [check.name for check in checks if not check.passed] == failed


def test_moving_to_clwb_passes():
    before = {"f": site_counts("clflush", 10) + site_counts("mfence", 10)}
    now = {"f": clwb(10) + site_counts("sfence", 10)}
    assert all(check.passed for check in check_growth(before, now, ProjectSettings()))


def test_names_stay_text():
    now = {"tree<a|b>::*_x\x1b": clwb(5000)}
    checks = list(check_growth(BEFORE, now, ProjectSettings()))
    failure = ElementTree.fromstring(as_junit(checks)).find(".//failure")
    assert failure.text.endswith("+5,000 in tree<a|b>::*_x\\x1b")
    assert r"| tree\<a\|b\>::\*\_x\\x1b | 0 -> 5,000 |" in as_markdown(checks, BEFORE, now, [])


def losing(**functions):
    """Each function's unpersisted bytes, and how many instructions stored them."""
    return Baseline({}, *({name: pair[n] for name, pair in functions.items()} for n in (0, 1)))


@pytest.mark.parametrize(
    ("now", "has_threads", "failed"),
    [
        (losing(touch=(8100, 1), put=(0, 0)), False, []),
        (losing(touch=(8008, 2), put=(0, 0)), False, ["touch"]),
        (losing(touch=(12000, 1), put=(0, 0)), False, ["touch"]),
        (losing(touch=(12000, 1), put=(0, 0)), True, []),
        (losing(touch=(17000, 1), put=(0, 0)), True, ["touch"]),
        (losing(touch=(8000, 1), put=(8, 1)), True, ["put"]),
        (losing(put=(8000, 1)), False, []),
        (losing(put=(8, 1)), False, ["put"]),
    ],
)
def test_a_new_loss_fails_and_a_moved_one_does_not(now, has_threads, failed):
    before = losing(touch=(8000, 1), put=(0, 0))
    checks = check_durability(before, now, ProjectSettings(), has_threads)
    assert [check.function for check in checks if not check.passed] == failed


@pytest.mark.parametrize(
    ("is_patched", "idle", "passes"), [(True, 4, True), (True, 5, False), (False, 4, False)]
)
def test_a_flush_that_bento_removed_excuses_one_idle_fence(is_patched, idle, passes):
    before = {"f": clwb(10) + site_counts("sfence", 10)}
    now = {"f": clwb(6) + site_counts("sfence", 10, idle)}
    checks = check_growth(before, now, ProjectSettings(), has_removed_flushes=is_patched)
    assert all(check.passed for check in checks) == passes
