"""Array idioms that the passes over a trace share."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from bento.running.events import LINE, Batch, Kind

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Rows = TypeVar("Rows", bound="DataclassInstance")

_LINE_BITS = 41  # enough for a 47-bit address space, and for a file of 128 TiB


def line_key(mapping: Any, offset: Any) -> Any:
    """One integer for each cache line of each mapping. Neighbouring lines get neighbouring keys."""
    line = np.asarray(offset // LINE).astype(np.int64) & (1 << _LINE_BITS) - 1
    return np.asarray(mapping).astype(np.int64) << _LINE_BITS | line


def split_line_key(key: int) -> tuple[int, int]:
    """The mapping, and the line's offset in it."""
    return key >> _LINE_BITS, (key & (1 << _LINE_BITS) - 1) * LINE


def is_flush(batch: Batch) -> Mask:
    return batch.kind <= Kind.CLWB.value


def is_fence(batch: Batch) -> Mask:
    return (batch.kind >= Kind.SFENCE.value) & (batch.kind <= Kind.MFENCE.value)


def has_flag(batch: Batch, flag: int) -> Mask:
    return (batch.flags & int(flag)).astype(np.bool_)


def lines_spanned(offset: NDArray[np.uint64], size: NDArray[np.uint32]) -> Ints:
    count: Ints = ((offset & LINE - 1).astype(np.int64) + size + LINE - 1) // LINE
    return count


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each row that many times. Give each new row's source, and its place among those."""
    if (counts == 1).all():
        return np.arange(len(counts)), np.zeros(len(counts), np.int64)
    source = np.repeat(np.arange(len(counts)), counts)
    return source, np.arange(len(source)) - (np.cumsum(counts) - counts)[source]


def run_starts(*columns: NDArray[Any]) -> Mask:
    """Where a row differs from the one before it."""
    starts = np.zeros(len(columns[0]), np.bool_)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def run_ends(*columns: NDArray[Any]) -> Mask:
    return np.roll(run_starts(*columns), -1)


def select(rows: Rows, which: Ints | Mask) -> Rows:
    """Index every column of a dataclass of columns."""
    which = np.flatnonzero(which) if which.dtype == np.bool_ else which
    return replace(rows, **{f.name: getattr(rows, f.name)[which] for f in fields(rows)})


def joined(parts: list[Rows]) -> Rows:
    names = [f.name for f in fields(parts[0])]
    if len(filled := [part for part in parts if len(getattr(part, names[0]))]) == 1:
        return filled[0]
    return replace(parts[0], **{n: np.concatenate([getattr(p, n) for p in parts]) for n in names})


def no_rows(kind: type[Rows]) -> Rows:
    return kind(*(np.empty(0, np.int64) for _ in fields(kind)))
