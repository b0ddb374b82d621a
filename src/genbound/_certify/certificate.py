"""What `certify` returns, the folder that stores it, and its page."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

from genbound._base.errors import InputError, reraise
from genbound._base.files import OutputFolder, PathLike, file_sha256, output_folder
from genbound._base.notes import Note, asking
from genbound._base.text import shorten
from genbound._certify.recipe import (
    ASSUMES,
    IGNORED_ARGUMENTS,
    Arch,
    CertificateRecipe,
    File,
    Neighbour,
    Part,
    Rules,
    Setting,
)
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
    gate_line,
    promise,
    sources,
)
from genbound._results.result import (
    Counts,
    Fingerprint,
    Result,
    json_text,
    own_files,
    read_document,
    result_file,
)
from genbound.theory._guarantee import Guarantee, Spent

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import NDArray

    from genbound._certify.predicting import StoredPredictor


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(Result):
    """With probability 1 − `delta` over the sample, `predict` errs on at most `value` of new data.

    `statement` says so in plain words, with all that is assumed.
    """

    kind: ClassVar[str] = "certificate"
    format: ClassVar[int] = 2

    genbound_version: str
    method: str
    value: float
    delta: float
    n: int
    """The rows that the bound counts, or their groups."""
    predictor: Literal["deterministic", "stochastic"]
    vacuous: bool
    """Whether `value` is no better than guessing, 1 − 1/k."""
    statement: str
    """A paragraph in plain words: which predictor is certified, and what is assumed."""
    classes: int
    baseline_error: float
    """The error of always guessing the commonest class."""
    empirical_error: float
    """The share of errors that the bound starts from."""
    test: Counts | None
    neighbour: Neighbour | None = None
    terms: dict[str, float]
    deltas: tuple[Spent, ...]
    split: tuple[Part, ...]
    checked: tuple[str, ...]
    """What `verify` recomputes."""
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    recipe: CertificateRecipe
    data_sha256: str
    """Of the decoded values and labels, in row order."""
    files_sha256: dict[str, str]
    """Of each file beside `certificate.json`."""
    guarantees: tuple[Guarantee, ...] = ()
    label: str | None = None
    """The name of the column that is predicted, if the data gave it one."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """What genbound chose where the user did not, such as the number of Monte Carlo passes."""
    rules: Rules | None = None
    """`None` in format 1, which stored neither these nor `settings`."""

    model_fingerprint: Fingerprint | None = None
    """What identifies the user's own model, where `verify` may be given it."""
    require: float | None = None

    # These are unannotated, so that they are no fields.
    _folder = cast("Path | None", None)
    _predictor = cast("StoredPredictor | None", None)

    @property
    def passed(self) -> bool | None:
        """Whether the bound is at most `require`. `None` if nothing was required."""
        return None if self.require is None else self.value <= self.require

    @property
    def model(self) -> Any:
        """The model that `fit` returned, or the fitted estimator. `None` after `load`."""
        return None if self._predictor is None else self._predictor.model

    def predict(
        self, x: Any, seed: int | None = None, *, trust: bool = False, **inputs: Any
    ) -> "NDArray[Any]":
        """The label of each row of `x`, which is given as the training data was stored.

        Labels come back as integers or booleans if they all are, and otherwise as text.

        Args:
            x: An array, a tensor, a frame or a path.
            seed: A stochastic predictor draws fresh weights for each row of each call. With a
                seed they follow from it, the row and its place in `x`, and so repeat.
            trust: Whether to unpickle an estimator that was loaded from a folder, which runs code.
            **inputs: For a predictor that is not in the certificate's folder: your own `model`,
                or `train` and whatever else `verify` needs to rebuild it. Give them once.
        """
        from genbound._certify.predicting import StoredPredictor

        predictor = self._predictor
        if inputs.keys() - {"model"}:
            from genbound._certify.proving import rebuilt_predictor  # Imports torch.

            predictor = rebuilt_predictor(self, inputs | {"trust": trust})
        elif predictor is None or inputs:
            predictor = StoredPredictor(self, self._files, inputs.get("model"))
        object.__setattr__(self, "_predictor", predictor)
        with asking([note.code for note in self.assumed]):
            return predictor.predict(x, seed, trust)

    def save(self, path: PathLike) -> None:
        """Write the folder that `verify` checks, or a view such as `.json`, `.html` or `.md`."""
        if Path(path).suffix.lower() in (".json", ".html", ".md", ".tex", ".pdf"):
            super().save(path)
            return
        _ = self._files  # Damaged files are refused before the folder is made.
        with certificate_folder(path) as folder:
            self._write(folder)

    def _write(self, folder: OutputFolder) -> None:
        """Take the place of the folder's earlier certificate, and drop the run's progress."""
        files = {**self._files, File.CERTIFICATE: json_text(self.to_dict()).encode()}
        folder.replace(files, _earlier_files(folder.path))
        resume = folder.path / File.RESUME
        with suppress(OSError):  # The certificate is safe, and the user may keep files there.
            for file in (*resume.glob("*.checkpoint"), *resume.glob(".*.partial")):
                file.unlink()
            resume.rmdir()

    def to_dict(self) -> dict[str, Any]:
        """The certificate as strict JSON data, in the format that it was issued in."""
        return super().to_dict() | {"format": self.format if self.rules else 1}

    @classmethod
    def _from_dict(cls, document: dict[str, Any], source: PathLike) -> Self:
        is_format_1 = document.get("format") == 1
        current = document | {"format": cls.format} if is_format_1 else document
        found = super()._from_dict(current, source)
        if is_format_1 and not found.guarantees:
            stated = {name: getattr(found, name) for name in ("value", "n", "delta")}
            claim = Guarantee(metric="error", estimate=found.empirical_error, **stated)
            found = replace(found, guarantees=(claim,))
        object.__setattr__(found, "_folder", Path(source).absolute().parent)
        return found

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """The files that it lists, each checked against its hash."""
        folder, files = self._folder, {}
        if folder is None:
            raise InputError("This certificate has no files. Load it from its folder.")
        for name, digest in self.files_sha256.items():
            if name not in File.ARTEFACTS:
                raise InputError(f"The listed file {name!r} is no file of a certificate.")
            if not (folder / name).is_file():
                raise InputError(f"{name} is missing from {folder}.")
            with reraise(f"Cannot read {folder / name}"):
                files[name] = (folder / name).read_bytes()
            if hashlib.sha256(files[name]).hexdigest() != digest:
                raise InputError(f"{name} was changed: its hash differs from the certificate's.")
        for name in (File.MODEL, File.SAMPLER):
            if name not in files and (folder / name).exists():
                raise InputError(f"{name} is in {folder}, but the certificate does not list it.")
        return files

    def _page(self) -> Page:
        return _certificate_page(self)

    def _qualifiers(self) -> list[str]:
        """What belongs beside the headline wherever that is repeated."""
        lines = gate_line(self.passed, self.require)
        if self.predictor == "stochastic":
            lines.append("The predictor is stochastic: it draws new weights for each answer.")
        return lines


