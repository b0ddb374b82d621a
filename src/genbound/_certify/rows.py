"""The rows as a certificate reads them: their hashes, and the encoding of a raw table.

A raw table is read cell by cell, each as a number, a text or missing. A column's type would follow
from all of its rows and from the file's format. Reading cells alone keeps the certifying rows out
of the encoding, and lets a table verify in any format.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note
from genbound._base.options import Options, listed
from genbound._base.text import listing, quote, tidy
from genbound._certify.recipe import (
    Arch,
    CertificateRecipe,
    File,
    Indices,
    ResolvedSettings,
    Rules,
    roles,
    shuffle,
)
from genbound._data.digests import of_rows, row_hashes
from genbound._data.examples import (
    as_numbers,
    bind,
    class_indices,
    features_of,
    find_columns,
    value_order,
)
from genbound._data.labels import Place, cell_number, label_text, number_values
from genbound._data.rows import Chunk, Rows, Sample, is_frame, is_sparse, is_table, join, take
from genbound._data.sample import Membership, check_order, open_groups, open_sample, table_of
from genbound._models.model import with_rows

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate
    from genbound._models.torch.backbones import Backbone

Identity = tuple[NDArray[np.uint64], bytes]
"""A hash of each row, which keys the split, and a SHA-256 of all rows in their order."""

NOT_RARE = 5
"""A value is stored only if this many rows, or groups, have it."""
_MOST_CATEGORIES = 64
_ROWS_TO_SEE_TWICE = 100
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_TRUTHS = {"False": 0.0, "True": 1.0}


@dataclass(frozen=True)
class LabelledRows:
    """Examples, the index of each one's class, and what identifies them."""

    x: Rows
    """An array of what model.onnx takes, or for the user's own model the rows as they are."""
    y: Indices
    hashes: NDArray[np.uint64]
    digest: str = ""
    """SHA-256 of the rows as they were given, and of their labels."""
    notes: tuple[Note, ...] = ()

    def take(self, positions: Indices) -> "LabelledRows":
        return LabelledRows(take(self.x, positions), self.y[positions], self.hashes[positions])

    def short_texts_first(self) -> Indices:
        """An order in which batches of sentences need little padding. Other rows keep theirs."""
        if not (isinstance(self.x, list) and all(isinstance(row, str) for row in self.x)):
            return np.arange(len(self.y))
        return np.argsort([len(row) for row in self.x], kind="stable")

    def digest_with(self, groups: Indices | None) -> str:
        """The digest, with which rows share a group. The groups' names make no difference."""
        if groups is None:
            return self.digest
        _, first, places = np.unique(groups, return_index=True, return_inverse=True)
        firsts = first[places].astype("<i8").tobytes()
        return hashlib.sha256(self.digest.encode() + firsts).hexdigest()


def open_training_data(
    train: Any, group: Any, options: Options, stored: "Certificate | None" = None
) -> tuple[Sample, Membership | None]:
    """The data without its group column, and the groups. That column joins `options["drop"]`.

    A `stored` certificate says which column holds the labels, if the data has one of that name.
    """
    if train is None:
        raise InputError(f"Give the certificate's training data as {argument('train')}.")
    name, main = "the training data", stored is None
    paired = isinstance(train, tuple | list) and len(train) == 2 and is_frame(train[0])
    table = table_of(train[0] if paired else train, options, name=name, main=main)
    check_order("group", group, train)
    title = group if isinstance(group, str) else getattr(group, "name", None)
    if table and title is not None and table.find(title) is not None:
        column = table.named(title)
        options["drop"] = list(dict.fromkeys([*listed(options.get("drop")), column]))
    inputs, label = (stored.recipe.columns, stored.label) if stored else (None, None)
    if label and label not in (inputs or ()) and table and table.find(label) is not None:
        options["label"] = options.get("label") or label
    data = train if paired else table or train
    sample = open_sample(data, options, name=name, inputs=inputs, main=main)
    return sample, None if group is None else open_groups(group, table, sample.n)


def stored_stage(
    recipe: CertificateRecipe,
    files: Mapping[str, bytes],
    device: str = "cpu",
    elsewhere: str | None = None,
) -> "Backbone | TableEncoding | None":
    """What turns a certificate's rows into numbers. `elsewhere` is a copy of its backbone."""
    if recipe.backbone is not None:
        from genbound._models.torch.backbones import reopen_backbone  # Imports torch.

        return reopen_backbone(recipe.backbone, device, elsewhere)
    if File.ENCODING not in files:
        return None
    with reraise(f"{File.ENCODING} is damaged"):
        return TableEncoding.model_validate_json(files[File.ENCODING])


