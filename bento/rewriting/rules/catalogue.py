"""The rules by name, the order in which their passes run, and rule sets."""

from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from bento.binary.flow import SiteKind
from bento.rewriting.rules import (
    across_calls,
    cheap_fences,
    clwb,
    coalesce,
    held_lines,
    line_order,
    merge_fences,
    overlap,
    paper,
    persistent_caches,
    prefetch,
    unfenced,
    unordered_copies,
)
from bento.rewriting.rules.draft import Draft, Step
from bento.support.assumptions import (
    PERSISTENT_CACHES,
    UNORDERED_COPIES,
)
from bento.support.documents import read_toml, unknown_name
from bento.support.errors import BentoError
from bento.support.files import StrPath, shipped

RULE_SET_FORMAT = 1
_KEYS = ["format", "name", "description", "rules"]

RULES: dict[str, ModuleType] = {
    "clwb": clwb,
    "merge-fences": merge_fences,
    "coalesce": coalesce,
    "across-calls": across_calls,
    "cheap-fences": cheap_fences,
    "prefetch": prefetch,
    "line-order": line_order,
    "overlap": overlap,
    "persistent-caches": persistent_caches,
    "unordered-copies": unordered_copies,
    "paper": paper,
}

# Not a rule: the planner withdraws it first from a function that is not proved.
RUN_TIME_TESTS = "run-time tests"
# Nor is this: it stands for all the rules, in the last form that the planner tries.
SITE_BY_SITE = "site by site"


class Pass(NamedTuple):
    """Each leaves sound code by itself. It runs if all the rules that it `needs` are in force."""

    name: str
    needs: set[str]
    steps: Callable[[Draft], Iterator[Step]]


PASSES = [
    Pass("paper", {"paper"}, paper.convert),
    Pass("site-by-site", {SITE_BY_SITE}, clwb.convert_each),
    Pass("unfenced-flushes", {"clwb"}, unfenced.leave_alone),
    Pass("line-order", {"line-order"}, line_order.drop_across_stores),
    Pass("repeated-mfences", {"merge-fences"}, merge_fences.drop_repeated_mfences),
    Pass("cheap-fences", {"cheap-fences"}, cheap_fences.weaken),
    Pass("clwb", {"clwb"}, clwb.convert),
    Pass("merge-fences", {"merge-fences", "clwb"}, merge_fences.merge_within_windows),
    Pass("persistent-caches", {PERSISTENT_CACHES}, persistent_caches.drop_flushes),
    Pass("idle-fences", {"merge-fences"}, merge_fences.drop_idle_sfences),
    Pass("idle-loops", {PERSISTENT_CACHES, RUN_TIME_TESTS}, persistent_caches.skip_idle_loops),
    Pass("short-streams", {PERSISTENT_CACHES}, persistent_caches.cache_short_streams),
    Pass("coalesce", {"coalesce"}, coalesce.drop_proved),
    Pass("unordered-copies", {UNORDERED_COPIES, RUN_TIME_TESTS}, unordered_copies.stream),
    Pass("early-write-backs", {"overlap"}, overlap.write_back_early),
    Pass("overlap", {"overlap"}, overlap.sink_fences),
    Pass("line-guards", {"coalesce", RUN_TIME_TESTS}, coalesce.guard_unproved),
    Pass("held-lines", {"coalesce", RUN_TIME_TESTS}, held_lines.hold),
    Pass("prefetch", {"prefetch", RUN_TIME_TESTS}, prefetch.prefetch),
]
PASS_NAMES = [each.name for each in PASSES]


def run_rules(
    rules: frozenset[str], draft: Draft, after_pass: Callable[[str], None] = lambda _: None
) -> None:
    if rules.isdisjoint(("clwb", "paper", SITE_BY_SITE)):
        draft.left_alone.update(draft.flushes(SiteKind.CLFLUSH))
    for name, needs, steps in PASSES:
        if needs <= rules:
            for step in steps(draft):
                draft.apply(step)
        after_pass(name)


class RuleSet(NamedTuple):
    name: str
    description: str
    rules: frozenset[str]


def shipped_rule_sets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("rules").glob("*.toml"))}


def load_rule_set(name_or_path: StrPath) -> RuleSet:
    known = shipped_rule_sets()
    path = known.get(name_or_path) if isinstance(name_or_path, str) else None
    path = path or Path(name_or_path)
    if not path.is_file():
        raise BentoError(f"{name_or_path}: no such rule set; use {', '.join(known)} or a TOML file")
    document = read_toml(path)
    for key in sorted(document.keys() - set(_KEYS)):
        raise BentoError(f"{path}: {unknown_name('key', key, _KEYS)}")
    if document.get("format", RULE_SET_FORMAT) != RULE_SET_FORMAT:
        raise BentoError(f"{path}: this bento reads rule sets of format {RULE_SET_FORMAT} only")
    rules = document.get("rules")
    if not isinstance(rules, list) or not all(isinstance(rule, str) for rule in rules):
        raise BentoError(f'{path}: it needs a list of names, such as rules = ["clwb"]')
    for rule in rules:
        if rule not in RULES:
            raise BentoError(f"{path}: {unknown_name('rule', rule, list(RULES))}")
    if "paper" in rules and set(rules) != {"paper"}:
        raise BentoError(f"{path}: the rule paper cannot be combined with others")
    name, description = document.get("name", path.stem), document.get("description", "")
    if not isinstance(name, str) or not isinstance(description, str):
        raise BentoError(f"{path}: name and description must be strings")
    return RuleSet(name, description, frozenset(rules))
