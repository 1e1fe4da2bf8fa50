"""Functions and control flow."""

from bento.binary.flow.function import Function, Undecoded
from bento.binary.flow.instructions import Flow, Instruction
from bento.binary.flow.program import CodeSite, Program
from bento.binary.isa import SiteKind

__all__ = ["CodeSite", "Flow", "Function", "Instruction", "Program", "SiteKind", "Undecoded"]
