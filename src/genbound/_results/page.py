"""What is said of a result, whatever it is then drawn on: terminal, HTML or LaTeX.

Every string here is plain text. Escaping it is the job of whoever draws it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from genbound._base.errors import argument
from genbound._base.notes import Note
from genbound._base.text import shorten
from genbound._results import numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes


Tone = Literal["proved", "weak", "neutral"]


@dataclass(frozen=True)
class Table:
    """Rows of text. `align` has a letter for each column: `l` for words, `r` for numbers."""

    header: Sequence[str]
    align: str
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Plot:
    """A figure, not yet drawn."""

    name: str
    title: str
    caption: str
    draw: Callable[["Axes"], None]
    height: float = 2.9
    """In inches, without the legend."""
    legend: Sequence[tuple[str, dict[str, Any]]] = ()
    """Each series' name, and the style of its line."""


@dataclass(frozen=True, kw_only=True)
class Section:
    """A heading and what stands under it, in this order."""

    title: str = ""
    intro: str = ""
    plots: Sequence[Plot] = ()
    table: Table | None = None
    pairs: Sequence[tuple[str, str]] = ()
    """Names with their numbers, set in as many columns as fit."""
    items: Sequence[str] = ()
    commands: Sequence[tuple[str, str]] = ()
    """What each is for, and the line to copy."""
    remarks: Sequence[str] = ()
    in_latex: bool = False
    """Whether LaTeX gets this table too, beside the page's first."""
    shown: Literal["everywhere", "terminal", "page", "appendix"] = "page"
    """The terminal and Markdown leave out `intro` and `plots`. An appendix follows the assumptions,
    which a long table would otherwise bury."""

    def __bool__(self) -> bool:
        rows = self.table and self.table.rows
        return any((self.plots, rows, self.pairs, self.items, self.commands, self.remarks))


