"""Holding a program to an acknowledgement that it prints before it has finished with the line."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from bento.judging.crash.recording.exchange import Exchange, Transfer
from bento.judging.crash.script import Script

_WORD = re.compile(rb"[a-z]+")
_UNFINISHED = re.compile(rb"\.\.|%|\?")
_SUCCESS = frozenset(
    b"ok okay ack acked done success successful successfully committed saved stored "
    b"inserted added updated deleted removed".split()
)


def ended_at_answers(
    exchange: Exchange,
    script: Script,
    printed: bytes,
    outputs: Sequence[Transfer],
    changes_before: Callable[[int], int],
) -> Exchange:
    """An operation ends with the last line that it prints, if that is an acknowledgement.

    Only its words tell one from a report of progress. Where some operation prints no line, the
    output may lag in a buffer, so none is held to it.
    """
    requests, steps = list(exchange.request_steps), [output.step for output in outputs]
    other_endings = []
    for index, (begun, asked) in enumerate(pairwise(exchange.request_steps)):
        if changes_before(asked) == changes_before(begun):
            continue
        own = outputs[bisect_left(steps, begun) : bisect_left(steps, asked)]
        if not (last := _last_line(own, printed, script)):
            return exchange
        step, line = last
        if _is_acknowledgement(line, script.lines[index]):
            if step + 1 < asked:
                requests[index + 1] = step
        elif changes_before(step) == changes_before(begun):
            return exchange
        elif step + 1 < asked:
            other_endings.append((range(step, asked), line))
    return replace(exchange, request_steps=requests, other_endings=other_endings)


def _last_line(
    outputs: Sequence[Transfer], printed: bytes, script: Script
) -> tuple[int, bytes] | None:
    """With the step that ends it. A prompt may follow, and so may lines that are ignored."""
    start = outputs[0].offset - outputs[0].size if outputs else 0
    ends = [output.offset for output in outputs]
    *lines, prompt = printed[start : max(ends, default=0)].split(b"\n")
    end = max(ends, default=0) - len(prompt)
    for line in reversed(lines):
        if line.strip() and script.compared(line):
            return outputs[bisect_left(ends, end)].step, line
        end -= len(line) + 1
    return None


def _is_acknowledgement(line: bytes, operation: bytes) -> bool:
    """It has a word of success, and besides only numbers and the operation's own words."""
    words = {*_WORD.findall(line.lower())}.difference(_WORD.findall(operation.lower()))
    return bool(words) and words <= _SUCCESS and not _UNFINISHED.search(line)
