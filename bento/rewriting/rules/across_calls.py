"""The other rules see through calls to small helpers, direct or through a pointer.

A helper is copied into each caller that flushes, and is edited there as part of it. The copy pushes
the original return address, so the stack and every backtrace are as they were. The helper itself
stays, patched for callers that are not known. A branch that a constant in a register decides is
resolved in the copy. A helper qualifies if it makes no unknown call that returns, and neither reads
its return address nor lets the address of its frame escape.

A call through a pointer or the PLT is compared at run time with the helpers that it probably
reaches. A match runs the copy. Any other target is called as before, once every flush is complete.

A larger callee is summarised: it may be quiet, start with a fence or end with one. A summary is of
the original callee, and stays true because patching only takes behaviours away.
"""