def read_rows(
    sample: Sample, recipe: CertificateRecipe, stage: "Backbone | TableEncoding | None"
) -> LabelledRows:
    """The rows as the recipe's predictor takes them.

    Their hashes are of the rows as given, since another machine's `stage` may round otherwise.
    """
    if stage is None and recipe.arch not in Arch.USERS_MODELS:
        return _as_numbers(sample, recipe)
    staged = stage.apply(sample) if stage else in_column_order(sample, recipe)
    known = labelled(sample, recipe, stage.identify(sample) if stage else _identify(sample, recipe))
    if recipe.arch in Arch.USERS_MODELS:
        return replace(known, x=_all_rows(staged), notes=sample.notes)
    numbers = _as_numbers(staged, recipe)
    return replace(known, x=numbers.x, notes=numbers.notes)


def labelled(sample: Sample, recipe: CertificateRecipe, identity: Identity) -> LabelledRows:
    """The classes, hashes and digest of the rows, with no examples yet."""
    (hashes, values), y = identity, class_indices(sample, recipe.classes)
    labels = json.dumps([recipe.classes[index] for index in y.tolist()]).encode()
    return LabelledRows(None, y, hashes, hashlib.sha256(values + labels).hexdigest())


def _all_rows(sample: Sample) -> Rows:
    return join([features_of(sample, rows) for _, rows, _ in sample.chunks()])


def _as_numbers(sample: Sample, recipe: CertificateRecipe) -> LabelledRows:
    """The examples as stored, in the float32 that the written model takes."""
    examples = bind(
        sample,
        input_shape=recipe.input_shape,
        outputs=len(recipe.classes),
        model_classes=recipe.classes,
        model_columns=recipe.columns,
    )
    x, y = examples.arrays()
    if max(float(x.max()), -float(x.min())) > float(np.finfo(np.float32).max):
        raise InputError(f"{sample.name} holds values too large for float32. Rescale them.")
    x = x.astype(np.float32, copy=False)
    return LabelledRows(x, y, row_hashes(x), examples.digest(), examples.notes)


def _identify(sample: Sample, recipe: CertificateRecipe) -> Identity:
    """The identity of rows that reach the user's model as they are."""
    if recipe.arch != Arch.ESTIMATOR and not is_table(sample.first):
        chunks = [rows for _, rows, _ in sample.chunks()]
        digest = of_rows(chunks).sha256 or ""
        return np.concatenate([row_hashes(rows) for rows in chunks]), digest.encode()
    if not is_sparse(sample.first):
        return identify_cells(read_cells(sample, recipe.columns, math.prod(recipe.input_shape)))
    x = _all_rows(sample).astype(np.float64, copy=True)
    x.sum_duplicates()
    x.eliminate_zeros()
    arrays = np.array(x.shape), x.indptr, x.indices, x.data.view(np.int64)
    return row_hashes(x), hashlib.sha256(np.concatenate(arrays).astype("<i8").tobytes()).digest()


def in_column_order(sample: Sample, recipe: CertificateRecipe) -> Sample:
    """A table with just the columns that the user's model learned from, in their order."""
    if not (recipe.columns and sample.columns and is_table(sample.first)):
        return sample
    places = find_columns([tidy(str(title)) for title in sample.first.columns], recipe.columns)
    if lacking := [name for name, at in zip(recipe.columns, places, strict=True) if at is None]:
        raise InputError(f"{sample.name} lacks the columns {listing(lacking)}.")

    def read() -> Iterator[Chunk]:
        return ((x.iloc[:, places], y) for x, y in sample.read())

    return with_rows(sample, read, (len(places),), recipe.columns)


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


def text_or_gap(sample: Sample) -> str | None:
    """If the sample is a table with text or missing cells, a sentence that names the first."""
    if not is_table(sample.first):
        return None
    for start, rows, _ in sample.chunks():
        try:
            if np.isnan(as_numbers(sample, rows, start)).any():
                bind(sample).arrays()
        except InputError as error:
            return str(error)
    return None


def read_cells(
    sample: Sample, names: Sequence[str] | None, width: int, percentages: bool = False
) -> list[Column]:
    """A sample's `width` features, in the order of `names` if both have names."""
    import pandas as pd

    rows = _all_rows(sample)
    with reraise(f"{sample.name} cannot be read as a table"):
        frame = pd.DataFrame(rows.reshape(sample.n, -1) if isinstance(rows, np.ndarray) else rows)
    order = value_order(replace(sample, shape=frame.shape[1:], layout=None), (width,), names)
    return [_column(frame.iloc[:, place], sample.name, percentages) for place in order]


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


