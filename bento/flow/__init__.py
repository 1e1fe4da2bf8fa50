"""Functions and control flow."""

from bento.flow.function import Function, Undecoded
from bento.flow.instructions import Flow, Instruction, Kind
from bento.flow.program import Program, Site

__all__ = ["Flow", "Function", "Instruction", "Kind", "Program", "Site", "Undecoded"]
