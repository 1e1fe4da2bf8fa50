"""Drives a back end, so that only a checked file is ever kept."""

from bento.rewriting.rewriter.custom import apply_edits
from bento.rewriting.rewriter.driver import new_record, write_checked

__all__ = ["apply_edits", "new_record", "write_checked"]
