"""`bento trace`: record a run's flushes, fences and syncs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bento.judging.findings.missing_flushes import keeps_ordinary_files
from bento.judging.findings.sync_tally import tally_syncs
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
    syncs: int = 0
    sync_seconds: float = 0.0
    redundant_syncs: int = 0
    unsynced_bytes: int = 0  # at a reply or at exit
    keeps_files: bool = False  # and so has no need to flush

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
    loads: bool = False,
    no_aslr: bool = False,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    server: Server | None = None,
) -> TraceResult:
    """Run `command` and write its trace. The default engine is probe."""
    stores |= loads
    run = Run(
        command,
        engine=engine or "probe",
        pm=(pm,) if isinstance(pm, str) else pm,
        detail=Detail.STORES if stores else Detail.FLUSHES,
        aslr=not no_aslr,
        env=env,
        timeout=timeout,
        server=server,
        files=True,
        loads=loads,
    )
    recorded = record(run, output)
    kinds = [*FLUSHES, *FENCES, *[Kind.STORE] * stores, *[Kind.LOAD] * loads]
    outcome = recorded.outcome or Outcome(0)
    files = tally_syncs(recorded)
    return TraceResult(
        Path(output),
        recorded.header.engine,
        outcome.status,
        outcome.seconds,
        {kind.name.lower(): recorded.totals[kind] for kind in kinds},
        len(recorded.threads),
        [mapping.path for mapping in recorded.mappings if mapping.pm and mapping.shared],
        recorded.gaps,
        files.calls.total(),
        files.nanoseconds.total() / 1e9,
        files.idle.total(),
        files.unsynced.total(),
        keeps_ordinary_files(recorded, files),
    )
