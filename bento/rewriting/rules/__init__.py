"""The rewriting rules. Each reads a draft's facts and yields edits, or refusals with a reason."""
