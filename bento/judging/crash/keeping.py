"""Where images are kept. Nothing that is already there is ever replaced."""

import os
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
