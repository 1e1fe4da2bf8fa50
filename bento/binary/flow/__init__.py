"""Functions and control flow."""

from bento.binary.flow.function import Function, Undecoded
from bento.binary.flow.instructions import Flow, Instruction
from bento.binary.flow.program import Program, Site
from bento.binary.isa import Kind

__all__ = ["Flow", "Function", "Instruction", "Kind", "Program", "Site", "Undecoded"]
