"""The CI gate: a run's counts against a baseline and against limits."""
