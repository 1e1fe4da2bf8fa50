"""Telling the user's own code from PMDK, the C library, and those of C++, Rust and Go."""

import os
import re

from bento.binary.elf import SourceFrame

_RUNTIME_FILE = re.compile(
    r"(?:lib(?:c|m|pthread|rt|dl|atomic|gcc_s|gomp|stdc\+\+|c\+\+(?:abi)?)|libstd-\w+)(?:-[\d.]+)?\.so"
    r"|ld-(?:linux|musl)[-\w]*\.so|linux-vdso\.so|libpmem(?:2|obj|blk|log|pool|set)?\.so"
)
_POOL_FILE = re.compile(r"lib(pmem(?:obj|blk|log|pool))\.so")
# Those of Go's own that lie between a program and its system calls.
_GO_PACKAGE = (
    r"(?:runtime|syscall|os|io|io/ioutil|bufio|fmt|encoding/(?:binary|csv|gob|json)"
    r"|(?:runtime/)?internal/(?:poll|(?:runtime|syscall)(?:/\w+)*))"
)
_SOURCE_FILE = re.compile(
    r"^/usr/include/|/include/(?:c\+\+/|libpmem)|intrin\.h$|^/rustc/|/rustlib/src/|^/rust/deps/"
    rf"|(?:^|/src/){_GO_PACKAGE}/\w+\.(?:go|s)$|golang\.org/x/sys[@/]"
)
_PMDK_SOURCE_FILE = re.compile(r"(?:^|/)(?:libpmem\w*|common|core)/")
# These stand in for source files where a library is linked in without debug information.
_FUNCTION = re.compile(
    r"(?:[^(<]* )?(?:std|__gnu_cxx|pmem::obj|pmem::detail)::.*"
    # Rust's names end with no parameters, and its users may add traits to the library's types.
    r"|(?!<.* as (?!std::|core::|alloc::))<?(?:std|core|alloc)::.*(?:::\w+|[>}])"
    r"|(?:__|_IO_|pthread_)\w+|p?readv?(?:64)?|recv(?:from|msg)?|fread|v?sn?printf"
    rf"|(?:{_GO_PACKAGE}|golang\.org/x/sys/unix)\.(?!isra|constprop|part|cold|lto_priv|llvm)\D.*"
)
_PMDK_FUNCTION = re.compile(r"pmem2?_\w+|(pmem(?:obj|blk|log|pool))_\w+")
_AS_TOLD = re.compile(r"pmemobj_(?:x?persist|x?flush|drain|mem(?:cpy|move|set)\w*)")


def is_library_file(module: str) -> bool:
    return bool(_RUNTIME_FILE.match(os.path.basename(module)))


def is_library_frame(frame: SourceFrame) -> bool:
    return bool(_SOURCE_FILE.search(frame.file))


def is_library_function(symbol: str) -> bool:
    return bool(_FUNCTION.fullmatch(symbol))


def is_pmdk_entry(symbol: str, frames: tuple[SourceFrame, ...]) -> bool:
    """A program may have a `pmem_...` function of its own, which its source file gives away."""
    return bool(_PMDK_FUNCTION.fullmatch(symbol)) and may_be_pmdk(frames)


def may_be_pmdk(frames: tuple[SourceFrame, ...]) -> bool:
    return not frames or bool(_PMDK_SOURCE_FILE.search(frames[-1].file))


def pool_library(module: str, symbol: str) -> str | None:
    """The name of the library, if the code is in one that manages a pool, such as libpmemobj."""
    found = _POOL_FILE.match(os.path.basename(module)) or _PMDK_FUNCTION.fullmatch(symbol)
    return f"lib{found[1]}" if found and found[1] else None


def does_only_as_told(entry: str, frames_inside: int) -> bool:
    """Whether a call into a pool library flushed or copied just what its caller named.

    After a tail call the entry has no name. Those few functions then leave one frame at most.
    """
    if _PMDK_FUNCTION.fullmatch(entry):
        return bool(_AS_TOLD.fullmatch(entry))
    return frames_inside <= 1
