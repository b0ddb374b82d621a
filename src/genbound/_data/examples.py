"""A sample as numbers of the shape that a model takes, after the declared preprocessing."""

import hashlib
import json
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt
from genbound._base.options import DataOptions
from genbound._base.progress import track
from genbound._base.text import fold, listing, quote, tidy
from genbound._data.labels import Array, ClassList, choose_classes, encode, output_indices
from genbound._data.rows import (
    Rows,
    Sample,
    channels_last,
    chunk_rows,
    is_table,
    join,
    numbers,
    shifted,
    take,
)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Preprocessing:
    """(x·scale − mean)/std. `mean` and `std` hold one number, or one per channel or column."""

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @classmethod
    def parse(cls, scale: Any = None, mean: Any = None, std: Any = None) -> Self:
        """Read each of the three from `None`, a number, a sequence or "a,b,c".

        >>> Preprocessing.parse(0.5, "1, 2", 4)
        Preprocessing(scale=0.5, mean=(1.0, 2.0), std=(4.0,))
        """
        scales, spread = _numbers("scale", scale, 1.0), _numbers("std", std, 1.0)
        if len(scales) != 1 or scales[0] == 0:
            raise InputError(f"{argument('scale')} must be one number other than 0, not {scale!r}.")
        if min(spread) <= 0:
            raise InputError(f"{argument('std')} must be above 0, not {min(spread)!r}.")
        return cls(scales[0], _numbers("mean", mean, 0.0), spread)

    @classmethod
    def declared(cls, options: DataOptions) -> Self:
        """The scale, mean and std among the options."""
        return cls.parse(options.get("scale"), options.get("mean"), options.get("std"))

    @property
    def is_identity(self) -> bool:
        """Whether it leaves every value as it is."""
        return self.scale == 1 and set(self.mean) == {0} and set(self.std) == {1}


def _numbers(flag: str, given: Any, default: float) -> tuple[float, ...]:
    if given is None:
        return (default,)
    try:
        parts = given.strip("()[] ").split(",") if isinstance(given, str) else np.ravel(given)
        numbers = tuple(map(float, parts))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(
            f"{argument(flag)} takes finite numbers, as in 0.5 or 0.4,0.5,0.6, not {given!r}."
        )
    return numbers


_AS_STORED = Preprocessing()


class Batch(NamedTuple):
    """Inputs `x`, ready for the model and free to be changed, and their output indices `y`.

    `values` holds the same examples as flat rows before preprocessing.
    """

    x: Array
    y: NDArray[np.int64]
    values: Array


