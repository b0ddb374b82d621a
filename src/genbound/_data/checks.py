"""The checks on rows that every command runs: evidence against an assumption is a refusal."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from genbound._base.errors import argument
from genbound._base.notes import Note, doubt
from genbound._base.text import listing, quote, tidy
from genbound._data import evidence
from genbound._data.digests import row_hashes
from genbound._data.examples import as_numbers
from genbound._data.groups import Membership
from genbound._data.labels import Array, label_text
from genbound._data.readers.base import Table, find_column
from genbound._data.rows import Rows, count, is_numeric, is_sparse, is_table, parts, take
from genbound._data.shaping import Preprocessing
from genbound._data.source import Sample
from genbound.theory._binomial import binomial_upper

Data = Sample | Table

_SMALLEST_IMAGE = 64
_HEAD, _MOST_ROWS, _MOST_VALUES, _MOST_COLUMNS = 5000, 100_000, 2**23, 128
_ENTITY = (
    "(patient|person|participant|customer|client|user|speaker|author|writer|respondent|student"
    "|employee|member|household|account|session|visit|encounter)"
)
_ITEM = (
    "(subject|doc|document|question|prompt|problem|sample|example|case|test|item|image|clip|row)"
)
_ID = "(id|idx|uid|uuid|guid|no|nr|number|key|hash)"
_SURE_ID = re.compile(
    rf"id|uu?id|guid|mrn|file ?(name|path)|{_ENTITY}( ?{_ID})?|{_ITEM} ?(id|idx|uu?id|hash)"
)
_CATEGORY = re.compile(r"class|label|target|categ|type|region|country|state|model|run|token|input")


def check_rows(
    rows: Data,
    *,
    groups: Membership | None = None,
    train: Data | None = None,
    train_groups: Membership | None = None,
    label: str | None = None,
    answers: Sequence[str] = (),
) -> tuple[Note, ...]:
    """Refuse rows that are copied, tied to each other or shared with `train`.

    `label` and `answers` name a table's columns of labels and of predictions. `train_groups` is
    needed only if no column of `train` holds them. The notes that are returned are information.
    """
    own = _Columns.of(rows, label, answers)
    scan = _Scan.of(own, own.telling(), groups)
    _check_ids(own, groups)
    notes = _check_copies(scan) if scan else ()
    if scan:
        _check_dependence(scan, own)
    if train is not None:
        notes += _compare(own, scan, _Columns.of(train, own.label, ()), groups, train_groups)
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
    own, other = _Columns.of(pool, None, ()), _Columns.of(train, None, ())
    ours, theirs = own.common(other)
    one, two = _Scan.of(own, ours, groups), _Scan.of(other, theirs, None)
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


def check_spellings(values: Sequence[str], what: str) -> None:
    """Refuse labels, subgroups or groups that are probably one value spelt in two ways."""
    spellings = defaultdict[str, list[str]](list)
    for value in dict.fromkeys(values):
        key = unicodedata.normalize("NFKC", value).casefold()
        key = re.sub(r"[\s_\u200b\ufeff]+|(?<=[^\W\d])-(?=[^\W\d])", "", key).strip("'\"")
        key = {"true": "1", "false": "0"}.get(key, key.removesuffix(".") or key)
        spellings[key].append(value)
    # Single letters, and ids of random letters, differ in case on purpose.
    alike = [same for same in spellings.values() if len(same) > 1]
    letters = sum(len(same[0]) == 1 for same in alike)
    if alike and not (letters == len(alike) > 5 or len(alike) < len(spellings) / 10_000):
        doubt(
            "similar-labels",
            f"Some values of {what} differ only in spelling, and are counted as different.",
            f"For example, there are {listing(alike[0])}. Spell each value in one way.",
        )


@dataclass(frozen=True)
class _Columns:
    """Data, with the role of each column if it has columns."""

    data: Data
    first: Rows
    names: tuple[str, ...]
    features: tuple[str, ...]
    label: str | None
    answers: tuple[str, ...]

    @classmethod
    def of(cls, data: Data, label: str | None, answers: Sequence[str]) -> "_Columns":
        if isinstance(data, Table):
            names, first = data.columns, next(data.frames()).iloc[:_HEAD]
            found = [find_column(names, x) for x in (label or "label", *answers)]
            label, *named = (None if at is None else names[at] for at in found)
            answers = [name for name in named if name]
            apart = {label, *answers, *(names[at] for at in data.row_numbers(label))}
        else:
            first, label = data.first, data.label
            names = tuple(tidy(str(x)) for x in first.columns) if is_table(first) else ()
            apart = {*data.row_numbers, *data.aside}
        features = [x for x in names if x not in apart]
        features = [x for x in features if not _SURE_ID.fullmatch(_words(x))] or features * (
            not answers
        )
        return cls(data, first, names, tuple(features), label, tuple(answers))

    def chunks(self, names: Sequence[str] | None) -> Iterator[tuple[Rows, Array | None]]:
        positions = [self.names.index(name) for name in names or ()]
        if isinstance(self.data, Table):
            return ((frame, None) for frame in self.data.frames(positions))
        return ((x.iloc[:, positions] if names else x, y) for _, x, y in self.data.chunks())

    def cells(self, name: str) -> Array:
        if isinstance(self.data, Table):
            return self.data.labels(name)
        return np.concatenate([x.iloc[:, 0].to_numpy() for x, _ in self.chunks([name])])

    def telling(self) -> Sequence[str] | None:
        """The columns that tell rows apart. `None` stands for whole rows that have no columns."""
        if not self.answers:
            return self.features if self.names else None
        # Beside predictions there may be only a few categories, which repeat by design.
        column = {name: self.first.iloc[:, at] for at, name in enumerate(self.names)}
        fine = [x for x in (*self.features, *self.answers) if _is_fine(column[x])]
        wide = len(self.features) > 5 or set(fine) - set(self.answers)
        return (*self.features, *(x for x in self.answers if x in fine)) if wide else fine

    def common(self, other: "_Columns") -> tuple[Sequence[str] | None, Sequence[str] | None]:
        """The features that both have, as each of the two names them."""
        if not (self.names and other.names):
            return self.features if self.names else None, other.features if other.names else None
        pairs = [(name, find_column(other.features, name)) for name in self.features]
        shared = [(name, other.features[at]) for name, at in pairs if at is not None]
        if not shared and not self.answers and len(self.features) == len(other.features):
            return self.features, other.features
        return [name for name, _ in shared], [name for _, name in shared]

    def ids(self) -> dict[str, bool]:
        """The columns that are named like ids, and whether each surely is one."""
        words = {x: _words(x) for x in self.names if x not in (self.label, *self.answers)}
        return {
            name: sure
            for name, text in words.items()
            if (sure := bool(_SURE_ID.fullmatch(text)))
            or (re.search(r" (id|uu?id)$", text) and not _CATEGORY.search(text))
        }


def _words(title: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", title).lower()))


def _is_fine(column: Any) -> bool:
    """Whether a column holds fractions or sentences, which seldom repeat by chance."""
    if column.dtype.kind == "f":
        return bool((column.to_numpy(float, na_value=0) % 1 > 0).any())
    return column.dtype.kind == "O" and _sentences(column.iloc[:100].tolist()).mean() > 0.5


def _sentences(cells: Sequence[Any]) -> Array:
    return np.array([isinstance(x, str) and x.count(" ") >= 4 for x in cells], bool)


@dataclass(frozen=True)
class _Scan:
    """What one pass keeps: a hash of each row, and some of the rows and columns as numbers.

    A group is represented by its first row in all but `hashes`.
    """

    name: str
    width: int
    of_answers: bool
    hashes: Array
    """Without the repeats inside a group."""
    kept: Array
    """The hashes of the rows in `values`, which are evenly spaced."""
    values: Array
    codes: Array
    """The columns of text, with a number for each text."""
    wordy: Array
    """The rows that hold a sentence or a picture."""
    labels: Array | None
    head: tuple[Array, Array, Array]
    """The values, the columns of text in their sorted order, and the labels of the first rows."""
    titles: tuple[str, ...]
    text_titles: tuple[str, ...]

    @classmethod
    def of(
        cls, columns: _Columns, names: Sequence[str] | None, groups: Membership | None
    ) -> "_Scan | None":
        import pandas as pd

        if names is not None and not names:
            return None
        data = columns.data
        rows = np.arange(data.n)
        if groups:
            rows = np.sort(np.unique(groups.codes, return_index=True)[1])
        width = len(names) if names else sum(map(_width, parts(columns.first)))
        most = (
            _HEAD if columns.answers else min(_MOST_ROWS, _MOST_VALUES // min(width, _MOST_COLUMNS))
        )
        spaced = rows[:: math.ceil(len(rows) / most)]
        wanted = np.union1d(rows[:_HEAD], spaced)
        hashes, pieces, labels, start = [], [], [], 0
        for x, y in columns.chunks(names):
            here = wanted[slice(*np.searchsorted(wanted, [start, start + count(x)]))] - start
            hashes.append(row_hashes(x))
            pieces.append(_thinned(take(x, here)))
            labels += [] if y is None else [y[here]]
            start += count(x)
        if isinstance(data, Table) and columns.label:
            labels = [data.labels(columns.label)[wanted]]
        frame, every = pd.concat([x for x in pieces if len(x)]), np.concatenate(hashes)
        numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes], bool)
        values = frame.loc[:, numeric].to_numpy(np.float64, na_value=np.nan)
        values = np.clip(np.nan_to_num(values), -1e100, 1e100)
        texts = [
            cells.astype(str).fillna("").to_numpy(object)
            for _, cells in frame.loc[:, ~numeric].items()
        ]
        classes = _classes(labels)
        head, body = np.isin(wanted, rows[:_HEAD]), np.isin(wanted, spaced)
        orders = [pd.factorize(x[head], sort=sort)[0] for x in texts for sort in (True, False)]
        wordy = np.full(len(wanted), frame.shape[1] == 0)
        for cells in texts:
            wordy |= _sentences(cells.tolist())
        titles = np.array([tidy(str(x)) for x in frame.columns] if names else [], object)
        return cls(
            name=data.name,
            width=width,
            of_answers=bool(columns.answers),
            hashes=_once_in_each_group(every, groups),
            kept=every[spaced],
            values=values[body],
            codes=_matrix([pd.util.hash_array(x[body]) >> 12 for x in texts], len(spaced)),
            wordy=wordy[body],
            labels=None if classes is None else classes[body],
            head=(
                values[head],
                _matrix(orders, int(head.sum())),
                np.zeros(head.sum(), int) if classes is None else classes[head],
            ),
            titles=tuple(titles[numeric]) if names else (),
            text_titles=tuple(titles[~numeric]) if names else (),
        )


def _width(rows: Rows) -> int:
    return math.prod(getattr(rows, "shape", (0,))[1:])


def _matrix(columns: list[Array], rows: int) -> Array:
    return np.array(columns, float).reshape(len(columns), rows).T


def _thinned(rows: Rows) -> Any:
    """Rows in any form as a frame of a few of their columns. Pictures of mixed sizes have none."""
    import pandas as pd

    first = parts(rows)[0]
    if is_numeric(first):
        first = first.reshape(len(first), _width(first))
    elif not is_table(first) and not is_sparse(first):
        texts = len(first) and isinstance(next(iter(first)), str)
        return pd.DataFrame({0: list(first)} if texts else None, range(len(first)))
    width = first.shape[1]
    chosen = np.sort(np.random.default_rng(0).permutation(width)[:_MOST_COLUMNS])
    if is_table(first):
        return first.iloc[:, chosen]
    return pd.DataFrame(first[:, chosen].toarray() if is_sparse(first) else first[:, chosen])


def _classes(labels: list[Array]) -> Array | None:
    """A number for each row's class, unless there are no labels or they are measurements."""
    import pandas as pd

    if not labels:
        return None
    cells = np.concatenate(labels)
    if cells.dtype.kind == "f" and (cells % 1 > 0).any():
        return None
    return np.asarray(pd.factorize(cells.astype(str), sort=True)[0])


