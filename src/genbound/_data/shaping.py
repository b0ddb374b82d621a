"""The fixed map (x·scale − mean)/std."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._base.text import fold, listing, quote, tidy
from genbound._data.labels import Array, Place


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
    def declared(cls, options: Any) -> Self:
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


Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Shaping:
    """How rows of one stored shape become a model's input.

    `order` gives, for each value of the flattened input, its position in the stored example.
    `mean` and `std` have one value, or one for each value of the flattened input.
    """

    stored: Shape
    columns: tuple[str, ...] | None
    input_shape: Shape
    order: Array | None
    scale: float
    mean: Array
    std: Array
    notes: tuple[Note, ...]

    def arrange(self, x: Array) -> Array:
        """Stored examples as flat rows in the model's order, their values untouched."""
        rows = x.reshape(len(x), math.prod(self.stored))
        return rows if self.order is None else rows.take(self.order, axis=1)

    def preprocess(self, rows: Array) -> Array:
        """Arranged rows as new floats, in float32 unless that would round them."""
        wide = rows.dtype.itemsize >= 4 and rows.dtype != np.float32
        double = wide and (rows.dtype.kind == "f" or np.abs(rows).max(initial=0) > 2**24)
        with np.errstate(all="ignore"):
            x: Array = rows.astype(np.float64 if double else np.float32, order="C")
            if self.scale != 1:
                x *= self.scale
            if self.mean.any():
                x -= self.mean.astype(x.dtype)
            if (self.std != 1).any():
                x /= self.std.astype(x.dtype)
        return x

    @property
    def is_identity(self) -> bool:
        """Whether no preprocessing was declared."""
        return self.scale == 1 and not self.mean.any() and bool((self.std == 1).all())

    def shaped(self, rows: Array) -> Array:
        """Arranged rows in the model's input shape. They keep their dtype unless preprocessed."""
        return (rows if self.is_identity else self.preprocess(rows)).reshape(-1, *self.input_shape)

    def finish(self, rows: Array, name: str, place: Place) -> Array:
        """Arranged rows as a new, preprocessed and finite array of the model's input shape."""
        x = self.preprocess(rows)
        finite = np.isfinite(x)
        if not finite.all():
            row, column = divmod(int(finite.argmin()), x.shape[1])
            value = rows[row, column]
            problem = (
                f"{value} overflows when preprocessed. Check the scale, mean and std"
                if np.isfinite(value)
                else f"the value is {'missing (NaN)' if np.isnan(value) else value}. "
                "Fill it in or remove the row"
            )
            raise InputError(f"{name}, {place(row)}, {self._column(column)}: {problem}.")
        return x.reshape(len(x), *self.input_shape)

    def _column(self, column: int) -> str:
        column = column if self.order is None else int(self.order[column])
        if self.columns:
            return f"column {quote(self.columns[column])}"
        if len(self.stored) > 1:
            return f"position {tuple(map(int, np.unravel_index(column, self.stored)))}"
        return f"feature {column} (counting from 0)"


def plan_shaping(
    name: str,
    stored: Shape,
    columns: tuple[str, ...] | None,
    layout: str | None,
    input_shape: Shape,
    model_columns: Sequence[str] | None,
    preprocessing: Preprocessing,
) -> Shaping:
    """Work out how the stored examples fit the model, or say why they do not."""
    size = math.prod(input_shape)
    order = np.arange(math.prod(stored))
    if columns and model_columns:
        order = np.array(_match_columns(name, columns, model_columns))
    if len(order) != size:
        named = f" Its columns are {listing(columns)}." if columns else ""
        raise _mismatch(name, stored, input_shape, named)
    moved, channels, notes = _move_channels(name, order.reshape(stored), layout, input_shape)
    order = moved.reshape(-1)
    return Shaping(
        stored,
        columns,
        input_shape,
        None if np.array_equal(order, np.arange(size)) else order,
        preprocessing.scale,
        _spread("mean", preprocessing.mean, moved.shape, channels),
        _spread("std", preprocessing.std, moved.shape, channels),
        notes,
    )


def channels_last(shape: Shape) -> bool:
    """Whether an image's shape can only be (H, W, C)."""
    return shape[-1] <= 4 < shape[0] or shape[-1] == 1 < shape[0]


def find_columns(columns: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """The position of each of the model's columns among the data's, or `None` where it lacks one.

    Letter case, spaces, underscores and hyphens count only where they tell two names apart.
    """
    distinct = all(len(set(map(fold, names))) == len(names) for names in (columns, wanted))
    key = fold if distinct else tidy
    position = {key(column): index for index, column in enumerate(columns)}
    return [position.get(key(column)) for column in wanted]


def _match_columns(name: str, columns: Sequence[str], wanted: Sequence[str]) -> list[int]:
    found = find_columns(columns, wanted)
    missing = [column for column, at in zip(wanted, found, strict=True) if at is None]
    extra = [columns[at] for at in sorted(set(range(len(columns))).difference(found))]
    if missing or extra:
        problems = [f"it lacks {listing(missing)}"] if missing else []
        problems += [f"the model does not take {listing(extra)}"] if extra else []
        raise InputError(
            f"The columns of {name} are not the model's: {', and '.join(problems)}. "
            f"Rename or remove columns, or name the label column with {argument('label')}."
        )
    return [at for at in found if at is not None]


def _move_channels(
    name: str, example: Array, layout: str | None, target: Shape
) -> tuple[Array, int | None, tuple[Note, ...]]:
    """One example with its values in the model's order, its channel axis if known, and notes."""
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
                f"of {name} were put first, as in PyTorch. Leave out "
                f"{argument('layout')} to keep them last."
            )
            return first, 0, (Note("channels-first", message),) if unsure else ()
        if fits_last:
            return last, 2, ()
        raise _mismatch(
            name, example.shape, target, f" Is {argument('layout', layout)} how it is stored?"
        )
    if not _regrouped(example.shape, target):
        hint = ""
        if example.ndim == 3 and _regrouped(example.transpose(2, 0, 1).shape, target):
            hint = f" If the data has its channels last, pass {argument('layout', 'nhwc')}."
        elif example.ndim == 3 and _regrouped(example.transpose(1, 2, 0).shape, target):
            hint = f" If the data has its channels first, pass {argument('layout', 'nchw')}."
        raise _mismatch(name, example.shape, target, hint)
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


def _mismatch(name: str, stored: Shape, target: Shape, hint: str) -> InputError:
    return InputError(
        f"An example of {name} has shape {stored}, but the model takes {target}.{hint}"
    )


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
