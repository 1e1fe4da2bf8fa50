"""Charts in one style, each captioned with the machine that it was measured on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from bench.harness.machine import describe
from bench.harness.suite import Settings
from bento.support.files import atomic_output
from bento.support.timing import Estimate

# Okabe and Ito's palette, which colour-blind readers can tell apart; grey is for the baseline.
_COLOURS = ["#999999", "#E69F00", "#0072B2", "#56B4E9", "#009E73", "#CC79A7", "#D55E00", "#000000"]
_STYLE = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "svg.fonttype": "none",
    "svg.hashsalt": "bento",
}

Series = Mapping[str, Sequence[Estimate]]


@contextmanager
def chart(settings: Settings, name: str, title: str, panels: int = 1) -> Iterator[list[Axes]]:
    """Yield panels side by side; afterwards add the legend and write NAME.svg."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(max(8, 3.8 * panels), 4.2), layout="constrained")
        axes = [figure.add_subplot(1, panels, index + 1) for index in range(panels)]
        yield axes
        figure.suptitle(title, fontweight="bold")
        legend: dict[str, Artist] = {}
        for panel in axes:
            handles, labels = panel.get_legend_handles_labels()
            legend.update(zip(labels, handles, strict=True))
        figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
        figure.supxlabel(str(describe(settings.pool)), fontsize=8, color="#555555")
        settings.charts.mkdir(parents=True, exist_ok=True)
        with atomic_output(settings.charts / f"{name}.svg") as draft:
            figure.savefig(draft, format="svg", metadata={"Date": None})
    print(f"wrote {settings.charts / name}.svg")


def bars(panel: Axes, groups: Sequence[str], series: Series, *, label: str | None = None) -> None:
    """One bar a series in each group, with its interval. `label` formats a figure above it."""
    width = 0.84 / len(series)
    for index, (name, estimates) in enumerate(series.items()):
        places = [group - 0.42 + (index + 0.5) * width for group in range(len(groups))]
        medians, errors = _medians_and_errors(estimates)
        drawn = panel.bar(
            places, medians, width, yerr=errors, label=name, error_kw={"linewidth": 0.7}
        )
        if label:
            panel.bar_label(drawn, fmt=label, fontsize=7, padding=1)
    panel.set_xticks(range(len(groups)), groups)


def lines(panel: Axes, xs: Sequence[float], series: Series) -> None:
    for name, estimates in series.items():
        medians, errors = _medians_and_errors(estimates)
        panel.errorbar(xs, medians, errors, label=name, marker="o", markersize=4, elinewidth=0.7)
    panel.set_ylim(bottom=0)


def _medians_and_errors(estimates: Sequence[Estimate]) -> tuple[list[float], list[list[float]]]:
    below = [each.median - each.low for each in estimates]
    above = [each.high - each.median for each in estimates]
    return [each.median for each in estimates], [below, above]
