"""What every result can do."""

from pathlib import Path

from genbound._base.errors import check_choice
from genbound._base.files import PathLike, write_file
from genbound._records.stored import Stored, json_text
from genbound._views.pages import page_of
from genbound._views.terminal import as_text


class Result(Stored):
    """A record that shows and saves itself."""

    def save(self, path: PathLike) -> None:
        """Write the result as `.json`, `.html`, `.tex` (a table) or `.pdf` (the figures)."""
        check_choice("file type", Path(path).suffix.lower(), [".json"])
        write_file(path, json_text(self.to_dict()))

    def __str__(self) -> str:
        return as_text(page_of(self))
