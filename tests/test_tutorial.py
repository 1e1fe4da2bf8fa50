"""The tutorial, run as docs/tutorial.md prints it."""

import re
import shutil

from tests import tools

PAGE = (tools.ROOT / "docs/tutorial.md").read_text()


def test_every_command_does_what_the_page_says(tmp_path):
    shutil.copy(tools.ROOT / "docs/examples/scores.c", tmp_path)
    output = tools.run_page(PAGE, tmp_path)
    assert re.search(r"^clflush +12\n.*^mfence +24$", output, re.M | re.S)
    (finding,) = re.findall(r"^  wrong-order: .*", PAGE, re.M)
    for part in (finding, "proved", "verified: ", "status 1", "fence before this line", "passed: "):
        assert part in output
    assert not (tmp_path / "new.pool").exists()
