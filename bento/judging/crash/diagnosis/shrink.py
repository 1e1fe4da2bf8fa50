"""Shrinking a rejected state: the fewest lost writes, then the earliest crash."""

from collections import defaultdict
from collections.abc import Callable

from bento.judging.crash.judges.rejection import Rejection
from bento.judging.crash.storage.timeline import State, Timeline

_MAX_TRIALS = 400
_MAX_WAITING_SECONDS = 40


class Trials:
    """Asks whether states fail, until that has cost too much, and then says that they do not."""

    def __init__(self, rejected: Callable[[State], Rejection | None]) -> None:
        self._rejected = rejected
        self._asked, self._waited = 0, 0.0

    @property
    def remain(self) -> bool:
        return self._asked < _MAX_TRIALS and self._waited < _MAX_WAITING_SECONDS

    def fails(self, state: State) -> bool:
        if not self.remain:
            return False
        rejection = self._rejected(state)
        self._asked += 1
        self._waited += rejection.waited if rejection else 0
        return rejection is not None


def shrink(
    timeline: Timeline, state: State, rejected: Callable[[State], Rejection | None]
) -> State:
    trials = Trials(rejected)
    while True:
        smaller = _lose_less(timeline, _drop_less(timeline, state, trials), trials)
        smaller = _crash_earlier(timeline, smaller, trials)
        if smaller == state:
            return state
        state = smaller


def last_failing(fails: Callable[[int], bool], failing: int, limit: int) -> int:
    """The step furthest towards `limit` that still fails.

    It moves in growing strides and then bisects, so as to stay with the same failure.
    """
    direction, room = (1 if limit > failing else -1), abs(limit - failing)
    reached, stride = 0, 1
    while reached < room and fails(failing + direction * min(reached + stride, room)):
        reached, stride = min(reached + stride, room), stride * 2
    passing = min(reached + stride, room)
    while passing - reached > 1:
        middle = (reached + passing) // 2
        is_failing = fails(failing + direction * middle)
        reached, passing = (middle, passing) if is_failing else (reached, middle)
    return failing + direction * reached


def _lose_less(timeline: Timeline, state: State, trials: Trials) -> State:
    """Let runs of lost writes persist after all, halving the length of the runs."""
    writes = timeline.recording.writes
    lines = defaultdict(list)
    for index in state.lost:
        lines[writes[index].line].append(index)
    size = len(state.lost)
    while size:
        start = 0
        while start < len(state.lost) and trials.remain:
            run = set(state.lost[start : start + size])
            for line in {writes[index].line for index in run}:
                run.update(timeline.order.with_predecessors(lines[line], run))
            candidate = state._replace(lost=tuple(i for i in state.lost if i not in run))
            if trials.fails(candidate):
                state = candidate
            else:
                start += size
        size //= 2
    return state


def _drop_less(timeline: Timeline, state: State, trials: Trials) -> State:
    """The same for changes to ordinary files."""
    if not (size := len(state.dropped)):
        return state
    files, step = timeline.files, state.step
    unsafe = files.unsafe(step, since=state.dropped[0][0])
    while size:
        start = 0
        while start < len(state.dropped) and trials.remain:
            kept = files.with_predecessors(step, unsafe, dict(state.dropped[start : start + size]))
            left = ((index, mask & ~kept.get(index, 0)) for index, mask in state.dropped)
            candidate = state._replace(dropped=tuple(loss for loss in left if loss[1]))
            if candidate != state and trials.fails(candidate):
                state = candidate
            else:
                start += size
        size //= 2
    return state


def _crash_earlier(timeline: Timeline, state: State, trials: Trials) -> State:
    recording = timeline.recording

    def at(step: int) -> State:
        executed = recording.writes_before(step)
        unsafe = timeline.files.unsafe(step, since=state.dropped[0][0]) if state.dropped else {}
        dropped = timeline.files.with_dependents(step, unsafe, dict(state.dropped))
        return State(step, tuple(i for i in state.lost if i < executed), dropped)

    return at(last_failing(lambda step: trials.fails(at(step)), state.step, recording.first_crash))
