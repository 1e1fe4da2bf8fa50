"""What a call does with its pointers, and what is known of that for the C and C++ libraries."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from bento.binary.elf.library_names import CLOCK_FUNCTION
from bento.binary.facts.invalidation.addresses import Address, argument
from bento.binary.facts.invalidation.parameters import ARGUMENTS
from bento.binary.facts.semantics import CALLEE_SAVED

CALLER_SAVED = frozenset(range(16)) - set(CALLEE_SAVED)
_RETURNS_DESTINATION = re.compile(r"mem(cpy|move|set)|strn?(cpy|cat)")
_CONVERSION = re.compile(rb"%([-+ #\d.*]*)[hlLjzt]*(.)")


class Use(Enum):
    LOAD = auto()
    STORE = auto()
    UPDATE = auto()  # a load and then a store, in one instruction that is not locked
    GIVEN = auto()  # to unknown code, which may store anywhere in the object


class Access(NamedTuple):
    use: Use
    address: Address
    size: int  # 0 if it goes on from there for an unknown length

    @property
    def is_store(self) -> bool:
        return self.use is Use.STORE


class Summary(NamedTuple):
    """What a call does, in terms of its arguments and in no order."""

    accesses: tuple[Access, ...] = ()
    has_mfence: bool = False
    result: Address | None = None
    clobbers: frozenset[int] = CALLER_SAVED
    is_sized: bool = False  # whether the third argument is the length of each access
    handed_out: tuple[tuple[Address, Address], ...] = ()  # each place, and the pointer left there


@cache
def library_summary(name: str) -> Summary | None:
    """For the functions whose use of their pointers is known."""
    if CLOCK_FUNCTION.fullmatch(name):
        return Summary()
    name = name.partition("@")[0].removeprefix("__").removesuffix("_chk")
    for pattern, uses in _LIBRARY.items():
        if re.fullmatch(pattern, name):
            registers = map(argument, ARGUMENTS)
            pairs = zip(uses, registers, strict=False)
            accesses = tuple(Access(use, address, 0) for use, address in pairs if use)
            is_sized = name.startswith("mem") and name != "memmem"
            result = argument(ARGUMENTS[0]) if _RETURNS_DESTINATION.fullmatch(name) else None
            return Summary(accesses, result=result, is_sized=is_sized)
    return None


_LIBRARY: dict[str, tuple[Use | None, ...]] = {
    r"mem(p?cpy|move)|st[rp]n?cpy|str(l?cat|ncat|lcpy)": (Use.STORE, Use.LOAD),
    r"memset": (Use.STORE,),
    r"(mem|b|strn?(case)?)cmp|str(case)?str|str(c?spn|pbrk|coll)": (Use.LOAD, Use.LOAD),
    r"memmem": (Use.LOAD, None, Use.LOAD),
    r"strn?len|(mem|str)r?chr|strn?dup|f?puts|fwrite": (Use.LOAD,),
    r"ato(i|ll?|f)|(isoc\d+_)?(strto(u?ll?|d|f)|sscanf)": (Use.LOAD,),
    r"p?write(64)?|send(to)?|crc32|adler32": (None, Use.LOAD),
    # The methods of std::string and std::ostream that take characters.
    r"_ZNS\w+basic_string\w+(append|assign|C[12](IS3_E)?)EPKc\w*": (Use.STORE, Use.LOAD),
    r"_ZNS\w+basic_string\w+_M_replaceEmmPKcm": (Use.STORE, None, None, Use.LOAD),
    r"_ZNSo5writeEPKcl|_ZSt16__ostream_insert\w+|_ZStlsI\w+_PKc": (Use.STORE, Use.LOAD),
    r"pthread_(mutex|spin|rwlock|cond|barrier)_\w+|sem_(post|(try|timed)?wait)": (),
    r"(sched|thrd)_yield|(u|nano)?sleep|pause|GOMP_barrier": (),
    # These take no pointer.
    r"get(p|pp|t|e?u|e?g)id|getchar|getpagesize|sched_getcpu|pthread_self|omp_get_\w+|fork": (),
    r"[mc]alloc|aligned_alloc|_Zn[wa]m|close|f(data)?sync|l?lseek(64)?|sysconf": (),
    r"rand(om)?|[dlm]rand48|errno_location|ctype_\w+_loc": (),
}


def printed_strings(text: bytes, registers: Iterable[int]) -> Iterator[Access]:
    """A width of `*` takes a register too, and a floating-point number none of these."""
    kinds = b"".join(b"*" * size.count(b"*") + kind for size, kind in _CONVERSION.findall(text))
    for kind, number in zip(kinds.translate(None, b"%maAeEfFgG"), registers, strict=False):
        if kind == ord("s"):
            yield Access(Use.LOAD, argument(number), 0)