def _once_in_each_group(hashes: Array, groups: Membership | None) -> Array:
    if groups is None:
        return hashes
    order = np.lexsort((hashes, groups.codes))
    hashes, codes = hashes[order], groups.codes[order]
    return np.asarray(hashes[np.append(True, (np.diff(hashes) != 0) | (np.diff(codes) != 0))])


def _check_ids(own: _Columns, groups: Membership | None) -> None:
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
        many = len(values) >= (2 if sure else max(20, math.sqrt(len(codes))))
        if many and units - len(values) > (0 if _words(name) == "id" else units / 100):
            doubt(
                "repeated-ids",
                f"The column {quote(name)} of {own.data.name} has only {len(values):,} different "
                f"values in {len(codes):,} rows, and rows with the same id are not independent.",
                f"To count each id once, pass {argument('group', name)}.",
            )


def _check_copies(scan: _Scan) -> tuple[Note, ...]:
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


def _beyond_chance(scan: _Scan, copied: Array) -> bool:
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


def _check_dependence(scan: _Scan, own: _Columns) -> None:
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
    own: _Columns,
    scan: _Scan | None,
    train: _Columns,
    groups: Membership | None,
    train_groups: Membership | None,
) -> tuple[Note, ...]:
    """Look for the rows, the ids and the groups that the training data has too."""
    name, by_id = own.data.name, _compare_ids(own, train, groups, train_groups)
    ours, theirs = own.common(train)
    if scan is None or ours != own.telling():
        scan = _Scan.of(own, ours, groups)
    other = _Scan.of(train, theirs, None)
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


