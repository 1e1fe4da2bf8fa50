"""bento as a user gets it: installed by pip, and run outside the checkout."""

import json
import sys
import sysconfig

from tests.tools import ROOT, run

LIBPMEM = "/usr/lib/x86_64-linux-gnu/libpmem.so.1"


def test_an_installed_bento_patches_with_no_other_program(tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, ROOT)
    assert sorted(path.name.split("-")[0] for path in site.iterdir()) == [
        "bento",
        "bento_pm",
        "bin",
    ]
    # -S leaves out the checkout, which the development environment adds to the path.
    libraries = f"{site}:{sysconfig.get_path('purelib')}"
    command = [
        sys.executable,
        "-S",
        site / "bin" / "bento",
        "patch",
        LIBPMEM,
        "-o",
        "out",
        "--json",
    ]
    done = run(*command, cwd=tmp_path, env={"PATH": "", "PYTHONPATH": libraries})
    assert json.loads(done.stdout)["counts"]["rewritten"] >= 310
