"""Asking the checker about images in which a reader's effect survives and the value does not."""

from collections.abc import Iterator

from bento.judging.crash import Cause, Oracle, State, Timeline
from bento.judging.crash import Race as Overtaking
from bento.judging.races.unpersisted import UnpersistedRead


class Confirmer:
    def __init__(self, oracle: Oracle, timeline: Timeline) -> None:
        self.oracle, self._timeline = oracle, timeline
        self.has_other_fault = (
            False  # an image is rejected with no loss, and before the reader acts
        )

    def cause(self, read: UnpersistedRead, is_flushed: bool) -> Cause | None:
        """None if the checker accepts every such image."""
        for state in self._states(read):
            if not self.oracle.rejection(state):
                continue
            # Recovery may undo a value that has persisted, so the loss need not be what harms.
            if all(self.oracle.rejection(State(step)) for step in (state.step, read.load_step + 1)):
                self.has_other_fault = True
            elif self.oracle.confirms(state):
                kind = "wrong-order" if is_flushed else "missing-flush"
                return Cause(kind, state, [Overtaking(read.write, read.effect_write)], True, set())
        return None

    def _states(self, read: UnpersistedRead) -> Iterator[State]:
        """The word goes back to the value before, or to the last that is durable."""
        timeline, writes = self._timeline, self._timeline.recording.writes
        value = writes[read.write]
        for step in read.crash_steps:
            unsafe = timeline.unsafe_in_line(step, value.line)
            oldest = next(each for each in unsafe if writes.word[each] == value.word)
            for first in dict.fromkeys((read.write, oldest)):
                yield State(step, tuple(timeline.order.with_dependents(unsafe, {first})))
