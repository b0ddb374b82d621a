"""A page as HTML that needs no script and makes no request."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from genbound._base.version import __version__
from genbound._views.figures import as_svg
from genbound._views.numbers import raised
from genbound._views.page import Page
from genbound._views.text import one_line


def as_html(page: Page) -> str:
    """A whole, self-contained document."""
    return _template("document.html").render(page=page, version=__version__)


def as_fragment(page: Page) -> str:
    """An element for a notebook. Its style sheet reaches nothing outside it."""
    return _template("page.html").render(page=page, version=__version__)


def _prose(text: str) -> str:
    """Never break a line between a number and its percent sign."""
    return text.replace(" %", "\N{NO-BREAK SPACE}%")


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else one_line(str(value))


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("genbound._views"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=raised, prose=_prose, svg=lambda plot: Markup(as_svg(plot)))
    return environment.get_template(name)
