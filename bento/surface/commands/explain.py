"""`bento explain`."""

import inspect
from dataclasses import asdict, dataclass
from typing import Any

from bento.judging.model import litmus_tests
from bento.rewriting.rules import fences_for_flushes
from bento.rewriting.rules.catalogue import RULES, load_rule_set, shipped_rule_sets
from bento.support.assumptions import FENCES_FOR_FLUSHES
from bento.support.documents import unknown_name
from bento.support.errors import BentoError
from bento.support.files import shipped

SCHEMA = 1
_TOPICS = {**RULES, FENCES_FOR_FLUSHES.value: fences_for_flushes}


@dataclass(frozen=True)
class RuleText:
    name: str
    summary: str
    argument: str
    litmus: list[dict[str, str]]


@dataclass(frozen=True)
class Explanation:
    rules: list[RuleText]
    rule_sets: dict[str, list[str]]

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}


def explain(rule: str | None = None) -> Explanation:
    """The condition and argument of one rule, of those in a rule set, or of all."""
    sets = {name: load_rule_set(name).rules for name in shipped_rule_sets()}
    members = {name: [r for r in RULES if r in rules] for name, rules in sets.items()}
    names = list(_TOPICS) if rule is None else [rule] if rule in _TOPICS else members.get(rule)
    if names is None:
        raise BentoError(unknown_name("rule", rule or "", dict.fromkeys([*_TOPICS, *sets])))
    return Explanation([_text(name) for name in names], members)


def _text(name: str) -> RuleText:
    summary, _, argument = (inspect.getdoc(_TOPICS[name]) or "").partition("\n\n")
    has_tests = (shipped("rules/litmus") / f"{name}.toml").exists()
    litmus = [
        {"name": test.name, "program": test.program, "verdict": test.verdict}
        for test in (litmus_tests(name) if has_tests else [])
    ]
    return RuleText(name, summary, argument, litmus)
