"""From a raw table to numbers, by an encoding that is fitted on rows the bound does not count."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note
from genbound._base.text import listing, quote
from genbound._certify import names
from genbound._certify.recipe import CertificateRecipe, Rules
from genbound._certify.split import ResolvedSettings, roles, shuffle
from genbound._data.examples import as_numbers, features_of
from genbound._data.labels import Array, Place, cell_number, label_text, number_values
from genbound._data.rows import Rows, Sample, is_numeric, is_sparse, is_table, join
from genbound._data.shaping import Preprocessing, plan_shaping

# A raw table, cell by cell: each is a number, a text or missing, whatever its column's type.
#
# A column's type follows from all of its rows, and so does that of each file format. Reading cells
# alone keeps the certifying rows out of the encoding, and lets any format of a table verify.


_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_TRUTHS = {"False": 0.0, "True": 1.0}


@dataclass(frozen=True, eq=False)
class Column:
    """The cells of one column."""

    numbers: NDArray[np.float64]
    """NaN where a cell is no number."""
    codes: NDArray[np.int64]
    """Each cell's place in `texts`, or −1 where it is no text."""
    texts: list[str]
    doubtful: str | None = None
    """A cell that either decimal mark fits, in a column of numbers that has commas and text."""

    @property
    def missing(self) -> NDArray[np.bool_]:
        """Where a cell is neither."""
        return np.isnan(self.numbers) & (self.codes < 0)

    def take(self, rows: NDArray[np.int64]) -> "Column":
        """Some of the cells."""
        return Column(self.numbers[rows], self.codes[rows], self.texts)


@dataclass(frozen=True, eq=False)
class Cells:
    """The features of a sample, column by column."""

    columns: list[Column]
    percentages: bool
    """Whether a cell such as 37% is a number. It is text in older certificates."""

    def hashes(self) -> NDArray[np.uint64]:
        """A hash of each row."""
        words = np.empty((len(self.columns[0].codes), len(self.columns)), "<u8")
        for place, column in enumerate(self.columns):
            texts = _short_hashes([json.dumps(text).encode() for text in (*column.texts, None)])
            numbers = column.numbers.view(np.uint64)
            words[:, place] = np.where(np.isnan(column.numbers), texts[column.codes], numbers)
        return _short_hashes([row.tobytes() for row in words])

    def digest(self) -> bytes:
        """SHA-256 of all cells, in row order."""
        digest = hashlib.sha256()
        for column in self.columns:
            digest.update(json.dumps(column.texts).encode())
            digest.update(np.where(column.missing, -2, column.codes).astype("<i8").tobytes())
            digest.update(column.numbers[~np.isnan(column.numbers)].astype("<f8").tobytes())
        return digest.digest()


def is_raw_table(sample: Sample) -> bool:
    """Whether the sample is a table with a cell that is text or missing."""
    if not is_table(sample.first):
        return False
    for start, rows, _ in sample.chunks():
        try:
            if np.isnan(as_numbers(sample, rows, start)).any():
                return True
        except InputError:  # It names a cell that is no number.
            return True
    return False


def read_cells(
    sample: Sample, names: Sequence[str] | None, width: int, percentages: bool = False
) -> Cells:
    """A sample's `width` features, in the order of `names` if both have names."""
    import pandas as pd

    rows = join([features_of(sample, x) for _, x, _ in sample.chunks()])
    with reraise(f"{sample.name} cannot be read as a table"):
        frame = pd.DataFrame(rows.reshape(sample.n, -1) if isinstance(rows, np.ndarray) else rows)
    stored = sample.name, frame.shape[1:], sample.columns, None
    shaping = plan_shaping(*stored, (width,), names, Preprocessing())
    order = shaping.arrange(np.arange(width)[None])[0]
    return Cells(
        [_column(frame.iloc[:, place], sample.name, percentages) for place in order], percentages
    )


def _column(series: Any, name: str, percentages: bool) -> Column:
    if series.dtype.kind in "biuf":
        numbers = series.to_numpy(np.float64, na_value=np.nan) + 0.0  # −0.0 becomes 0.0
        return Column(numbers, np.full(len(series), -1), [])
    if series.dtype.kind in "mM":  # Times, spelt as a text file would hold them.
        series = series.astype(str).where(series.notna())
    try:
        places, distinct = series.factorize()
    except TypeError:
        raise InputError(
            f"{name}: the column {quote(str(series.name))} holds lists or dictionaries. Turn it "
            f"into numbers or text, or leave it out with {argument('drop', str(series.name))}."
        ) from None
    texts: dict[str, int] = {}
    # One more for the missing cells, whose place is −1.
    numbers, codes = np.full(len(distinct) + 1, np.nan), np.full(len(distinct) + 1, -1)
    # One text among them keeps a file's reader from parsing a column's numbers, such as 1,5.
    values = [number_values(cell) if isinstance(cell, str) else set() for cell in distinct]
    for place, text in enumerate(map(label_text, distinct)):
        if text in _TRUTHS or _NUMBER.fullmatch(text):
            numbers[place] = float(_TRUTHS.get(text, text)) + 0.0
        elif len(values[place]) == 1 and math.isfinite(number := min(values[place])):
            numbers[place] = number + 0.0
        elif percentages and text.endswith("%") and (share := cell_number(text)) is not None:
            numbers[place] = share + 0.0
        elif text:
            codes[place] = texts.setdefault(text, len(texts))
    return Column(numbers[places], codes[places], list(texts), _doubtful(distinct, values, places))


