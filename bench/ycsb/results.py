"""Timing the builds of one index against each other, and the ratios that follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from bench.harness import Estimate, estimate, interleave, one_core, paired_ratio
from bench.ycsb.operations import Phase, time_phases
from bento import BentoError

ORIGINAL = "original"
HEADLINE_BUILDS = [ORIGINAL, "paper", "safe", "single", "expert"]
_HEADLINE_PAIRS = [("safe", ORIGINAL), ("safe", "paper"), ("safe", "expert"), ("single", ORIGINAL)]


@dataclass(frozen=True)
class Row:
    """Operations a second, by build, phase and round."""

    samples: dict[str, dict[str, list[float]]]

    @property
    def phases(self) -> list[str]:
        return list(next(iter(self.samples.values())))

    def throughput(self, build: str, phase: str) -> Estimate:
        """In millions of operations a second."""
        return estimate([sample / 1e6 for sample in self.samples[build][phase]])

    def speedup(self, build: str, phase: str, over: str = ORIGINAL) -> Estimate:
        return paired_ratio(self.samples[build][phase], self.samples[over][phase])


class Bench:
    """Holds every run of a phase, on any index, to the answers that the first one gave."""

    def __init__(self, pool: Path, warm_up: Phase) -> None:
        self._warm_up = warm_up
        self._pool = pool
        self._first_answers: dict[Phase, tuple[str, Path]] = {}

    @one_core()
    def measure(self, programs: Mapping[str, Path], phases: Sequence[Phase], rounds: int) -> Row:
        runs = {build: partial(self._run, program, phases) for build, program in programs.items()}
        return Row(
            {
                build: {phase.name: [each[phase.name] for each in timings] for phase in phases}
                for build, timings in interleave(runs, rounds).items()
            }
        )

    def _run(self, program: Path, phases: Sequence[Phase]) -> dict[str, float]:
        load, *workloads = phases
        warmed = (step for phase in workloads for step in (self._warm_up, phase))
        timings = time_phases(program, self._pool, [load, *warmed])
        for phase in phases:
            digest = timings[phase.name].digest
            expected, witness = self._first_answers.setdefault(phase, (digest, program))
            if digest != expected:
                raise BentoError(
                    f"{program.name} and {witness.name} gave different answers "
                    f"in workload {phase.name}"
                )
        # These programs never wait, so the time off the CPU is other processes' noise.
        return {name: timing.cpu_throughput for name, timing in timings.items()}


def mean_speedup(rows: Iterable[Row], build: str, phase: str, over: str = ORIGINAL) -> float:
    return geometric_mean(row.speedup(build, phase, over).median for row in rows)


def headline_ratios(rows: Sequence[Row], phase: str) -> dict[str, float]:
    return {
        f"{phase}_{build}_over_{over}": mean_speedup(rows, build, phase, over)
        for build, over in _HEADLINE_PAIRS
    }


def worst_upper_bound(rows: Iterable[Row]) -> float:
    return min(row.speedup("host", phase).high for row in rows for phase in row.phases)
