"""The rules by name, the order in which their passes run, and rule sets."""

from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from bento.binary.flow import Kind
from bento.rewriting.rules import (
    across_calls,
    cheap_fences,
    clwb,
    coalesce,
    line_order,
    merge_fences,
    paper,
)
from bento.rewriting.rules.draft import Draft, Step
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
    "line-order": line_order,
    "paper": paper,
}

# Each pass runs if the rule set holds all of the rules named beside it.
_PASSES: list[tuple[set[str], Callable[[Draft], Iterator[Step]]]] = [
    ({"paper"}, paper.convert),
    ({"clwb"}, clwb.leave_unfenced),
    ({"line-order"}, line_order.drop_across_stores),
    ({"clwb"}, clwb.convert),
    ({"merge-fences"}, merge_fences.drop_repeated_mfences),
    ({"cheap-fences"}, cheap_fences.weaken),
    ({"merge-fences", "clwb"}, merge_fences.merge_within_windows),
    ({"clwb"}, clwb.place_fences),
    ({"merge-fences"}, merge_fences.drop_idle_sfences),
    ({"coalesce"}, coalesce.drop_proved),
    ({"clwb"}, clwb.describe),
    ({"coalesce"}, coalesce.guard_unproved),
]


class RuleSet(NamedTuple):
    name: str
    description: str
    rules: frozenset[str]

    def run(self, draft: Draft) -> None:
        if "clwb" not in self.rules and "paper" not in self.rules:
            draft.left_alone.update(draft.flushes(Kind.CLFLUSH))
        for needs, rule_pass in _PASSES:
            if needs <= self.rules:
                for step in rule_pass(draft):
                    draft.apply(step)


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
