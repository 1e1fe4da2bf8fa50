"""Reading and copying large, mostly empty files at the cost of their data alone."""

import errno
import os

from bento.support.files import StrPath

PAGE = 4096
_CHUNK = 1 << 20
_ZEROS = bytes(_CHUNK)


def data_ranges(descriptor: int, first: int = 0, limit: int = 1 << 62) -> list[range]:
    """The offsets of a file that are not holes. All are found before any is read: reading ahead
    caches a preallocated file's empty pages, which ext4 then reports as data."""
    ranges: list[range] = []
    end = first
    while end < limit:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                break
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        ranges += [range(start, min(end, limit))] * (start < limit)
    return ranges


def write_at(descriptor: int, offset: int, content: bytes) -> None:
    while content:
        written = os.pwrite(descriptor, content, offset)
        offset, content = offset + written, content[written:]


def write_sparsely(descriptor: int, offset: int, content: bytes) -> None:
    """Write to a part of a file that is still a hole, and leave its pages of zeros as holes."""
    if _ZEROS.startswith(content):
        return
    start = 0
    for at in range(0, len(content), PAGE):
        if _ZEROS.startswith(content[at : at + PAGE]):
            write_at(descriptor, offset + start, content[start:at])
            start = at + PAGE
    write_at(descriptor, offset + start, content[start:])


def copy_data(source: int, target: int) -> None:
    """Replace the contents of `target`."""
    os.ftruncate(target, 0)
    os.ftruncate(target, os.fstat(source).st_size)
    for span in data_ranges(source):
        for offset in span[::_CHUNK]:
            content = os.pread(source, min(_CHUNK, span.stop - offset), offset)
            write_sparsely(target, offset, content)


def copy_file(source: StrPath, target: StrPath) -> None:
    with open(source, "rb") as original, open(target, "wb") as copy:
        copy_data(original.fileno(), copy.fileno())
