"""A script of operations, one a line."""

import codecs
import os
import re
from collections.abc import Sequence
from copy import copy
from pathlib import Path

from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.userfiles import decode_text, read_user_bytes

MAX_LINES = 200_000


class Script:
    """The program gets each line's own bytes. Only a byte-order mark, and a CR before LF, go."""

    def __init__(self, path: StrPath, ignore_lines: Sequence[str] = ()) -> None:
        text = read_user_bytes(Path(path))
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in text[:2]:
            text = decode_text(text).encode()
        text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
        if not text.strip():
            raise BentoError(f"the script {path} is empty: write one operation a line")
        if (found := text.find(b"\0")) >= 0:
            line = text.count(b"\n", 0, found) + 1
            raise BentoError(f"the script {path} is not text: line {line:,} holds binary data")
        self.lines = [line + b"\n" for line in text.removesuffix(b"\n").split(b"\n")]
        if len(self.lines) > MAX_LINES:
            raise BentoError(
                f"the script {path} has {len(self.lines):,} lines, and the limit is {MAX_LINES:,}"
            )
        try:
            self._ignored = [re.compile(os.fsencode(pattern)) for pattern in ignore_lines]
        except re.error as error:
            raise BentoError(f"--ignore-lines is no regular expression: {error}") from error

    @classmethod
    def empty(cls) -> "Script":
        script = cls.__new__(cls)
        script.lines, script._ignored = [], []
        return script

    def with_lines(self, lines: Sequence[bytes]) -> "Script":
        """Each ends with its newline."""
        other = copy(self)
        other.lines = list(lines)
        return other

    def operation(self, index: int) -> str | None:
        if index >= len(self.lines):
            return None
        return self.lines[index][:-1].decode(errors="backslashreplace")

    def compared(self, output: bytes) -> bytes:
        if not self._ignored:
            return output
        lines = output.splitlines(keepends=True)
        return b"".join(
            line for line in lines if not any(p.search(line.rstrip(b"\r\n")) for p in self._ignored)
        )
