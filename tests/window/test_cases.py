import re
import shutil
from pathlib import Path

import pytest

from tests.tools import run

NAMES = re.findall(r" {4}CASE\((\w+)\)", (Path(__file__).parent / "programs/cases.c").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_case(cases, writers, tmp_path, name):
    pool = tmp_path / "pool"
    run(writers, "create", pool, 4 << 20)
    disk = shutil.copy(pool, tmp_path / "disk")
    run(cases, name, pool, env={"DISK": str(disk)}, cwd=tmp_path)