def _doubtful(distinct: Any, values: list[set[float]], places: NDArray[np.intp]) -> str | None:
    numeric = [(cell, own) for cell, own in zip(distinct, values, strict=True) if own]
    either = [str(cell) for cell, own in numeric if len(own) > 1]
    if not either or not any("," in cell for cell, _ in numeric):
        return None
    is_numeric = np.array([bool(own) for own in values])
    return either[0] if is_numeric[places[places >= 0]].mean() > 0.5 else None


def _short_hashes(items: list[bytes]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(hashlib.blake2b(x, digest_size=8).digest() for x in items), "<u8")


_MOST_CATEGORIES = 64
_ROWS_TO_SEE_TWICE = 100
NOT_RARE = 5
"""A value is stored only if this many rows, or groups, have it."""


@dataclass(frozen=True)
class ColumnEncoding:
    """What one column becomes, in this order: its number, a flag for gaps, one for each text."""

    fill: float | None
    """The number for a cell that holds none. `None` if the column gives no number."""
    flags_missing: bool
    categories: tuple[str, ...]
    """Any other text sets no flag."""

    @classmethod
    def fitted(cls, column: Column, owners: Array, most: int, least: int, median: bool) -> Self:
        """With at `most` the commonest texts, each of which at `least` so many `owners` have."""
        pairs = np.unique(np.stack([column.codes, owners])[:, column.codes >= 0], axis=1)
        counts = np.bincount(pairs[0], minlength=len(column.texts))
        seen = sorted((-counts[i], column.texts[i]) for i in np.flatnonzero(counts >= least))
        finite, missing = np.isfinite(column.numbers), bool(column.missing.any())
        numbers = np.sort(column.numbers[finite])
        if not len(numbers):
            fill = None if seen or missing else 0.0
        elif median:
            fill = float(np.median(numbers))
        else:
            # The median is one row's own cell. The mean of the middle half is as robust.
            rows = np.argsort(column.numbers[finite], kind="stable")
            middle = slice(len(rows) // 4, len(rows) - len(rows) // 4)
            enough = len(np.unique(owners[finite][rows[middle]])) >= least
            fill = math.fsum(numbers[middle]) / len(numbers[middle]) if enough else 0.0
        return cls(fill, missing, tuple(text for _, text in seen[:most]))

    @property
    def flags(self) -> list[bool]:
        """Whether each of its features is a flag."""
        return [False] * (self.fill is not None) + [True] * (
            self.flags_missing + len(self.categories)
        )

    def features(self, column: Column) -> Iterator[NDArray[np.float64] | NDArray[np.bool_]]:
        """Each of its features."""
        if self.fill is not None:
            yield np.where(np.isnan(column.numbers), self.fill, column.numbers)
        if self.flags_missing:
            yield column.missing
        codes = {text: code for code, text in enumerate(column.texts)}
        yield from (column.codes == codes.get(text, -2) for text in self.categories)


@dataclass(frozen=True)
class TableEncoding:
    """What `encoding.json` holds."""

    names: tuple[str, ...] | None
    columns: tuple[ColumnEncoding, ...]
    percentages: bool = False

    @classmethod
    def read(cls, content: bytes) -> Self:
        """The encoding in a file."""
        with reraise(f"{names.ENCODING} is damaged"):
            return TypeAdapter(cls).validate_json(content)

    def written(self) -> bytes:
        """Its file."""
        return TypeAdapter(type(self)).dump_json(self, indent=1)

    @property
    def flags(self) -> list[bool]:
        """Whether each feature is a flag, 0 or 1."""
        return [flag for column in self.columns for flag in column.flags]

    def cells(self, sample: Sample) -> Cells:
        """The sample's columns, matched to those that the encoding was fitted on."""
        return read_cells(sample, self.names, len(self.columns), self.percentages)

    def apply(self, sample: Sample) -> Sample:
        """The sample with numbers in place of its cells."""
        cells = self.cells(sample)
        for title, column in zip(self._titles, cells.columns, strict=True):
            if column.doubtful is not None:
                raise InputError(
                    f"{sample.name}, column {quote(title)}: {quote(column.doubtful)} could be "
                    "either of two numbers, and the column is stored as text. Write its numbers "
                    "with decimal points and no thousands separators."
                )
            if (infinite := np.isinf(column.numbers)).any():
                place = sample.place(int(infinite.argmax()))
                raise InputError(f"{sample.name}, {place}, column {quote(title)} is infinite.")
        x, pairs = np.empty((sample.n, len(self.flags))), self._paired(cells)
        for at, feature in enumerate(x for own, column in pairs for x in own.features(column)):
            x[:, at] = feature
        return replace(
            sample,
            shape=x.shape[1:],
            read=lambda: ((x[at : at + len(rows)], y) for at, rows, y in sample.chunks()),
            columns=None,
            row_numbers=(),
            aside=(),
        )

    def notes(self, cells: Cells, place: Place) -> Iterator[Note]:
        """What the user should know of how the columns were read. It quotes no cell."""
        lost, mixed = [], []
        for title, (own, column) in zip(self._titles, self._paired(cells), strict=True):
            kept, texts = set(own.categories), np.count_nonzero(column.codes >= 0)
            codes = [code for code, text in enumerate(column.texts) if text in kept]
            if texts - np.isin(column.codes, codes).sum() > len(column.codes) / 2:
                lost.append(title)
            elif texts and not np.isnan(column.numbers).all():
                first = place(int((column.codes >= 0).argmax()))
                mixed.append(f"{quote(title)} ({texts:,}, the first in {first})")
        if lost:
            yield Note(
                "unencoded-text",
                f"Most cells of {listing(lost)} hold text that few other rows have, so the "
                "predictor cannot tell them apart. Turn dates into numbers, and give sentences a "
                f"backbone with {argument('features', 'hf:NAME')}.",
            )
        if mixed:
            message = f"Text among numbers counts as a category, in {', '.join(mixed[:6])}."
            yield Note("text-among-numbers", message)

    @property
    def _titles(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(len(self.columns))))

    def _paired(self, cells: Cells) -> Iterator[tuple[ColumnEncoding, Column]]:
        return zip(self.columns, cells.columns, strict=True)


