"""Comparing two runs' output: which of it is answers, and how it differs."""

import re
from collections.abc import Callable
from itertools import takewhile, zip_longest

import numpy as np

_NUMBER = re.compile(rb"-?\b(?:0x)?[0-9a-f]*\d[0-9a-f]*\b|\d+")
_QUOTED = 120
_MOST_PATTERNS = 4
_REPEATS_OF_A_TOTAL = 4
_SPECIAL = re.compile(r"([][.^$*+?{}()|\\])")


class StartUpText:
    """Knows the lines that a program prints as it starts, whenever its buffers let them out.

    Such a line heads the output both with input and with none, and is not shaped like an answer.
    Lines have one shape if only their numbers differ.
    """

    def __init__(self, idle: bytes, whole: bytes, run_again: Callable[[bool], bytes]) -> None:
        """From the first start: on no input, and on the whole script. `run_again` repeats the
        one or, given True, the other."""
        idle, shapes = _before_exit_text(idle, whole, run_again), _shapes(whole)
        self._answers = set(shapes[len(_shared_head(idle, whole)) :] or shapes)
        self._start_up: frozenset[bytes] = frozenset()
        self._longest = 0
        self.learn(idle, whole)

    def learn(self, idle: bytes, output: bytes) -> None:
        """From two starts in the same state, the first with no input."""
        head = _shared_head(idle, output)
        if new := set(head) - self._answers:
            self._longest = max(self._longest, len(head))
            self._start_up |= new

    def removed_from(self, output: bytes) -> bytes:
        if not self._start_up:
            return output
        kept, at, count = [], 0, 0
        while end := output.find(b"\n", at) + 1:
            if _shape(output[at : end - 1]) not in self._start_up:
                if count >= self._longest:
                    break
                kept.append(output[at:end])
            at, count = end, count + 1
        return b"".join(kept) + output[at:]

    def may_explain(self, expected: bytes, got: bytes) -> bool:
        """Whether to look: it takes more runs to be sure."""
        answers = (
            [line for line in text.split(b"\n") if _shape(line) in self._answers]
            for text in (expected, got)
        )
        return got.endswith(self.removed_from(expected)) or next(answers) == next(answers)

    def is_unfinished_line(self, idle: bytes, expected: bytes, got: bytes) -> bool:
        """Whether all that differs is start-up text with no newline, before the first answer."""
        idle, expected, got = map(self.removed_from, (idle, expected, got))
        extra = _shape(got.removesuffix(expected)) if got.endswith(expected) else b""
        return b"\n" not in extra and extra.strip(b"#") != b"" and _shape(idle).startswith(extra)


def _before_exit_text(idle: bytes, whole: bytes, run_again: Callable[[bool], bytes]) -> bytes:
    """A line that changes with the input, and with nothing else, comes after it, as a total at the
    exit does. One that changes from run to run may hold a time or a process number."""
    count = len(_shared_head(idle, whole))
    heads = [text.split(b"\n", count)[:count] for text in (idle, whole)]
    changed = [at for at in range(count) if heads[0][at] != heads[1][at]]
    for is_whole in (False, True) * _REPEATS_OF_A_TOTAL:
        if changed:
            lines = run_again(is_whole).split(b"\n", count)
            changed = [at for at in changed if lines[at : at + 1] == [heads[is_whole][at]]]
    return b"".join(line + b"\n" for line in heads[0][: min(changed, default=count)])


def difference(expected: bytes, got: bytes) -> tuple[int, str, str]:
    """The number of the first line that differs, and that line of each, quoted."""
    pairs = enumerate(zip_longest(expected.splitlines(True), got.splitlines(True), fillvalue=b""))
    index, lines = next(((n, pair) for n, pair in pairs if pair[0] != pair[1]), (0, (b"", b"")))
    skipped = max(agreement(*lines) - _QUOTED // 2, 0)
    wanted, seen = (quoted(line[skipped:]) if line else "nothing" for line in lines)
    return index + 1, wanted, seen


def describe_difference(expected: bytes, got: bytes) -> str:
    number, wanted, seen = difference(expected, got)
    return f"line {number:,} of the output is {seen}, and a clean run gives {wanted}"


def quoted(line: bytes) -> str:
    return repr(line[:_QUOTED].decode(errors="replace").rstrip("\n"))


def agreement(first: bytes, second: bytes) -> int:
    """How many bytes at their start are the same."""
    size = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, size) != np.frombuffer(second, np.uint8, size)
    return int(differs.argmax()) if differs.any() else size


def has_same_words(first: bytes, second: bytes) -> bool:
    return len(first) == len(second) and sorted(first.split()) == sorted(second.split())


def patterns_for_extra_lines(expected: bytes, got: bytes) -> tuple[str, ...]:
    """For --ignore-lines, if `got` is `expected` with some lines of other shapes among it."""
    if len(got) <= len(expected):
        return ()
    usual, lines = set(_shapes(expected)), got.splitlines()
    if [line for line in lines if _shape(line) in usual] != expected.splitlines():
        return ()
    extra = {_shape(line): line for line in lines if _shape(line) not in usual}
    return tuple(map(_pattern, extra.values())) if len(extra) <= _MOST_PATTERNS else ()


def _pattern(line: bytes) -> str:
    words = (part.decode(errors="surrogateescape") for part in _NUMBER.split(line))
    return "^" + r"-?\w+".join(_SPECIAL.sub(r"\\\1", word) for word in words) + "$"


def _shape(line: bytes) -> bytes:
    return _NUMBER.sub(b"#", line)


def _shapes(output: bytes) -> list[bytes]:
    return _shape(output).splitlines()


def _shared_head(idle: bytes, output: bytes) -> list[bytes]:
    """The shapes of the whole lines with which both begin."""
    first = _shape(idle).split(b"\n")[:-1]
    second = map(_shape, output.split(b"\n", len(first))[:-1])
    return [
        shape
        for shape, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]
