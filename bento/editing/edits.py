"""Applies edits that come from a test of the program, and not from the rules."""

from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bento.binary.elf import Record
from bento.binary.facts.analyser import Analyser, Depth
from bento.binary.facts.graph import Edge
from bento.binary.flow import Function, Instruction, Program
from bento.binary.flow.instructions import nops
from bento.editing.writing import write_binary
from bento.rewriting.backends.assembler import Raw
from bento.rewriting.backends.encoding import encode
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.plan import EntryRoute, FunctionPlan, Version
from bento.rewriting.plan.detours import Detours
from bento.rewriting.plan.planner import NO_DETOUR
from bento.rewriting.rules.cpu import INTEL
from bento.rewriting.rules.draft import Draft, Insert, Replace, Settings
from bento.rewriting.rules.ops import Op
from bento.support.files import atomic_output

_ALONE = Depth(helpers=False, summaries=False, pointers=False)


class Edit(NamedTuple):
    instruction: Instruction
    before: tuple[Op, ...] = ()
    replaces: bool = False
    op: Op | None = None  # what takes its place; None removes it
    after: tuple[Op, ...] = ()


def apply_edits(
    program: Program, edits: Iterable[Edit], output: Path, record: Record
) -> dict[int, str]:
    """Returns the edits that could not be made, each with the reason."""
    plan, backend = _EditPlan(program, edits), NativeBackend(program)
    with atomic_output(output) as draft:
        image, fresh_record = program.image, partial(deepcopy, record)
        write_binary(image, plan, backend, fresh_record, draft, overwrites=plan.overwrites)
        draft.chmod(image.mode)
    return plan.failed


class _EditPlan:
    """An instruction that is only removed or shortened changes in place, on every path to it.
    Any other edit is made in a copy of its function."""

    def __init__(self, program: Program, edits: Iterable[Edit]) -> None:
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
        analyser = Analyser(program)
        self._copies: dict[Function, tuple[FunctionPlan, set[int]]] = {}
        for function, own in by_function.items():
            if goals := own.keys() - self.overwrites.keys():
                plan, reached = _plan(analyser, function, own, goals)
                self.failed |= dict.fromkeys(goals - reached, function.pinned or NO_DETOUR)
                self._copies[function] = plan, goals & reached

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


def _plan(
    analyser: Analyser, function: Function, edits: dict[int, Edit], goals: set[int]
) -> tuple[FunctionPlan, set[int]]:
    plan, reached = FunctionPlan(function), set()
    detours = Detours(analyser, function, (), fits_anywhere=False)
    for group in detours.groups(analyser.ways_back(function, _ALONE), goals):
        analysis = analyser.analyse(function, [detour.address for detour in group], _ALONE)
        draft = Draft(analysis, Settings(INTEL), lambda node: None)
        for node in list(draft.graph.nodes):
            edit = edits.get(node.instruction.address) if node.instruction else None
            if edit is None or node.leaves or node.targets or (edit.after and not node.successors):
                continue
            reached.add(edit.instruction.address)
            for op in edit.before:
                for before in list(node.predecessors):
                    draft.apply(Insert(Edge(before, node), op))
            for op in reversed(edit.after):
                draft.apply(Insert(Edge(node, node.successors[0]), op))
            if edit.replaces:
                draft.apply(Replace(node, edit.op, "a test chose it"))
        plan.routes.append(EntryRoute(group, {Version.DEFAULT: draft}))
    return plan, reached
