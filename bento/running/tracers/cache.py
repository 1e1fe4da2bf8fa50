"""Keeps what an engine made of each system library, which every run would otherwise redo."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bento.binary.elf import Image
from bento.running.events import Gap
from bento.support.errors import BentoError
from bento.support.files import write_atomically
from bento.support.version import __version__

_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
_DIGEST_BYTES = 32


class Prepared(NamedTuple):
    content: bytes
    gaps: list[Gap]


class CacheEntry:
    """One file for each engine and library path, so the cache does not grow with upgrades."""

    def __init__(self, image: Image, engine: str, tool: bytes = b"") -> None:
        library = os.path.realpath(image.path)
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        is_kept = library.startswith(_SYSTEM_FOLDERS) and os.path.isabs(home)
        self._path = Path(home, "bento", engine + library.replace("/", "%")) if is_kept else None
        self._inputs = hashlib.sha256(__version__.encode() + tool)
        if is_kept:
            self._inputs.update(image.data)

    def _digest(self, body: bytes) -> bytes:
        """Tells both a stale entry and a damaged one."""
        digest = self._inputs.copy()
        digest.update(body)
        return digest.digest()

    def obtain(self, prepare: Callable[[], Prepared]) -> Prepared:
        result = self._load()
        if result is None:
            self._save(result := prepare())
        return result

    def _load(self) -> Prepared | None:
        try:
            # Its code will run, so another user's entry is not used.
            if self._path is None or self._path.stat().st_uid != os.geteuid():
                return None
            stored = self._path.read_bytes()
        except OSError:
            return None
        body = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != self._digest(body):
            return None
        gaps, _, content = body.partition(b"\n")
        return Prepared(content, [Gap(*gap) for gap in json.loads(gaps)])

    def _save(self, result: Prepared) -> None:
        if self._path is None:
            return
        gaps = json.dumps([(gap.kind, gap.message) for gap in result.gaps])
        body = gaps.encode() + b"\n" + result.content
        with suppress(OSError, BentoError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._path, self._digest(body) + body)
