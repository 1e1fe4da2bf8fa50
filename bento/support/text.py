"""Text that is safe to show."""

import json
import re

# In JSON's own spelling: a backslash, a whole pair of surrogates, or one alone.
_JSON_SURROGATE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|\\u(d[89a-f]..)")
_UNDECODED_BYTES = range(0xDC80, 0xDD00)


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _spelled_out(c) for c in text)


def json_text(document: object, indent: int | None = 2) -> str:
    """JSON that strict parsers accept: a byte that was not UTF-8 is spelled out, as in text."""

    def mended(escape: re.Match[str]) -> str:
        return "\\" + _spelled_out(chr(int(escape[1], 16))) if escape[1] else escape[0]

    return _JSON_SURROGATE.sub(mended, json.dumps(document, indent=indent))


def _spelled_out(character: str) -> str:
    if ord(character) in _UNDECODED_BYTES:
        return f"\\x{ord(character) & 0xFF:x}"
    return character.encode("unicode_escape").decode()


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(nanoseconds: int) -> str:
    for unit, size in (("s", 10**9), ("ms", 10**6), ("us", 10**3)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:,.1f} {unit}"
    return f"{nanoseconds} ns"
