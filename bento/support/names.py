"""Function names as people read them: C++ without its bulk, and Rust without its escapes."""

import re
from functools import lru_cache

from bento.support.rust_symbols import demangle_rust

LONGEST_NAME = 100

_RUST_HASH = re.compile(r"::h[0-9a-f]{16}\b")
_RUST_ESCAPE = re.compile(r"(?:(?<=::)|^)_(?=\$)|\.\.|\$(SP|BP|RF|LT|GT|LP|RP|C|u[0-9a-f]{2,5})\$")
_RUST_CHARACTERS = dict(
    zip(("SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"), "@*&<>(),", strict=True)
)
_NOISE = re.compile(r"\[abi:\w+\]|(?<=std::)__(?:cxx11|1)::|(?<=>) (?=>)")
_STRING = "std::basic_string<char, std::char_traits<char>, std::allocator<char>>"
# The brackets of an operator's name, and of an arrow, pair with nothing.
_TOKEN = re.compile(
    r"\boperator(?:<=>|<<=?|>>=?|<=?|>=?|->\*?|\(\))|->|\(anonymous namespace\)|[<>()]|\w+|.", re.S
)


def rust_spelling(name: str) -> str:
    """Rust's older symbols pass for C++, whose demanglers leave their escapes and hash."""
    if name.startswith("_R"):
        return demangle_rust(name)
    path, hashes = _RUST_HASH.subn("", name)
    return _RUST_ESCAPE.sub(_unescaped, path) if hashes or "$LT$" in name else name


def _unescaped(escape: re.Match[str]) -> str:
    if (code := escape[1]) is None:
        return "::" if escape[0] == ".." else ""
    return _RUST_CHARACTERS.get(code) or chr(int(code[1:], 16))


@lru_cache(maxsize=4096)
def short_name(name: str) -> str:
    """At most LONGEST_NAME characters. A long name loses its innermost arguments first.

    It is for showing only, since two functions may share one.
    """
    if len(name) <= LONGEST_NAME:
        return name
    tokens = _TOKEN.findall(_NOISE.sub("", name).replace(_STRING, "std::string"))
    for depth in (4, 3, 2, 1, 0):
        if len(text := _nested_at_most(tokens, depth)) <= LONGEST_NAME:
            return text
    return f"...{text[3 - LONGEST_NAME :]}"


def _nested_at_most(tokens: list[str], deepest: int) -> str:
    kept, depth = list[str](), 0
    for token in tokens:
        depth -= token in (">", ")") and depth > 0
        if depth <= deepest:
            kept.append(token)
        elif kept[-1] != "...":
            kept.append("...")
        depth += token in ("<", "(")
    return "".join(kept)
