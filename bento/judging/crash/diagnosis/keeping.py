"""Where images are kept. Nothing that is already there is ever replaced."""

import os
import tempfile
from itertools import count
from pathlib import Path

from bento.support.errors import BentoError
from bento.support.files import StrPath

DEFAULT_FOLDER = "bento-crash"


def require_usable(folder: StrPath | None) -> None:
    """Find out before the long part that the images could not be kept."""
    if folder is None:
        return
    existing = next(
        p for p in (Path(folder), *Path(folder).absolute().parents) if os.path.lexists(p)
    )
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise BentoError(f"cannot keep images in {folder}: {existing} is not a writable folder")


def default_folder() -> str:
    """A finding must not be lost because the working folder cannot be written."""
    nearest = DEFAULT_FOLDER if os.path.lexists(DEFAULT_FOLDER) else "."
    is_usable = os.path.isdir(nearest) and os.access(nearest, os.W_OK)
    return DEFAULT_FOLDER if is_usable else tempfile.mkdtemp(prefix=f"{DEFAULT_FOLDER}-")


def new_folder(parent: StrPath, first: int = 1) -> Path:
    """Create the first numbered folder that is free."""
    Path(parent).mkdir(parents=True, exist_ok=True)
    for number in count(first):
        folder = Path(parent, f"{number:06}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
