"""The checks on rows that every command runs: evidence against an assumption is a refusal."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from genbound._base.errors import argument
from genbound._base.notes import Note, doubt
from genbound._base.text import listing, quote
from genbound._data import evidence
from genbound._data.digests import row_hashes
from genbound._data.evidence import SPLIT, Columns, Data, Scan, title_words
from genbound._data.examples import Preprocessing, as_numbers
from genbound._data.labels import Array, check_zeros, label_text
from genbound._data.rows import Sample, join, take
from genbound._data.sample import Membership
from genbound._data.tables import find_column

_SMALLEST_IMAGE = 64
_MOST_CATEGORIES = 20
_FLAGS = dict.fromkeys(
    ("train", "is train", "is training", "in train"), frozenset({"1", "true"})
) | dict.fromkeys(("is test", "in test"), frozenset({"0", "false"}))


def check_rows(
    rows: Data,
    *,
    groups: Membership | None = None,
    train: Data | None = None,
    train_groups: Membership | None = None,
    label: str | None = None,
    answers: Sequence[str] = (),
    held_out: bool = False,
    inputs: Sequence[str] | None = None,
    like_train: bool = False,
) -> tuple[Note, ...]:
    """Refuse rows that are copied, tied to each other or shared with `train`.

    `label` and `answers` name a table's columns of labels and of predictions, and `inputs` those
    that the model names. `train_groups` is needed only if no column of `train` holds the groups.
    With `like_train`, the rows must also be distributed as `train` is. The notes that are returned
    are information.
    """
    own = Columns(rows, label, answers, groups)
    other = None if train is None else Columns(train, own.label)
    scan = own.scan(own.distinguishing())
    check_ids(own)
    if own.names and not groups:
        _check_index(own)
    if not answers:
        _check_label_leak(own, inputs or own.features)
    if held_out and inputs and isinstance(rows, Sample):
        check_counters(rows, [x for x in rows.row_numbers if find_column(inputs, x) is not None])
    if answers and not scan and not groups and not own.ids:
        _check_appended(own)
    if held_out or answers or other:
        _check_split(own)
    notes = _check_copies(scan) if scan else ()
    if scan:
        _check_dependence(scan, own, other)
    if scan and not own.names and evidence.holds_label(scan.values, scan.labels):
        seen = f"One column of the examples in {scan.name} says the same as the label."
        doubt("label-among-features", seen, "New rows will lack that column, so leave it out.")
    if other:
        notes += _compare(own, other, train_groups)
    if other and like_train:
        _check_distributions(own, other)
    return notes


def _check_distributions(own: Columns, train: Columns) -> None:
    ours, theirs = own.common(train)
    one, two = own.scan(ours), train.scan(theirs)
    if not (one and two and one.width == two.width and one.codes.shape[1] == two.codes.shape[1]):
        return
    new, old = (scan.cells()[:: max(1, len(scan.kept) // 10_000)] for scan in (one, two))
    if new.shape[1] == old.shape[1] > 0 and len(moved := evidence.shifted_columns(new, old)):
        where = listing([one.titles[at] for at in moved], 4) if one.titles else "their values"
        doubt(
            "unlike-rows",
            f"The rows of {one.name} are distributed unlike the training data in {where}.",
            "A bound from them says nothing about the model's real inputs. Give new rows from "
            "the same source, prepared as the training rows were.",
        )


def check_ids(own: Columns) -> None:
    """Refuse an id that several rows share, unless the groups already tie those rows together."""
    for name, certainty in own.ids.items():
        cells: Any = evidence.as_text(pd.Series(own.cells(name)))
        if cells.dtype.kind == "O":
            check_zeros(cells.dropna().unique(), f"the column {quote(name)} of {own.data.name}")
        known = cells.notna().to_numpy()
        # For millions of numbers, sorting is several times as fast as hashing.
        if np.diff(np.sort(cells)).all() if cells.dtype == int else cells[known].is_unique:
            continue
        codes, values = pd.factorize(cells[known])
        times = _times(codes, own.groups, known)
        # Ids that are drawn at random collide now and then, and a few values are a category.
        least = _fewest_ids(name) if certainty == "sure" else _MOST_CATEGORIES
        least = max(least, math.isqrt(len(codes))) if certainty == "likely" else least
        spare = 0 if title_words(name) == "id" else times.sum() / 100
        if len(values) < least or times.sum() - len(values) <= spare:
            continue
        personal = cells.dtype.kind == "O" and evidence.PERSON.fullmatch(title_words(name))
        if (
            certainty != "possible"
            or (personal and np.median(times) > 1)  # By chance, only common names would recur.
            or any(evidence.clustered(codes, x[known]) for x in own.outcomes())
        ):
            doubt(
                "repeated-ids",
                f"The column {quote(name)} of {own.data.name} has only {len(values):,} different "
                f"values in {len(codes):,} rows, and rows with the same id are not independent.",
                f"To count each id once, pass {argument('group', name)}.",
            )
            return
    _check_questions(own)


def _check_questions(own: Columns) -> None:
    """Refuse a log in which most questions recur. By chance, only the popular ones would."""
    if not (columns := own.questions()):
        return
    parts = pd.DataFrame({name: pd.factorize(cells)[0] for name, cells in columns.items()})
    known = (parts >= 0).any(axis=1).to_numpy()
    codes = parts[known].groupby(list(parts)).ngroup().to_numpy()
    times = _times(codes, own.groups, known)
    if len(times) >= _MOST_CATEGORIES and np.median(times) > 1:
        doubt(
            "repeated-ids",
            f"The {len(codes):,} rows of {own.data.name} have only {len(times):,} different "
            f"questions in {listing(columns)}, and tries of one question are not independent.",
            f"Name a column that identifies the question with {argument('group')}.",
        )


def _times(codes: Array, groups: Membership | None, known: Array) -> Array:
    """How many rows have each code or, if there are groups, how many groups do."""
    if groups:
        codes = np.unique(codes * len(groups.values) + groups.codes[known]) // len(groups.values)
    return np.bincount(codes)


def _fewest_ids(name: str) -> int:
    """A column `client_id` holds ids however few they are, where `client` may hold web and app."""
    return 3 if "id" in title_words(name)[-3:] else 10


def _check_index(own: Columns) -> None:
    """Refuse rows that were drawn with replacement, which their repeated index gives away."""
    frame = next(own.chunks(own.names))[0]
    nameless = re.fullmatch(r"|unnamed 0", title_words(own.names[0]))
    index = frame.iloc[:, 0] if nameless else frame.index
    if index.is_unique or (distinct := index.nunique()) > 0.98 * len(frame) or distinct < 20:
        return
    hashes = row_hashes(frame.iloc[:, 1:] if nameless else frame)
    varied = np.unique(hashes, return_counts=True)[1].max() < 0.9 * len(hashes)
    if varied and len(set(zip(index, hashes.tolist(), strict=True))) == distinct:
        doubt(
            "copied-rows",
            f"Rows of {own.data.name} that have the same index are equal, so they are copies.",
            "Use the rows as they were before they were resampled or joined.",
        )


def _check_appended(own: Columns) -> None:
    names = [name for name in (own.label, *own.answers) if name]
    columns = [own.table.column(name) for name in names] if own.table else []
    if columns and (times := evidence.repetitions(columns)) > 1:
        doubt(
            "copied-rows",
            f"{own.data.name} holds the same sequence of labels and answers {times} times over.",
            "Keep each row once.",
        )


def check_counters(sample: Sample, names: Sequence[str] | None = None) -> None:
    """Refuse a feature, or one of `names`, that numbers the rows and so gives their labels away.

    In a file that was sorted by label, a model learns from such a column, and fails on new rows.
    """
    names = sample.columns if names is None else names
    if not names or not (own := Columns(sample)).names:
        return
    frame = join([x for x, _ in own.chunks(names)])
    for name, (_, cells) in zip(names, frame.items(), strict=True):
        if cells.dtype.kind not in "iuf" or cells.hasnans:
            continue
        numbers = cells.to_numpy()
        is_id = name in own.ids and cells.is_unique and not (numbers % 1).any()
        counts = is_id or name in sample.row_numbers or (np.diff(numbers) == 1).all()
        if counts and any(evidence.in_runs(y[numbers.argsort()]) for y in own.outcomes()):
            doubt(
                "telling-counter",
                f"The column {quote(name)} numbers the rows, and the labels follow its order.",
                "A model learns that order, and new rows will not follow it. Train the model "
                f"without the column, as with {argument('drop', name)}.",
            )


def _check_label_leak(own: Columns, inputs: Sequence[str]) -> None:
    """Refuse a feature that is named like the label and says the same as it."""
    words = {"label", "target", *title_words(own.label or "").split()} - {"is", "has", "y", "x"}
    for name in own.features:
        alike = words & set(title_words(name).split()) or title_words(name) in ("y", "class")
        if not alike or find_column(inputs, name) is None:
            continue
        cells = own.cells(name).astype(str).tolist()
        values = len(set(cells))
        if own.data.n < 100 or not 1 < values < len(cells) / 5:
            continue
        for labels in own.outcomes():
            if len(set(zip(cells, labels, strict=True))) == values == len(set(labels)):
                doubt(
                    "label-among-features",
                    f"The feature {quote(name)} of {own.data.name} says the same as the label.",
                    f"New rows will lack it. Leave it out with {argument('drop', name)}.",
                )


def _check_split(own: Columns) -> None:
    """Refuse rows that should be new to the model, and that a column marks as training rows."""
    for name in (*own.marks, *own.answers):
        words = title_words(name.rpartition(".")[2])
        training = {"train", "training", "trn"} if SPLIT.fullmatch(words) else _FLAGS.get(words)
        if training is None:
            continue
        values = {label_text(cell).casefold() for cell in set(own.cells(name).tolist())}
        # A column named train may be a feature, unless it holds truth values.
        if values & training and (words != "train" or values <= {"true", "false"}):
            doubt(
                "copied-from-train",
                f"The column {quote(name)} of {own.data.name} marks some rows as training rows.",
                f"Keep only the test rows. In holdout, {argument('where')} picks them.",
            )


def _check_copies(scan: Scan) -> tuple[Note, ...]:
    unique, counts = np.unique(scan.hashes, return_counts=True)
    if not (repeats := len(scan.hashes) - len(unique)):
        return ()
    seen = f"{repeats:,} of the {len(scan.hashes):,} rows of {scan.name} repeat an earlier row."
    times = counts[np.searchsorted(unique, scan.kept)]
    if evidence.common_multiplicity(scan.hashes) or _beyond_chance(scan, 1 - 1 / times, 0.05):
        doubt(
            "copied-rows",
            f"{seen} Chance does not explain so many, and copies make a bound too small.",
            "Undo the join or the oversampling that made them or, if they share an id, name its "
            f"column with {argument('group')}.",
        )
        return ()
    return (Note("repeated-rows", f"{seen} Chance can explain that, so all were kept."),)


def _beyond_chance(scan: Scan, copied: Array, allowed: float) -> bool:
    """Whether a large share of the rows, or of one class, are copies of very detailed rows."""
    labels = np.zeros(len(copied), int) if scan.labels is None else scan.labels

    def large(share: Array, overall: float, in_class: float, fewest: int = 8) -> bool:
        if len(np.unique(scan.kept[share > 0])) < fewest:
            return False
        sums, sizes = np.bincount(labels, share), np.bincount(labels)
        return bool(share.mean() > overall or (sums > 3 + in_class * sizes).any())

    # One row, such as that of all defaults, may be common. A whole rare class of copies is not.
    if not large(copied, allowed, 2 * allowed) and not large(copied, 1, 0.5, 3):
        return False
    # A tree's probabilities repeat by design, so columns that could hold them show nothing.
    values = scan.values
    if scan.of_answers:
        values = values[:, (values.min(axis=0) < 0) | (values.max(axis=0) > 1)]
    detailed = evidence.too_detailed(np.column_stack([values, scan.codes]), scan.kept)
    if large(copied * detailed, 1, 0.5, 3):
        return True
    # People do write the same sentence twice, so more such repeats are allowed.
    return large(copied * detailed, allowed, 2 * allowed) or large(copied * scan.wordy, 0.25, 0.25)


def _check_dependence(scan: Scan, own: Columns, train: Columns | None) -> None:
    ratios, limit = evidence.neighbour_ratios(*scan.head)
    if own.answers and np.isfinite(ratios).sum() < 3:  # A log's timings may drift harmlessly.
        ratios = ratios[[title in own.answers for title in scan.titles[: len(ratios)]]]
    ratios = ratios[np.isfinite(ratios)]
    labelled = scan.labels is not None and not own.answers
    if len(ratios) and np.median(ratios) < limit and not _sorted_by_class(scan, own, train):
        seen = f"Neighbouring rows of {scan.name} are far too alike to be independent draws."
    elif evidence.overlapping_windows(scan.values):
        seen = f"The rows of {scan.name} are overlapping windows of one series."
    elif labelled and evidence.nearly_copied(scan.values, None, _class_sizes(scan, scan)):
        seen = f"Many rows of {scan.name} are near copies of each other, and so not independent."
    else:
        return
    doubt(
        "dependent-rows",
        seen,
        "If several rows come from one person, device or period of time, name the column that says "
        f"which with {argument('group')}.",
    )


def _sorted_by_class(scan: Scan, own: Columns, train: Columns | None) -> bool:
    """Unlabelled rows may be stored class by class, which only the training labels can show."""
    if scan.labels is not None or train is None:
        return False
    other = train.scan(own.common(train)[1])
    if other is None or other.labels is None or other.values.shape[1] != scan.values.shape[1]:
        return False
    return evidence.sorted_by_class(scan.head[0], other.values, other.labels)


def _class_sizes(scan: Scan, searched: Scan) -> Array:
    """For each row, about how many of the searched rows are of its class."""
    if scan.labels is None:
        classes = 1 if searched.labels is None else searched.labels.max() + 1
        return np.full(len(scan.kept), len(searched.kept) / classes)
    return np.asarray(np.bincount(scan.labels)[scan.labels] * len(searched.kept) / len(scan.kept))


def _compare(own: Columns, train: Columns, train_groups: Membership | None) -> tuple[Note, ...]:
    """Look for the rows, the ids and the groups that the training data has too."""
    name, by_id = own.data.name, _compare_ids(own, train, train_groups)
    new, old = (getattr(x.data, "origins", None) for x in (own, train))
    # Random transforms make a dataset's rows differ on every pass, so only their places tell.
    if new is not None and old is not None and np.isin(new, old).any():
        seen = f"Some rows of {name} are the same items of one dataset as training rows."
        doubt("copied-from-train", seen, "Give each side its own indices.")
    ours, theirs = own.common(train)
    scan, other = own.scan(ours), train.scan(theirs)
    reason = None if by_id else "the two share neither their features nor an id"
    remedy = "Give each of them the model's features, or an id that is not just the row's number."
    if scan and other and scan.width == other.width:
        # A subgroup's column alone cannot show that two rows are the same.
        whole = not own.answers or scan.width == len(train.features)
        if whole or len(np.unique(scan.hashes)) > len(scan.hashes) / 2:
            if (pair := _on_one_scale(scan, other)) is not None:
                return _compare_rows(*pair)
            reason = "most of their columns are on another scale"
            remedy = "Scale the two in the same way."
    if reason:
        doubt(
            "train-not-compared",
            f"The rows of {name} could not be compared with the training data, since {reason}.",
            f"{remedy} Or leave out {argument('train')}.",
        )
    return ()


def _on_one_scale(scan: Scan, train: Scan) -> tuple[Scan, Scan] | None:
    """Both without the columns that only one of them rescaled, or `None` if those are most."""
    width = scan.values.shape[1]
    if not width or width != train.values.shape[1]:
        return scan, train
    new, old = (x.values[:: max(1, len(x.values) // 2000)] for x in (scan, train))
    # A column that has only drifted, or been oversampled, still covers much the same range.
    lows, highs = np.stack([np.quantile(x, [0.02, 0.98], axis=0) for x in (new, old)], axis=1)
    apart = highs.min(axis=0) - lows.max(axis=0) < 0.3 * (highs.max(axis=0) - lows.min(axis=0))
    moved = np.intersect1d(evidence.shifted_columns(new, old), np.flatnonzero(apart))
    if len(moved) > (np.count_nonzero(np.ptp(old, axis=0)) + scan.codes.shape[1]) / 2:
        return None
    # Equal rows show that both are on one scale, and that a column has only drifted.
    rescaled = len(moved) and not np.isin(scan.kept, train.hashes).any()
    return (scan.without(moved), train.without(moved)) if rescaled else (scan, train)


def _compare_rows(scan: Scan, train: Scan) -> tuple[Note, ...]:
    shared = int(np.isin(scan.hashes, train.hashes).sum())
    seen = f"{shared:,} of the {len(scan.hashes):,} rows of {scan.name} are training rows too."
    remedy = "The model has seen those rows. Split the data before any copying or oversampling."
    copied = np.isin(scan.kept, train.hashes)
    if shared and (
        evidence.too_mixed(train.hashes, scan.hashes)
        or evidence.same_sequence(train.hashes, scan.hashes)
        or _beyond_chance(scan, copied.astype(float), 0.1)
    ):
        doubt("copied-from-train", f"{seen} Chance does not explain so many.", remedy)
        return ()
    alike = scan.values.shape[1] == train.values.shape[1] and not copied.all()
    if alike and evidence.nearly_copied(
        scan.values[~copied], train.values, _class_sizes(scan, train)[~copied]
    ):
        seen = f"Many rows of {scan.name} are training rows that were rounded or slightly changed."
        doubt("copied-from-train", seen, remedy)
        return ()
    return (Note("shared-rows", f"{seen} Chance can explain that."),) if shared else ()


def _compare_ids(own: Columns, train: Columns, train_groups: Membership | None) -> bool:
    """Refuse ids and groups that the training data has too. Returns whether any was compared."""
    ids = {name: own.cells(name) for name, x in own.ids.items() if x == "sure"}
    if groups := own.groups:
        ids[groups.name] = np.array(groups.values, object)
    compared = False
    for name, cells in ids.items():
        grouping = groups is not None and name == groups.name
        if grouping and train_groups:
            theirs = np.array(train_groups.values, object)
        elif found := find_column(train.marks, name):
            theirs = train.cells(found)
        else:
            if grouping:
                doubt(
                    "groups-not-compared",
                    f"The training data has no column {quote(name)}, so nothing shows that it "
                    "holds no other rows of these groups.",
                    f"Add that column to it, or leave out {argument('train')}.",
                )
            continue
        if not grouping and _is_count(cells) and _is_count(theirs):
            continue
        ours, trained = (
            {label_text(v).casefold() for v in x.tolist()} - {""} for x in (cells, theirs)
        )
        compared, both = True, len(ours & trained)
        spare = 0 if grouping or title_words(name) == "id" else len(ours) / 100
        if both > spare and (grouping or len(ours) >= _fewest_ids(name)):
            doubt(
                "shared-groups" if grouping or len(ours) < len(cells) else "copied-from-train",
                f"{both:,} of the {len(ours):,} values of {quote(name)} in {own.data.name} also "
                "occur in the training data, so those rows are not new to the model.",
                "Split the data so that all rows with one such value fall on the same side.",
            )
    return compared


def _is_count(cells: Array) -> bool:
    """Whether a column only numbers its file's rows from the start, perhaps with a few gaps."""
    numbers = pd.to_numeric(pd.Series(cells), errors="coerce")
    rising = numbers.is_monotonic_increasing and numbers.is_unique
    return bool(rising and numbers.iloc[0] in (0, 1) and numbers.iloc[-1] <= 1.2 * len(cells))


def unscaled_bytes(sample: Sample, preprocessing: Preprocessing) -> tuple[Note, ...]:
    """Warn when the first examples look like pixels from 0 to 255 that nothing scales down."""
    shape = sample.shape
    if preprocessing.scale != 1 or set(preprocessing.std) != {1}:
        return ()
    if len(shape) < 2 and math.prod(shape) < _SMALLEST_IMAGE:
        return ()
    values = as_numbers(sample, take(next(sample.chunks())[1], slice(64)), 0)
    if values.min() < 0 or not 127 < values.max() <= 255 or (values != values.round()).any():
        return ()
    message = (
        f"{sample.name} holds bytes from 0 to 255, and no scale was given, so the "
        f"preprocessing may be wrong. Most models expect {argument('scale', 1 / 255)} (1/255)."
    )
    return (Note("unscaled-bytes", message),)
