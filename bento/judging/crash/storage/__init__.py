"""The storage model: which writes a crash can lose, what each depends on, and the images.

A `Timeline` offers the writes that can be lost at a step, in groups that are independent of each
other: for a pool, its cache lines. Its `order` says what goes with a write within its group: those
that are lost if it is, and those that have persisted if it has. A `State` is a step and a set of
lost writes that respects this order, and `images` turns one into files.
"""
