"""Building the page as a tree, so that no text from a traced program can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from bento.support.text import printable

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """Write `class_` for class, and `data_value` for data-value."""
    element = Element(name)
    for key, value in attributes.items():
        if value is not None:
            element.set(key.rstrip("_").replace("_", "-"), printable(str(value)))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def plain_table(table: Sequence[Sequence[str]]) -> Element:
    """A header, then rows of a label and numbers."""

    def row(cell: str, texts: Iterable[str]) -> Element:
        cells = (tag(cell, text, class_="number" if n else None) for n, text in enumerate(texts))
        return tag("tr", *cells)

    body = tag("tbody", *(row("td", texts) for texts in table[1:]))
    return tag("table", tag("thead", row("th", table[0])), body)
