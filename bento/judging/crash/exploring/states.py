"""Choosing the crash states to try: all of them, or a seeded sample that spreads over the code."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, product

from bento.judging.crash.exploring.sampling import Sampler
from bento.judging.crash.storage.timeline import State, Timeline

# Enumeration meets the same image many times, so it may look at this many states for each one kept.
_ENUMERATION_SLACK = 20
FRUITLESS_DRAWS = 500
# A state of ordinary files costs more to make.
_FILE_SLACK, _MOST_UNSAFE_PARTS = 4, 96


@dataclass(frozen=True)
class ChosenStates:
    states: list[State]  # distinct images, the most telling first
    existing: int  # with equal images counted apart, unless all could be listed
    paths: int  # call paths that store to PM, flush it or fence it, or change or sync a file
    paths_covered: int

    @property
    def exhaustive(self) -> bool:
        return len(self.states) == self.existing


def select_states(
    timeline: Timeline,
    budget: int,
    seed: int,
    beyond: Timeline | None = None,
    focus: Collection[int] = (),
) -> ChosenStates:
    """With `beyond`, choose only among the states that it does not allow."""
    sampler = Sampler(timeline, seed, beyond, focus)
    paths = len(sampler.paths)
    points = sampler.points() if beyond else None
    if (everything := every_state(timeline, budget, points, beyond)) is not None:
        return ChosenStates(everything, len(everything), paths, paths)
    drawn = distinct(timeline, sampler.draw(), FRUITLESS_DRAWS, beyond)
    states = list(islice(drawn, budget))
    existing = timeline.state_count.total - (beyond.state_count.total if beyond else 0)
    return ChosenStates(
        states, states_at_least(timeline, existing, states), paths, len(sampler.covered)
    )


def states_at_least(timeline: Timeline, counted: int, sample: list[State]) -> int:
    """A count may be an estimate."""
    is_exact = timeline.state_count.sizes is not None and not timeline.state_count.has_files
    return max(counted, len(sample) + (not is_exact))


def every_state(
    timeline: Timeline, budget: int, points: list[int] | None = None, beyond: Timeline | None = None
) -> list[State] | None:
    """At these crash points, or at all. None if they are more than the budget."""
    if points == []:
        return []
    if (sizes := timeline.state_count.sizes) is None:
        return None
    points = points or list(range(len(sizes)))
    counts = [10 ** min(sizes[point], 18) for point in points]
    if max(counts) > 2 * budget or sum(counts) > _ENUMERATION_SLACK * budget:
        return None
    steps, files = timeline.crash_points[points].tolist(), timeline.files
    has_files = timeline.state_count.has_files
    if has_files and any(
        sum(mask.bit_count() for mask in files.unsafe(step, _MOST_UNSAFE_PARTS + 1).values())
        > _MOST_UNSAFE_PARTS
        for step in steps
    ):
        return None
    states = (
        State(step, tuple(sorted(chain.from_iterable(losses))), dropped)
        for step in steps
        for dropped in files.losses(step)
        for losses in product(*map(timeline.order.losses, timeline.unsafe_lines(step).values()))
    )
    listed = islice(states, _FILE_SLACK * budget if has_files else None)
    found = list(islice(distinct(timeline, listed, None, beyond), budget + 1))
    return found if len(found) <= budget and next(states, None) is None else None


def distinct(
    timeline: Timeline,
    states: Iterable[State],
    patience: int | None = None,
    beyond: Timeline | None = None,
) -> Iterator[State]:
    """Ends after `patience` states in a row that bring nothing new."""
    seen: set[Hashable] = set()
    repeats = 0
    for state in states:
        repeats += 1
        fingerprint = timeline.recording.fingerprint(state)
        is_left_out = timeline.recording.is_excused(state.step) or (beyond and beyond.allows(state))
        if fingerprint not in seen and not is_left_out:
            seen.add(fingerprint)
            repeats = 0
            yield state
        elif repeats == patience:
            return
