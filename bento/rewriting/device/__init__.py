"""Measuring what flushes, fences and memory accesses cost on this machine."""
