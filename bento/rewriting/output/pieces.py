"""New code, and the places in the original that it stands for."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Origin(NamedTuple):
    """From here on, registers are as at `address` in the original, with rsp lower by `stack`."""

    address: int
    stack: int = 0
    role: str = ""  # empty for copied bytes, whose origin advances with them
    caller: int = 0  # the outermost call that an inlined helper replaced

    def at(self, distance: int) -> "Origin":
        return self if self.role else self._replace(address=self.address + distance)


class Piece(NamedTuple):
    name: str
    start: int
    code: bytes
    origins: list[tuple[int, Origin]]  # by new address; none for routines that use no stack
    pads: Mapping[int, int] = {}  # the original's landing pads that move here, and their places

    def runs(self) -> Iterator[tuple[int, int, Origin]]:
        ends = [*(start for start, _ in self.origins[1:]), self.start + len(self.code)]
        return (
            (start, end, origin) for (start, origin), end in zip(self.origins, ends, strict=False)
        )
