"""A picture of the calls on each file before a crash, and of which were lost."""

from xml.etree.ElementTree import Element

from bento.judging.crash import Failure, FileCall
from bento.judging.crash.diagnosis.file_calls import short_path
from bento.surface.reporting.html.elements import tag

_LEFT, _RIGHT, _TOP, _ROW = 190, 880, 50, 62
_WIDEST_COLUMN, _NARROWEST_LABELLED = 110, 60
_LONGEST_NAME = 22
_CLASSES = {"persisted": "kept", "sync": "kept", "lost": "lost", "torn": "lost"}


def calls_picture(failure: Failure) -> Element:
    """A row for each file or folder, with time running right."""
    calls = failure.calls
    rows = {path: _TOP + _ROW * n for n, path in enumerate(dict.fromkeys(c.path for c in calls))}
    width, height = min((_RIGHT - _LEFT) // (len(calls) + 1), _WIDEST_COLUMN), _ROW * len(rows) + 34
    made = sum(call.fate != "not run" for call in calls)
    cut = _LEFT + width * made + width // 2
    parts = []
    for path, y in rows.items():
        name = short_path(path) if path else "all files"
        name = "the folder ." if name == "." else name
        parts += [
            tag(
                "text", name if len(name) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}", y=y + 5
            ),
            tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y, class_="track"),
        ]
    for number, call in enumerate(calls):
        x = _LEFT + width * (number + (number >= made)) + width // 2
        parts.append(
            _mark(call, x, rows[call.path], width >= _NARROWEST_LABELLED or number % 2 == 0)
        )
    return tag(
        "svg",
        *parts,
        tag("line", x1=cut, x2=cut, y1=22, y2=height - 6, class_="cut"),
        tag("text", "power cut", x=cut, y=14, class_="middle"),
        viewBox=f"0 0 900 {height}",
        role="img",
        aria_label=failure.cause.summary,
        class_="race",
    )


def _mark(call: FileCall, x: int, y: int, is_label_near: bool) -> Element:
    style = _CLASSES.get(call.fate, "detail")
    shape = (
        tag("line", x1=x, x2=x, y1=y - 9, y2=y + 9, class_=style)
        if call.fate == "sync"
        else tag("circle", cx=x, cy=y, r=8 if call.is_at_fault else 5, class_=style)
    )
    fate = "" if call.fate in ("persisted", "sync") else call.fate
    return tag(
        "g",
        tag("title", f"{call.action} in {call.place}: {call.fate}"),
        shape,
        tag("text", call.call, x=x, y=y - (14 if is_label_near else 26), class_="detail middle"),
        tag("text", fate, x=x, y=y + 24, class_=f"{style} middle"),
    )
