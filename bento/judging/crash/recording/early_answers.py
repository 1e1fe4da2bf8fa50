"""Holding a program to an answer that it prints before it has finished with the line."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from bento.judging.crash.recording.exchange import Exchange, Transfer
from bento.judging.crash.script import Script

_WORD = re.compile(rb"\w+")


def ended_at_answers(
    exchange: Exchange,
    script: Script,
    printed: bytes,
    outputs: Sequence[Transfer],
    changes_before: Callable[[int], int],
) -> Exchange:
    """An operation ends with its last output, if that is an answer.

    It may only report progress, unless every line that changes something gets one. An echo of the
    line that comes before all of its work is no answer either.
    """
    requests, steps = list(exchange.request_steps), [output.step for output in outputs]
    for index, (begun, asked) in enumerate(pairwise(exchange.request_steps)):
        if changes_before(asked) == changes_before(begun):
            continue
        own = outputs[bisect_left(steps, begun) : bisect_left(steps, asked)]
        if not own:
            return exchange
        last = own[-1]
        text = script.compared(printed[own[0].offset - own[0].size : last.offset])
        echoed = {*_WORD.findall(text)}.intersection(_WORD.findall(script.lines[index]))
        if not text or (echoed and changes_before(last.step) == changes_before(begun)):
            return exchange
        is_ignored = not script.compared(printed[last.offset - last.size : last.offset])
        if last.step + 1 < asked and text.endswith(b"\n") and not is_ignored:
            requests[index + 1] = last.step
    return replace(exchange, request_steps=requests)
