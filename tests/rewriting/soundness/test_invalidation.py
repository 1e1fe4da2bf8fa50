"""A flush that a function named "invalidate" can reach is not for persistence, and stays."""

import pytest

import bento
from tests.rewriting.soundness import checking

DROPPERS = ["old", "new", "in_table", "also_in_table", "passed", "far_below", "exported"]


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O2 -fPIC -shared",
        "gcc -O0 -fPIC -shared",
        "gcc -O2 -fPIC -shared -fno-plt",
        "gcc -O2 -fno-pie -no-pie -nostartfiles -Wl,-e,put",
        "clang -O2 -fPIC -shared",
    ],
)
def test_through_pointers_tables_and_calls(tmp_path, command):
    result = bento.scan(checking.build(tmp_path, "invalidate.c", command))
    actions = {name: checking.flush_actions(result, f"drop_{name}") for name in DROPPERS}
    assert actions == {name: {"skipped"} for name in DROPPERS}
    assert checking.flush_actions(result, "persist") == {"rewritten"}
