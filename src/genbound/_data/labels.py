"""Labels as text, whatever the file's format, and which output of a model each stands for.

The numbers that a single cell may stand for are here too, since they need no reader of tables.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt
from genbound._base.text import listing, tidy

if TYPE_CHECKING:
    from genbound._data.rows import Sample

Array = NDArray[Any]
Place = Callable[[int], str]
ClassList = str | Iterable[object]

MAX_CLASSES = 100_000

_WHOLE = re.compile(r"[+-]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[+-]?[0-9]{1,15}\.[0-9]*([eE][+-]?[0-9]{1,2})?")
# A terminal's colour codes, invisible characters, and what stands between words.
_IGNORED = re.compile(r"\x1b\[[0-9;]*m|[\s\0_\u200b\ufeff]+|(?<=[^\W\d])-(?=[^\W\d])")
_TRUTHS = {"true": "1", "false": "0"}


def label_text(value: object) -> str:
    """A label's one spelling. A missing label is the empty string.

    >>> [label_text(value) for value in (1.0, "+1", "1.0", " cat ", "TRUE", float("nan"), "NA")]
    ['1', '1', '1', 'cat', 'True', '', 'NA']
    """
    if value is None:
        return ""
    if isinstance(value, float | np.floating):
        if not np.isfinite(value):
            return ""
        return str(int(value)) if value == int(value) else str(value)
    text = tidy(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))
    number = text.replace("−", "-")
    if _WHOLE.fullmatch(number):
        return str(int(number))
    if _DECIMAL.fullmatch(number) and float(number).is_integer():
        return str(int(float(number)))
    return text.capitalize() if text.lower() in ("true", "false") else text


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    """Distinct labels, sorted: whole numbers by value, then the others as text."""
    return tuple(
        sorted(set(labels), key=lambda s: (0, int(s), "") if _WHOLE.fullmatch(s) else (1, 0, s))
    )


def flat_labels(y: Array, name: str, place: Place) -> Array:
    """One label per row, from a vector, a single column or one-hot rows."""
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf":
        one_hot = ((y == 1).sum(axis=1) == 1) & ((y != 0).sum(axis=1) == 1)
        if not one_hot.all():
            raise InputError(
                f"{name}: the labels have {y.shape[1]} columns, but {place(int(one_hot.argmin()))} "
                "is not one-hot. Each example needs exactly one class."
            )
        return np.asarray(y.argmax(axis=1))
    if y.ndim == 0 or y.size != len(y) or y.dtype.kind not in "biufUSOT":
        raise InputError(
            f"{name}: the labels are {y.dtype} of shape {y.shape}. Give one whole number or "
            "string per example, or one-hot rows."
        )
    return y.reshape(-1)


@dataclass(frozen=True, eq=False)
class Membership:
    """The different values of a column, as sorted text, and each row's place among them.

    The value of a blank cell is the empty string.
    """

    name: str
    values: tuple[str, ...]
    codes: Array

    @classmethod
    def of(cls, name: str, cells: Array) -> Self:
        """The values of these cells, each spelt as `label_text` spells it."""
        import pandas as pd

        unusual = cells.dtype.kind == "T" or not cells.dtype.isnative  # pandas cannot hash these.
        if cells.dtype == object and pd.api.types.infer_dtype(cells).startswith("mixed"):
            # pandas would take True for 1, and cannot hash a list.
            cells = np.array([x if isinstance(x, str) else label_text(x) for x in cells], object)
        codes, found = pd.factorize(cells.astype(object) if unusual else cells)
        check_zeros(found, name)
        texts = [label_text(value) for value in found] + [""] * bool((codes < 0).any())
        places = {text: place for place, text in enumerate(in_order(texts))}
        return cls(name, tuple(places), np.array([places[text] for text in texts])[codes])

    @property
    def names(self) -> tuple[str, ...]:
        """The values that are not blank."""
        return tuple(filter(None, self.values))

    @property
    def filled(self) -> Array | None:
        """The rows that are not blank, or `None` if that is all of them."""
        return ~self.has("") if "" in self.values else None

    def has(self, *wanted: str) -> Array:
        """Whether each row has one of these values."""
        return self.mapped({value: value in wanted for value in self.values})

    def mapped(self, new: Mapping[str, Any], default: Any = None) -> Array:
        """What `new` gives for each row's value."""
        return np.array([new.get(value, default) for value in self.values]).take(self.codes)

    def cells(self) -> Array:
        """Each row's value."""
        return np.array(self.values, object).take(self.codes)


