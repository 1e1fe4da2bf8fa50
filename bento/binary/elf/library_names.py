"""What is known of libraries by the names of their functions. The rules and the proof share it."""

import re

from bento.binary.elf.image import Image
from bento.binary.elf.symbols import Symbols

CLOCK_FUNCTION = re.compile(
    r"_*(vdso_)?(clock_gettime(64)?|gettimeofday|timespec_get|clock|times|getrusage)(@.*)?"
    r"|_ZNSt(3__1)?6chrono(3_V2)?\d+(steady|system)_clock3nowEv|omp_get_wtime|P?MPI_Wtime"
    r"|uv_hrtime|g_get_(monotonic|real)_time|PAPI_get_(real|virt)_\w+"
    r"|_(ZN|R\w+)3std4time(7Instant|10SystemTime)(3now|7elapsed)\w*"
)

_DEEP_FLUSH = re.compile(rb"pmem_deep_|pmem2_deep_flush|pmem_msync")
# Texts that show a library's code to be in a file, and the deep flushes that it then has too.
_LIBPMEMS = {
    (b"PMEM_NO_GENERIC_MEMCPY\0", b"PMEM_IS_PMEM_FORCE\0"): (
        "pmem_deep_flush",
        "pmem_deep_drain",
        "pmem_deep_persist",
        "pmem_msync",
    ),
    (b"PMEM2_FORCE_GRANULARITY\0", b"/deep_flush\0"): ("pmem2_deep_flush",),
}


def deep_flush_names(symbols: Symbols) -> dict[int, str]:
    """The file's own functions that must reach the medium, whatever the caches promise."""
    return {
        symbol.address: symbol.name
        for symbol in symbols.matching(_DEEP_FLUSH)
        if symbol.is_function and _DEEP_FLUSH.match(symbol.name.encode())
        if "." not in symbol.name
    }


def unnamed_deep_flush(image: Image, symbols: Symbols) -> str | None:
    """One that the file holds and has no symbol for, however many others are left."""
    if any(re.search(r"libpmem2?\.so", name) for name in image.needed):
        return None  # It names the settings of a library that it links.
    named = {symbol.name for symbol in symbols.matching(_DEEP_FLUSH)}
    for texts, names in _LIBPMEMS.items():
        missing = [name for name in names if name not in named]
        if missing and all(image.data.find(text) >= 0 for text in texts):
            return missing[0]
    return None