@dataclass(frozen=True, eq=False)
class Examples:
    """A sample as one model takes it.

    `order` gives, for each value of the flattened input, its position in the stored example.
    `mean` and `std` have one value, or one for each value of the flattened input. `columns` are the
    names in input order, and `classes` the labels in output order.
    """

    sample: Sample
    input_shape: Shape
    order: Array | None
    preprocessing: Preprocessing
    mean: Array
    std: Array
    columns: tuple[str, ...] | None
    notes: tuple[Note, ...]
    classes: tuple[str, ...] = ()

    @property
    def n(self) -> int:
        return self.sample.n

    def alike(self, other: Sample) -> "Examples":
        """Another sample with the same classes, column order, input shape and preprocessing."""
        return bind(
            other,
            input_shape=self.input_shape,
            model_classes=self.classes,
            model_columns=self.columns,
            preprocessing=self.preprocessing,
        )

    def arrange(self, rows: Rows, start: int) -> Array:
        """The stored rows from `start` on, flat and in the model's order. No value changes."""
        x = as_numbers(self.sample, rows, start)
        x = x.reshape(len(x), -1)
        return x if self.order is None else x.take(self.order, axis=1)

    def preprocess(self, values: Array) -> Array:
        """Arranged rows as new floats, in float32 unless that would round them."""
        wide = values.dtype.itemsize >= 4 and values.dtype != np.float32
        double = wide and (values.dtype.kind == "f" or np.abs(values).max(initial=0) > 2**24)
        with np.errstate(all="ignore"):
            x: Array = values.astype(np.float64 if double else np.float32, order="C")
            if self.preprocessing.scale != 1:
                x *= self.preprocessing.scale
            if self.mean.any() or (self.std != 1).any():
                x -= self.mean.astype(x.dtype)
                x /= self.std.astype(x.dtype)
        return x

    def finite(self, values: Array, start: int) -> Array:
        """Arranged rows, preprocessed and shaped. A cell that is not finite is refused by name."""
        x = self.preprocess(values)
        if (finite := np.isfinite(x)).all():
            return x.reshape(len(x), *self.input_shape)
        row, column = divmod(int(finite.argmin()), x.shape[1])
        if np.isfinite(value := values[row, column]):
            problem = f"{value} overflows when preprocessed. Check the scale, mean and std"
        else:
            shown = "missing (NaN)" if np.isnan(value) else value
            problem = f"the value is {shown}. Fill it in or remove the row"
        sample, column = self.sample, column if self.order is None else int(self.order[column])
        if sample.columns:
            cell = f"column {quote(sample.columns[column])}"
        elif len(sample.shape) > 1:
            cell = f"position {tuple(map(int, np.unravel_index(column, sample.shape)))}"
        else:
            cell = f"feature {column} (counting from 0)"
        raise InputError(f"{sample.name}, {sample.place(start + row)}, {cell}: {problem}.")

    def batches(self, size: int) -> Iterator[Batch]:
        """Every example once, in the stored order, `size` at a time and then the rest."""
        waiting: list[tuple[Array, Array]] = []
        done = 0
        for start, rows, labels in self.sample.chunks():
            values = self.arrange(rows, start)
            y = np.full(len(values), -1, np.int64)
            if labels is not None:
                y = chunk_indices(self.sample, self.classes, labels, start)
            waiting.append((values, y))
            read = start + len(y)
            while read - done >= size or done < read == self.n:
                joined = join(waiting)
                values, y = take(joined, slice(size))
                waiting = [take(joined, slice(size, None))] if read - done > size else []
                yield Batch(self.finite(values, done), y, values)
                done += len(y)

    def arrays(self) -> tuple[Array, NDArray[np.int64]]:
        """All inputs and output indices, in memory. An unlabelled row has the index −1."""
        y, start = np.empty(self.n, np.int64), 0
        for batch in self._whole_pass():
            if not start:
                x = np.empty((self.n, *self.input_shape), batch.x.dtype)
            rows = slice(start, start + len(batch.y))
            x[rows], y[rows], start = batch.x, batch.y, rows.stop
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


def bind(
    sample: Sample,
    *,
    input_shape: Sequence[int] | None = None,
    outputs: int | None = None,
    classes: ClassList | None = None,
    model_classes: ClassList | None = None,
    model_columns: Sequence[str] | None = None,
    preprocessing: Preprocessing = _AS_STORED,
) -> Examples:
    """Fit a sample to a model, or say why it does not fit.

    `classes` is the user's list of labels in output order, and `model_classes` the model's own.
    A model that is yet to be built has no `input_shape` or `outputs`, and gets both from the data.
    """
    shape = tuple(input_shape or sample.natural_shape)
    try:
        as_numbers(sample, sample.first, 0)  # Refuses text now, not in the middle of the work.
        examples = in_shape(sample, shape, model_columns, preprocessing)
        names, notes = choose_classes(sample, outputs, classes, model_classes)
        output_indices(sample, names, sample.known_labels)
    except InputError as error:
        raise with_notes(str(error), sample) from None
    return replace(examples, classes=names, notes=(*sample.notes, *examples.notes, *notes))


