"""The plan: which functions get new code, what is in it, and where control enters it."""

from bento.rewriting.plan.plans import Detour, EntryRoute, FunctionPlan, Version

__all__ = ["Detour", "EntryRoute", "FunctionPlan", "Version"]
