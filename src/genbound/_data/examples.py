"""A sample read as numbers, for graphs and for training: batches of inputs and output indices."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.text import tidy
from genbound._data.arrays import numbers
from genbound._data.labels import Array, ClassList, choose_classes, encode, output_indices
from genbound._data.rows import Rows, Sample, chunk_rows, is_table, shifted
from genbound._data.sample import check_layout
from genbound._data.shaping import Preprocessing, Shaping

_AS_STORED = Preprocessing()


@dataclass(frozen=True, eq=False)
class Batch:
    """Inputs `x`, ready for the model and free to be changed, and their output indices `y`.

    `values` holds the same examples as flat rows before preprocessing.
    """

    x: Array
    y: NDArray[np.int64]
    values: Array


@dataclass(frozen=True, eq=False)
class Examples:
    """A sample as one model takes it.

    `classes` are the labels in output order, and `columns` the names in input order. `notes`
    holds the sample's own notes and what was assumed in fitting it to the model.
    """

    sample: Sample
    classes: tuple[str, ...]
    columns: tuple[str, ...] | None
    preprocessing: Preprocessing
    shaping: Shaping
    notes: tuple[Note, ...]

    @property
    def n(self) -> int:
        """The number of examples."""
        return self.sample.n

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example of a batch."""
        return self.shaping.input_shape

    def alike(self, other: Sample) -> "Examples":
        """Another sample with the same classes, column order, input shape and preprocessing."""
        return bind(
            other,
            input_shape=self.input_shape,
            outputs=len(self.classes),
            model_classes=self.classes,
            model_columns=self.columns,
            preprocessing=self.preprocessing,
        )

    def batches(self, size: int) -> Iterator[Batch]:
        """Every example once, in the stored order, `size` at a time and then the rest."""
        sample, start = self.sample, 0
        for stored, labels in _resized(sample, size):
            place = shifted(sample.place, start)
            values = self.shaping.arrange(stored)
            names, codes = encode(labels, sample.name, place)
            y = np.array(output_indices(sample, self.classes, names), np.int64)[codes]
            yield Batch(self.shaping.finish(values, sample.name, place), y, values)
            start += len(y)

    def arrays(self) -> tuple[Array, NDArray[np.int64]]:
        """All inputs and output indices, in memory."""
        x, y, start = None, np.empty(self.n, np.int64), 0
        for batch in self._whole_pass():
            if x is None:
                x = self._room(batch.x.dtype)
            rows = slice(start, start + len(batch.y))
            x[rows], y[rows], start = batch.x, batch.y, rows.stop
        assert x is not None  # A sample is never empty.
        return x, y

    def digest(self) -> str:
        """SHA-256 of the values before preprocessing, and of the labels, in row order.

        Values count as float64 in the model's order and labels as text, so the file's format,
        its dtype and the order of its named columns make no difference.
        """
        values, labels = hashlib.sha256(), hashlib.sha256()
        lines = [json.dumps(label).encode() + b"\n" for label in self.classes]
        for batch in self._whole_pass():
            values.update(np.add(batch.values, 0.0, dtype=np.float64, order="C").data)
            labels.update(b"".join([lines[index] for index in batch.y.tolist()]))
        return hashlib.sha256(values.digest() + labels.digest()).hexdigest()

    def _whole_pass(self) -> Iterator[Batch]:
        size = chunk_rows(self.input_shape)
        return track(self.batches(size), "Reading data", -(-self.n // size))

    def _room(self, dtype: np.dtype[Any]) -> Array:
        try:
            return np.empty((self.n, *self.input_shape), dtype)
        except MemoryError as error:
            raise InputError(f"{self.sample.name} does not fit in memory: {error}.") from error


def bind(
    sample: Sample,
    *,
    input_shape: Sequence[int],
    outputs: int | None,
    classes: ClassList | None = None,
    model_classes: ClassList | None = None,
    model_columns: Sequence[str] | None = None,
    preprocessing: Preprocessing = _AS_STORED,
) -> Examples:
    """Fit a sample to a model, or say why it does not fit.

    `classes` is the user's list of labels in output order, and `model_classes` the model's own.
    `outputs=None` means that the model is yet to be built, so its classes come from the data.
    """
    named = None if model_columns is None else tuple(map(str, model_columns))
    try:
        as_numbers(sample, sample.first, 0)  # Refuses text now, not in the middle of the work.
        shaping = sample.shaping(input_shape, named, preprocessing)
        names, notes = choose_classes(sample, outputs, classes, model_classes)
        output_indices(sample, names, sample.known_labels)
    except InputError as error:
        # What the reader left out or assumed is often the cause.
        raise InputError(" ".join([str(error), *(n.message for n in sample.notes)])) from None
    notes = (*sample.notes, *shaping.notes, *notes)
    return Examples(sample, names, named or sample.columns, preprocessing, shaping, notes)


def model_inputs(
    sample: Sample,
    *,
    input_shape: Sequence[int],
    model_columns: Sequence[str] | None = None,
    layout: str | None = None,
) -> Array:
    """All of a sample's examples, labelled or not, shaped and checked as `bind` would."""
    name, target = sample.name, tuple(input_shape)
    if (sample.n, *sample.shape) == target and sample.n > 1:
        raise InputError(
            f"{name} has shape {target}, that of one example. Pass a batch, as in x[None]."
        )
    sample = replace(sample, layout=sample.layout or check_layout(layout), decoded=False)
    shaping = sample.shaping(target, model_columns, _AS_STORED)
    values = np.concatenate([as_numbers(sample, rows, at) for at, rows, _ in sample.chunks()])
    return shaping.finish(shaping.arrange(values), name, sample.place)


def features_of(sample: Sample, rows: Rows) -> Rows:
    """Rows of the sample without the columns that are no features."""
    others = {tidy(title) for title in (*sample.row_numbers, *sample.aside)}
    if not others or not is_table(rows):
        return rows
    return rows.loc[:, [tidy(str(title)) not in others for title in rows.columns]]


def as_numbers(sample: Sample, rows: Rows, start: int) -> Array:
    """The sample's rows from `start` on as an array of its shape, or an error that names a cell."""
    if sample.uneven:
        raise InputError(sample.uneven)
    x = numbers(features_of(sample, rows), sample.name, shifted(sample.place, start))
    if isinstance(rows, list) and x.shape[1:] != sample.shape:
        raise InputError(f"The examples of {sample.name} differ in shape. All need one shape.")
    if x.shape[1:] != sample.shape:
        raise InputError(
            f"{sample.name}, {sample.place(start)}: the example has shape {x.shape[1:]}, but "
            f"the first has {sample.shape}. All examples need one shape."
        )
    return x


def _resized(sample: Sample, size: int) -> Iterator[tuple[Array, Array]]:
    """The sample's chunks, cut and joined to `size` rows each."""
    held: list[tuple[Array, Array]] = []
    count = 0
    for start, rows, y in sample.chunks():
        assert y is not None
        x = as_numbers(sample, rows, start)
        while len(x):
            taken = min(size - count, len(x))
            held.append((x[:taken], y[:taken]))
            x, y, count = x[taken:], y[taken:], count + taken
            if count == size:
                yield _joined(held)
                held, count = [], 0
    if held:
        yield _joined(held)


def _joined(pieces: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    if len(pieces) == 1:
        return pieces[0]
    return np.concatenate([x for x, _ in pieces]), np.concatenate([y for _, y in pieces])
