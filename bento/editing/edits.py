"""Applies edits that come from a test of the program, and not from the rules."""

from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from bento.binary.elf import Record
from bento.binary.facts.analyser import Analyser, Depth
from bento.binary.facts.graph import Edge, Node
from bento.binary.flow import Function, Instruction, Program
from bento.binary.flow.instructions import nops
from bento.editing.writing import write_binary
from bento.rewriting.backends.assembler import Raw
from bento.rewriting.backends.encoding import encode
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.plan import Detour, EntryRoute, FunctionPlan, Version
from bento.rewriting.plan.detours import Detours
from bento.rewriting.plan.planner import NO_DETOUR
from bento.rewriting.rules.cpu import INTEL
from bento.rewriting.rules.draft import Draft, Insert, Replace, Settings
from bento.rewriting.rules.fitting import fitted
from bento.rewriting.rules.ops import Op, without_clwb
from bento.support.files import atomic_output

_ALONE = Depth(helpers=False, summaries=False, pointers=False)


class Edit(NamedTuple):
    instruction: Instruction
    before: tuple[Op, ...] = ()
    replaces: bool = False
    op: Op | None = None  # what takes its place; None removes it
    after: tuple[Op, ...] = ()


def apply_edits(
    program: Program,
    edits: Iterable[Edit],
    output: Path,
    record: Record,
    *,
    for_any_cpu: bool = False,
) -> dict[int, str]:
    """Returns the edits that could not be made, each with the reason.

    A CPU with no clwb runs the original code, unless the edits are `for_any_cpu`.
    """
    versions = [Version.DEFAULT, *[Version.WITHOUT_CLWB] * for_any_cpu]
    plan, backend = _EditPlan(program, edits, versions), NativeBackend(program)
    with atomic_output(output) as draft:
        image, fresh_record = program.image, partial(deepcopy, record)
        write_binary(image, plan, backend, fresh_record, draft, overwrites=plan.overwrites)
        draft.chmod(image.mode)
    return plan.failed


class _EditPlan:
    """An instruction that is only removed or shortened changes in place, on every path to it.
    Any other edit is made in a copy of its function."""

    def __init__(self, program: Program, edits: Iterable[Edit], versions: list[Version]) -> None:
        self.overwrites: dict[int, bytes] = {}
        self.failed: dict[int, str] = {}
        by_function: dict[Function, dict[int, Edit]] = {}
        for edit in edits:
            address = edit.instruction.address
            function = program.function_at(address)
            if function is None or address not in function.instructions:
                self.failed[address] = "no known path reaches it"
                continue
            by_function.setdefault(function, {})[address] = edit
            if (code := _in_place(edit)) is not None:
                self.overwrites[address] = code
        self._analyser, self._versions = Analyser(program), versions
        self._copies: dict[Function, tuple[FunctionPlan, set[int]]] = {}
        for function, own in by_function.items():
            if goals := own.keys() - self.overwrites.keys():
                self._plan(function, own, goals)

    def _plan(self, function: Function, edits: dict[int, Edit], goals: set[int]) -> None:
        plan, analyser = FunctionPlan(function), self._analyser
        refusals: dict[int, str | None] = dict.fromkeys(goals, function.pinned or NO_DETOUR)
        detours = Detours(analyser, function, (), fits_anywhere=False)
        for group in detours.groups(analyser.ways_back(function, _ALONE), goals):
            plan.routes.append(route := EntryRoute(group, {}))
            for version in self._versions:
                route.copies[version], reached = _draft(analyser, function, group, edits, version)
                refusals |= reached
        self.failed |= {address: why for address, why in refusals.items() if why}
        self._copies[function] = plan, goals - self.failed.keys()

    @property
    def plans(self) -> list[FunctionPlan]:
        return [plan for plan, _ in self._copies.values() if plan.routes]

    def retreat(self, function: Function, why: str, *, is_final: bool = False) -> None:
        """An edit has no weaker form."""
        _, goals = self._copies.pop(function)
        self.failed |= dict.fromkeys(goals, why)

    def avoid(self, function: Function, detours: list[int]) -> None:
        self.retreat(function, NO_DETOUR)


def _in_place(edit: Edit) -> bytes | None:
    if edit.before or edit.after or not edit.replaces:
        return None
    items = encode(edit.op, edit.instruction) if edit.op else []
    plain = [item.data for item in items if isinstance(item, Raw) and item.target is None]
    spare = len(edit.instruction.data) - sum(map(len, plain))
    return b"".join(plain) + nops(spare) if len(plain) == len(items) and spare >= 0 else None


def _draft(
    analyser: Analyser,
    function: Function,
    detours: list[Detour],
    edits: dict[int, Edit],
    version: Version,
) -> tuple[Draft, dict[int, str | None]]:
    """Also returns each edit that the detours lead to, with the reason if it cannot be made."""
    analysis = analyser.analyse(function, [detour.address for detour in detours], _ALONE)
    draft, reached = Draft(analysis, Settings(INTEL), lambda node: None), dict[int, str | None]()
    for node in list(draft.graph.nodes):
        edit = edits.get(node.instruction.address) if node.instruction else None
        if edit is None or node.leaves or node.targets or (edit.after and not node.successors):
            continue
        if version is Version.WITHOUT_CLWB:
            after = tuple(map(without_clwb, edit.after))
            edit = edit._replace(op=edit.op and without_clwb(edit.op), after=after)
        reached[edit.instruction.address] = _apply(draft, node, edit)
    return draft, reached


def _apply(draft: Draft, node: Node, edit: Edit) -> str | None:
    fitting = [op and fitted(draft, node, op) for op in (edit.op, *edit.after)]
    for refusal in (each for each in fitting if isinstance(each, str)):
        return refusal
    own, *after = cast(list[Op], fitting)
    for op in edit.before:
        for before in list(node.predecessors):
            draft.apply(Insert(Edge(before, node), op))
    for op in reversed(after):
        draft.apply(Insert(Edge(node, node.successors[0]), op))
    if edit.replaces:
        draft.apply(Replace(node, own, "a test chose it"))
    return None
