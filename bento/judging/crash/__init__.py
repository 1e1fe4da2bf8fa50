"""Crash testing, and the search for the fewest flushes and fences that pass it.

recording -> timeline (when each store is durable) -> states -> oracle (images, checker) -> shrink
"""