def with_notes(message: str, sample: Sample) -> InputError:
    """A refusal that also tells what the reader left out or assumed, which is often the cause."""
    return InputError(" ".join([message, *(note.message for note in sample.notes)]))


def model_inputs(
    sample: Sample, *, input_shape: Shape, model_columns: Sequence[str] | None = None
) -> Array:
    """All of a sample's examples without their labels, shaped and checked as `bind` would."""
    if (shape := (sample.n, *sample.shape)) == input_shape and sample.n > 1:
        raise InputError(
            f"{sample.name} has shape {shape}, that of one example. Pass a batch, as in x[None]."
        )
    sample = replace(sample.without_labels(), decoded=False)
    return in_shape(sample, input_shape, model_columns).arrays()[0]


def class_indices(sample: Sample, classes: Sequence[str]) -> NDArray[np.int64]:
    """Each row's class, by its position in `classes`."""
    labels = ((start, y) for start, _, y in sample.chunks() if y is not None)
    return np.concatenate([chunk_indices(sample, classes, y, start) for start, y in labels])


def chunk_indices(sample: Sample, classes: Sequence[str], y: Array, start: int) -> Array:
    """The positions in `classes` of the labels `y`, which begin at the sample's row `start`."""
    found = encode(y, sample.name, shifted(sample.place, start))
    return np.array(output_indices(sample, classes, found.values), np.int64).take(found.codes)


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
    if x.shape[1:] != sample.shape:
        raise InputError(
            f"{sample.name}, {sample.place(start)}: the example has shape {x.shape[1:]}, and other "
            "examples do not. All need one shape."
        )
    return x


def in_shape(
    sample: Sample,
    input_shape: Shape,
    model_columns: Sequence[str] | None = None,
    preprocessing: Preprocessing = _AS_STORED,
) -> Examples:
    """Work out how the stored values become a model's input, or say why they do not."""
    named = tuple(map(str, model_columns or ()))
    stored = value_order(sample, input_shape, named).reshape(sample.shape)
    moved, channels, notes = _move_channels(sample, stored, input_shape)
    order = moved.reshape(-1)
    mean = _spread("mean", preprocessing.mean, moved.shape, channels)
    std = _spread("std", preprocessing.std, moved.shape, channels)
    if sample.decoded and stored.ndim == len(stored) == 3 and len(input_shape) == 1:
        doubt(
            "channel-order",
            f"The model takes flat rows, and the colour pictures in {sample.name} can be "
            "flattened in two ways. PyTorch's was used, one channel after the other.",
            f"If that is right, pass {argument('layout', 'nchw')}. If the model learnt from "
            "Pillow's or OpenCV's arrays, save the pictures as such arrays in an .npz file.",
        )
    moves = None if np.array_equal(order, np.arange(len(order))) else order
    columns = named or sample.columns
    return Examples(sample, input_shape, moves, preprocessing, mean, std, columns, notes)


def value_order(sample: Sample, input_shape: Shape, model_columns: Sequence[str] | None) -> Array:
    """The position in a stored example of each of the model's columns. None may be left over."""
    order, columns = np.arange(math.prod(sample.shape)), sample.columns
    if columns and model_columns:
        found = find_columns(columns, model_columns)
        lacking = [name for name, at in zip(model_columns, found, strict=True) if at is None]
        extra = [columns[at] for at in sorted(set(range(len(columns))).difference(found))]
        if lacking or extra:
            raise other_columns(sample, lacking, extra)
        order = np.array(found)
    if len(order) != math.prod(input_shape):
        raise _mismatch(sample, input_shape)
    return order


def other_columns(
    sample: Sample, lacking: Sequence[str], extra: Sequence[str] = (), model: str = "the model"
) -> InputError:
    """The refusal of a table whose columns are not those that the model names."""
    problems = [f"the data lacks {listing(lacking)}"] if lacking else []
    problems += [f"the model does not take {listing(extra)}"] if extra else []
    return InputError(
        f"The columns of {sample.name} are not those of {model}: {', and '.join(problems)}. "
        f"Check their names, and which ones {argument('label')} and {argument('drop')} take away."
    )


