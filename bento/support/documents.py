"""Reading the TOML files that people write."""

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli

from bento.support.errors import BentoError
from bento.support.userfiles import read_user_text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_user_text(path))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise BentoError(f"{path} is not valid TOML: {error}") from error


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """The words for a misspelt name, with the likeliest correction."""
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
    return f"unknown {what} {name!r}; {hint}"
