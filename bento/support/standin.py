"""A temporary file that is run in place of a binary."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def stand_in(binary: Path, preloaded: bool) -> Iterator[Path]:
    """Beside the binary if possible, where $ORIGIN and /proc/self/exe lead to its other files."""
    folder = binary.resolve().parent
    splits_preload = preloaded and not set(str(folder)).isdisjoint(" :")
    usable = os.access(folder, os.W_OK) and not splits_preload
    descriptor, name = tempfile.mkstemp(prefix=".bento-", dir=folder if usable else None)
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
