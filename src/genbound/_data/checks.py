"""The checks on rows that every command runs: evidence against an assumption is a refusal."""

import math
import re
from collections.abc import Sequence

import numpy as np

from genbound._base.errors import argument
from genbound._base.notes import Note, doubt
from genbound._base.text import listing, quote
from genbound._data import evidence
from genbound._data.examples import as_numbers
from genbound._data.groups import Membership
from genbound._data.labels import Array, label_text
from genbound._data.rows import Sample, take
from genbound._data.scan import Columns, Data, Scan, title_words
from genbound._data.shaping import Preprocessing
from genbound._data.tables import find_column

_SMALLEST_IMAGE = 64
_SPLIT = re.compile(r"(data ?)?(split|set|subset|partition|fold|phase|stage|usage)( name| type)?")


def check_rows(
    rows: Data,
    *,
    groups: Membership | None = None,
    train: Data | None = None,
    train_groups: Membership | None = None,
    label: str | None = None,
    answers: Sequence[str] = (),
    held_out: bool = False,
) -> tuple[Note, ...]:
    """Refuse rows that are copied, tied to each other or shared with `train`.

    `label` and `answers` name a table's columns of labels and of predictions. `train_groups` is
    needed only if no column of `train` holds them. The notes that are returned are information.
    """
    own = Columns.of(rows, label, answers)
    scan = Scan.of(own, own.telling(), groups)
    _check_ids(own, groups)
    if held_out or answers or train is not None:
        _check_split(own)
    notes = _check_copies(scan) if scan else ()
    if scan:
        _check_dependence(scan, own)
    if train is not None:
        notes += _compare(own, scan, Columns.of(train, own.label, ()), groups, train_groups)
    return notes