@dataclass(frozen=True)
class Tile:
    """One of the few numbers that stand beside the verdict."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Page:
    """A whole result. Empty sections are left out when it is drawn."""

    title: str
    headline: str
    tone: Tone
    summary: Sequence[str]
    tiles: Sequence[Tile] = ()
    assumed: Sequence[Note] = ()
    """The refusals that the user overrode. They stand directly under the headline."""
    warnings: Sequence[str] = ()
    sections: Sequence[Section] = ()
    """The first table that the page shows is also the table for LaTeX."""
    assumptions: Sequence[Note | str] = ()
    sources: Sequence[str] = ()
    on_request: Sequence[Plot] = ()
    """Figures too many to draw, which `Result.figure` gives by name."""
    date: str | None = None
    """The day on which a stored result was made."""

    def part(self, *shown: str) -> list[Section]:
        """The sections that are shown in any of these ways, and are not empty."""
        return [section for section in self.sections if section and section.shown in shown]

    @property
    def plots(self) -> dict[str, Plot]:
        """Every figure, by name, in the order of the page."""
        sections = self.part("everywhere", "page", "appendix")
        return {plot.name: plot for section in sections for plot in section.plots}

    @property
    def overrides(self) -> list[str]:
        """A sentence for each refusal that the user overrode."""
        return [f"This result was made with --assume {x.code}. {x.message}" for x in self.assumed]

    def assumption_lines(self, *, every: bool) -> list[str]:
        """All that is assumed, or only the few things that a user can act on."""
        notes = [x if isinstance(x, Note) else Note("", x) for x in self.assumptions]
        if every:
            return list(dict.fromkeys(note.message for note in notes))
        kept = (note for note in notes if note.code not in _TECHNICAL)
        return list(dict.fromkeys(_GROUPED.get(note.code, note.message) for note in kept))


# Several assumptions often ask the same of the user, so the terminal gives one sentence for them.
_GROUPS = {
    "The rows are independent draws from the data that the model will meet.": ("iid",),
    "The architecture, its fixed parts and any starting weights were chosen without these rows.": (
        "fixed-architecture",
        "fixed-buffers",
        "fixed-features",
        "fixed-preprocessing",
        "fixed-steps",
        "frozen-part",
        "independent-reference",
        "independent-surrogate",
        "supplied-init",
        "unseen-init",
    ),
}
_GROUPED = {code: sentence for sentence, codes in _GROUPS.items() for code in codes}
# These hold unless somebody sets out to cheat, so an honest user has nothing to do about them.
_TECHNICAL = (
    "random-split",
    "one-draw",
    "one-posterior",
    "fixed-classes",
    "listed-classes",
    "own-loss",
    "rounding-allowance",
    "wording",
)


def confidence_explained(delta: float) -> str:
    """What the confidence means, for a reader who is no statistician."""
    return (
        f"“{numbers.confidence(delta)} confidence” means this: a sample can flatter a model by "
        f"chance, and at most {numbers.upper_percent(delta)} of all samples would flatter it "
        "enough to make a guarantee on this page false."
    )


def promise(value: float, delta: float, *, vacuous: bool = False) -> str:
    """The first sentence."""
    error = numbers.upper_percent(value)
    if vacuous:
        return f"Nothing here beats guessing: the best bound on the error is {error}."
    return f"With {numbers.confidence(delta)} confidence the error is at most {error}."


def scope(group: str | None, where: str | None = None) -> str:
    """What narrows the first sentence, which is often quoted alone."""
    parts = [f"an average over the groups by {group}"] if group else []
    parts += [f"only for rows with {shorten(where, 80)}"] if where else []
    return f" This is {', and '.join(parts)}." if parts else ""


def missed_limit(value: float | None, require: float | None, subgroup: str = "") -> list[str]:
    """A line that says why the proved error `value`, if any, does not meet `require`."""
    if require is None or (value is not None and value <= require):
        return []
    why = "there is no bound on the error"
    if value is not None:
        where = f" for {subgroup}" if subgroup else ""
        why = f"the bound{where} is {numbers.upper(value, 6)}"
    return [f"{argument('require', require)} was missed: {why}."]


def gate_line(passed: bool | None, require: float | None) -> list[str]:
    """A sentence on whether the result met the limit that it was made with, if any."""
    if passed is None:
        return []
    task = "a bound" if require is None else f"an error of at most {numbers.upper_percent(require)}"
    return [f"{'Passed' if passed else 'Not passed'}: this result was made to prove {task}."]


def against_baseline(baseline: float, value: float | None = None) -> str:
    """The error of the simplest classifier, and whether the bound `value` fails to beat it."""
    ending = ", so the bound is no better." if value is not None and value >= baseline else "."
    error = numbers.percent(baseline)
    return f"Always guessing the commonest class has an error of {error}{ending}"


_SOURCES = {
    "holdout": "the exact binomial tail on examples that no choice has seen. Clopper and Pearson "
    "(1934).",
    "betting": "the mean of a bounded loss, by betting against it. Waudby-Smith and Ramdas (2024).",
    "balanced-error": "a binomial bound for each class or, for many classes, the bound of "
    "Hoeffding (1963) for all together.",
    "vc": "the growth function of a piecewise linear network, from its size alone. Bartlett, "
    "Harvey, Liaw and Mehrabian (2019).",
    "pac-bayes-spectral": "PAC-Bayes with a perturbation bound in the spectral norms. Neyshabur, "
    "Bhojanapalli and Srebro (2018).",
    "pac-bayes-margin": "PAC-Bayes with the worst that noise on each layer can do. Neyshabur, "
    "Bhojanapalli and Srebro (2018), in the kl form of Maurer (2004).",
    "pac-bayes-sharpness": "PAC-Bayes with the noisy network's training loss counted by Monte "
    "Carlo. Neyshabur, Bhojanapalli, McAllester and Srebro (2017); Maurer (2004).",
    "head": "PAC-Bayes for a last layer on fixed features, with a prior from part of the rows. "
    "Ambroladze, Parrado-Hernández and Shawe-Taylor (2006); Maurer (2004).",
    "disagreement": "a surrogate's certificate, plus how often the two differ on unlabelled rows. "
    "Bazinet, Zantedeschi and Germain (2026).",
    "covering": "covering numbers, in the spectral and (2,1) norms. Bartlett, Foster and "
    "Telgarsky (2017).",
    "frobenius": "Rademacher complexity, in the Frobenius norms. Golowich, Rakhlin and Shamir "
    "(2018).",
    "pac-bayes": "the PAC-Bayes-kl inequality, with a Monte Carlo estimate of the error. Maurer "
    "(2004); Langford and Caruana (2002).",
    "single-draw": "PAC-Bayes for one network drawn from the posterior. Rivasplata, Kuzborskij, "
    "Szepesvári and Shawe-Taylor (2020).",
    "compression": "Occam's razor on the length of a prefix-free code. Lotfi et al. (2022).",
    "pick-to-learn": "sample compression. Paccagnan, Campi and Garatti (2023).",
    "recursive": "PAC-Bayes with a prior learned in stages. Wu, Zhang, Chérief-Abdellatif and "
    "Seldin (2024).",
}


def source_of(name: str) -> str:
    """The sentence for one bound."""
    source = _SOURCES.get(name, "")
    return source[:1].upper() + source[1:]


def sources(names: Iterable[str]) -> list[str]:
    """A line for each bound or method."""
    return [f"{name}: {_SOURCES[name]}" for name in names if name in _SOURCES]
