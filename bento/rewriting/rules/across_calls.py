"""The other rules see through direct calls.

A small helper is analysed as part of each caller, and where that changes any of its instructions
the call is replaced by an edited copy. The helper itself stays, patched for callers that are not
known. Branches that a constant argument decides are resolved in the copy.
A helper qualifies if it makes no unknown call but to abort, and neither reads its return
address nor lets the address of its frame escape.

A larger callee is summarised: it may be quiet, start with a fence or end with one. A summary is of
the original callee, and stays true enough because patching only takes behaviours away.
A call through a pointer, or one that can be interposed through the PLT, stays unknown.
"""