def identify_cells(columns: list[Column]) -> Identity:
    """The identity of a table's rows, which no column's type enters."""
    words, digest = np.empty((len(columns[0].codes), len(columns)), "<u8"), hashlib.sha256()
    for place, column in enumerate(columns):
        texts = _short_hashes([json.dumps(text).encode() for text in (*column.texts, None)])
        numeric = ~np.isnan(column.numbers)
        words[:, place] = np.where(numeric, column.numbers.view(np.uint64), texts[column.codes])
        digest.update(json.dumps(column.texts).encode())
        digest.update(np.where(column.missing, -2, column.codes).astype("<i8").tobytes())
        digest.update(column.numbers[numeric].astype("<f8").tobytes())
    return _short_hashes([row.tobytes() for row in words]), digest.digest()


def _short_hashes(items: list[bytes]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(hashlib.blake2b(x, digest_size=8).digest() for x in items), "<u8")


@dataclass(frozen=True)
class ColumnEncoding:
    """What one column becomes, in this order: its number, a flag for gaps, one for each text."""

    fill: float | None
    """The number for a cell that holds none. `None` if the column gives no number."""
    flags_missing: bool
    categories: tuple[str, ...]
    """Any other text sets no flag."""

    @classmethod
    def fitted(cls, column: Column, owners: Indices, most: int, least: int, median: bool) -> Self:
        """It keeps up to `most` of the commonest texts, each shared by `least` or more `owners`."""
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

    def features(self, column: Column) -> Iterator[NDArray[np.float64] | NDArray[np.bool_]]:
        if self.fill is not None:
            yield np.where(np.isnan(column.numbers), self.fill, column.numbers)
        if self.flags_missing:
            yield column.missing
        codes = {text: code for code, text in enumerate(column.texts)}
        yield from (column.codes == codes.get(text, -2) for text in self.categories)


def fit_columns(
    cells: list[Column],
    y: Indices,
    groups: Indices | None,
    recipe: CertificateRecipe,
    rules: Rules,
    settings: ResolvedSettings,
) -> tuple[ColumnEncoding, ...]:
    """The encoding of each column that the rows which the split sets aside, and no others, give."""
    order = shuffle(identify_cells(cells)[0], y, recipe.classes, recipe.seed, rules, groups)
    rows = order[: roles(order, groups, recipe.prior_fraction, True, True, settings)[0].stop]
    least = 1 + (len(rows) >= _ROWS_TO_SEE_TWICE) if recipe.keep_rows else NOT_RARE
    most = settings.resolve("most_categories", _MOST_CATEGORIES)
    least = settings.resolve("least_of_a_category", least)
    median = settings.resolve("fill_with_median", recipe.keep_rows, lambda _: True)
    owners = rows if groups is None else groups[rows]
    seen = (Column(x.numbers[rows], x.codes[rows], x.texts) for x in cells)
    return tuple(ColumnEncoding.fitted(x, owners, most, least, median) for x in seen)


class TableEncoding(BaseModel, frozen=True):
    """What `encoding.json` holds."""

    names: tuple[str, ...] | None
    columns: tuple[ColumnEncoding, ...]
    percentages: bool = False
    """Whether a cell such as 37% is a number. It is text in older certificates."""

    @property
    def flags(self) -> list[bool]:
        """Whether each feature is a flag, 0 or 1."""
        flags = []
        for column in self.columns:
            flags += [] if column.fill is None else [False]
            flags += [True] * (column.flags_missing + len(column.categories))
        return flags

    def cells(self, sample: Sample) -> list[Column]:
        """The sample's columns, matched to those that the encoding was fitted on."""
        return read_cells(sample, self.names, len(self.columns), self.percentages)

    def identify(self, sample: Sample) -> Identity:
        """The identity of the sample's rows, before they are encoded."""
        return identify_cells(self.cells(sample))

    def apply(self, sample: Sample) -> Sample:
        """The sample with numbers in place of its cells."""
        features: list[NDArray[Any]] = []
        for title, own, column in self._matched(self.cells(sample)):
            if column.doubtful is not None:
                raise InputError(
                    f"{sample.name}, column {quote(title)}: {quote(column.doubtful)} could be "
                    "either of two numbers, and the column is stored as text. Write its numbers "
                    "with decimal points and no thousands separators."
                )
            if (infinite := np.isinf(column.numbers)).any():
                place = sample.place(int(infinite.argmax()))
                raise InputError(f"{sample.name}, {place}, column {quote(title)} is infinite.")
            features += own.features(column)
        x = np.stack(features, axis=1, dtype=np.float64)
        chunks = [(x[at : at + len(rows)], y) for at, rows, y in sample.chunks()]
        return with_rows(sample, lambda: iter(chunks), x.shape[1:])

    def notes(self, cells: list[Column], place: Place) -> Iterator[Note]:
        """What the user should know of how the columns were read. It quotes no cell."""
        lost, mixed = [], []
        for title, own, column in self._matched(cells):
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

    def _matched(self, cells: list[Column]) -> Iterator[tuple[str, ColumnEncoding, Column]]:
        titles = self.names or map(str, range(len(self.columns)))
        return zip(titles, self.columns, cells, strict=True)
