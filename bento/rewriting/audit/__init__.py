"""Checks a written file against its plan, with a decoder that had no part in writing it."""
