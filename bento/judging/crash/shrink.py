"""Shrinking a rejected state: the fewest lost writes, then the earliest crash."""

from collections.abc import Callable

from bento.judging.crash.checker import Rejection
from bento.judging.crash.timeline import State, Timeline

_MAX_TRIALS = 400
_MAX_TIME_OUTS = 4


def shrink(
    timeline: Timeline, state: State, rejected: Callable[[State], Rejection | None]
) -> State:
    trials = time_outs = 0

    def still_fails(candidate: State) -> bool:
        nonlocal trials, time_outs
        if trials == _MAX_TRIALS or time_outs == _MAX_TIME_OUTS:
            return False
        rejection = rejected(candidate)
        trials += 1
        time_outs += bool(rejection and rejection.timed_out)
        return rejection is not None

    while True:
        smaller = _crash_earlier(timeline, _lose_less(timeline, state, still_fails), still_fails)
        if smaller == state:
            return state
        state = smaller


def _lose_less(timeline: Timeline, state: State, fails: Callable[[State], bool]) -> State:
    """Let runs of lost writes persist after all, halving the length of the runs."""
    writes = timeline.recording.writes
    lines = timeline.unsafe_lines(state.step)
    size = len(state.lost)
    while size:
        start = 0
        while start < len(state.lost):
            run = set(state.lost[start : start + size])
            for line in {writes[index].line for index in run}:
                run.update(timeline.with_predecessors(lines[line], run))
            candidate = State(state.step, tuple(i for i in state.lost if i not in run))
            if fails(candidate):
                state = candidate
            else:
                start += size
        size //= 2
    return state


def _crash_earlier(timeline: Timeline, state: State, fails: Callable[[State], bool]) -> State:
    """Step back in growing strides, then bisect, so as to stay with the same failure."""
    recording = timeline.recording

    def at(step: int) -> State:
        executed = recording.writes_before(step)
        return State(step, tuple(index for index in state.lost if index < executed))

    failing, stride = state.step, 1
    while failing and fails(at(max(failing - stride, 0))):
        failing, stride = max(failing - stride, 0), stride * 2
    passing = max(failing - stride, 0)
    while failing - passing > 1:
        middle = (failing + passing) // 2
        failing, passing = (middle, passing) if fails(at(middle)) else (failing, middle)
    return at(failing)
