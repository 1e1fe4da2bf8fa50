import pytest

import bento
from bento.rewriting.rules.catalogue import RULES, load_rule_set
from tests.rewriting.rewriter.building import assembly_file, function
from tests.tools import compile_program


def rule_file(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mine.toml"
    path.write_bytes(text.encode(encoding))
    return path


def test_the_default_holds_every_rule_that_needs_no_asking():
    assert load_rule_set("safe").rules == RULES.keys() - {
        "paper",
        "overlap",
        "persistent-caches",
        "unordered-copies",
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding):
    path = rule_file(tmp_path, '# mine\r\nrules = ["clwb", "coalesce"]\r\n', encoding)
    assert load_rule_set(path) == ("mine", "", {"clwb", "coalesce"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('rules = ["coalese"]', "did you mean 'coalesce'"),
        ('rule = ["clwb"]', "unknown key 'rule'; did you mean 'rules'"),
        ('rules = "clwb"', "needs a list"),
        ('rules = ["paper", "clwb"]', "cannot be combined"),
        ('format = 2\nrules = ["clwb"]', "format 1 only"),
        ('name = 3\nrules = ["clwb"]', "must be strings"),
        ("rules = [", "not valid TOML"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, text, cause):
    with pytest.raises(bento.BentoError, match=cause):
        load_rule_set(rule_file(tmp_path, text))


@pytest.mark.parametrize(
    ("rules", "actions"),
    [
        ([], ["kept", "kept", "kept"]),
        (["clwb"], ["rewritten", "kept", "kept"]),
        (["clwb", "merge-fences"], ["rewritten", "kept", "removed"]),
        (["clwb", "merge-fences", "cheap-fences"], ["rewritten", "rewritten", "removed"]),
        # An mfence is what orders a clflush on AMD, so it stays while the clflush does.
        (["merge-fences", "cheap-fences"], ["kept", "kept", "kept"]),
    ],
)
def test_only_the_rules_in_the_set_act(tmp_path, rules, actions):
    text = ".globl main\n" + function("main", "clflush [rsi]; mfence; mfence; ret")
    program = compile_program(tmp_path / "program", assembly_file(tmp_path / "program.s", text))
    result = bento.scan(program, rules=rule_file(tmp_path, f"format = 1\nrules = {rules}"))
    assert [site.action for site in result.sites] == actions
