"""Learning from a script's lines which words are fixed, and which are keys or other arguments."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

_WORD = re.compile(rb"([\w\x80-\xff]+)")
_DIGIT = re.compile(rb"\d")
# In a line this short, such as `put name value`, every word but the first is an argument.
_COMMAND_WORDS = 3
# A word that is the same in this many lines is meant to be.
_ENOUGH_TO_BE_FIXED = 3
_AFTER_A_LABEL = (b":", b"=", b"/", b"-")  # as in `user:7`

Words = tuple[bytes, ...]


class Role(Enum):
    FIXED = auto()
    KEY = auto()
    BOUND = auto()  # a number that is above the line's key, so it may end a range
    VALUE = auto()


@dataclass(frozen=True, eq=False)
class Operation:
    """Lines of one form. There is a gap before, between and after the words."""

    gaps: Words
    examples: tuple[Words, ...]
    roles: tuple[Role, ...]

    @property
    def has_key(self) -> bool:
        return Role.KEY in self.roles

    def column(self, index: int) -> list[bytes]:
        return [example[index] for example in self.examples]

    @property
    def example_keys(self) -> list[bytes]:
        return [
            word
            for example in self.examples
            for word, role in zip(example, self.roles, strict=True)
            if role is Role.KEY
        ]

    def matches(self, line: bytes) -> bool:
        parts = _WORD.split(line)
        return tuple(parts[::2]) == self.gaps and all(
            role is not Role.FIXED or word == own
            for word, own, role in zip(parts[1::2], self.examples[0], self.roles, strict=True)
        )

    def line(self, words: Sequence[bytes]) -> bytes:
        return b"".join(gap + word for gap, word in zip(self.gaps, [*words, b""], strict=True))


def operations_of(lines: Iterable[bytes]) -> list[Operation]:
    forms: dict[tuple[Words, Words], list[Words]] = defaultdict(list)
    parsed = [(tuple(parts[::2]), tuple(parts[1::2])) for parts in map(_WORD.split, lines)]
    parsed = [(gaps, words) for gaps, words in parsed if words and b"#" not in gaps[0]]
    verbs = _verbs(parsed)
    for gaps, words in parsed:
        forms[gaps, words[: verbs[words[0]]]].append(words)
    arguments = {form: _arguments(rows, form[0], len(form[1])) for form, rows in forms.items()}
    # A word that is an argument in one form is one wherever it stands, as in a lone `remove a`.
    known = {row[at] for form, rows in forms.items() for row in rows for at in arguments[form]}
    for form, rows in forms.items():
        later = range(len(form[1]), len(rows[0]))
        arguments[form] |= {at for at in later if len(rows) == 1 and rows[0][at] in known}
    uses = Counter(
        word
        for form, rows in forms.items()
        for word in {row[at] for row in rows for at in arguments[form]}
    )
    return [
        Operation(form[0], tuple(rows), _roles(rows, sorted(arguments[form]), uses))
        for form, rows in forms.items()
    ]


def _verbs(parsed: Sequence[tuple[Words, Words]]) -> dict[bytes, int]:
    """How many words name the operation, by the first: two in `map put a 1` and `map get a`."""
    seconds: dict[bytes, set[bytes]] = defaultdict(set)
    elsewhere: dict[bytes, set[bytes]] = defaultdict(set)
    for _, words in parsed:
        seconds[words[0]].update(words[1:2] if len(words) > 2 else [b"0"])
        for word in words[1:]:
            elsewhere[word].add(words[0])

    def is_verb(word: bytes, first: bytes) -> bool:
        return word.isalpha() and elsewhere[word] == {first}

    is_alone = len(seconds) == 1
    return {
        first: 2 if is_alone and all(is_verb(word, first) for word in following) else 1
        for first, following in seconds.items()
    }


def _arguments(rows: Sequence[Words], gaps: Words, verb: int) -> set[int]:
    is_short = len(rows[0]) - verb < _COMMAND_WORDS
    found = set()
    for at in range(verb, len(rows[0])):
        varies = len({row[at] for row in rows}) > 1
        is_label = gaps[at + 1] in _AFTER_A_LABEL and rows[0][at].isalpha()
        is_settled = is_label or len(set(rows)) >= _ENOUGH_TO_BE_FIXED
        if varies or (not is_settled and (is_short or _DIGIT.match(rows[0][at]))):
            found.add(at)
    return found


def _roles(rows: Sequence[Words], arguments: list[int], uses: Counter[bytes]) -> tuple[Role, ...]:
    """The key is the first argument that another form names too, or else simply the first."""
    roles = [Role.FIXED] * len(rows[0])
    if not arguments:
        return tuple(roles)
    shared = [at for at in arguments if any(uses[row[at]] > 1 for row in rows)]
    is_range = len(arguments) == 2 and all(_rises(row, *arguments) for row in rows)
    key = arguments[0] if is_range else (shared or arguments)[0]
    for at in arguments:
        roles[at] = Role.KEY if at == key else Role.BOUND if is_range else Role.VALUE
    return tuple(roles)


def _rises(row: Words, first: int, second: int) -> bool:
    low, high = row[first], row[second]
    return low.isdigit() and high.isdigit() and (len(low), low) < (len(high), high)
