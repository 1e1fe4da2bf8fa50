"""Where the functions of libc and PMDK that copy or flush take their range."""

import re
from typing import NamedTuple

from bento.binary.facts.semantics import R8, RCX, RDI, RDX, RSI

# The longest copies that are made with ordinary stores. libpmem streams from 256 bytes. glibc goes
# over to `rep movsb`, which need not read the lines, from 2 KiB.
SHORT_IN_LIBPMEM, SHORT_IN_LIBC = 255, 1024
# PMEM_F_MEM_NONTEMPORAL and _WC, and PMEM_F_MEM_TEMPORAL and _WB. The other libraries agree.
STREAMING_FLAGS, CACHING_FLAGS, NO_FLUSH_FLAG = 0b1010, 0b10100, 0b100000


class Signature(NamedTuple):
    """Arguments go by register."""

    start: int
    size: int | None  # None for a string
    copies: bool
    flushes: bool
    flags: int | None = None


def _each(pattern: str, signature: Signature) -> dict[str, Signature]:
    return {pattern.format(name): signature for name in ("memcpy", "memmove", "memset")}


PERSIST = Signature(RDI, RSI, copies=False, flushes=True)
POOL_PERSIST = Signature(RSI, RDX, copies=False, flushes=True)
LIBC_COPY = Signature(RDI, RDX, copies=True, flushes=False)
_PERSISTENT_COPY = Signature(RDI, RDX, copies=True, flushes=True)
_POOL_COPY = Signature(RSI, RCX, copies=True, flushes=True)
_STRING_COPY = Signature(RDI, None, copies=True, flushes=False)

SIGNATURES = {
    **_each("{}", LIBC_COPY),
    **_each("__{}_chk", LIBC_COPY),
    **dict.fromkeys(("strncpy", "__strncpy_chk"), LIBC_COPY),
    **dict.fromkeys("strcpy __strcpy_chk sprintf __sprintf_chk".split(), _STRING_COPY),
    **dict.fromkeys("stpcpy __stpcpy_chk snprintf __snprintf_chk".split(), _STRING_COPY),
    **dict.fromkeys("pmem_persist pmem_flush pmem_deep_persist pmem_deep_flush".split(), PERSIST),
    **_each("pmem_{}_persist", _PERSISTENT_COPY),
    **_each("pmem_{}_nodrain", _PERSISTENT_COPY),
    **_each("pmem_{}", _PERSISTENT_COPY._replace(flags=RCX)),
    **{f"pmemobj_{x}{verb}": POOL_PERSIST for x in ("", "x") for verb in ("persist", "flush")},
    **_each("pmemobj_{}_persist", _POOL_COPY),
    **_each("pmemobj_{}", _POOL_COPY._replace(flags=R8)),
}
# libpmem2 hands out pointers to its functions. These are the signatures of what each call returns.
GETTERS = {
    **dict.fromkeys(("pmem2_get_persist_fn", "pmem2_get_flush_fn"), PERSIST),
    **_each("pmem2_get_{}_fn", _PERSISTENT_COPY._replace(flags=RCX)),
}
FLUSHING_NAMES = frozenset(name for name, signature in SIGNATURES.items() if signature.flushes)
# These hold the copying routines themselves, whose callers know better what to prefetch.
LIBPMEM = re.compile(r"libpmem2?\.so")
COPYING_ROUTINE = re.compile(r"mem(move|set)_(mov|movnt|small|nodrain)_")
# It flushes through a table of pointers, each of which takes the pool first.
LIBPMEMOBJ = re.compile(r"libpmemobj\.so")
