"""Crash testing, repair, and the search for the fewest flushes and fences that pass.

recording -> timeline (when each store is durable) -> states -> oracle (images, judges) -> causes
"""
