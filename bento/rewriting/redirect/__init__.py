"""`bento patch --redirect`: replaces a binary's own helpers with pmruntime's routines."""

from bento.rewriting.redirect.helpers import Redirect, find_redirects
from bento.rewriting.redirect.planner import RedirectingPlanner
from bento.rewriting.redirect.routines import PRIMITIVES

__all__ = ["PRIMITIVES", "Redirect", "RedirectingPlanner", "find_redirects"]
