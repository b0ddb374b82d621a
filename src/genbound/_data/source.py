"""`Sample`: what every reader returns."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._data.labels import Array, Place, check_spellings, encode, in_order
from genbound._data.rows import Rows, check_size, count, take
from genbound._data.shaping import channels_last

Chunk = tuple[Rows, Array | None]

_FIRST_ROWS = 5


def numbered_row(row: int) -> str:
    """Where a row stands in data that has no lines."""
    return f"row {row} (counting from 0)"


def shifted(place: Place, start: int) -> Place:
    """`place` for a piece of the data that begins at row `start`."""
    return lambda row: place(start + row)


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows as they are stored. Every pass gives the same rows in the same order.

    `read` starts a pass, in chunks of (rows, labels). `known` holds the labels that are at hand
    without a pass: all of them, or for a loader those of its first batch. Unlabelled data has
    `None` for both. `place` says where a row stands, in the user's terms, and `notes` tell what was
    left out or assumed.
    """

    name: str
    n: int
    shape: tuple[int, ...]
    """Of one example as numbers. A table's does not count `row_numbers` and `aside`."""
    read: Callable[[], Iterator[Chunk]]
    known: Array | None
    columns: tuple[str, ...] | None = None
    """The tidied names of a table's features, without `row_numbers` and `aside`."""
    layout: str | None = None
    notes: tuple[Note, ...] = ()
    place: Place = numbered_row
    label: str | None = None
    """The column or key that holds the labels, if they have a name."""
    row_numbers: tuple[str, ...] = ()
    """Columns that only number the rows. They stay in the frames, for a model that names them."""
    aside: tuple[str, ...] = ()
    """Columns that say which subgroup or group a row is in. They too stay in the frames."""
    uneven: str | None = None
    """Why the rows do not make one array, where that is known without a pass."""
    written: Callable[[str], Any] | None = None
    """For a text file, a whole column as it is written there."""

    def __post_init__(self) -> None:
        check_size(self.name, self.n, self.shape)

    @property
    def natural_shape(self) -> tuple[int, ...]:
        """What a model built for this data takes: (C, H, W) for images, (d,) for tables."""
        shape = self.shape or (1,)
        if len(shape) == 2:
            return (1, *shape) if min(shape) > 1 else (max(shape),)
        if len(shape) == 3 and (self.layout == "nhwc" if self.layout else channels_last(shape)):
            return (shape[2], shape[0], shape[1])
        return shape

    @cached_property
    def first(self) -> Rows:
        """A few rows from the start, to see their form and to try a model on."""
        return take(next(self.chunks())[1], slice(_FIRST_ROWS))

    @property
    def all_known(self) -> bool:
        """Whether `known` holds every row's label."""
        return self.known is not None and len(self.known) == self.n

    @cached_property
    def known_labels(self) -> tuple[str, ...]:
        """The distinct labels among `known`."""
        if self.known is None:
            return ()
        return self._checked(encode(self.known, self.name, self.place)[0])

    def labels(self) -> tuple[str, ...]:
        """The distinct labels, sorted, as text. For a loader this takes one pass."""
        return self.known_labels if self.known is None or self.all_known else self._all_labels

    @cached_property
    def _all_labels(self) -> tuple[str, ...]:
        found: set[str] = set()
        for start, _, y in track(self.chunks(), "Reading labels"):
            assert y is not None
            found.update(encode(y, self.name, shifted(self.place, start))[0])
        return self._checked(found)

    def _checked(self, labels: Collection[str]) -> tuple[str, ...]:
        check_spellings(labels, f"the labels of {self.name}")
        return in_order(labels)

    def without_labels(self) -> "Sample":
        """The same rows as unlabelled data."""
        return replace(self, read=lambda: ((x, None) for x, _ in self.read()), known=None)

    def with_text(self, columns: Collection[str]) -> "Sample":
        """The same rows, with these columns of a text file as they are written: `01`, `NA`.

        Only an empty cell is then missing. Data that has types of its own is left as it is.
        """
        if self.written is None or not columns:
            return self
        texts = [self.written(name) for name in columns]

        def read() -> Iterator[Chunk]:
            for x, y in self.read():
                x = x.copy(deep=False)
                for text in texts:
                    x[text.name] = text  # The frame's index holds the numbers of its rows.
                yield x, y

        return replace(self, read=read)

    def chunks(self) -> Iterator[tuple[int, Rows, Array | None]]:
        """One pass: each chunk with its first row's number. It yields exactly `n` rows or fails."""
        start = 0
        for x, y in self.read():
            rows = count(x)
            if (y is not None and len(y) != rows) or start + rows > self.n:
                break
            yield start, x, y
            start += rows
        else:
            if start == self.n:
                return
        raise InputError(
            f"{self.name} did not give the {self.n:,} examples that it holds. It changed while it "
            "was read, or a collate function drops or adds rows."
        )


def with_labels(pieces: Iterable[Rows], y: Array | None) -> Iterator[Chunk]:
    """Pair successive pieces of the rows with their labels."""
    start = 0
    for x in pieces:
        stop = start + count(x)
        yield x, None if y is None else y[start:stop]
        start = stop


def check_counts(name: str, examples: int, labels: int) -> None:
    """Refuse values and labels of different lengths."""
    if examples != labels:
        raise InputError(f"{name} has {examples:,} examples but {labels:,} labels.")
