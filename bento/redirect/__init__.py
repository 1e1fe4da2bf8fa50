"""`bento patch --redirect`: replaces a binary's own helpers with pmruntime's routines."""

from bento.redirect.helpers import Redirect, find_redirects
from bento.redirect.planner import RedirectingPlanner, WithoutHelpers
from bento.redirect.routines import PRIMITIVES

__all__ = ["PRIMITIVES", "Redirect", "RedirectingPlanner", "WithoutHelpers", "find_redirects"]
