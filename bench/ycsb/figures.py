"""The suite's main chart, and the two figures of the Bentō paper."""

from collections.abc import Mapping, Sequence

from bench.harness import Settings, estimate
from bench.harness.charts import bars, chart
from bench.ycsb.builds import FLUSH_FENCE_PAIRS, TITLES
from bench.ycsb.operations import LOAD
from bench.ycsb.results import ORIGINAL, Row

_LEGEND = {
    ORIGINAL: "original",
    "paper": "the paper's rule",
    "safe": "bento",
    "single": "bento, one thread",
    "expert": "expert's edit",
}


def phase_title(phase: str) -> str:
    return phase.upper() if len(phase) == 1 else phase


def draw_main(settings: Settings, rows: Mapping[str, Row], phase: str) -> None:
    title = f"YCSB {phase_title(phase)}: throughput over the original's"
    with chart(settings, "ycsb", title) as (panel,):
        series = {
            label: [row.speedup(build, phase) for row in rows.values()]
            for build, label in _LEGEND.items()
        }
        bars(panel, [TITLES[name] for name in rows], series, label="{:.2f}")
        panel.set_ylabel("speed-up (median, 95% interval)")


def draw_figure_1(settings: Settings, rows: Mapping[str, Row], inserts: int) -> None:
    title = f"Level Hashing: {inserts:,} inserts with each flush and fence"
    with chart(settings, "ycsb-figure-1", title) as (panel,):
        series = {
            pair.replace("-", " + "): [
                estimate([1000 * inserts / sample for sample in row.samples[pair][LOAD]])
                for row in rows.values()
            ]
            for pair in FLUSH_FENCE_PAIRS
        }
        bars(panel, [TITLES[name] for name in rows], series)
        panel.set_ylabel("milliseconds (lower is better)")


def draw_figure_2(settings: Settings, rows: Mapping[str, Row], phases: Sequence[str]) -> None:
    names = [TITLES[name] for name in rows]
    with chart(settings, "ycsb-figure-2", "YCSB throughput", len(phases)) as panels:
        for panel, phase in zip(panels, phases, strict=True):
            series = {
                _LEGEND[build]: [row.throughput(build, phase) for row in rows.values()]
                for build in [ORIGINAL, "paper", "safe"]
            }
            bars(panel, names, series)
            panel.set_title(f"Workload {phase_title(phase)}")
            panel.set_xticks(range(len(names)), names, rotation=30, ha="right", fontsize=8)
        panels[0].set_ylabel("million operations a second")