def load_certificate(path: PathLike) -> Certificate:
    """The certificate in a folder or a JSON file. Its other files are read when first needed."""
    file = result_file(path)
    return Certificate._from_dict(read_document(file), file)


@contextmanager
def certificate_folder(path: PathLike, inputs: Iterable[object] = ()) -> Iterator[OutputFolder]:
    """Hold a folder for a certificate, unless one there would replace a file of the user's."""
    with output_folder(path, inputs) as held:
        held.check_free((File.CERTIFICATE, *File.ARTEFACTS), _earlier_files(held.path))
        yield held


def _earlier_files(folder: Path) -> list[str]:
    """The certificate that stands in a folder, and those of its files that are as it left them."""
    if not own_files(folder, File.CERTIFICATE):
        return []
    listed = read_document(folder / File.CERTIFICATE).get("files_sha256") or {}
    there = [name for name in File.ARTEFACTS if name in listed and (folder / name).is_file()]
    return [File.CERTIFICATE, *(x for x in there if file_sha256(folder / x) == listed[x])]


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


def _parts_plot(record: Certificate) -> list[Plot]:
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
    caption = (
        "A better predictor lowers the error on the sample. The price of the proof is the "
        f"allowance for luck, and more {more} lower it."
    )
    return [Plot("parts", "What the certificate is made of", caption, draw, 1.61)]


