"""A page as a file: HTML that needs no script or request, Markdown, or a table for LaTeX."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from genbound._base.text import one_line, shorten
from genbound._base.version import __version__
from genbound._results.figures import as_pdf, as_svg
from genbound._results.numbers import EXPONENT, MISSING, raised
from genbound._results.page import Page, Section, Table
from genbound._results.terminal import brief


def as_html(page: Page) -> str:
    """A whole, self-contained document."""
    return _template("document.html").render(page=page)


def as_fragment(page: Page) -> str:
    """An element for a notebook. Its style sheet reaches nothing outside it."""
    return _template("page.html").render(page=page)


def _prose(text: str) -> str:
    """Never break a line between a number and its percent sign."""
    return text.replace(" %", "\N{NO-BREAK SPACE}%")


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else one_line(str(value))


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("genbound._results"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=raised, prose=_prose, svg=lambda plot: Markup(as_svg(plot)))
    environment.globals.update(version=__version__, today=datetime.date.today)
    return environment.get_template(name)


def as_markdown(page: Page) -> str:
    """What the terminal shows, for a pull request's comment."""
    blocks = [f"### {_inert(page.headline)}", *(f"**{_inert(x)}**" for x in page.overrides)]
    blocks += [*map(_inert, page.summary), *(f"**Warning:** {_inert(x)}" for x in page.warnings)]
    for section in brief(page, every_assumption=True):
        if section.title:
            blocks.append(f"**{_inert(section.title)}**")
        if (table := section.table) and table.rows:
            rule = [":--" if align == "l" else "--:" for align in table.align]
            rows = [map(_inert, table.header), rule, *(map(_inert, row) for row in table.rows)]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        items = [*section.items, *map(": ".join, (*section.pairs, *section.commands))]
        blocks += ["\n".join(f"- {_inert(item)}" for item in items), *map(_inert, section.remarks)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _inert(text: str) -> str:
    """Text that Markdown shows as it is, and that no forge turns into a link or a mention."""
    text = re.sub(
        r"[\\`*_\[\]<>|~&$#!]|^[-+=]|(?<=^\d)[.)](?= )", r"\\\g<0>", one_line(text).strip()
    )
    return re.sub(r"(?i)[@#]|www(?=\.)|:(?=\S)", r"\g<0>&#8203;", text)


_ROWS_ON_A_PAGE = 36
_WIDE_CELL = 34
_GREEK = {
    **dict(zip("αβγδ", ("alpha", "beta", "gamma", "delta"), strict=True)),
    **dict(zip("εθλμρ", ("varepsilon", "theta", "lambda", "mu", "rho"), strict=True)),
    **dict(zip("στΔΠΣ", ("sigma", "tau", "Delta", "Pi", "Sigma"), strict=True)),
}
_SIGNS = {"≤": "leq", "≥": "geq", "×": "times", "·": "cdot", "‖": "|", "√": "surd", "±": "pm"}
_SYMBOLS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After \\ or a rule, a bare bracket or star would be read as its argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{character: f"$\\{name}$" for character, name in (_GREEK | _SIGNS).items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "−": "$-$",
    "′": "$'$",
    "\N{FRACTION SLASH}": "/",
    "ß": r"\ss{}",
    "æ": r"\ae{}",
    "ø": r"\o{}",
    "ł": r"\l{}",
}
_FORMS = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript", "<fraction>": r"\mbox"}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def as_latex(page: Page) -> str:
    """The page's main tables, each continued in further floats if it is long."""
    first, *others = [x for x in page.part("everywhere", "page") if x.table] or [Section()]
    floats = []
    for section in (first, *(x for x in others if x.in_latex)):
        table = section.table or Table(("",), "l", ())
        opening = [f"{page.title}.", page.headline] if section is first else [f"{section.title}."]
        caption = " ".join(map(_escape, [*opening, *page.overrides, *section.remarks]))
        for start in range(0, max(len(table.rows), 1), _ROWS_ON_A_PAGE):
            rows = table.rows[start : start + _ROWS_ON_A_PAGE]
            floats.append(_float(table, rows, "Continued." if start else caption))
    return "% Needs \\usepackage{booktabs}\n" + "\n".join(floats)


def _float(table: Table, rows: Sequence[Sequence[str]], caption: str) -> str:
    def column(index: int, align: str) -> str:
        wide = align == "l" and any(len(row[index]) > _WIDE_CELL for row in rows)
        return r"p{0.36\linewidth}" if wide else align

    columns = "".join(column(index, align) for index, align in enumerate(table.align))
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
        r"\toprule",
        " & ".join(map(_escape, table.header)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_cell, row, table.align)) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{caption}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _cell(text: str, align: str) -> str:
    if align == "l":
        return _escape(shorten(text, 200))
    if text == MISSING:
        return "--"
    number = EXPONENT.sub(r"\1\\times10^{\2}", text).replace(",", "{,}").replace(" %", r"\,\%")
    number = number.replace("±", r"\pm")
    return f"${number}$" if number else ""


def _escape(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))
    return escaped.replace("--", "-{}-{}").replace(r" \%", r"\,\%")


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isascii():
        return character
    form = _FORMS.get(unicodedata.decomposition(character).partition(" ")[0])
    if form:
        return f"{form}{{{_escape(unicodedata.normalize('NFKC', character))}}}"
    parts = unicodedata.normalize("NFD", character)
    base, marks = parts[0], parts[1:]
    if base.isascii() and base.isalpha() and marks and set(marks) <= set(_ACCENTS):
        for mark in marks:
            base = f"\\{_ACCENTS[mark]}{{{base}}}"
        return base
    # pdfLaTeX stops at a character that its fonts lack.
    return f"{{[}}U+{ord(character):04X}{{]}}"


FORMATS: dict[str, Callable[[Page], str | bytes]] = {
    ".html": as_html,
    ".md": as_markdown,
    ".tex": as_latex,
    ".pdf": as_pdf,
}
