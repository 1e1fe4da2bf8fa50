"""The fixed code that tests the CPU once when a patched file starts, and the data that it fills.

startup.S is its source. It is followed by its parameters, and then by the table of addresses.
"""

import hashlib
import struct
from typing import NamedTuple

from bento.binary.elf import Image, abi

# Offsets in bento's data, which is all zero until the start-up code has run.
CPU = 0  # u8, written last
CACHES = 4  # u32: 1 if flushes may be left out; each running deep flush adds 2
VECTORS = 8  # u8: the widest usable vector, in bytes
WORDS = 64  # u64 each: the table's addresses, plus the load bias
NO_CLWB, CLWB, CLWB_ON_AMD = range(3)

# Offsets in the code: where the two hooks enter, and where each one's jump onwards ends.
FROM_ENTRY, FROM_INIT = 0, 16
_HOOK_SIZE, _HOOKS = 14, 32
_PARAMETERS = struct.Struct("<QQII")

TEMPLATE = bytes.fromhex(
    "f30f1efae817000000e900000000ccccf30f1efae807000000e900000000c3cc9c50535152565755415041514152"
    "415341544155488d350d0300004889f7482b3e488b6e084801fd807d08000f85950000008b4e1083e901720f488b"
    "44ce184801f8488944cd40ebecc645081031c00fa241bc0200000081fb41757468740e81fb4879676f740641bc01"
    "00000031ff83f807720bb80700000031c90fa289dfb8010000000fa2f7d1f7c100000018751d31c90f01d0f7d0a8"
    "067512c6450820a8e0750a0fbae7107304c64508400fbae7187314837e1400740ae81e000000f044096d04448865"
    "00415d415c415b415a415941585d5f5e5a595b589dc34531ed488d3542010000e820010000790e488d3515020000"
    "e8120100007824e80101000041564c8d351f010000e8120000004585ed740a4983c63841803e0075ec415ec34c89"
    "f6e8e300000083f8fe410f94c585c00f88d300000089c34881ec1002000089df4889e6ba00020000b8d90000000f"
    "0585c0410f94c50f8e9b0000004989e04c8d0c04498d70138b0625ffffff00413b4618756d89dfe88f000000787a"
    "89c7498d761ce8820000004189c289f8e86e0000004585d278604489d7488db4240002000048c7060000000048c7"
    "460800000000ba10000000b8000000000f0589f8e83c000000488b0554000000483b06752748817e08650a000074"
    "0748837e08657516410fb740104901c04d39c80f8271ffffffe948ffffff4881c41002000089d889c7b803000000"
    "0f05c3ba00000800b8010100000f0585c0c3cccccccccccc6370755f636163682f7379732f6275732f6e642f6465"
    "766963657300000000007265670070657273697374656e63655f646f6d61696e000000000000000000002f737973"
    "2f6275732f63786c2f64657669636573000000007265670070657273697374656e63655f646f6d61696e00000000"
    "0000000000002f7379732f6275732f6461782f6465766963657300000000646178002e2e2f2e2e2f706572736973"
    "74656e63655f646f6d61696e000000002f7379732f636c6173732f64617800000000000000000000646178002e2e"
    "2f2e2e2f2e2e2f70657273697374656e63655f646f6d61696e00002f7379732f6275732f6370752f646576696365"
    "732f63707530000000000000"
)
# Stored outputs may have this template. It differs only in that it sees fewer kinds of device.
_EARLIER_SIZE = 600
_EARLIER_DIGEST = "cb83f72d093da5e8c07a448a79982cbc456589c645da4fcd00bfcfa318d90737"


class Startup(NamedTuple):
    address: int
    data_address: int
    words: list[int]
    asks_kernel: bool
    entry: int  # the entry point that it goes on to; 0 if that hook is not used
    init: int  # likewise for DT_INIT; 0 also if the original had none


def data_size(word_count: int) -> int:
    return WORDS + 8 * word_count


def build(found: Startup, template: bytes = TEMPLATE) -> bytes:
    code, address, words = bytearray(template), found.address, found.words
    for hook, target in ((FROM_ENTRY, found.entry), (FROM_INIT, found.init)):
        if target:
            end = hook + _HOOK_SIZE
            struct.pack_into("<i", code, end - 4, target - address - end)
    code += _PARAMETERS.pack(address + len(code), found.data_address, len(words), found.asks_kernel)
    return bytes(code) + struct.pack(f"<{len(words)}Q", *words)


def match(image: Image) -> Startup | None:
    """The start-up code that the file's entry point or DT_INIT leads to, if it is bento's."""
    return next(iter(match_all(image)), None)


def match_all(image: Image) -> list[Startup]:
    """A file that was patched again may chain several. The one that runs first comes first."""
    chain: list[Startup] = []
    entry, init = image.header.entry, image.dynamic_value(abi.DT_INIT)
    while found := _match_at(image, entry - FROM_ENTRY) or _match_at(image, init - FROM_INIT):
        hooks = (entry == found.address + FROM_ENTRY, init == found.address + FROM_INIT)
        if found in chain or hooks[0] != bool(found.entry) or (found.init and not hooks[1]):
            break
        chain.append(found)
        entry, init = found.entry if hooks[0] else entry, found.init if hooks[1] else init
    return chain


def _match_at(image: Image, address: int) -> Startup | None:
    earlier = TEMPLATE[:_HOOKS] + image.read(address + _HOOKS, _EARLIER_SIZE - _HOOKS)
    is_earlier = hashlib.sha256(earlier).hexdigest() == _EARLIER_DIGEST
    template = earlier if is_earlier else TEMPLATE
    size = len(template) + _PARAMETERS.size
    code = image.read(address, size)
    if len(code) != size or not image.is_read_only(address):
        return None
    _, data_address, count, asks_kernel = _PARAMETERS.unpack_from(code, len(template))
    entry, init = (_target(code, address, hook + _HOOK_SIZE) for hook in (FROM_ENTRY, FROM_INIT))
    if not code.startswith(template[_HOOKS:], _HOOKS) or (is_earlier and asks_kernel):
        return None
    table = image.read(address + size, 8 * count)
    if len(table) != 8 * count:
        return None
    words = list(struct.unpack(f"<{count}Q", table))
    found = Startup(address, data_address, words, bool(asks_kernel), entry, init)
    is_same = build(found, template) == code + table
    return found if is_same and _has_zeroed_data(image, found) else None


def _target(code: bytes, address: int, end: int) -> int:
    distance = int.from_bytes(code[end - 4 : end], "little", signed=True)
    return address + end + distance if distance else 0


def _has_zeroed_data(image: Image, startup: Startup) -> bool:
    start, size = startup.data_address, data_size(len(startup.words))
    is_writable = any(
        load.flags & abi.PF_W and 0 <= start - load.address <= load.memory_size - size
        for load in image.loads
    )
    return is_writable and not any(image.read(start, size))
