"""The report as one offline HTML file."""

from bento.surface.reporting.html.page import as_html

__all__ = ["as_html"]
