"""The files behind PM: what they held at first, and whether the stores explain their end."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterator

from bento.running.events import Trace

_PIECE = 1 << 18


def data_pieces(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """(offset, bytes) of what is not zero. Holes are not read."""
    position, size = 0, os.fstat(descriptor).st_size
    while position < size:
        try:
            position = os.lseek(descriptor, position, os.SEEK_DATA)
            end = os.lseek(descriptor, position, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            end = size
        for offset in range(position, end, _PIECE):
            piece = os.pread(descriptor, min(_PIECE, end - offset), offset)
            if piece != bytes(len(piece)):
                yield offset, piece
        position = end


def open_regular(path: str) -> int | None:
    try:
        return os.open(path, os.O_RDONLY) if stat.S_ISREG(os.stat(path).st_mode) else None
    except OSError:
        return None


def first_unexplained_byte(trace: Trace, mapping: int, pool: int) -> int | None:
    """Where the pool differs from what replaying the trace gives."""
    with tempfile.TemporaryFile() as image:
        trace.replay(mapping, image)
        image.truncate(os.fstat(pool).st_size)
        image.flush()
        for one, other in ((pool, image.fileno()), (image.fileno(), pool)):
            for offset, piece in data_pieces(one):
                theirs = os.pread(other, len(piece), offset)
                if piece != theirs:
                    return offset + next(i for i, byte in enumerate(piece) if byte != theirs[i])
    return None
