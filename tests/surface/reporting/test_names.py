"""Names and bytes that are awkward to show: every format stays short, readable and valid."""

import json
import os

import pytest

import bento
from bento.judging.findings.counts import site_counts
from bento.judging.findings.libraries import is_library_function
from bento.judging.findings.suppression import Suppression
from bento.judging.gate.baseline import Baseline, read_baseline, write_baseline
from bento.support.names import LONGEST_NAME, rust_spelling, short_name
from bento.support.text import json_text, printable
from bento.surface.reporting.sarif import sarif_log, sarif_result
from tests import tools
from tests.surface.reporting.sarif_schema import valid_sarif

STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >"
RUST = "_$LT$app..Log$LT$T$GT$$u20$as$u20$core..ops..Drop$GT$::drop::h0123456789abcdef"
BULKY = """
#include <immintrin.h>
#include <map>
#include <string>
#include <vector>
using Table = std::map<std::string, std::vector<std::map<std::string, std::string>>>;
long cell;
template <class T> struct Store {
    __attribute__((noinline)) static void put(T *, T *, int rounds) {
        while (rounds--) { cell = 1; _mm_clflush(&cell); _mm_sfence(); _mm_sfence(); }
    }
};
int main(int count, char **) { Store<Table>::put(nullptr, nullptr, 10 * count); }
"""


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("Tree<int, long>::put(int, long)", "Tree<int, long>::put(int, long)"),
        (f"put({STRING}, {STRING})", "put(std::string, std::string)"),
        (f"A<B<{'int, ' * 30}int> >::operator<(int)", "A<B<...>>::operator<(int)"),
        (f"A<{'int, ' * 30}int>::operator()(int) const", "A<...>::operator()(...) const"),
        (f"(anonymous namespace)::f({'int, ' * 30}int)", "(anonymous namespace)::f(...)"),
        ("x" * 200 + "::end", "..." + "x" * 92 + "::end"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_rust_names_lose_their_escapes_and_hash():
    assert rust_spelling(RUST) == "<app::Log<T> as core::ops::Drop>::drop"
    assert rust_spelling("printf(char const*, ...)") == "printf(char const*, ...)"


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_RNCNvCskK7mfDs1mzF_1m4main0B3_", "m::main::{closure#0}"),
        (
            "_RNvXCskK7mfDs1mzF_1mINtB2_3LogyENtNtNtCsgEmfK2I1SDS_4core3ops4drop4Drop4dropB2_",
            "<m::Log<u64> as core::ops::drop::Drop>::drop",
        ),
        (
            "_RINvC1m1fTRShQAbj2_EFUKCPeEzE",
            'm::f::<(&[u8], &mut [bool; 2]), unsafe extern "C" fn(*const str) -> !>',
        ),
        ("_RNvC1mu8gdel_5qa", "m::g\N{LATIN SMALL LETTER O WITH DIAERESIS}del"),
        *((broken, broken) for broken in ("_Reset", "_RB_", "_RNvC1m9cut", "_R")),
    ],
)
def test_newer_rust_symbols(symbol, name):
    assert rust_spelling(symbol) == name


@pytest.mark.parametrize(
    ("name", "is_library"),
    [
        ("core::ptr::write_volatile", True),
        ("core::ptr::drop_in_place::<app::Log>", True),
        ("<alloc::vec::Vec<T> as core::ops::Drop>::drop", True),
        ("<alloc::vec::Vec<T> as app::Persist>::persist", False),
        ("core::Tree::put(core::Key) const", False),
    ],
)
def test_rusts_library_is_known_without_hashes(name, is_library):
    assert is_library_function(name) == is_library


def test_stored_rust_names_still_match(tmp_path):
    other = RUST.replace("h0", "h9")
    functions = dict.fromkeys((RUST, other), site_counts("clwb", 2))
    write_baseline(tmp_path / "b.json", Baseline(functions, {RUST: 8, other: 8}))
    baseline, name = read_baseline(tmp_path / "b.json"), rust_spelling(RUST)
    assert (baseline.functions[name]["clwb"], baseline.unpersisted) == (4, {name: 16})
    for glob in (RUST, RUST[:-16] + "*", "*Log$LT$*"):
        assert Suppression("kind", glob).covers("kind", name)
        assert not Suppression("kind", glob).covers("kind", "app::other")


def test_bytes_that_are_not_utf8_are_spelled_out():
    text = os.fsdecode(b"caf\xe9") + " \N{GRINNING FACE} \\udce9"
    assert json.loads(json_text([text])) == ["caf\\xe9 \N{GRINNING FACE} \\udce9"]
    assert printable(text).startswith("caf\\xe9 ")


def test_sarif_doubles_braces_and_marks_every_result_or_none():
    result = sarif_result("rule", "error", "{lambda#1}", None, identity="f", fallback="file")
    hidden = result | {"suppressions": [{"kind": "external"}]}
    rules = {"rule": ("title", "advice")}
    plain, _ = valid_sarif(sarif_log(rules, [result, hidden]))["results"]
    assert (plain["message"]["text"], plain["suppressions"]) == ("{{lambda#1}}", [])
    assert "suppressions" not in valid_sarif(sarif_log(rules, [result]))["results"][0]


def test_a_bulky_name_in_an_odd_folder_is_short_and_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.cpp").write_text(BULKY)
    program = tmp_path / os.fsdecode(b"caf\xe9")
    tools.run("g++", "-g", "-O1", "main.cpp", "-o", program)
    bento.trace([program], "run.trace")
    report = bento.report("run.trace")
    assert len(report.sites[0]["function"]) > 900
    json.dumps(json.loads(report.render("json")), ensure_ascii=False).encode()
    bento.check([program], "pm.json", update=True)
    reports = {"junit": "j.xml", "sarif": "s.sarif", "markdown": "m.md"}
    assert not bento.check([program, "more"], "pm.json", **reports).passed
    shown = [report.render(format) for format in ("text", "html", "sarif", "csv")]
    for text in [*shown, *((tmp_path / name).read_text() for name in reports.values())]:
        assert "::put(" in text and "basic_string" not in text and "\\udce9" not in text
    assert max(map(len, shown[0].splitlines()[1:])) < 2 * LONGEST_NAME
