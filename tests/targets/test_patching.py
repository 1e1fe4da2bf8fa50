"""A function that falls back to a stronger form is sound, so only this shows the lost speed."""

import pytest

import bento
from tests.targets.programs import INDEXES, target


@pytest.mark.parametrize("assume", [[], ["single-threaded"], ["persistent-caches"]], ids=str)
@pytest.mark.parametrize("index", [*INDEXES, "fptree"])
def test_every_function_is_proved_in_its_fastest_form(index, assume, tmp_path):
    result = bento.patch(target(index), tmp_path / "out", assume=assume)
    assert result.is_proved and not [w for w in result.warnings if "not proved" in w]
