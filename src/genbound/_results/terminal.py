"""A page as text on one terminal screen."""

import io
import sys
from dataclasses import replace

from rich.columns import Columns
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from genbound._base.errors import on_command_line
from genbound._base.text import SPELL_OUT, one_line
from genbound._results.page import Page, Section, Table

_WIDEST = 100
# rich wraps lines at any space, even a no-break one. `one_line` has taken this one out of the text.
_GLUE = "\uffff"
_COLOURS = {"proved": "bold green", "weak": "bold yellow", "neutral": "bold"}


def show(page: Page, *, assumptions: bool = False) -> None:
    """Print a page on standard output, in colour where that is a terminal."""
    console = Console(file=sys.stdout)
    if not console.is_terminal or console.width > _WIDEST:
        console.width = _WIDEST
    sys.stdout.write(_Screen(console).draw(page, assumptions))


def as_text(page: Page) -> str:
    """A page as plain text that standard output can take."""
    console = Console(file=io.StringIO(), width=_WIDEST, color_system=None, force_jupyter=False)
    return _Screen(console).draw(page, False).rstrip()


def brief(page: Page, every_assumption: bool) -> list[Section]:
    """The sections that fit on one screen, and then the assumptions."""
    lines = page.assumption_lines(every=every_assumption)
    assumed = Section(title="This holds if", items=lines)
    if lines != page.assumption_lines(every=True):
        where = "--assumptions" if on_command_line() else "The saved report"
        assumed = replace(assumed, remarks=[f"{where} lists all conditions in full."])
    sections = [*page.part("everywhere", "terminal"), assumed]
    return [section for section in sections if replace(section, plots=())]


class _Screen:
    def __init__(self, console: Console) -> None:
        self.console = console

    def draw(self, page: Page, every_assumption: bool) -> str:
        with self.console.capture() as captured:
            self.console.print(self._text(page.headline, _COLOURS[page.tone]))
            for override in page.overrides:
                self.console.print(self._text(override, "bold yellow"))
            for paragraph in page.summary:
                self.console.print(self._text(paragraph))
            for warning in page.warnings:
                self._hanging("Warning:", warning, "bold yellow")
            for section in brief(page, every_assumption):
                self._section(section)
        lines = captured.get().replace(_GLUE, " ").splitlines()
        return "".join(f"{line.rstrip()}\n" for line in lines)

    def _section(self, section: Section) -> None:
        self.console.print()
        if section.title:
            self.console.print(self._text(section.title, "bold"))
        if section.table and section.table.rows:
            self._table(section.table)
        if section.pairs:
            cells = [self._text(f"{name}: {value}") for name, value in section.pairs]
            self.console.print(Columns(cells, padding=(0, 4)))
        for item in section.items:
            self._hanging("-", item)
        for purpose, command in section.commands:
            self.console.print(self._text(f"{purpose}:"))
            self.console.print("   ", self._text(command, "cyan"), soft_wrap=True)
        for remark in section.remarks:
            self.console.print(self._text(remark))

    def _table(self, table: Table) -> None:
        grid = Grid(box=None, pad_edge=False, header_style="bold")
        columns = list(zip(table.header, *table.rows, strict=True))
        crowded = sum(max(map(len, column)) + 2 for column in columns) - 2 > self.console.width
        for (name, *cells), align in zip(columns, table.align, strict=True):
            if align == "l":
                grid.add_column(self._text(name), overflow="fold")
            else:  # Where room is short a heading takes two lines, and a number never does.
                width = max(map(len, [*cells, *(name.split() if crowded else [name])]))
                grid.add_column(self._text(name), justify="right", width=width, min_width=width)
        for row in table.rows:
            grid.add_row(*map(self._text, row))
        self.console.print(grid)

    def _hanging(self, mark: str, text: str, style: str = "") -> None:
        grid = Grid.grid(padding=(0, 1))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        grid.add_row(Text(mark, style), self._text(text))
        self.console.print(grid)

    def _text(self, text: str, style: str = "") -> Text:
        """A `Text` is never read as markup. What the terminal cannot encode is spelt out."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        shown = one_line(text).encode(encoding, SPELL_OUT).decode(encoding)
        return Text(shown.replace(" %", f"{_GLUE}%"), style, overflow="fold")
