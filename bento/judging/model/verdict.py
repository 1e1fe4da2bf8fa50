"""Whether a rewrite is sound: it may lose behaviours, and must gain none."""

from dataclasses import dataclass

import tomli

from bento.judging.model.durability import Reading
from bento.judging.model.machine import Values, behaviours
from bento.judging.model.notation import parse_rewrite
from bento.support.assumptions import (
    PERSISTENT_CACHES,
)
from bento.support.files import shipped

OK = "ok"


@dataclass(frozen=True)
class LitmusTest:
    name: str
    program: str
    verdict: str
    per_word: str
    rules: list[str]
    """The rule set under which `bento patch` is tried on the original program."""
    assume: list[str]

    @property
    def has_persistent_caches(self) -> bool:
        return PERSISTENT_CACHES in self.assume


def litmus_tests(rule: str) -> list[LitmusTest]:
    """A rule's own tests: rewrites that it makes, and near misses that it must refuse."""
    document = tomli.loads(shipped(f"rules/litmus/{rule}.toml").read_text(encoding="utf-8"))
    shared = {"rules": document["rules"], "assume": document.get("assume", [])}
    return [
        LitmusTest(**{**shared, "per_word": test["verdict"], **test}) for test in document["test"]
    ]


def verdict(rewrite: str, reading: Reading = "px86", persistent_caches: bool = False) -> str:
    """`ok`, or the smallest behaviour that only the rewritten program has.

    That is `crash{z=1}`, the PM and output that are not zero after a power cut; or
    `volatile{0:r=0,1:r=0}`, the threads' registers at the end, with memory if they alone are old.
    """
    before, after = (
        behaviours(program, reading, persistent_caches) for program in parse_rewrite(rewrite)
    )
    if crashes := after.crashes - before.crashes:
        return _spell("crash", min(crashes, key=lambda state: (len(state), state)))
    old_registers = {registers for registers, _ in before.outcomes}
    outcomes = [
        _by_thread(registers) + (memory if registers in old_registers else ())
        for registers, memory in after.outcomes - before.outcomes
    ]
    if outcomes:
        return _spell("volatile", min(outcomes, key=lambda state: (len(state), state)))
    return OK


def _by_thread(registers: tuple[Values, ...]) -> Values:
    return tuple(
        (f"{thread}:{name}", value) for thread, own in enumerate(registers) for name, value in own
    )


def _spell(kind: str, values: Values) -> str:
    return kind + "{" + ",".join(f"{name}={value}" for name, value in values) + "}"
