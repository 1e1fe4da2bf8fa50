"""New keys and values that look like the ones that the user gave."""

import random
import re
import string
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

_NUMBERED = re.compile(rb"(\D*)(\d{1,19})")
_ALPHABETS = (string.digits, string.ascii_lowercase, string.ascii_uppercase, string.ascii_letters)
# Room for every key of a run, in few enough digits for a count or a 16-bit field.
_MODEST = 30_000
# The widest key still fits a field of 16 bytes, and a double.
_WIDEST = 10**15


class KeySpace(NamedTuple):
    """Keys in the order of their numbers, so that neighbours are near in the store too."""

    prefix: bytes
    alphabet: bytes
    width: int  # of what follows the prefix; 0 for a decimal number of any length
    numbers: range

    def word(self, number: int) -> bytes:
        if not self.width:
            return self.prefix + b"%d" % number
        base = len(self.alphabet)
        places = reversed(range(self.width))
        return self.prefix + bytes(self.alphabet[number // base**n % base] for n in places)


def key_spaces(keys: Sequence[bytes]) -> list[KeySpace]:
    """The usual one, a wider one, and last one that stays within what the user has shown."""
    numbered = [match for key in keys if (match := _NUMBERED.fullmatch(key))]
    if len(numbered) == len(keys) and len({match[1] for match in numbered}) == 1:
        prefix, digits = numbered[0][1], [match[2] for match in numbered]
        low, high = min(map(int, digits)), max(map(int, digits))
        is_padded = any(len(each) > 1 and each.startswith(b"0") for each in digits)
        width = max(map(len, digits)) * is_padded
        widest = max(_WIDEST // 10 ** len(prefix), _MODEST, high)
        tops = [10**width] * 2 if is_padded else [max(high, _MODEST), widest]
        ranges = [*(range(1, top) for top in tops), range(low, high + 1)]
        return [KeySpace(prefix, string.digits.encode(), width, each) for each in ranges]
    alphabet, longest = _alphabet(keys), max(map(len, keys))
    shared = takewhile(lambda column: len(set(column)) == 1, zip(*keys, strict=False))
    prefix = bytes(column[0] for column in shared)[: longest - 1] if len(set(keys)) > 1 else b""
    own = longest - len(prefix)
    widths = [max(min(own, 10), 4), max(own, 8), own]
    return [KeySpace(prefix, alphabet, n, range(min(len(alphabet) ** n, 1 << 62))) for n in widths]


def value_like(examples: Sequence[bytes], rng: random.Random) -> bytes:
    """No longer than the longest example, since the program may have no room for more."""
    model, alphabet = rng.choice(examples), _alphabet(examples)
    if model.startswith(b"0x") or not model.isascii():
        return model
    if model.isdigit():
        size, top = len(model), max(int(each[:19]) for each in examples if each.isdigit())
        low = min(10 ** (size - 1), top)
        return b"%d" % rng.randint(low, max(top, min(2 * low, 10**size - 1)))
    return model[:1] * (len(model) > 1) + bytes(rng.choices(alphabet, k=max(len(model) - 1, 1)))


def _alphabet(words: Sequence[bytes]) -> bytes:
    used = set(b"".join(words).decode("latin-1")) & set(string.ascii_letters + string.digits)
    fitting = (each for each in _ALPHABETS if used <= set(each))
    return "".join(sorted(next(fitting, used | set(string.ascii_lowercase)))).encode()
