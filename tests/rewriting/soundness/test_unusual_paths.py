"""Both back ends take any file name. e9patch's JSON reader knows no \\u escapes."""

import pytest

import bento
from tests.rewriting.soundness import checking
from tests.tools import external, run


@pytest.mark.parametrize("backend", ["native", "e9patch"])
@pytest.mark.parametrize("name", ["bentō", "弁当 🍱", 'quote" and \\u0041', "control\x01\n"])
def test_in_the_folder_the_input_and_the_output(tmp_path, name, backend):
    if backend == "e9patch":
        external("E9PATCH", "the e9patch program")
    folder = tmp_path / name
    folder.mkdir()
    program = checking.build(folder, "own_abort.c", "gcc -O1 -DNAME=cancel").rename(folder / name)
    result = bento.patch(program, folder / f"{name}.out", backend=backend)
    assert checking.flush_actions(result, "put") == {"rewritten"}
    assert run(folder / f"{name}.out").stdout == "ok\n"
