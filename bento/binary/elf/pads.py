"""Every landing pad of a file. The usual tables are read side by side, since there may be many."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from bento.binary.elf.image import Image
from bento.binary.elf.reader import OMITTED, PC_RELATIVE
from bento.binary.elf.unwind import UnwindTable
from bento.binary.elf.words import AddressIndex, Words, numbers_at
from bento.support.errors import BentoError

_ULEB128, _ABSOLUTE_32, _RELATIVE_32 = 0x01, 0x03, 0x1B
_FOUR_BYTES = {_ABSOLUTE_32, _RELATIVE_32}
_TABLE_FIELD = 17  # in a frame entry whose addresses take four bytes
_LONGEST_NUMBER, _LONGEST_TABLE = 5, 1 << 15


def landing_pads(image: Image, unwind: UnwindTable) -> AddressIndex:
    """Each with the start of the function that names it. That may be another part."""
    if (table := unwind.all_entries()) is None:
        return AddressIndex([])
    starts, entries = table[1].T
    commons = entries + 4 - numbers_at(image, entries + 4, 4)
    found, unusual = [], []
    for address in np.unique(commons).tolist():
        common, own = unwind.common_entry(address), np.flatnonzero(commons == address)
        if common.table_encoding == OMITTED:
            continue
        if {common.address_encoding, common.table_encoding} <= _FOUR_BYTES:
            fields = entries[own] + _TABLE_FIELD
            tables = numbers_at(image, fields, 4)
            has_table = (tables != 0) & (numbers_at(image, fields - 1, 1) != 0)
            tables += fields if common.table_encoding & PC_RELATIVE else 0
            own = own[has_table]
            pads, is_read = _usual_pads(image, starts[own], tables[has_table])
            found += pads
            own = own[~is_read]
        unusual += entries[own].tolist()
    for address in unusual:
        # A table in another language's format names no pad that bento could read.
        with suppress(BentoError):
            entry = unwind.frame_entry(address)
            pairs = [(pad, entry.start) for pad in unwind.landing_pads(entry) if pad < 1 << 62]
            found.append(np.array(pairs, np.int64).reshape(-1, 2).T)
    return AddressIndex(found)


def _usual_pads(
    image: Image, starts: Words, tables: Words
) -> tuple[list[Words], NDArray[np.bool_]]:
    """Of the tables that count from their function's start in LEB128, and which those are."""
    has_types = numbers_at(image, tables + 1, 1) & 0xFF != OMITTED
    places = np.where(has_types, _leb128(image, tables + 2)[1], tables + 2)
    is_usual = numbers_at(image, tables, 1) & 0xFF == OMITTED
    is_usual &= numbers_at(image, places, 1) == _ULEB128
    sizes, places = _leb128(image, places + 1)
    is_usual &= sizes <= _LONGEST_TABLE
    found, ends, goes_on = [], places + sizes, is_usual & (sizes > 0)
    while goes_on.any():
        starts, places, ends = starts[goes_on], places[goes_on], ends[goes_on]
        for field in ("start", "size", "pad", "action"):
            values, places = _leb128(image, places)
            if field == "pad":
                found.append(np.stack([starts + values, starts])[:, values != 0])
        goes_on = places < ends
    return found, is_usual


def _leb128(image: Image, places: Words) -> tuple[Words, Words]:
    """The number at each place, and where it ends."""
    values, goes_on = np.zeros_like(places), np.ones(len(places), bool)
    for shift in range(0, 7 * _LONGEST_NUMBER, 7):
        octets = numbers_at(image, places, 1) * goes_on
        values, places = values | (octets & 0x7F) << shift, places + goes_on
        if not (goes_on := octets < 0).any():
            break
    return values, places
