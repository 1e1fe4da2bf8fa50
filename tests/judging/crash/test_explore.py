import json
import random
from pathlib import Path

import pytest

import bento
from bento.judging.crash.growing.composer import MAX_LINES, Composer, Order, Phase, Recipe
from bento.judging.crash.growing.grammar import Role, operations_of
from bento.judging.crash.growing.words import key_spaces
from tests import tools

# The `drop` writes nothing here, and nothing can follow the `quit`.
LINES = "put 1 10\nput 2 20\nget 1\ndrop 9\nget 2\nquit\n"


def forms(text):
    """Each operation, with its keys, bounds and values as K, B and V."""
    return [
        operation.line(
            [
                word if role is Role.FIXED else role.name[0].encode()
                for word, role in zip(operation.examples[0], operation.roles, strict=True)
            ]
        ).decode()
        for operation in operations_of(text.encode().split(b"|"))
    ]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("put 7 4|put 9 2|get 7|remove 9|size", "put K V|get K|remove K|size"),
        ("i;11;5;|i;22;6;|g;11;|r;10;40;|e;", "i;K;V;|g;K;|r;K;B;|e;"),
        ("set apple red|get apple|del apple", "set K V|get K|del K"),
        ("map put a 1|map put b 2|map get a", "map put K V|map get K"),
        ("SET user:1 x|SET user:2 y|GET user:1", "SET user:K V|GET user:K"),
        ("# put 1 2|put 5 1|put 6 1|put 7 1", "put K 1"),
        (
            "INSERT INTO t VALUES (1, 'a');|INSERT INTO t VALUES (2, 'b');|"
            "UPDATE t SET v = 'c' WHERE k = 2;|SELECT v FROM t WHERE k = 1;",
            "INSERT INTO t VALUES (K, 'V');|UPDATE t SET v = 'c' WHERE k = K;|"
            "SELECT v FROM t WHERE k = K;",
        ),
    ],
)
def test_arguments_are_told_from_fixed_words(lines, expected):
    assert forms(lines) == expected.split("|")


@pytest.mark.parametrize("keys", ["3 12", "key7 key8", "0001 0020", "apple pear", "a b"])
def test_new_keys_are_distinct_and_short(keys):
    for space in key_spaces(keys.encode().split()):
        words = [space.word(number) for number in space.numbers[:3000]]
        assert len(set(words)) == len(words) and len(space.word(space.numbers[-1])) < 16


@pytest.mark.parametrize("order", Order)
def test_a_script_is_bounded_and_reads_every_key_back(order):
    put, get = operations_of([b"put 7 4\n", b"get 7\n"])
    recipe = Recipe([Phase([put], 4000, order=order)], key_spaces([b"7"])[0])
    lines = [line.split() for line in Composer([get], recipe, random.Random(0)).compose([])]
    last_put = max(n for n, words in enumerate(lines) if words[0] == b"put")
    written = {words[1] for words in lines if words[0] == b"put"}
    assert MAX_LINES - 10 < len(lines) <= MAX_LINES
    assert {words[1] for words in lines[last_put + 1 :]} == written


@pytest.fixture
def lines():
    Path("lines").write_text(LINES)
    return "lines"


def test_a_bug_that_the_script_misses_is_found_and_its_script_kept(program, lines, line_of):
    words = "crashtest", "--json", "--all", "--budget=150", "--script", lines
    command = "--", program("growing"), "pool", "bug"
    plain = json.loads(tools.bento(*words, *command).stdout)
    assert len(plain["unreached"]) == 3 and plain["explored"] is None
    result = json.loads(tools.bento(*words, "--explore", *command, status=1).stdout)
    (failure,) = result["failures"]
    assert failure["cause"]["line"] == line_of("growing", "copy")
    # Only the flush that the bug leaves out is left. Runs that fill the pool were dropped.
    assert len(result["unreached"]) == 1 and result["explored"]["dropped"] > 0
    assert result["tried"] <= 150
    assert Path(failure["script"]).parent == Path(failure["image"]).parent
    again = bento.crashtest(command[1:], script=failure["script"], budget=150)
    assert again.failure.cause.place.own_frame.line == line_of("growing", "copy")


def test_repair_mends_what_only_a_grown_script_shows(program, lines):
    path = program("growing")
    result = bento.repair(path, "out", ["pool", "bug"], script=lines, explore=True, budget=120)
    assert result.passed and len(result.mended) == 1
    assert len(result.tests[-1].explored["scripts"]) > 1


def test_minimize_judges_the_sites_that_only_a_grown_script_runs(program, lines):
    path = program("growing")
    result = bento.minimize(path, "out", None, [["pool"]], script=lines, explore=True, budget=60)
    flushes = [site for site in result.sites if site.kind == "clwb"]
    assert result.passed and all(site.executed for site in flushes)


def test_it_needs_a_script(program):
    with pytest.raises(bento.BentoError, match="--explore needs --script"):
        bento.crashtest([program("growing"), "pool"], "true {}", explore=True)
