"""Functions and control flow."""

from bento.binary.flow.function import Function, Undecoded
from bento.binary.flow.instructions import Flow, Instruction, Kind
from bento.binary.flow.program import Program, Site

__all__ = ["Flow", "Function", "Instruction", "Kind", "Program", "Site", "Undecoded"]
