"""Drives a back end and the audit, so that only a checked file is ever kept."""

from bento.rewriting.rewriter.custom import Applied, apply_edits
from bento.rewriting.rewriter.driver import Written, new_record, write_checked

__all__ = ["Applied", "Written", "apply_edits", "new_record", "write_checked"]
