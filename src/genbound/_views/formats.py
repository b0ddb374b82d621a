"""The files that a page can become, by suffix."""

from collections.abc import Callable

from genbound._views.figures import as_pdf
from genbound._views.html import as_html
from genbound._views.latex import as_latex
from genbound._views.page import Page

FORMATS: dict[str, Callable[[Page], str | bytes]] = {
    ".html": as_html,
    ".tex": as_latex,
    ".pdf": as_pdf,
}
