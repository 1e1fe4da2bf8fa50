"""bento as a user gets it: installed by pip, and run outside the checkout."""

import json
import re
import sys
import sysconfig

import pytest

from tests.tools import ROOT, run

LIBPMEM = "/usr/lib/x86_64-linux-gnu/libpmem.so.1"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, ROOT)
    return folder


@pytest.fixture
def installed(site, tmp_path):
    # -S leaves out the checkout, which the development environment adds to the path.
    env = {"PATH": "", "PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}
    command = [sys.executable, "-S", site / "bin" / "bento"]
    return lambda *words: run(*command, *words, cwd=tmp_path, env=env).stdout


def test_it_patches_traces_and_links_outside_the_checkout(site, installed, tmp_path):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bento", "bento_pm", "bin"}
    result = json.loads(installed("patch", LIBPMEM, "-o", "out", "--json"))
    assert result["counts"]["rewritten"] >= 310

    sources = json.loads(installed("doctor", "--json"))["pmruntime"]
    assert sources.startswith(str(site))
    recipe = re.search(r"^cmake -S .*?(?=```)", (ROOT / "README.md").read_text(), re.M | re.S)[0]
    run("bash", "-euc", recipe, cwd=tmp_path, env={"SOURCES": sources})
    for engine in ("probe", "ptrace"):
        command = ["./kvstore", "pool", "put", "colour", engine]
        installed("trace", "--engine", engine, "-o", "trace", "--", *command)
        assert json.loads(installed("report", "trace", "--format", "json"))["totals"]["fences"]
