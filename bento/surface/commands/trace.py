"""`bento trace`: record a run's flushes and fences."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bento.running.events import FENCES, FLUSHES, Detail, Gap, Kind, Outcome
from bento.running.launch import Server
from bento.running.tracers import Run, record
from bento.support.files import StrPath

SCHEMA = 1


@dataclass(frozen=True)
class TraceResult:
    path: Path
    engine: str
    status: int  # the command's; minus the signal, if one ended it
    seconds: float
    counts: dict[str, int]  # of each flush and fence instruction, and of PM stores if recorded
    threads: int
    pools: list[str]
    gaps: list[Gap]

    @property
    def flushes(self) -> int:
        return sum(self.counts[kind.name.lower()] for kind in FLUSHES)

    @property
    def fences(self) -> int:
        return sum(self.counts[kind.name.lower()] for kind in FENCES)

    def to_json(self) -> dict[str, object]:
        return {"schema": SCHEMA, **asdict(self), "path": str(self.path)}


def trace(
    command: Sequence[StrPath],
    output: StrPath,
    *,
    engine: str | None = None,
    pm: Sequence[str] | str = (),
    stores: bool = False,
    no_aslr: bool = False,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    server: Server | None = None,
) -> TraceResult:
    """Run `command` and write its trace. The default engine is probe."""
    run = Run(
        command,
        engine=engine or "probe",
        pm=(pm,) if isinstance(pm, str) else pm,
        detail=Detail.STORES if stores else Detail.FLUSHES,
        aslr=not no_aslr,
        env=env,
        timeout=timeout,
        server=server,
    )
    recorded = record(run, output)
    kinds = [*FLUSHES, *FENCES, *([Kind.STORE] if stores else [])]
    outcome = recorded.outcome or Outcome(0)
    return TraceResult(
        Path(output),
        recorded.header.engine,
        outcome.status,
        outcome.seconds,
        {kind.name.lower(): recorded.totals[kind] for kind in kinds},
        len(recorded.threads),
        [mapping.path for mapping in recorded.mappings if mapping.pm and mapping.shared],
        recorded.gaps,
    )
