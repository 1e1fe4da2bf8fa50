"""Judging: the persistency model, the proof, findings, verify, crash tests and the gate."""
