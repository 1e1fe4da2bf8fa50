"""Sorting columns of integers quickly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def stable_order(keys: NDArray[np.integer[Any]]) -> NDArray[np.int64]:
    """A stable argsort. NumPy sorts plain values many times faster, so each key carries its row."""
    if not len(keys):
        return np.empty(0, np.int64)
    least, row_bits = keys.min(), len(keys).bit_length()
    if (int(keys.max()) - int(least)).bit_length() + row_bits > 63:
        return np.argsort(keys, kind="stable")
    packed: NDArray[np.int64] = np.subtract(keys, least, dtype=np.int64)
    packed <<= row_bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << row_bits) - 1
    return packed
