"""bento's own speed and memory."""

from bench import crashing, file_crashing, hunting, patching, racing, recording, reporting, tracing
from bench.harness import Result, Settings

_PARTS = (
    patching.measure,
    tracing.measure,
    recording.measure,
    reporting.measure,
    crashing.measure,
    file_crashing.measure,
    hunting.measure,
    racing.measure,
)


def run(settings: Settings) -> Result:
    results = [measure(settings) for measure in _PARTS]
    return Result(
        {name: value for result in results for name, value in result.ratios.items()},
        {name: value for result in results for name, value in result.details.items()},
    )
