"""Trying many longer scripts, and keeping the few that between them reach all that any did."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean
from time import monotonic
from typing import NamedTuple

from bento.judging.crash.growing.composer import Composer, Order, Phase, Recipe
from bento.judging.crash.growing.grammar import Operation, operations_of
from bento.judging.crash.growing.trials import CodePath, Trial, run_once
from bento.judging.crash.growing.words import KeySpace, key_spaces
from bento.judging.crash.session import recorded
from bento.judging.crash.workload import Workload
from bento.support.errors import BentoError
from bento.support.progress import Progress

MAX_RUNS, MAX_SCRIPTS = 96, 10
# Keys in a run. The largest leaves room only to read them back.
_SIZES = (40, 300, 1100, 2450)
# A client's lines take far longer, so it gets fewer and shorter runs.
_SIZES_FOR_A_CLIENT, _RUNS_OF_A_SIZE_FOR_A_CLIENT = (40, 300, 1400), 4
_RUNS_OF_A_SIZE = 18
# A run has hung when its lines take this much longer than those of the longest run so far.
_PATIENCE = 20
_TRIES_OF_AN_OPERATION = 12
# Starting the program costs about as much as this many lines.
_LINES_OF_A_START = 1000


class Grown(NamedTuple):
    workload: Workload
    new_paths: int  # that no earlier one reaches


@dataclass
class Growth:
    scripts: list[Grown] = field(default_factory=list)  # the user's own is the first
    runs: int = 0
    dropped: list[str] = field(default_factory=list)  # why each failed with no crash

    @property
    def workloads(self) -> list[Workload]:
        return [each.workload for each in self.scripts]


def ungrown(workload: Workload) -> Growth:
    return Growth([Grown(workload, 0)])


def grow(
    workload: Workload, seed: int, progress: Progress | None = None, deadline: float | None = None
) -> Growth:
    """No new script is tried after `deadline`, a time of `monotonic`."""
    if workload.script is None:
        raise BentoError("--explore needs --script, to learn the operations from")
    return _Grower(workload, workload.script.lines, seed, deadline).grow(progress)


class _Grower:
    def __init__(
        self, workload: Workload, lines: Sequence[bytes], seed: int, deadline: float | None
    ) -> None:
        self._workload, self._rng, self._deadline = workload, random.Random(seed), deadline
        self._growth, self._trials = Growth(), list[Trial]()
        self._own = self._longest = run_once(workload, lines)
        # Nothing can follow a last line such as `quit`.
        self._given = lines if self._attempt([*lines, lines[-1]]) else lines[:-1]
        self._growth.dropped.clear()
        self._operations = operations_of(self._given)
        self._readers: list[Operation] = []

    def grow(self, progress: Progress | None) -> Growth:
        keyed = [each for each in self._operations if each.has_key]
        keyless = [each for each in self._operations if not each.has_key]
        spaces = self._usable_spaces(keyed)
        adders, writers = self._learn_effects(keyed, keyless, spaces[0]) if spaces else ([], [])
        recipes = list(self._recipes(adders, writers, keyless, spaces)) if writers else []
        for number, recipe in enumerate(recipes):
            if progress:
                progress(number, len(recipes))
            if not self._try(recipe) and recipe.keyless:
                self._try(recipe._replace(keyless=()))
        self._choose()
        return self._growth

    def _attempt(self, lines: Sequence[bytes]) -> Trial | None:
        is_late = self._deadline is not None and monotonic() > self._deadline
        if self._growth.runs == MAX_RUNS or (is_late and self._growth.runs):
            return None
        self._growth.runs += 1
        usual = self._longest.seconds * max(len(lines) / len(self._longest.lines), 1)
        try:
            trial = run_once(self._workload, lines, self._workload.timeout + _PATIENCE * usual)
        except BentoError as error:
            self._growth.dropped.append(str(error))
            return None
        self._longest = max(self._longest, trial, key=lambda each: len(each.lines))
        return trial

    def _try(self, recipe: Recipe) -> Trial | None:
        trial = self._attempt(Composer(self._readers, recipe, self._rng).compose(self._given))
        if trial and self._readers:  # without them, nothing would show a loss
            self._trials.append(trial)
        return trial

    def _usable_spaces(self, keyed: list[Operation]) -> list[KeySpace]:
        """Keys stay within what the user has shown only if the program rejects all others."""
        *wider, narrow = key_spaces([key for each in keyed for key in each.example_keys] or [b"1"])
        if not keyed:
            return [narrow]
        mixed = [Phase(keyed, _TRIES_OF_AN_OPERATION * len(keyed), fresh_share=0.5)]
        usable = [space for space in dict.fromkeys(wider) if self._try(Recipe(mixed, space))]
        return usable or [narrow] * bool(self._try(Recipe(mixed, narrow)))

    def _learn_effects(
        self, keyed: list[Operation], keyless: list[Operation], space: KeySpace
    ) -> tuple[list[Operation], list[Operation]]:
        """Finds the readers. Returns the operations that write given a fresh key, and all writers.

        The user's lines may not tell: removing a key that is absent writes nothing.
        """
        tries = _TRIES_OF_AN_OPERATION
        fresh = self._try(Recipe([Phase([each], tries) for each in keyed], space)) or self._own
        adders = [each for each in keyed if _writes(each, [fresh], len(self._given))]
        again = [Phase(adders, tries)] * bool(adders)
        seen = [self._own, fresh]
        for each in keyed if adders else ():
            if each not in adders:
                seen += filter(None, [self._try(Recipe([*again, Phase([each], tries, 0)], space))])
        amounts = {each: _writes(each, seen) for each in self._operations}
        self._readers = [each for each in self._operations if not amounts[each]]
        if not self._readers and len(amounts) > 1:
            # Even a look-up writes where it takes a lock, or keeps a list by recent use.
            self._readers = [min(keyed or keyless, key=amounts.__getitem__)]
        writers = [each for each in keyed if each not in self._readers]
        writers = writers or [each for each in keyless if each not in self._readers]
        return [each for each in adders if each in writers] or writers, writers

    def _recipes(
        self,
        adders: list[Operation],
        writers: list[Operation],
        keyless: list[Operation],
        spaces: list[KeySpace],
    ) -> Iterator[Recipe]:
        """Fill the store in each order. Then go over its keys with each writer, or mix them all."""
        rng, is_served = self._rng, self._workload.server is not None
        *sizes, largest = _SIZES_FOR_A_CLIENT if is_served else _SIZES
        most = _RUNS_OF_A_SIZE_FOR_A_CLIENT if is_served else _RUNS_OF_A_SIZE

        def recipe(*phases: Phase) -> Recipe:
            space = spaces[-1] if rng.random() < 0.25 else spaces[0]
            return Recipe(phases, space, keyless if rng.random() < 0.5 else ())

        for size in sizes:
            batch = []
            for order in Order:
                fill = Phase([rng.choice(adders)], size, order=order)
                refill = Phase(adders, size // 8)
                for writer in writers:
                    over = Phase([writer], size, 0, rng.choice(list(Order)))
                    batch.append(recipe(fill, over, refill))
                batch.append(recipe(fill, Phase(writers, size, 0.3, order)))
            yield from rng.sample(batch, min(len(batch), most))
        yield from (
            recipe(Phase(adders, largest, order=order)) for order in list(Order)[: most // 2]
        )

    def _choose(self) -> None:
        """Next comes the script with most that is new for its length, if it can be judged."""
        growth, script = self._growth, self._workload.script
        assert script is not None
        reached: set[CodePath] = set(self._own.paths)
        growth.scripts.append(Grown(self._workload, len(reached)))
        while len(growth.scripts) <= MAX_SCRIPTS and self._trials:
            best = max(
                self._trials,
                key=lambda t: len(t.paths - reached) / (_LINES_OF_A_START + len(t.lines)),
            )
            if best.paths <= reached:
                return
            self._trials.remove(best)
            workload = replace(self._workload, script=script.with_lines(best.lines))
            try:
                with recorded(workload, 1):
                    growth.scripts.append(Grown(workload, len(best.paths - reached)))
                    reached |= best.paths
            except BentoError as error:
                growth.dropped.append(str(error))


def _writes(operation: Operation, trials: Sequence[Trial], first: int = 0) -> float:
    """How much a line of this form writes, on average."""
    found = [
        writes
        for trial in trials
        for line, writes in list(zip(trial.lines, trial.writes, strict=True))[first:]
        if operation.matches(line)
    ]
    return mean(found) if found else 0