def encode(y: Array, name: str, place: Place) -> Membership:
    """The labels of the data `name`. Every row needs one."""
    found = Membership.of(f"the labels of {name}", y)
    if len(found.values) > MAX_CLASSES:
        raise InputError(
            f"{name} has {len(found.values):,} different labels; the limit is {MAX_CLASSES:,}. "
            "genbound bounds classifiers: are these measurements or identifiers?"
        )
    if found.filled is not None:
        raise InputError(
            f"{name}, {place(int(found.filled.argmin()))}: the label is missing or not finite. "
            "Fill it in or remove the row."
        )
    return found


def check_spellings(values: Iterable[str], what: str) -> None:
    """Refuse labels, subgroups or groups that are probably one value spelt in two ways."""
    spellings: dict[str, list[str]] = {}
    for value in dict.fromkeys(values):
        key = _IGNORED.sub("", normalize("NFKC", value).casefold()).strip("'\"")
        key = _TRUTHS.get(key, key.removesuffix(".") or key)
        spellings.setdefault(key, []).append(value)
    # Single letters, and ids of random letters, differ in case on purpose.
    alike = [same for same in spellings.values() if len(same) > 1]
    letters = sum(len(same[0]) == 1 for same in alike)
    if alike and not (letters == len(alike) > 5 or len(alike) < len(spellings) / 10_000):
        doubt(
            "similar-labels",
            f"Some values of {what} differ only in spelling, and are counted as different.",
            f"For example, there are {listing(alike[0])}. Spell each value in one way.",
        )


def check_zeros(values: Collection[object], what: str) -> None:
    """Refuse codes such as 038 beside 38 in one column, which `label_text` makes one label."""
    if len(values) > MAX_CLASSES:
        return
    codes = [x for x in values if isinstance(x, str) and x.isdecimal()]
    if len({code.lstrip("0") for code in codes}) < len(codes):
        doubt(
            "similar-labels",
            f"Some values of {what} differ only in leading zeros, and are counted as the same.",
            "If they are different codes, put a letter in front of each.",
        )


GROUP_MARKS = " \u00a0\u202f\u2009'’"


def _pattern(decimal: str, group: str) -> str:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{group}{GROUP_MARKS}]\d{{3}})+|\d+)"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)"
    return rf"^(?i:[+−-]?{digits}(?:e[+−-]?\d+)?|[+−-]?inf|true|false)$"


NUMBER_FORMS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@lru_cache(maxsize=2**12)
def is_number(cell: str) -> bool:
    """Whether a cell is a finite number with either decimal mark, or a truth value."""
    cell = cell.strip()
    return cell.lower() != "inf" and any(re.match(form, cell) for form in NUMBER_FORMS.values())


def number_values(cell: str) -> set[float]:
    """The numbers that one cell may stand for, by each decimal mark that fits it.

    >>> [sorted(number_values(cell)) for cell in ("−1.234,5", "1,234", "1,2,3")]
    [[-1234.5], [1.234, 1234.0], []]
    """
    cell = cell.strip()
    if not re.search("[0-9]", cell):
        return set()
    marks = [mark for mark, form in NUMBER_FORMS.items() if re.match(form, cell, re.ASCII)]
    ungrouped = (re.sub(f"[{'.,'.replace(mark, '')}{GROUP_MARKS}]", "", cell) for mark in marks)
    return {float(text.replace(",", ".").replace("−", "-")) for text in ungrouped}


def cell_number(cell: Any) -> float | None:
    """The number in a cell as programs write it, or in a percentage. Otherwise `None`.

    >>> [cell_number(cell) for cell in ("2.5", "37%", "12,5 %", "1,234", "x")]
    [2.5, 0.37, 0.125, None, None]
    """
    if isinstance(cell, str) and cell.rstrip().endswith("%"):
        values = number_values(cell.rstrip()[:-1])
        return min(values) / 100 if values else None
    try:
        return float(cell)
    except (TypeError, ValueError, OverflowError):
        return None


SYNONYMS = {"False": "0", "True": "1", "0": "False", "1": "True"}


def shared_classes(*samples: "Sample") -> tuple[str, ...]:
    """One class list for several samples: every label that occurs in any of them."""
    return in_order(label for sample in samples for label in sample.labels())


def choose_classes(
    sample: "Sample", outputs: int | None, given: ClassList | None, named: ClassList | None
) -> tuple[tuple[str, ...], tuple[Note, ...]]:
    """The labels in output order: the user's, the model's, the indices, or the data's own."""
    count = None if outputs is None else max(outputs, 2)
    users = parse_classes(argument("classes"), given, count)
    models = parse_classes("The model's class list", named, count)
    if users and models and users != models and set(users) == set(models):
        raise InputError(
            f"{argument('classes')} gives the order {listing(users)}, but the model's outputs are "
            f"{listing(models)}. Leave it out."
        )
    if classes := users or models:
        return classes, ()
    return _from_data(sample) if count is None else _by_index(sample, count)


