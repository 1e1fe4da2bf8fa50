"""The edit plan: what to change in each function, in terms that every back end understands."""

from bento.rewriting.plan.edits import Edit, FunctionPlan, Inline, Unfit

__all__ = ["Edit", "FunctionPlan", "Inline", "Unfit"]
