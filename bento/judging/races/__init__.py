"""Races on data that is not durable, and stale reads on memory that is not coherent.

accesses (a run's loads) -> sources (their lines) -> unpersisted, or messages and hosts -> search
"""
