"""Applies edits that come from somewhere other than the rules, such as the probe tracer."""

from collections.abc import Iterable
from typing import NamedTuple

from bento.binary.elf import Record
from bento.binary.flow import Flow, Function, Program
from bento.binary.flow.instructions import ENDBR64
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.backends.writer import write_record
from bento.rewriting.plan import Edit, FunctionPlan, Unfit
from bento.rewriting.rewriter.driver import Written, write_checked
from bento.support.files import StrPath, atomic_output


class Applied(NamedTuple):
    failed: dict[int, str]
    blob_address: int
    written: Written


class _IndependentEdits:
    """Edits that do not lean on each other, so each may fail alone."""

    def __init__(self, program: Program, edits: Iterable[Edit]) -> None:
        self.failed: dict[int, str] = {}
        self._plans: dict[Function, FunctionPlan] = {}
        for edit in edits:
            address = edit.instruction.address
            function = program.function_at(address)
            if function is None or address not in function.instructions:
                self.failed[address] = "no known path reaches it"
            elif edit.instruction.flow is Flow.CALL or edit.instruction.data == ENDBR64:
                self.failed[address] = "calls and endbr64 stay where they are"
            else:
                self._plans.setdefault(function, FunctionPlan(function)).edits[address] = edit

    @property
    def plans(self) -> list[FunctionPlan]:
        return [plan for plan in self._plans.values() if plan.edits]

    def retreat(self, failures: list[Unfit]) -> None:
        for plan, address, reason in failures:
            del plan.edits[address]
            self.failed[address] = reason


def apply_edits(
    program: Program,
    edits: Iterable[Edit],
    output: StrPath,
    blob: bytes = b"",
    record: Record | None = None,
) -> Applied:
    """Write an audited copy with the native back end. `record` gains the newly moved code."""
    source, backend = _IndependentEdits(program, edits), NativeBackend(program, blob)
    with atomic_output(output) as draft:
        written = write_checked(program.image, backend, source, draft)
        if record is not None:
            record.moved = sorted(record.moved + written.moved)
            if written.uses_clwb and "clwb" not in record.requires:
                record.requires.append("clwb")
            write_record(draft, record)
        draft.chmod(program.image.mode)
    return Applied(source.failed, backend.added.address, written)
