"""The timeline and the heat map, as inline SVG."""

import math
from xml.etree.ElementTree import Element

from bento.judging.findings.histogram import Histogram
from bento.judging.findings.tally import TIMELINE_SERIES
from bento.support.text import counted
from bento.surface.reporting.html.elements import tag

_WIDTH, _HEIGHT = 1000, 120
_HEAT_COLUMNS, _HEAT_CELL = 64, 16


def timeline(histogram: Histogram, label: str) -> Element:
    rows, bars = histogram.rows, []
    width = _WIDTH / max(len(rows), 1)
    for index, counts in enumerate(rows):
        parts, top = [], float(_HEIGHT)
        for series, count in enumerate(counts):
            height = _HEIGHT * count / histogram.width
            top -= height
            if count:
                parts.append(_rectangle(index * width, top, width, height, f"series{series}"))
        told = ", ".join(f"{name}: {n:,}" for n, name in zip(counts, TIMELINE_SERIES, strict=True))
        bars.append(tag("g", tag("title", f"from {index * histogram.width:,}: {told}"), *parts))
    legend = (
        tag("span", tag("i", class_=f"series{series}"), name)
        for series, name in enumerate(TIMELINE_SERIES)
    )
    step = f"{label}The run's flushes and fences in order, {histogram.width:,} to a bar."
    return _figure("timeline", _WIDTH, _HEIGHT, bars, step, *legend)


def heat_map(histogram: Histogram, label: str) -> Element:
    rows, cells = histogram.rows, []
    hottest = max(map(sum, rows))
    for index, (useful, redundant) in enumerate(rows):
        y, x = (_HEAT_CELL * part for part in divmod(index, _HEAT_COLUMNS))
        count = useful + redundant
        cell = _rectangle(x, y, _HEAT_CELL - 1, _HEAT_CELL - 1, "hot" if count else "cold")
        if count:
            cell.set("opacity", f"{0.1 + 0.9 * math.log1p(count) / math.log1p(hottest):.2f}")
            offset = histogram.start + index * histogram.width
            told = f"{offset:#x}: {counted(count, 'flush', 'flushes')}, {redundant:,} redundant"
            cell.append(tag("title", told))
        cells.append(cell)
    end = histogram.start + len(rows) * histogram.width
    caption = (
        f"{label}, from {histogram.start:#x} to {end:#x}, {histogram.width:,} bytes to a cell. "
        f"The strongest colour is {counted(hottest, 'flush', 'flushes')}, on a log scale."
    )
    height = _HEAT_CELL * math.ceil(len(rows) / _HEAT_COLUMNS)
    return _figure("heat", _HEAT_CELL * _HEAT_COLUMNS, height, cells, caption)


def _rectangle(x: float, y: float, width: float, height: float, style: str) -> Element:
    sizes = {"x": x, "y": y, "width": width, "height": height}
    return tag("rect", class_=style, **{name: f"{size:.5g}" for name, size in sizes.items()})


def _figure(
    style: str, width: int, height: int, shapes: list[Element], caption: str, *legend: Element
) -> Element:
    picture = tag("svg", *shapes, viewBox=f"0 0 {width} {height}", role="img", aria_label=caption)
    return tag("figure", picture, tag("figcaption", caption, *legend), class_=style)