def positions(classes: Iterable[str]) -> dict[str, int]:
    """Each class's output. Where the classes are 0 and 1, False and True stand for them."""
    index = {label: position for position, label in enumerate(classes)}
    if set(index) in ({"0", "1"}, {"False", "True"}):
        index |= {SYNONYMS[label]: position for label, position in index.items()}
    return index


def output_indices(sample: "Sample", classes: Sequence[str], labels: Iterable[str]) -> list[int]:
    """The output of each of `labels`, or an error that lists the labels without one."""
    index = positions(classes)
    try:
        return [index[label] for label in labels]
    except KeyError:
        found = sample.labels()
    unknown = [label for label in found if label not in index]
    example = ",".join(found)
    usable = len(found) == len(classes) and len(example) < 200 and example.isprintable()
    raise InputError(
        f"{sample.name} has labels that are not among the model's classes: {listing(unknown)}. The "
        f"classes are {listing(classes)}, so there are {len(found):,} labels for {len(classes):,} "
        f"classes. If the model and {argument('label')} are the right ones, list the labels in the "
        f"order of the model's outputs, as in {argument('classes', example if usable else 'a,b')}."
    )


def parse_classes(
    what: str, classes: ClassList | None, count: int | None = None
) -> tuple[str, ...] | None:
    """A list of labels, or "a,b,c", as text. `count` is how many there must be."""
    if classes is None:
        return None
    if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset):
        raise InputError(f"{what} must list the labels in output order, not be {classes!r}.")
    items = classes.split(",") if isinstance(classes, str) else classes
    names = tuple(label_text(item.item() if hasattr(item, "item") else item) for item in items)
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise InputError(f"{what} names {listing(repeated)} more than once.")
    if "" in names or len(names) < 2:
        raise InputError(f"{what} needs two or more labels, none empty; it has {listing(names)}.")
    if count is not None and len(names) != count:
        raise InputError(f"{what} names {len(names)} classes, but the model has {count}.")
    return names


def _by_index(sample: "Sample", count: int) -> tuple[tuple[str, ...], tuple[Note, ...]]:
    """The classes of a model that names none: labels are output indices, or signs."""
    labels = sample.known_labels
    if count == 2 and set(labels) <= {"-1", "1"}:
        labels = sample.labels()  # A loader's first batch does not settle it.
    if count == 2 and "-1" in labels and set(labels) <= {"-1", "1"}:
        message = (
            f"The label −1 of {sample.name} stands for the model's first class, and +1 for its "
            "second class or a positive score."
        )
        return ("-1", "1"), (Note("signed-labels", message),)
    classes = tuple(map(str, range(count)))
    # If "1" is the least label, the labels may count from 1 and their last class be absent.
    if labels[:1] == ("1",) and sample.labels()[0] == "1" and sample.labels()[-1] in classes:
        doubt(
            "labels-from-one",
            f"No example of {sample.name} has the label 0, so its labels may count from 1 where "
            "the model's outputs count from 0.",
            f"List the labels in the order of the outputs with {argument('classes')}.",
        )
    return classes, ()


def _from_data(sample: "Sample") -> tuple[tuple[str, ...], tuple[Note, ...]]:
    """The classes of a model that is yet to be built."""
    labels = sample.labels()
    if len(labels) < 2:
        raise InputError(
            f"Every example of {sample.name} has the label {listing(labels)}, and a classifier "
            f"needs two classes. Check {argument('label')}, or list all classes with "
            f"{argument('classes')}."
        )
    fractions = any(re.fullmatch(r"-?\d*[.,]\d+([eE][+-]?\d+)?", label) for label in labels)
    if fractions or len(labels) > max(20, sample.n / 2):
        raise InputError(
            f"The labels of {sample.name} look like measurements or identifiers, not classes: "
            f"{listing(labels, 5)}. Name the label column with {argument('label')} or, if they are "
            f"classes, list them with {argument('classes')}."
        )
    if sample.known is None or not sample.all_known:
        return labels, ()
    codes = encode(sample.known, sample.name, sample.place).codes
    if single := np.count_nonzero(np.bincount(codes) == 1):
        message = f"{single:,} of the classes of {sample.name} have only one example."
        return labels, (Note("rare-labels", message),)
    return labels, ()
