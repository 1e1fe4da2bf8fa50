"""`bento patch --redirect`: replaces a binary's own helpers with pmruntime's routines."""

from bento.rewriting.redirect.helpers import Redirect, find_redirects
from bento.rewriting.redirect.planner import RedirectingPlanner, WithoutHelpers
from bento.rewriting.redirect.routines import PRIMITIVES

__all__ = ["PRIMITIVES", "Redirect", "RedirectingPlanner", "WithoutHelpers", "find_redirects"]
