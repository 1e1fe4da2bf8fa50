"""What a back end has written."""

from collections.abc import Sequence
from typing import NamedTuple

from bento.binary.elf import Moved, PatchedFunction, Record
from bento.rewriting.output import Piece
from bento.rewriting.plan import FunctionPlan

FUNCTION_ALIGNMENT = 32


class Placed(NamedTuple):
    plan: FunctionPlan
    piece: Piece


class Written(NamedTuple):
    placed: list[Placed]
    warnings: Sequence[str] = ()
    missed: Sequence[tuple[FunctionPlan, list[int]]] = ()  # detours that could not be made

    def describe_in(self, record: Record) -> None:
        for plan, piece in self.placed:
            function, detours = plan.function, [at for d in plan.detours for at in d.places]
            code = (piece.start, len(piece.code))
            record.functions.append(
                PatchedFunction(function.name, function.start, function.end, detours, code)
            )
            record.moved += (
                Moved(start, end - start, origin.address, origin.caller, origin.role)
                for start, end, origin in piece.runs()
            )
