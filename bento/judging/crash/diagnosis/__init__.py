"""From a rejected state to one bug, at the line that is at fault."""
