"""The page of a certificate."""

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from genbound._base.text import shorten
from genbound._certify.recipe import IGNORED_ARGUMENTS, Arch
from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GREY, INK, Style
from genbound._results.page import (
    Page,
    Plot,
    Section,
    Table,
    Tile,
    against_baseline,
    confidence_explained,
    promise,
    sources,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from genbound._certify.certificate import Certificate


@dataclass(frozen=True)
class PlottedBound:
    """A bound, with the errors to compare it to."""

    name: str
    value: float
    measured: float | None
    baseline: float | None = None


def guarantees_plot(
    name: str, title: str, caption: str, rows: Sequence[PlottedBound]
) -> list[Plot]:
    """One row for each guarantee, on a log axis."""
    styles: dict[str, Style] = {
        "proved": {"color": drawing.colour(0), "marker": "o", "linestyle": ""},
        "measured": {"color": INK, "marker": "x", "linestyle": ""},
        "guessing": {"color": GREY, "marker": "|", "linestyle": "", "ms": 15, "mew": 2},
    }

    def draw(axes: "Axes") -> None:
        for place, row in enumerate(rows):
            errors = row.value, row.measured, row.baseline
            for error, style in zip(errors, styles.values(), strict=True):
                if (log10 := drawing.log10(error)) is not None:
                    axes.plot(log10, place, zorder=4, **style)
            start, end = drawing.log10(row.measured), drawing.log10(row.value)
            if start is not None and end is not None:
                axes.plot([start, end], [place, place], color=drawing.colour(0), alpha=0.4)
            drawing.annotate(axes, numbers.upper_percent(row.value), place)
        axes.margins(x=0.08)
        axes.set_xlabel("error rate (log scale)")
        drawing.logarithmic(axes.xaxis, percent=True)
        drawing.name_rows(axes, [drawing.label(row.name, 20) for row in rows])

    legend = list(styles.items())[: 3 if any(row.baseline for row in rows) else 2]
    height = 0.92 + 0.23 * max(len(rows), 2)
    return [Plot(name, title, caption, draw, height, legend)] if rows else []


def parts_plot(record: "Certificate") -> list[Plot]:
    """A certificate as the error that it starts from, and the price of the proof."""
    counted = min(record.empirical_error, record.value)
    parts = {
        "error on the sample": (0.0, counted, GREY),
        "price of the proof": (counted, record.value - counted, drawing.colour(1)),
        "certificate": (0.0, record.value, drawing.colour(0)),
    }

    def draw(axes: "Axes") -> None:
        for row, (name, (start, size, shade)) in enumerate(parts.items()):
            axes.barh(row, 100 * size, 0.6, left=100 * start, color=shade)
            text = numbers.upper_percent(size) if name == "certificate" else numbers.percent(size)
            drawing.annotate(axes, text, row)
        axes.set(xlabel="error, %", xlim=(0, 105 * record.value or 1))
        drawing.name_rows(axes, list(parts))

    more = "held-out rows" if record.method == "holdout" else "rows, or a simpler predictor,"
    caption = f"A better predictor lowers the error on the sample. More {more} lower the price."
    return [Plot("parts", "What the certificate is made of", caption, draw, 1.61)]


ASSUMES = "It assumes the following."
"""In a certificate's statement, what stands between the claim and the assumptions."""
_MODELS = {
    Arch.TREES: "A blend of boosted trees and a linear rule",
    Arch.ESTIMATOR: "A copy of your estimator",
    **dict.fromkeys((Arch.FIT, Arch.MODULE, Arch.GRAPH), "Your model"),
}
_TRIAL = (
    "Before it trained this model, your training function was called on a few rows with their "
    "classes swapped round, to check that it learns from its arguments."
)


def headline(record: "Certificate") -> str:
    """The claim in one sentence."""
    recipe, confidence = record.recipe, numbers.confidence(record.delta)
    if recipe.radius is None and (record.vacuous or recipe.group is None):
        return promise(record.value, record.delta, vacuous=record.vacuous)
    share = numbers.upper_percent(record.value)
    grouped = "" if recipe.group is None else f", on average over the groups of {recipe.group}"
    if recipe.radius is None:
        return f"With {confidence} confidence the error is at most {share}{grouped}."
    return (
        f"With {confidence} confidence, at most {share} of inputs are answered wrongly or can be "
        f"made so by a change of ℓ₂ size {recipe.radius:g}{grouped}."
    )


def certificate_page(record: "Certificate") -> Page:
    """The guarantee, what it is of, and how to check it."""
    caption = (
        "The bound, the error of always guessing the commonest class, and the error measured on "
        + ("test data." if record.test else "the sample.")
    )
    spent = [(item.purpose, numbers.nearest(item.delta)) for item in record.deltas]
    terms = [(name, numbers.term(name, value)) for name, value in record.terms.items()]
    split = [(p.role, f"{p.start:,}", f"{p.stop:,}", f"{p.stop - p.start:,}") for p in record.split]
    hashes = [("the data", record.data_sha256), *record.files_sha256.items()]
    # The page lists the assumptions in a section of their own.
    proved = record.statement.partition(ASSUMES)[0].strip()
    claim, *details = re.split(r"(?<=\.) (?=That predictor |It |The )", proved)
    return Page(
        title=f"Certificate by {record.method}",
        headline=headline(record),
        tone="weak" if record.vacuous or record.value >= record.baseline_error else "proved",
        summary=_summary_lines(record),
        tiles=_tiles(record),
        assumed=record.assumed,
        warnings=[note.message for note in record.warnings if note.code != "above-baseline"],
        sections=[
            Section(
                title="What is proved",
                intro=claim,
                items=details,
                remarks=[confidence_explained(record.delta)],
            ),
            Section(
                title="The bound and the measured errors",
                plots=[
                    *guarantees_plot("bounds", "The certificate", caption, [guarantee(record)]),
                    *parts_plot(record),
                ],
                table=_summary(record),
                shown="everywhere" if record.test else "page",
            ),
            Section(
                title="The numbers in the bound",
                pairs=terms,
                shown="page" if len(terms) == 1 else "everywhere",
            ),
            Section(
                title="Where the confidence went",
                intro=f"The chances of failure add up to δ = {numbers.upper(record.delta)}.",
                pairs=spent,
            ),
            Section(
                title="Which rows did what",
                intro=f"Positions are in the shuffle of the rows, with seed {record.recipe.seed}.",
                table=Table(("Role", "From", "Up to", "Rows"), "lrrr", split),
            ),
            Section(
                title="How to check it",
                intro="This page only repeats what the certificate says. Given its folder and the "
                "training data, the command “genbound verify” recomputes:",
                items=record.checked,
            ),
            Section(title="Settings", table=_recipe(record), shown="appendix"),
            Section(title="Hashes", table=Table(("Of", "SHA-256"), "ll", hashes), shown="appendix"),
        ],
        assumptions=record.assumptions,
        sources=sources([record.method]),
    )


def guarantee(record: "Certificate") -> PlottedBound:
    """The certificate, beside its test error if it has one."""
    test = record.test
    measured = test.errors / test.n if test and test.n else record.empirical_error
    return PlottedBound(record.method, record.value, measured, record.baseline_error)


def _summary_lines(record: "Certificate") -> list[str]:
    recipe, lines = record.recipe, []
    if record.predictor == "stochastic":
        lines.append("The predictor is stochastic: it draws new weights for each answer.")
    if record.label is not None:
        lines.append(f"The model predicts the column {record.label!r}.")
    if record.method == "holdout" and len(record.split) == 2:
        learning, tested = (part.stop - part.start for part in record.split)
        model = _MODELS.get(recipe.arch, f"The network {recipe.arch}")
        failed = "was wrong" if recipe.radius is None else "could not be proved robust"
        errors = f"{record.terms.get('errors', 0):,.0f} of the other {tested:,}"
        lines.append(f"{model} learned from {learning:,} rows, and {failed} on {errors}.")
    if record.method == "pick-to-learn":
        lines.append("The sample error counts every picked row as an error.")
    lines.append(against_baseline(record.baseline_error, None if record.vacuous else record.value))
    if record.vacuous:
        lines[-1] += " Try more examples, a smaller architecture or another method."
    if recipe.arch == Arch.FIT and IGNORED_ARGUMENTS not in (note.code for note in record.assumed):
        lines.append(_TRIAL)
    return [*lines, *_neighbour(record)]


def _neighbour(record: "Certificate") -> list[str]:
    if (found := record.neighbour) is None:
        return []
    weights = "mean weights" if record.predictor == "stochastic" else "weights"
    trained, init, apart = (numbers.nearest(distance, 3) for distance in astuple(found))
    said = (
        f"The certified {weights} are at a distance of {trained} from the trained network's, and "
        f"{init} from the initialisation's. Training had moved the weights by {apart}."
    )
    if found.from_init < found.from_trained:
        said += " So the certificate says little about the trained network."
    return [said]


def _tiles(record: "Certificate") -> list[Tile]:
    tiles = [Tile("Proved at most", numbers.upper_percent(record.value), f"by {record.method}")]
    if test := record.test:
        tiles.append(Tile("Test error", numbers.rate(test.errors, test.n), "no part of the proof"))
    counted = f"on {record.n:,} {record.recipe.unit}"
    return [
        *tiles,
        Tile("Sample error", numbers.percent(record.empirical_error), counted),
        Tile("Guessing", numbers.percent(record.baseline_error), "the commonest class"),
    ]


def _summary(record: "Certificate") -> Table:
    """The numbers of the tiles in one row, which is also the table for LaTeX."""
    cells = {"Method": record.method, "Predictor": record.predictor}
    cells[record.recipe.unit.title()] = f"{record.n:,}"
    cells |= {tile.label: tile.value for tile in reversed(_tiles(record))}
    return Table(list(cells), "ll".ljust(len(cells), "r"), [list(cells.values())])


def _recipe(record: "Certificate") -> Table:
    document, label = record.to_dict(), record.label or record.recipe.label
    recipe = document["recipe"] | {"label": label} | document["settings"]
    rows = [(name, shorten(str(x), 300)) for name, x in recipe.items() if x not in (None, [], {})]
    return Table(("Setting", "Value"), "ll", rows)