def fit_encoding(
    titles: tuple[str, ...] | None,
    cells: Cells,
    y: NDArray[np.int64],
    recipe: CertificateRecipe,
    rules: Rules,
    settings: ResolvedSettings,
    groups: NDArray[np.int64] | None = None,
) -> TableEncoding:
    """The encoding that the rows which the split sets aside, and no others, give."""
    order = shuffle(cells.hashes(), y, recipe.classes, recipe.seed, rules, groups)
    rows = order[: roles(order, groups, recipe.prior_fraction, True, True, settings)[0].stop]
    least = 1 + (len(rows) >= _ROWS_TO_SEE_TWICE) if recipe.keep_rows else NOT_RARE
    choices = (
        settings.resolve("most_categories", _MOST_CATEGORIES),
        settings.resolve("least_of_a_category", least),
        settings.resolve("fill_with_median", recipe.keep_rows, lambda _: True, before=True),
    )
    owners = rows if groups is None else groups[rows]
    fits = (ColumnEncoding.fitted(x.take(rows), owners, *choices) for x in cells.columns)
    return TableEncoding(titles, tuple(fits), cells.percentages)


def has_rare_text(rows: Rows, groups: NDArray[np.int64] | None) -> bool:
    """Whether the rows hold a text that only a few of them, or of their groups, have."""
    import pandas as pd

    if is_numeric(rows) or is_sparse(rows):
        return False
    if not is_table(rows):
        return True
    owners = pd.Series(np.arange(len(rows)) if groups is None else groups)
    texts = (cells for _, cells in rows.items() if cells.dtype.kind not in "biuf")
    return any(
        owners.groupby(cells.astype(str).to_numpy()).nunique().min() < NOT_RARE
        # A categorical column also lists the texts of rows that are not among these.
        or len(getattr(cells.dtype, "categories", ())) > cells.nunique()
        for cells in texts
    )


class RowEncoder(Protocol):
    """A map of rows, one at a time, that owes nothing to the certifying rows."""

    def apply(self, sample: Sample) -> Sample:
        """The sample with numbers in place of its rows."""


def stored_stage(
    recipe: CertificateRecipe,
    files: Mapping[str, bytes],
    device: str = "cpu",
    elsewhere: str | None = None,
) -> RowEncoder | None:
    """The stage of a certificate, if it has one. `elsewhere` is a copy of its backbone."""
    if recipe.backbone is not None:
        from genbound._models.torch.backbones import reopen_backbone  # Imports torch.

        return reopen_backbone(recipe.backbone, device, elsewhere)
    return TableEncoding.read(files[names.ENCODING]) if names.ENCODING in files else None
