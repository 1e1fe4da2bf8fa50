"""The routines with which a repair writes back what a call or a store has written.

Each is compared with its listing here. That it does what its name says is trusted, and the result
lists it. Any other code gives None.
"""

from collections.abc import Callable
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import Mnemonic, Register

from bento.judging.proof.instructions import NONE, RSP, Code, DecodedInstruction, Operand, whole
from bento.judging.proof.listings import LINE_MASK, LOW_HALVES, REGISTERS, end_of_listing

_SIZED_WRITERS = ("memcpy", "memmove", "memset", "strncpy")
_STRING_STORES = {
    getattr(Mnemonic, name + size) for name in ("STOS", "MOVS") for size in ("B", "W", "D", "Q")
}
_BY_SIGNS = (Mnemonic.VMASKMOVPS, Mnemonic.VMASKMOVPD, Mnemonic.VPMASKMOVD, Mnemonic.VPMASKMOVQ)
_MEASURE_STRING = ["xor edx, edx", "next:", "inc rdx", "cmp byte ptr [rax+rdx-1h], 0h", "jne @next"]


class Pasted(NamedTuple):
    name: str
    end: int
    needs_clwb: bool
    changes: int | None = None  # the register that it does not restore
    uses_stack: bool = False
    call: int = 0  # where it makes the original's call


def _flush_lines(line: str, end: str) -> list[str]:
    flush = f"clwb [{line}] | clflush [{line}]"
    step = [f"add {line}, 40h", f"cmp {line}, {end}", "jb @again"]
    return [f"and {line}, {LINE_MASK}", "again:", flush, *step, "done:"]


# Writes back rdx bytes at rax.
_FLUSH_RANGE = ["test rdx, rdx", "je @done", "add rdx, rax", "mov rdi, rax"]
_FLUSH_RANGE += _flush_lines("rdi", "rdx")


def flushed_copy(code: Code, address: int, callee: str) -> Pasted | None:
    """A call that returns the address of the rdx bytes, or the string, that it wrote."""
    plain = callee.removeprefix("__").removesuffix("_chk")
    if plain in _SIZED_WRITERS:
        call, after = end_of_listing(code, address, ["push rdx"] * 2), ["pop rdx"] * 2
    else:
        call, after = address if plain == "strcpy" else None, _MEASURE_STRING
    end = call and end_of_listing(code, call + code[call].length, after + _FLUSH_RANGE)
    if not (call and end):
        return None
    return Pasted("flush_range", end, _has_clwb(code, address, end), call=call)


def flushed_string(code: Code, address: int, store: DecodedInstruction) -> Pasted | None:
    """A string store, and a flush of the lines that rdi has moved up through."""
    is_store = store.decoded.is_string_instruction and store.mnemonic in _STRING_STORES
    if not is_store or store.decoded.op0_kind != iced.OpKind.MEMORY_ESRDI:
        return None

    def body(at: int, scratch: int) -> int | None:
        line = REGISTERS[scratch]
        start = end_of_listing(code, at, [f"mov {line}, rdi"])
        if start is None or code[start].data != store.data:
            return None
        flush = [f"cmp {line}, rdi", "jae @done", *_flush_lines(line, "rdi")]
        return end_of_listing(code, start + store.length, flush)

    return _with_scratch("flush_string", code, address, store, body)


def flushed_element(code: Code, address: int, store: DecodedInstruction) -> Pasted | None:
    """Just after a masked store, a flush of the first or the last byte that its mask selected."""
    decoded, operand = store.decoded, store.memory
    if operand is None or not operand.is_plain or operand.base == RSP or operand.base < 0:
        return None
    if decoded.op0_kind != iced.OpKind.MEMORY or "compress" in store.text(0):
        return None
    size = iced.MemorySizeExt.element_size(decoded.memory_size)

    def body(at: int, scratch: int) -> int | None:
        read = _reading_the_mask(store, scratch, size)
        search = end_of_listing(code, at, read) if read else None
        if search is None:
            return None
        is_last = code[search].mnemonic == Mnemonic.BSR
        element = Operand(operand.base, scratch, size, operand.displacement + (size - 1) * is_last)
        places = [element, Operand(scratch, operand.indexer, operand.scale)]
        places = places[: 1 + (operand.indexer != NONE)]
        sums = code.run(search, 2 + len(places))[2:]
        for (_, lea), place in zip(sums, places, strict=True):
            if (lea.mnemonic, lea.register(0), lea.memory) != (Mnemonic.LEA, scratch, place):
                return None
        name = REGISTERS[scratch]
        listing = [f"bsf {name}, {name} | bsr {name}, {name}", "je @done"]
        listing += [lea.text(0) for _, lea in sums]
        return end_of_listing(
            code, search, [*listing, f"clwb [{name}] | clflush [{name}]", "done:"]
        )

    return _with_scratch("flush_element", code, address, store, body)


def _reading_the_mask(store: DecodedInstruction, scratch: int, size: int) -> list[str]:
    """The code that leaves a bit in `scratch` for each element that was written."""
    decoded, low = store.decoded, LOW_HALVES[scratch]
    if store.mnemonic in _BY_SIGNS:
        return [f"vmovmskp{'s' if size == 4 else 'd'} {low}, {store.text(0).split(', ')[1]}"]
    if not decoded.op_mask:
        return []
    mask, count = f"k{decoded.op_mask - Register.K0}", store.memory_size // size
    if count > 16:
        return [f"kmovq {REGISTERS[scratch]}, {mask}" if count == 64 else f"kmovd {low}, {mask}"]
    limit = {1: "1h", 2: "3h", 4: "0Fh", 8: "0FFh"}.get(count)
    return [f"kmovw {low}, {mask}", *([f"and {low}, {limit}"] if limit else [])]


def _with_scratch(
    name: str,
    code: Code,
    address: int,
    store: DecodedInstruction,
    body: Callable[[int, int], int | None],
) -> Pasted | None:
    """The body's register, which the store may not name, may be saved below the red zone."""
    below = end_of_listing(code, address, ["lea rsp, [rsp-80h]"])
    scratch = whole(code[below or address].decoded.op0_register)
    if not 0 <= scratch < 16 or scratch == RSP or sum(store.register_use) >> scratch & 1:
        return None
    if below is None:
        end = body(address, scratch)
    else:
        start = end_of_listing(code, below, [f"push {REGISTERS[scratch]}"])
        end = start and body(start, scratch)
        restore = [f"pop {REGISTERS[scratch]}", "lea rsp, [rsp+80h]"]
        end = end and end_of_listing(code, end, restore)
    if not end:
        return None
    return Pasted(name, end, _has_clwb(code, address, end), None if below else scratch, bool(below))


def _has_clwb(code: Code, start: int, end: int) -> bool:
    while start < end and code[start].mnemonic != Mnemonic.CLWB:
        start += code[start].length
    return start < end