_MODELS = {
    Arch.TREES: "A blend of boosted trees and a linear rule",
    Arch.ESTIMATOR: "A copy of your estimator",
    **dict.fromkeys((Arch.FIT, Arch.MODULE, Arch.GRAPH), "Your model"),
}
_TRIAL = (
    "Before it trained this model, your training function was called on a few rows with their "
    "classes swapped round, to check that it learns from its arguments."
)


def _headline(record: Certificate) -> str:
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


def _certificate_page(record: Certificate) -> Page:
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
    useful = not record.vacuous and record.value < record.baseline_error
    return Page(
        title=f"Certificate by {record.method}",
        headline=_headline(record),
        tone="proved" if useful and record.passed is not False else "weak",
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
                    *_parts_plot(record),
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
                intro="Each step of the proof has a small chance of being false. These chances add "
                f"up to {numbers.upper(record.delta)}.",
                pairs=spent if len(spent) > 1 else (),
            ),
            Section(
                title="Which rows did what",
                intro=f"The rows were shuffled with seed {record.recipe.seed}, and then divided.",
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


def guarantee(record: Certificate) -> PlottedBound:
    """The certificate, beside its test error if it has one."""
    test = record.test
    measured = test.errors / test.n if test and test.n else record.empirical_error
    return PlottedBound(record.method, record.value, measured, record.baseline_error)


def _summary_lines(record: Certificate) -> list[str]:
    recipe, lines = record.recipe, record._qualifiers()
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
    if (test := record.test) and test.errors > record.value * test.n:
        lines.append(
            "The test error is above the bound. A small excess can be bad luck. A large one means "
            "that the test rows are unlike the training rows, or that an assumption is false."
        )
    if recipe.arch == Arch.FIT and IGNORED_ARGUMENTS not in (note.code for note in record.assumed):
        lines.append(_TRIAL)
    return [*lines, *_neighbour(record)]


def _neighbour(record: Certificate) -> list[str]:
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


def _tiles(record: Certificate) -> list[Tile]:
    tiles = [Tile("Proved at most", numbers.upper_percent(record.value), f"by {record.method}")]
    if test := record.test:
        tiles.append(Tile("Test error", numbers.rate(test.errors, test.n), "no part of the proof"))
    counted = f"on {record.n:,} {record.recipe.unit}"
    return [
        *tiles,
        Tile("Sample error", numbers.percent(record.empirical_error), counted),
        Tile("Guessing", numbers.percent(record.baseline_error), "the commonest class"),
    ]


def _summary(record: Certificate) -> Table:
    """The numbers of the tiles in one row, which is also the table for LaTeX."""
    cells = {"Method": record.method, "Predictor": record.predictor}
    cells[record.recipe.unit.title()] = f"{record.n:,}"
    cells |= {tile.label: tile.value for tile in reversed(_tiles(record))}
    return Table(list(cells), "ll".ljust(len(cells), "r"), [list(cells.values())])


def _recipe(record: Certificate) -> Table:
    document, label = record.to_dict(), record.label or record.recipe.label
    recipe = document["recipe"] | {"label": label} | document["settings"]
    rows = [(name, shorten(str(x), 300)) for name, x in recipe.items() if x not in (None, [], {})]
    return Table(("Setting", "Value"), "ll", rows)
