"""The binary's side of `minimize`: which sites may be tried, and writing the result."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from bento.binary.elf import read_record
from bento.binary.facts.semantics import RAX, Effect, semantics_of
from bento.binary.flow import CodeSite, Program
from bento.editing.edits import Edit, apply_edits
from bento.editing.minimize.library_calls import PmdkCall
from bento.editing.writing import new_record
from bento.rewriting.plan.planner import Planner
from bento.rewriting.plan.selection import Selection
from bento.rewriting.rules.catalogue import RuleSet
from bento.rewriting.rules.cpu import INTEL
from bento.rewriting.rules.draft import Settings
from bento.rewriting.rules.fences_for_flushes import ONLY_FOR_FLUSHES
from bento.rewriting.rules.ops import CallThrough, Clwb, FlushRange, Op, Overwrite, Sfence
from bento.running.events import Kind
from bento.support.assumptions import FENCES_FOR_FLUSHES

CAVEAT = (
    "This result is only as good as the checker or script, and the workloads. Unlike "
    "`bento patch`, "
    "it is tested and not proved: other inputs may need what was removed."
)


def kind_of(site: CodeSite) -> Kind:
    return Kind[site.kind.name]


def orders_threads(site: CodeSite) -> bool:
    """An mfence, or the sfence and locked no-op that stand for one."""
    following = site.home.instructions.get(site.address + site.length)
    is_locked = following is not None and semantics_of(following.data).effect is Effect.LOCKED
    return kind_of(site) == Kind.MFENCE or (kind_of(site) == Kind.SFENCE and is_locked)


def mfences_for_flushes(program: Program) -> set[int]:
    """Those that `--assume fences-for-flushes` covers, whoever calls their function."""
    rules = RuleSet("", "", frozenset({"clwb", "cheap-fences"}))
    settings = Settings(INTEL, frozenset({FENCES_FOR_FLUSHES}))
    outcomes = Planner(program, rules, settings, Selection([], [])).outcomes
    return {each.address for each in outcomes if ONLY_FOR_FLUSHES in each.reason}


def write_edited(
    program: Program,
    choices: Mapping[int, Kind | None],
    output: Path,
    assume: list[str],
    basis: Mapping[str, object],
    calls: Iterable[PmdkCall] = (),
) -> dict[int, str]:
    """Return the edits that could not be made, each with the reason."""
    forms: dict[Kind | None, Op | None] = {None: None, Kind.CLWB: Clwb(), Kind.SFENCE: Sfence()}
    edits = [
        Edit(site.instruction, replaces=True, op=forms[choices[site.address]])
        for site in program.sites
        if site.address in choices
    ]
    for call in (call for call in calls if call.instruction.address in choices):
        flush = FlushRange() if call.flush_slot is None else CallThrough(call.flush_slot)
        is_removed = choices[call.instruction.address] is None
        success = Overwrite(RAX) if call.kind == Kind.FILE_SYNC else None
        edits.append(Edit(call.instruction, replaces=True, op=success if is_removed else flush))
    record = read_record(program.image) or new_record("none", "native")
    changes = [
        {"address": address, "now": kind.name.lower() if kind is not None else None}
        for address, kind in sorted(choices.items())
    ]
    minimized = {"caveat": CAVEAT, **basis, "edits": changes}
    record = replace(
        record,
        assume=sorted({*record.assume, *assume}),
        requires=sorted({*record.requires, *["clwb"] * (Kind.CLWB in choices.values())}),
        extra={**record.extra, "minimized": minimized},
    )
    return apply_edits(program, edits, output, record)
