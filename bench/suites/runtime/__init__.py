"""pmruntime's logs, pages and in-place updates, beside PMDK and a patched legacy build."""

from bench.harness import Result, Settings
from bench.suites.runtime import cells, legacy, logs, pages


def run(settings: Settings) -> Result:
    parts = [study.run(settings) for study in (logs, pages, cells, legacy)]
    return Result(
        {name: ratio for part in parts for name, ratio in part.ratios.items()},
        {name: detail for part in parts for name, detail in part.details.items()},
    )
