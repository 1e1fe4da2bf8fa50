"""Files that users write or name themselves."""

import codecs
import os
from collections.abc import Iterable
from pathlib import Path

from bento.support.errors import BentoError
from bento.support.files import StrPath

_LARGEST_TEXT = 16 << 20


def read_user_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise BentoError(f"cannot read {path}: it is not a regular file")
        with path.open("rb") as file:
            data = file.read(_LARGEST_TEXT + 1)
    except OSError as error:
        raise BentoError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _LARGEST_TEXT:
        raise BentoError(f"cannot read {path}: it is over {_LARGEST_TEXT >> 20} MiB")
    return data


def read_user_text(path: Path) -> str:
    """Text as any editor saves it: with a byte-order mark or not, and with any line ending."""
    text = decode_text(read_user_bytes(path)).lstrip("\ufeff").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def decode_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def refuse_to_overwrite(output: StrPath, inputs: Iterable[StrPath]) -> None:
    for path in inputs:
        if os.path.realpath(path) == os.path.realpath(output):
            raise BentoError(f"cannot write {output}: it is also an input")
