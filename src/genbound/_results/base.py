"""What every result can do."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from genbound._base.errors import InputError, check_choice
from genbound._base.files import PathLike, write_file
from genbound._records.stored import Stored, json_text
from genbound._views.figures import as_figure
from genbound._views.formats import FORMATS
from genbound._views.html import as_fragment
from genbound._views.pages import page_of
from genbound._views.terminal import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Result(Stored):
    """A record that shows and saves itself."""

    def save(self, path: PathLike) -> None:
        """Write the result as `.json`, `.html`, `.tex` (a table) or `.pdf` (the figures)."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            write_file(path, json_text(self.to_dict()))
        elif suffix in FORMATS:
            write_file(path, FORMATS[suffix](page_of(self)))
        else:
            raise InputError(f"Cannot save {path}: end its name in .json, .html, .tex or .pdf.")

    def figure(self, name: str) -> "Figure":
        """One figure of the page, such as `"bounds"` or `"margins"`, as a matplotlib object."""
        plots = page_of(self).plots
        if not plots:
            raise InputError("This result has no figures.")
        return as_figure(plots[check_choice("figure", name, plots)])

    def __str__(self) -> str:
        return as_text(page_of(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return as_fragment(page_of(self))