def check_unlabelled(
    pool: Sample,
    train: Sample,
    *,
    groups: Membership | None = None,
    train_groups: Membership | None = None,
) -> tuple[Note, ...]:
    """As `check_rows`, for unlabelled rows. They must also be distributed as `train` is."""
    notes = check_rows(pool, groups=groups, train=train, train_groups=train_groups)
    own, other = Columns.of(pool, None, ()), Columns.of(train, None, ())
    ours, theirs = own.common(other)
    one, two = Scan.of(own, ours, groups), Scan.of(other, theirs, None)
    if one and two and one.width == two.width and one.codes.shape[1] == two.codes.shape[1]:
        cells = (np.column_stack([scan.values, scan.codes]) for scan in (one, two))
        new, old = (x[:: max(1, len(x) // 10_000)] for x in cells)
        if new.shape[1] == old.shape[1] > 0 and len(moved := evidence.shifted_columns(new, old)):
            titles = (*one.titles, *one.text_titles)
            where = listing([titles[at] for at in moved], 4) if titles else "their values"
            doubt(
                "unlike-rows",
                f"The rows of {pool.name} are distributed unlike the training data in {where}.",
                "A bound from them says nothing about the model's real inputs. Give new rows from "
                "the same source, prepared as the training rows were.",
            )
    return notes


def _check_ids(own: Columns, groups: Membership | None) -> None:
    import pandas as pd

    for name, sure in own.ids().items():
        cells = pd.Series(own.cells(name))
        if cells.dtype == object:
            cells = cells.where(cells.notna() & (cells != "")).astype("string")
        known = cells.notna().to_numpy()
        if cells[known].is_unique:
            continue
        codes, values = pd.factorize(cells[known])
        units = len(codes)
        if groups:
            units = len(np.unique(codes * len(groups.values) + groups.codes[known]))
        # Ids that are drawn at random collide now and then, and a few values are a category.
        many = len(values) >= (3 if sure else max(20, math.sqrt(len(codes))))
        if many and units - len(values) > (0 if title_words(name) == "id" else units / 100):
            doubt(
                "repeated-ids",
                f"The column {quote(name)} of {own.data.name} has only {len(values):,} different "
                f"values in {len(codes):,} rows, and rows with the same id are not independent.",
                f"To count each id once, pass {argument('group', name)}.",
            )


def _check_split(own: Columns) -> None:
    """Refuse rows that should be new to the model, and that a column marks as training rows."""
    for name in own.names:
        words = title_words(name)
        flag = words in ("is train", "is training", "in train")
        if name == own.label or not (flag or _SPLIT.fullmatch(words)):
            continue
        values = {label_text(cell).casefold() for cell in set(own.cells(name).tolist())}
        if values & ({"1", "true"} if flag else {"train", "training"}):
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
    if evidence.common_multiplicity(scan.hashes) or _beyond_chance(scan, 1 - 1 / times):
        doubt(
            "copied-rows",
            f"{seen} Chance does not explain so many, and copies make a bound too small.",
            "Undo the join or the oversampling that made them or, if they share an id, name its "
            f"column with {argument('group')}.",
        )
        return ()
    return (Note("repeated-rows", f"{seen} Chance can explain that, so all were kept."),)


def _beyond_chance(scan: Scan, copied: Array) -> bool:
    """Whether a large share of the rows, or of one class, are copies of very detailed rows."""

    def large(share: Array, overall: float, in_class: float) -> bool:
        if len(np.unique(scan.kept[share > 0])) < 8:
            return False
        labels = np.zeros(len(share), int) if scan.labels is None else scan.labels
        sums, sizes = np.bincount(labels, share), np.bincount(labels)
        return bool(share.mean() > overall or (sums > 5 + in_class * sizes).any())

    if not large(copied, 0.02, 0.1):
        return False
    # A tree's probabilities repeat by design, so columns that could hold them show nothing.
    values = scan.values
    if scan.of_answers:
        values = values[:, (values.min(axis=0) < 0) | (values.max(axis=0) > 1)]
    detailed = evidence.too_detailed(np.column_stack([values, scan.codes]), scan.kept)
    # People do write the same sentence twice, so more such repeats are allowed.
    return large(copied * detailed, 0.02, 0.1) or large(copied * scan.wordy, 0.25, 0.25)


def _check_dependence(scan: Scan, own: Columns) -> None:
    remedy = (
        "If several rows come from one person, device or period of time, name the column that says "
        f"which with {argument('group')}."
    )
    ratios, limit = evidence.neighbour_ratios(*scan.head)
    if own.answers and np.isfinite(ratios).sum() < 3:  # A log's timings may drift harmlessly.
        ratios = ratios[[title in own.answers for title in scan.titles]]
    ratios = ratios[np.isfinite(ratios)]
    if len(ratios) and np.median(ratios) < limit:
        seen = f"Neighbouring rows of {scan.name} are far too alike to be independent draws."
        doubt("dependent-rows", seen, remedy)
        return
    labelled = scan.labels is not None and not own.answers
    if labelled and evidence.nearly_copied(scan.values, None, scan.labels):
        seen = f"Many rows of {scan.name} are near copies of each other, and so not independent."
        doubt("dependent-rows", seen, remedy)


def _compare(
    own: Columns,
    scan: Scan | None,
    train: Columns,
    groups: Membership | None,
    train_groups: Membership | None,
) -> tuple[Note, ...]:
    """Look for the rows, the ids and the groups that the training data has too."""
    name, by_id = own.data.name, _compare_ids(own, train, groups, train_groups)
    ours, theirs = own.common(train)
    if scan is None or ours != own.telling():
        scan = Scan.of(own, ours, groups)
    other = Scan.of(train, theirs, None)
    if scan and other and scan.width == other.width:
        # A subgroup's column alone cannot show that two rows are the same.
        whole = not own.answers or scan.width == len(train.features)
        if whole or len(np.unique(scan.hashes)) > len(scan.hashes) / 2:
            return _compare_rows(scan, other)
    if not by_id:
        doubt(
            "train-not-compared",
            f"The rows of {name} could not be compared with the training data, since the two share "
            "neither their features nor an id.",
            "Add the features to both, or an id that is not just the row's number, or leave out "
            f"{argument('train')}.",
        )
    return ()


def _compare_rows(scan: Scan, train: Scan) -> tuple[Note, ...]:
    shared = int(np.isin(scan.hashes, train.hashes).sum())
    seen = f"{shared:,} of the {len(scan.hashes):,} rows of {scan.name} are training rows too."
    remedy = "The model has seen those rows. Split the data before any copying or oversampling."
    copied = np.isin(scan.kept, train.hashes)
    if shared and (
        evidence.too_mixed(train.hashes, scan.hashes)
        or evidence.same_sequence(train.hashes, scan.hashes)
        or _beyond_chance(scan, copied.astype(float))
    ):
        doubt("copied-from-train", f"{seen} Chance does not explain so many.", remedy)
        return ()
    alike = scan.values.shape[1] == train.values.shape[1] and not copied.all()
    if alike and evidence.nearly_copied(scan.values[~copied], train.values, train.labels):
        seen = f"Many rows of {scan.name} are training rows that were rounded or slightly changed."
        doubt("copied-from-train", seen, remedy)
        return ()
    return (Note("shared-rows", f"{seen} Chance can explain that."),) if shared else ()


def _compare_ids(
    own: Columns, train: Columns, groups: Membership | None, train_groups: Membership | None
) -> bool:
    """Refuse ids and groups that the training data has too. Returns whether any was compared."""
    ids = {name: own.cells(name) for name, sure in own.ids().items() if sure}
    if groups:
        ids[groups.name] = np.array(groups.values, object)
    compared = False
    for name, cells in ids.items():
        grouping = groups is not None and name == groups.name
        if grouping and train_groups:
            theirs = np.array(train_groups.values, object)
        elif (at := find_column(train.names, name)) is not None:
            theirs = train.cells(train.names[at])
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
        if (
            both > (0 if grouping or title_words(name) == "id" else len(ours) / 100)
            and len(ours) > 1
        ):
            doubt(
                "shared-groups" if grouping or len(ours) < len(cells) else "copied-from-train",
                f"{both:,} of the {len(ours):,} values of {quote(name)} in {own.data.name} also "
                "stand in the training data, so those rows are not new to the model.",
                "Split the data so that all rows with one such value fall on the same side.",
            )
    return compared


def _is_count(cells: Array) -> bool:
    """Whether a column only numbers its file's rows from the start, perhaps with a few gaps."""
    import pandas as pd

    numbers = pd.to_numeric(pd.Series(cells), errors="coerce")
    rising = numbers.is_monotonic_increasing and numbers.is_unique
    return bool(rising and numbers.iloc[0] in (0, 1) and numbers.iloc[-1] <= 1.2 * len(cells))


Hashes = Array


def repeated_rows(hashes: Hashes, name: str) -> tuple[Note, ...]:
    """Warn of examples whose values equal those of an earlier one."""
    ordered = np.sort(hashes)
    repeats = int((ordered[1:] == ordered[:-1]).sum())
    if not repeats:
        return ()
    message = (
        f"{repeats:,} of the {len(hashes):,} rows of {name} repeat an earlier row. All were kept. "
        "Independent draws from a small domain do repeat, but copies make a bound too small."
    )
    return (Note("repeated-rows", message),)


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