def find_columns(columns: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """The position of each of the model's columns among the data's, or `None` where it lacks one.

    Letter case, spaces, underscores and hyphens count only where they tell two names apart.
    """
    distinct = all(len(set(map(fold, names))) == len(names) for names in (columns, wanted))
    key = fold if distinct else tidy
    position = {key(column): index for index, column in enumerate(columns)}
    return [position.get(key(column)) for column in wanted]


def _move_channels(
    sample: Sample, example: Array, target: Shape
) -> tuple[Array, int | None, tuple[Note, ...]]:
    """One example with its values in the model's order, its channel axis if known, and notes."""
    layout = sample.layout
    flat = sum(length > 1 for length in target) <= 1 and example.shape != target
    if layout and len(target) == 3 and not flat and example.ndim < 3:
        # Flat rows or grey images: give them the model's three axes, in the stated layout.
        c, h, w = (target[2], *target[:2]) if channels_last(target) else target
        image = (c, h, w) if layout == "nchw" else (h, w, c)
        if _regrouped(example.shape, image):
            example = example.reshape(image)
    if layout and example.ndim == 3:
        first = example if layout == "nchw" else example.transpose(2, 0, 1)
        last = first.transpose(1, 2, 0)
        fits_first, fits_last = _regrouped(first.shape, target), _regrouped(last.shape, target)
        if fits_first:
            unsure = fits_last and layout == "nhwc" and not np.array_equal(first.flat, last.flat)
            message = (
                f"The model's input shape {target} does not show where its channels are, so those "
                f"of {sample.name} were put first, as in PyTorch. Leave out "
                f"{argument('layout')} to keep them last."
            )
            return first, 0, (Note("channels-first", message),) if unsure else ()
        if fits_last:
            return last, 2, ()
    if (layout and example.ndim == 3) or not _regrouped(example.shape, target):
        raise _mismatch(sample, target)
    if example.ndim <= len(target):
        example = example.reshape(target)
    shape = example.shape
    if len(shape) < 2 or shape[0] == shape[-1] > 1:
        return example, None, ()
    return example, len(shape) - 1 if channels_last(shape) else 0, ()


def _regrouped(one: Shape, other: Shape) -> bool:
    """Whether two shapes differ only by unit axes and by neighbouring axes run together."""
    a, b = ({1, *accumulate(shape, operator.mul)} for shape in (one, other))
    return max(a) == max(b) and (a <= b or b <= a)


def _mismatch(sample: Sample, target: Shape) -> InputError:
    message = f"An example of {sample.name} has shape {sample.shape}, but the model takes {target}."
    if sample.columns:
        message += f" Its columns are {listing(sample.columns)}."
    elif len(sample.shape) == 3 and sorted(sample.shape) == sorted(target):
        last, first = argument("layout", "nhwc"), argument("layout", "nchw")
        message += f" If the data has its channels last, pass {last}, and if first, pass {first}."
    return InputError(message)


def _spread(flag: str, values: tuple[float, ...], shape: Shape, channels: int | None) -> Array:
    """`values` as one number, or one for each value of an example."""
    size = math.prod(shape)
    if len(values) in (1, size):
        return np.array(values)
    if channels is not None and len(values) == shape[channels]:
        along = [-1 if axis == channels else 1 for axis in range(len(shape))]
        return np.broadcast_to(np.reshape(values, along), shape).reshape(-1)
    per_channel = "" if channels is None else f", one per channel ({shape[channels]})"
    hint = f" Say where the channels are with {argument('layout')}." if len(shape) == 3 else ""
    raise InputError(
        f"{argument(flag)} has {len(values)} numbers, but an example has shape {shape}. Give "
        f"one number{per_channel} or one per column ({size:,}).{hint}"
    )
