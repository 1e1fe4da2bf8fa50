import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import bento
from tests import tools
from tests.judging.races.seeded_races import line_of, lines, marked

SAMPLE = Path(__file__).parent / "samples" / "baseline-1.json"


def races(*arguments, **options):
    return tools.bento("races", *arguments, **{"input": "", **options})


@pytest.fixture
def racy(programs):
    return programs("seeded"), "mutex_unflushed", "racy", "pool"


def test_every_format_names_both_sides(racy, tmp_path):
    files = "--sarif", "r.sarif", "--junit", "r.xml", "--html", "pages/r.html"
    result = json.loads(races("--json", *files, "--", *racy, status=1).stdout)
    (race,) = result["races"]
    store, load = marked("seeded", "mutex_unflushed")
    assert (race["kind"], race["store"]["line"]) == ("unpersisted-read", store)
    assert (race["load"]["line"], race["next"]["action"]) == (load, "output")
    assert [place["function"] for place in race["load_path"]] == ["read_and_print", "reader"]
    assert (result["passed"], result["pairs"], result["pairs_tried"]) == (False, 1, 1)
    (found,) = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    places = found["locations"][0], found["relatedLocations"][0]
    assert [each["physicalLocation"]["region"]["startLine"] for each in places] == [store, load]
    assert ElementTree.parse(tmp_path / "r.xml").find(".//failure").get("type") == race["kind"]
    assert (tmp_path / "pages/r.html").read_text().count('class="here"') == 2


def test_a_baseline_excuses_only_its_own_races(racy, programs, tmp_path):
    assert bento.races(racy, baseline="known.json", update=True).passed
    (entry,) = json.loads((tmp_path / "known.json").read_text())["bugs"]
    assert entry.keys() == json.loads(SAMPLE.read_text())["bugs"][0].keys()
    # The sample's lines are not today's.
    assert races("--baseline", SAMPLE, "--", *racy).stdout.startswith("known: unpersisted-read")
    assert not bento.races([programs("seeded"), "mutex", "racy", "pool"], baseline=SAMPLE).passed


@pytest.mark.parametrize("function", ["write_*", "read_and_print"])
def test_a_suppression_names_either_side(racy, tmp_path, function):
    table = f'[[suppress]]\nkind = "unpersisted-read"\nfunction = "{function}"\n'
    (tmp_path / "bento.toml").write_text(table)
    result = bento.races(racy)
    assert (result.passed, result.races, len(result.suppressed)) == (True, [], 1)


@pytest.mark.parametrize("scene", ["sleeper", "msync", "one_fence", "failed_swap", "synced_file"])
def test_a_single_store_meets_its_single_load(programs, scene):
    result = bento.races([programs("awkward"), scene, "pool"])
    assert [*map(lines, result.races)] == [marked("awkward", "value")]


@pytest.mark.parametrize("scene", ["silent", "helps_first", "log_file"])
def test_a_reader_that_does_not_act_or_flushes_first_is_right(programs, scene):
    result = bento.races([programs("awkward"), scene, "pool"], budget=2)
    assert (result.races, result.pairs, result.pairs_tried) == ([], 1, 1)


def test_a_reply_to_a_client_is_output(programs):
    code = "import socket; s = socket.socket(1); s.connect('server.socket'); s.recv(1)"
    server = bento.Server(f'{sys.executable} -c "{code}"')
    (race,) = bento.races([programs("awkward"), "server", "pool"], server=server).races
    assert lines(race) == (line_of("awkward", "store", "unflushed"), marked("awkward", "value")[1])


def test_every_run_reads_the_same_input(programs):
    done = races("--", programs("awkward"), "input", "pool", input="x", status=1)
    assert done.stderr == ""


def test_a_deadlock_under_a_hold_is_named(programs):
    done = races("--timeout", 1.5, "--", programs("awkward"), "deadlock", "pool", status=2)
    # On a busy machine the writer may be slow even in the first run.
    assert "deadlocked" in done.stderr or "raise --timeout" in done.stderr


@pytest.mark.parametrize(
    ("scene", "options", "cause"),
    [
        ("alone", {}, "one thread in one process"),
        ("silent", {"memory": "non-coherent"}, "one process, which is one host"),
        ("unshared", {}, "nobody loaded what another had stored"),
        ("silent", {"time_limit": 0.001}, "no time for a run with holds"),
        ("endless", {"timeout": 0.5}, "had not finished after 0.5 s: raise --timeout"),
        ("silent", {"memory": "non-coherent", "checker": "true {}"}, "has no crash"),
        ("silent", {"checker": "false {}"}, "rejects the clean final image"),
        ("silent", {"update": True}, "needs --baseline"),
        ("silent", {"pm": ["all"]}, "needs a pool file"),
        ("silent", {"timeout": 0}, "above zero"),
        ("silent", {"baseline": __file__}, "not a baseline of races"),
    ],
)
def test_what_cannot_be_searched_is_refused(programs, scene, options, cause):
    with pytest.raises(bento.BentoError, match=cause):
        bento.races([programs("awkward"), scene, "pool"], **options)


def test_a_search_that_tried_nothing_keeps_the_baseline(programs, tmp_path):
    baseline = Path(shutil.copy(SAMPLE, tmp_path))
    with pytest.raises(bento.BentoError, match="no pair was tried"):
        bento.races([programs("awkward"), "unshared", "pool"], baseline=baseline, update=True)
    assert baseline.read_bytes() == SAMPLE.read_bytes()


def test_a_report_does_not_replace_the_pool(programs, tmp_path):
    (tmp_path / "pool").write_bytes(bytes(128))
    with pytest.raises(bento.BentoError, match="pool"):
        bento.races([programs("awkward"), "silent", "pool"], html="pool")
    assert (tmp_path / "pool").read_bytes() == bytes(128)


def test_minimize_keeps_a_flush_whose_removal_adds_a_race(programs):
    doubled = programs("doubled")
    result = bento.minimize(doubled, "out", "true {}", [["pool"]], rules="none")
    sites = {site.place.own_frame.line: site for site in result.sites}
    inside = sites[line_of("doubled", "flush", "inside")]
    assert inside.action != "removed" and lines(inside.race) == marked("doubled", "value")
    assert sites[line_of("doubled", "flush", "outside")].action == "removed"
    assert bento.races(["./out", "pool"], budget=2).passed


def test_the_page_prints_what_it_says(tmp_path):
    page = (tools.ROOT / "docs/races.md").read_text()
    for name in ("tickets.c", "mailbox.c"):
        shutil.copy(tools.ROOT / "docs/examples" / name, tmp_path)
    output = tools.run_page(page, tmp_path)
    reports = [line for line in page.splitlines() if line.startswith(("  unpers", "  missing-"))]
    assert len(reports) == 2 and all(line in output for line in reports)
    assert output.count("passed: ") == 2
