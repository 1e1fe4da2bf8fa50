"""When, among a run's steps, its output was given and the lines of its script were asked for."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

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

    def output_before(self, step: int) -> int:
        count = bisect_left(self.output_steps, step)
        return self.output_totals[count - 1] if count else 0


@dataclass
class Transcript:
    """What bento saw of a run from outside."""

    output: bytes = b""
    served: bool = False  # the output is a client's, and the trace is its server's
    line_sizes: Sequence[int] = ()  # of the script
    # Where bento put a byte of its own into the client's output, as each line was asked for.
    markers: list[int] = field(default_factory=list)
    keep_output: bool = True  # without a checker, states that differ only in output are the same

    def exchange(
        self, outputs: Sequence[Transfer], inputs: Sequence[Transfer], sends: Sequence[Transfer]
    ) -> Exchange:
        if self.served:
            output, dated = self._client_output(sends)
            requests = self._client_requests(sends)
        else:
            output = self.output
            dated = [(event.step, min(event.offset, len(output))) for event in outputs]
            requests = self._own_requests(inputs)
        if not self.keep_output:
            return Exchange(request_steps=requests)
        return Exchange(output, [step for step, _ in dated], [n for _, n in dated], requests)

    def _own_requests(self, inputs: Sequence[Transfer]) -> list[int]:
        """A line is asked for by the first read that starts at or after its first byte."""
        if not self.line_sizes:
            return []
        starts = [event.offset - event.size for event in inputs]
        reads = (bisect_left(starts, start) for start in accumulate(self.line_sizes, initial=0))
        return [inputs[read].step for read in reads if read < len(inputs)]

    def _client_requests(self, sends: Sequence[Transfer]) -> list[int]:
        """An operation is done at the server's last send before the client asks for the next."""
        if not sends or not self.markers:
            return []
        seen = list(accumulate((send.offset for send in sends), max))
        counts = [*(bisect_right(seen, marker) for marker in self.markers), len(sends)]
        # With no send before the first line, start-up cannot be told from the first operation.
        return [sends[max(count - 1, 0)].step for count in counts]

    def _client_output(self, sends: Sequence[Transfer]) -> tuple[bytes, list[tuple[int, int]]]:
        """What the client prints between one send and the next dates from the first of them."""
        cuts = [-1, *self.markers, len(self.output)]
        output = b"".join(self.output[start + 1 : stop] for start, stop in pairwise(cuts))
        seen = [send.offset - bisect_left(self.markers, send.offset) for send in sends[1:]]
        totals = list(accumulate([*seen, len(output)], max))
        if 2 * len(set(totals)) <= len(sends):
            totals = list(map(max, totals, _matched_totals(output, sends)))
        changes = zip(sends, pairwise([0, *totals]), strict=False)
        return output, [(send.step, now) for send, (before, now) in changes if now > before]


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
