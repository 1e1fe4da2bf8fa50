"""Choosing the fastest of several builds of one program, for `bento tune`."""
