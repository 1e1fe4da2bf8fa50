"""When, among a run's steps, its output was given and the lines of its script were asked for."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from bento.judging.crash.script import Script

# Replies that a client need not print: a greeting, or the answer to --ready.
_UNPRINTED_REPLIES = 2


class Transfer(NamedTuple):
    """An OUTPUT, INPUT or SEND event."""

    step: int
    size: int
    offset: int


@dataclass(frozen=True)
class Exchange:
    output: bytes = b""
    output_steps: Sequence[int] = ()
    output_totals: Sequence[int] = ()  # after each of those steps
    # For each line of the script, and for its end: the step by which all before it was done.
    request_steps: Sequence[int] = ()
    # The steps at which they were handed over. For a client that may be a little later.
    handover_steps: Sequence[int] = ()
    # Operations' last lines that are no acknowledgement, each with the steps that follow it.
    other_endings: Sequence[tuple[range, bytes]] = ()

    def output_before(self, step: int) -> int:
        count = bisect_left(self.output_steps, step)
        return self.output_totals[count - 1] if count else 0


@dataclass
class Transcript:
    """What bento saw of a run from outside."""

    output: bytes = b""
    served: bool = False  # the output is a client's, and the trace is its server's
    script: Script | None = None
    # The requests before which the client slept, and so waited for more than its server.
    slept_before: set[int] = field(default_factory=set)
    keep_output: bool = True  # without a checker, states that differ only in output are the same

    @property
    def line_sizes(self) -> list[int]:
        return list(map(len, self.script.lines if self.script else ()))

    def exchange(
        self,
        outputs: Sequence[Transfer],
        inputs: Sequence[Transfer],
        sends: Sequence[Transfer],
        signals: Sequence[int],
    ) -> Exchange:
        """`signals` are the steps at which a server may have told its client something."""
        if self.served:
            dated = self._client_output(sends)
            marks = [mark.step for mark in inputs]
            requests = self._client_requests(marks, signals)
            handovers = [*marks, *requests[len(marks) :]]
        else:
            dated = [(event.step, min(event.offset, len(self.output))) for event in outputs]
            requests = handovers = self._own_requests(inputs)
        if not self.keep_output:
            return Exchange(request_steps=requests, handover_steps=handovers)
        return Exchange(
            self.output, [step for step, _ in dated], [n for _, n in dated], requests, handovers
        )

    def _own_requests(self, inputs: Sequence[Transfer]) -> list[int]:
        """A line is asked for by the first read that starts at or after its first byte."""
        if not self.line_sizes:
            return []
        starts = [event.offset - event.size for event in inputs]
        reads = (bisect_left(starts, start) for start in accumulate(self.line_sizes, initial=0))
        return [inputs[read].step for read in reads if read < len(inputs)]

    def _client_requests(self, marks: Sequence[int], signals: Sequence[int]) -> list[int]:
        """An operation begins at its mark, and has ended by the next. bento sees the client ask a
        little late. It could ask as soon as it last heard from the server, so a server that
        replies first and persists a moment later is held to that."""
        if not marks or not self.line_sizes:
            return []
        requests = [marks[0]]
        for number, (begun, asked) in enumerate(pairwise(marks), 1):
            heard = signals[count - 1] if (count := bisect_left(signals, asked)) else -1
            requests.append(heard if heard > begun and number not in self.slept_before else asked)
        # A client may leave after the last line, and never ask for the end.
        if len(marks) == len(self.line_sizes) and signals and signals[-1] > marks[-1]:
            requests.append(signals[-1])
        return requests

    def _client_output(self, sends: Sequence[Transfer]) -> list[tuple[int, int]]:
        """What the client prints between one send and the next dates from the first of them."""
        output, seen = self.output, [send.offset for send in sends[1:]]
        totals = list(accumulate([*seen, len(output)], max))
        if 2 * len(set(totals)) <= len(sends):
            totals = list(map(max, totals, _matched_totals(output, sends)))
        changes = zip(sends, pairwise([0, *totals]), strict=False)
        return [(send.step, now) for send, (before, now) in changes if now > before]


def _matched_totals(output: bytes, sends: Sequence[Transfer]) -> list[int]:
    """For a client that prints late: pair its output with the last sends, by bytes or by lines."""
    line_ends = list(accumulate(map(len, output.splitlines(keepends=True))))
    sent = list(accumulate(send.size for send in sends))
    unprinted = sent[-1] - len(output)
    by_bytes = [max(total - unprinted, 0) for total in sent]
    if unprinted in (0, *sent[:_UNPRINTED_REPLIES]) and set(by_bytes) <= {0, *line_ends}:
        return by_bytes
    spare = len(sends) - len(line_ends)
    return [0] * spare + line_ends if 0 <= spare <= _UNPRINTED_REPLIES else [0] * len(sends)
