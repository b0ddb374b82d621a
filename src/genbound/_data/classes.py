"""Which output of the model each label stands for."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt
from genbound._base.text import listing
from genbound._data.labels import encode, in_order, label_text
from genbound._data.source import Sample

ClassList = str | Iterable[object]

_SYNONYMS = {"False": "0", "True": "1", "0": "False", "1": "True"}


def shared_classes(*samples: Sample) -> tuple[str, ...]:
    """One class list for several samples: every label that occurs in any of them."""
    return in_order(label for sample in samples for label in sample.labels())


def choose_classes(
    sample: Sample, outputs: int | None, given: ClassList | None, named: ClassList | None
) -> tuple[tuple[str, ...], tuple[Note, ...]]:
    """The labels in output order: the user's, the model's, the indices, or the data's own."""
    count = None if outputs is None else max(outputs, 2)
    users, models = (
        parse_classes(argument("classes"), given, count),
        parse_classes("The model's class list", named, count),
    )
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
        index |= {_SYNONYMS[label]: position for label, position in index.items()}
    return index


def output_indices(sample: Sample, classes: Sequence[str], labels: Iterable[str]) -> list[int]:
    """The output of each of `labels`, or an error that lists the labels without one."""
    index = positions(classes)
    try:
        return [index[label] for label in labels]
    except KeyError:
        found = sample.labels()
    unknown = [label for label in found if label not in index]
    if len(found) > len(classes):
        remedy = f"The data has {len(found):,} labels for {len(classes):,} classes: are the model "
        remedy += f"and the label column ({argument('label')}) the right ones?"
    else:
        example = ",".join(found)
        usable = len(found) == len(classes) and len(example) < 200 and example.isprintable()
        remedy = "List the data's labels in the order of the model's outputs"
        remedy += (
            f", as in {argument('classes', example)} if that is their order."
            if usable
            else f" with {argument('classes')}."
        )
    raise InputError(
        f"{sample.name} has labels that are not among the model's classes: {listing(unknown)}. "
        f"The classes are {listing(classes)}. {remedy}"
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


def _by_index(sample: Sample, count: int) -> tuple[tuple[str, ...], tuple[Note, ...]]:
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


def _from_data(sample: Sample) -> tuple[tuple[str, ...], tuple[Note, ...]]:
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
    texts, codes = encode(sample.known, sample.name, sample.place)
    counts = Counter[str]()
    for text, count in zip(texts, np.bincount(codes).tolist(), strict=True):
        counts[text] += count
    if single := list(counts.values()).count(1):
        message = f"{single:,} of the classes of {sample.name} have only one example."
        return labels, (Note("rare-labels", message),)
    return labels, ()
