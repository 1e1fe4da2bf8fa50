"""ProjectSettings and baselines, as people save them."""

from pathlib import Path

import pytest

from bento import BentoError
from bento.judging.gate.baseline import SCHEMA, Baseline, read_baseline, write_baseline
from bento.judging.gate.settings import ProjectSettings, find_settings

SAMPLE = Path(__file__).parent / "samples" / "baseline-1.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "head"),
    [("bento.toml", ""), ("bento.toml", "[tool.bento]"), ("pyproject.toml", "[tool.bento]")],
)
def test_settings_are_found_above_and_their_paths_are_beside_them(tmp_path, name, head, encoding):
    text = f'{head}\r\nbaseline = "pm.json"\r\ntolerance = "5 %"\r\nlimits.clflush = 0\r\n'
    (tmp_path / name).write_bytes(text.encode(encoding))
    (tmp_path / "build").mkdir()
    (tmp_path / "build" / "pyproject.toml").write_text("[project]\n")
    expected = ProjectSettings(tmp_path / "pm.json", 5, limits={"clflush": 0})
    assert find_settings(tmp_path / "build") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tolerence = 5", "'tolerence'; did you mean 'tolerance'"),
        ("[limits]\nclfush = 0", "'clfush'; did you mean 'clflush'"),
        ("clflush = 0", "belongs in the limits table"),
        ("[check]\ntolerence = 5", "'check.tolerence'"),
        ("tolerance = 0.05", 'ambiguous: write "5%"'),
        ("tolerance = nan", "must be a percentage"),
        ("limits.clflush = true", "whole number"),
        ("engine = 'prbe'", "did you mean 'probe'"),
        ("baseline = 3", "path in quotes"),
        ("\ntolerance = 5%", "line 2"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    (tmp_path / "bento.toml").write_text(text)
    with pytest.raises(BentoError, match=f"bento.toml.*{message}"):
        find_settings(tmp_path)


def test_a_baseline_of_schema_1_is_read():
    functions, *later_tables = read_baseline(SAMPLE)
    assert (functions["insert"]["flushes"], functions["(libpmem.so)"]["fences"]) == (300, 1)
    assert later_tables == [None, None, None]


def test_a_baseline_of_schema_2_is_read_and_written_alike(tmp_path):
    sample = SAMPLE.with_name("baseline-2.json")
    baseline = read_baseline(sample)
    functions = read_baseline(SAMPLE).functions
    assert baseline == Baseline(functions, {"insert": 0, "touch": 8}, {"touch": 1})
    write_baseline(
        tmp_path / "again", baseline._replace(functions=dict(reversed(functions.items())))
    )
    expected = sample.read_text().replace('"schema": 2', f'"schema": {SCHEMA}')
    assert (tmp_path / "again").read_text() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 1', f'"schema": {SCHEMA + 1}', "upgrade bento"),
        ("bento baseline", "other", "not a bento baseline"),
        ("300", "-1", "clflush of 'insert' is -1"),
        ("clwb", "clbw", "unknown count 'clbw'"),
        ('    "insert"', '<<<<<<< HEAD\n"insert"', "merge conflict"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, old, new, message):
    (tmp_path / "baseline").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(BentoError, match=message):
        read_baseline(tmp_path / "baseline")