def _compare_rows(scan: _Scan, train: _Scan) -> tuple[Note, ...]:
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
    own: _Columns, train: _Columns, groups: Membership | None, train_groups: Membership | None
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
        if both > (0 if grouping or _words(name) == "id" else len(ours) / 100) and len(ours) > 1:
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


def shared_rows(train: Hashes, held_out: Hashes, name: str) -> tuple[Note, ...]:
    """Warn of rows of the held-out data `name` that also stand in the training data."""
    shared = int(np.isin(held_out, train).sum())
    if not shared:
        return ()
    message = (
        f"{shared:,} of the {len(held_out):,} held-out rows of {name} also stand in the training "
        "data. All were kept. Unless they were drawn independently, the held-out error is too low."
    )
    return (Note("shared-rows", message),)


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


# Tell rows that were copied from rows that repeat by chance, as in a small domain they do.
#
# These are checks for mistakes, and prove nothing: honest data fails one about once in 10,000
# times.


COPIED_ROWS, COPIED_FROM_TRAIN = "copied-rows", "copied-from-train"
_FALSE_ALARM = 1e-4
_CHANGES = 30


def copied_rows(hashes: Array, name: str) -> tuple[Note, ...]:
    """Warn where too many rows stand exactly j times, as after a join that doubled them.

    Let f(j) values occur j times. For independent draws from any distribution, the means obey
    f(j)² ≤ f(j − 1) f(j + 1) (j + 1)/j, nearly. Each count is allowed four standard deviations.
    """
    roots = np.sqrt(np.bincount(np.unique(hashes, return_counts=True)[1], minlength=3))
    times = np.arange(2, len(roots))
    allowed = np.sqrt((times + 1) / times) * (roots[1:-1] + 2) * (np.append(roots[3:], 0) + 2)
    if not len(beyond := times[np.maximum(roots[2:] - 2, 0) ** 2 > allowed]):
        return ()
    message = (
        f"{round(roots[beyond[0]] ** 2):,} rows of {name} each stand there {beyond[0]} times, "
        "which chance does not explain. Copies are not independent, and make a bound too small."
    )
    return (Note(COPIED_ROWS, message),)


def copied_from_train(train: Array, held_out: Array, name: str) -> tuple[Note, ...]:
    """Warn where more rows stand on both sides than a random split of all the rows would leave."""
    _, places, counts = np.unique(
        np.concatenate([held_out, train]), return_inverse=True, return_counts=True
    )
    held, share = (
        np.bincount(places[: len(held_out)], minlength=len(counts)),
        len(held_out) / len(places),
    )
    chances = 1 - share**counts - (1 - share) ** counts
    telling = (counts > 1) & (chances < 0.95)
    apart = int(np.count_nonzero(telling & ((held == 0) | (held == counts))))
    values = int(np.count_nonzero(telling))
    too_few_apart = values and (
        binomial_upper(apart, values, _FALSE_ALARM) < 1 - chances[telling].mean()
    )
    same_file = np.array_equal(train, held_out) and np.count_nonzero(np.diff(train)) >= _CHANGES
    if not too_few_apart and not same_file:
        return ()
    message = (
        f"{name} shares more rows with the training data than chance explains. They were copied, "
        "so they are not held out, and the bounds do not hold."
    )
    return (Note(COPIED_FROM_TRAIN, message),)
