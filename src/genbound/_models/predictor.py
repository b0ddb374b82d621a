"""Fitting a sample's rows to a model (`Feed`), and settling what its answers mean (`Predictor`)."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from traceback import walk_tb
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument, out_of_memory, reraise, summary
from genbound._base.notes import Note, doubt, vouched
from genbound._base.options import Options
from genbound._base.text import listing, quote, tidy
from genbound._data.examples import (
    Examples,
    Preprocessing,
    Shape,
    bind,
    find_columns,
    in_shape,
    other_columns,
    with_notes,
)
from genbound._data.labels import (
    Array,
    choose_classes,
    label_text,
    output_indices,
    parse_classes,
    positions,
    shared_classes,
)
from genbound._data.rows import Chunk, Rows, Sample, count, is_numeric, is_table, join
from genbound._data.sample import open_sample
from genbound._models.model import (
    Convert,
    Known,
    Path,
    UserModel,
    as_answers,
    check_own_preprocessing,
    check_shape,
    find_output,
    parse_shape,
    possible_shapes,
    select,
    with_rows,
)
from genbound._models.opening import open_model

BINARY = (("0", "1"), ("False", "True"), ("-1", "1"))
"""The pairs of labels whose positive class goes without saying."""
_FIXED = Note("fixed-preprocessing", "The scale, mean and std were fixed without the sample.")
_Failures = list[tuple["Feed | None", Exception]]


@dataclass(frozen=True, eq=False)
class Feed:
    """The way from a sample's rows to a model's answers."""

    model: UserModel
    sample: Sample
    """With only the columns that the model gets, in its order."""
    examples: Examples | None
    """The sample as numbers of the model's input shape, unless its rows go in as they are."""
    convert: Convert
    output: Path = ()
    first: Any = None
    """The answers for the sample's first rows."""
    scored: bool = False
    """Whether a model that answers with labels is asked for its scores instead."""

    @property
    def input_shape(self) -> Shape:
        """That of one example. It is empty if the rows go in as they are."""
        return self.examples.input_shape if self.examples else ()

    @property
    def outputs(self) -> int:
        """How many scores the model's graph gives for each example."""
        rows = self.shaped(self.arrange(self.sample.first, 0))
        return int(self.scores(rows).shape[1])

    def arrange(self, rows: Rows, start: int) -> Rows:
        """The sample's rows from `start` on, in the model's order. No value changes."""
        return self.examples.arrange(rows, start) if self.examples else rows

    def rows(self) -> Rows:
        """All of the sample's rows, arranged."""
        return join([self.arrange(rows, start) for start, rows, _ in self.sample.chunks()])

    def shaped(self, arranged: Rows) -> Rows:
        """Arranged rows in the model's input shape. They keep their dtype unless preprocessed."""
        if self.examples is None:
            return arranged
        if not self.examples.preprocessing.is_identity:
            arranged = self.examples.preprocess(arranged)
        return arranged.reshape(-1, *self.input_shape)

    def argument(self, arranged: Rows) -> Any:
        """What the model is called with."""
        return self.convert(self.shaped(arranged))

    def example(self) -> Any:
        """What the model is called with for the sample's first rows."""
        return self.argument(self.arrange(self.sample.first, 0))

    def ask(self, arranged: Rows) -> Array:
        """The model's answers. It raises whatever the model raises."""
        rows, call = count(arranged), self.model.class_scores if self.scored else self.model.call
        try:
            return as_answers(select(call(self.argument(arranged)), self.output), rows)
        except Exception:
            if rows > 1:
                raise
        return self.ask(two_or_more(arranged))[:1]

    def scores(self, x: Array) -> Array:
        """A row of the scores behind the model's answer for each input, already shaped."""
        rows = two_or_more(x)
        with self.model.running():
            scores = select(self.model.scores(self.convert(rows)), self.output)
        return as_answers(scores, len(rows)).reshape(len(rows), -1)[: len(x)]

    def with_scores(self) -> "Feed":
        """The same way to the model's scores, or a refusal if it has none."""
        model, first = self.model, self.first
        if model.answers_labels:
            with model.running(), reraise(f"{model.name} fails on {self.sample.name}"):
                first = model.class_scores(self.example())
                first = None if first is None else as_answers(first, count(self.sample.first))
        if first is None or first.dtype.kind not in "iuf":
            raise InputError(
                f"{model.name} gives labels and no scores, which a threshold or a metric of "
                "scores needs. Pass a function that returns its score."
            )
        return replace(self, first=first, scored=model.answers_labels)


def two_or_more(rows: Rows) -> Rows:
    """The rows, or one row twice, since a model that calls `squeeze()` may fail on a single row."""
    return rows if count(rows) > 1 else join([rows, rows])


@dataclass(eq=False)
class Predictor:
    """A model that has run on a few of its user's rows, and on no others."""

    model: UserModel
    options: Options
    preprocessing: Preprocessing
    feeds: dict[Sample, Feed] = field(default_factory=dict)
    """For each sample met so far. The first fixes the shape and the order of columns for all."""
    classes: tuple[str, ...] = ()
    """The data's labels in output order. Empty where the answers are read as plain numbers."""
    threshold: float | None = None
    """Where its one output changes class, if the user said so or the model proves it."""
    cut: float | None = None
    """The user's threshold, which may also fall on a score that the model decides by otherwise."""
    positive: int = 1
    """The position of the class that a high score stands for, if there are two."""
    class_notes: tuple[Note, ...] = ()

    @property
    def name(self) -> str:
        """The model's file or type."""
        return self.model.name

    @property
    def first_feed(self) -> Feed:
        """How the first sample reaches the model."""
        return next(iter(self.feeds.values()))

    @property
    def gives_scores(self) -> bool:
        """Whether the model's answers have margins, which bare labels have not."""
        return self.first_feed.first.ndim > 1 or self.threshold is not None

    @property
    def assumptions(self) -> tuple[Note, ...]:
        """What was taken on trust in reading the model and preparing its input."""
        declared = () if self.preprocessing.is_identity else (_FIXED,)
        return (*self.model.assumptions, *declared)

    @property
    def warnings(self) -> tuple[Note, ...]:
        """What was left out or chosen in reading the model and its samples."""
        read = [part for x in self.feeds.values() for part in (x.sample, x.examples) if part]
        notes = [note for part in read for note in part.notes]
        return tuple(dict.fromkeys((*notes, *self.class_notes)))

    def examples(self, sample: Sample) -> Examples:
        """The sample as finite numbers of the model's input shape, which a graph needs."""
        feed = self.feed(sample)
        if feed.examples is None:
            return bind(feed.sample, input_shape=self.model.input_shape, model_classes=self.classes)
        return replace(feed.examples, classes=self.classes)

    def feed(self, sample: Sample) -> Feed:
        """How this sample reaches the model. The first time, its first rows are put through."""
        if sample not in self.feeds:
            taken = sample
            if self.model.backbone is not None:
                from genbound._models.torch.backbones import reopen_backbone  # Imports torch.

                elsewhere = self.options.get("features")
                taken = reopen_backbone(self.model.backbone, elsewhere=elsewhere).apply(sample)
            with self.model.running():
                self.feeds[sample] = self._first_that_runs(taken)
        return self.feeds[sample]

    def _first_that_runs(self, sample: Sample) -> Feed:
        """A library's model has one way. Only a function or a module may leave several open."""
        model, columns = self.model, self.model.columns
        if not columns and self.feeds and (met := self.first_feed.sample).columns:
            columns = tuple(map(str, getattr(met.first, "columns", met.columns)))
        failures: _Failures = []
        for picked, withheld in _choices_of_columns(model, sample, columns):
            for feed in self._ways(picked, self._shapes(sample), columns, failures):
                rows = two_or_more(feed.arrange(picked.first, 0))
                try:
                    returned = model.call(feed.argument(rows))
                    output = self._output(returned, count(rows), sample)
                    first = as_answers(select(returned, output), count(rows))
                except Exception as error:
                    if isinstance(error, InputError) or out_of_memory(error):
                        raise
                    failures.append((feed, error))
                    continue
                if withheld:
                    doubt(
                        "withheld-columns",
                        f"{model.name} does not name its columns, so it may read "
                        f"{listing(withheld)}.",
                        f"Pass {argument('drop', withheld[0])} for each column that it does not "
                        f"read. If it reads the rest, pass "
                        f"{argument('assume', 'model-reads-columns')}.",
                    )
                return replace(feed, output=output, first=first)
        cause = failures[0][1] if failures else None
        raise with_notes(_why_none_runs(model.name, sample, columns, failures), sample) from cause

    def _shapes(self, sample: Sample) -> list[Shape]:
        if self.model.input_shape:
            return [self.model.input_shape]
        earlier = [feed.input_shape for feed in self.feeds.values() if feed.input_shape][:1]
        same_size = [x for x in earlier if math.prod(x) == math.prod(sample.shape)]
        return parse_shape(self.options.get("input_shape")) or same_size or possible_shapes(sample)

    def _ways(
        self,
        sample: Sample,
        shapes: list[Shape],
        columns: Sequence[str] | None,
        failures: _Failures,
    ) -> Iterator[Feed]:
        """The rows as they are, or as numbers of each of `shapes`. It adds to `failures`."""
        model, first, earlier = self.model, sample.first, len(failures)
        reshaped = self.options.get("input_shape") is not None and not model.input_shape
        as_array = is_numeric(first) or reshaped or not self.preprocessing.is_identity
        tabular = getattr(first, "ndim", 0) > 1
        if not as_array and not (tabular and model.takes_array(first)):
            yield from (Feed(model, sample, None, x) for x in model.conversions(first))
            refused = any(_from_a_library(error) for _, error in failures[earlier:])
            if refused or not (tabular and model.like_function):
                return
        other_width = is_table(first) and math.prod(shapes[0]) != math.prod(sample.shape)
        for shape in [sample.shape, *shapes] if other_width and not model.input_shape else shapes:
            try:
                examples = in_shape(sample, shape, columns, self.preprocessing)
                feed = Feed(model, sample, examples, model.convert)
                shaped = feed.shaped(feed.arrange(first, 0))
            except InputError as error:
                failures.append((None, error))
            else:
                yield from (replace(feed, convert=x) for x in model.conversions(shaped))

    def _output(self, returned: Any, rows: int, sample: Sample) -> Path:
        if self.feeds:
            return self.first_feed.output
        wanted = None if self.model.picks_output else self.options.get("output")
        named = parse_classes(argument("classes"), self.options.get("classes"))
        whole = sample.known is not None and sample.known.dtype.kind != "f"
        classes = named or self.model.classes or (sample.known_labels if whole else ())
        return find_output(returned, rows, wanted, len(classes))


def _from_a_library(error: Exception) -> bool:
    """Whether a library inside a function refused a frame.

    It would take the same values as an array, but read categories as codes, and ignore the names.
    """
    *_, (frame, _) = walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("sklearn", "xgboost", "lightgbm", "catboost")


def _why_none_runs(
    name: str, sample: Sample, columns: Sequence[str] | None, failures: _Failures
) -> str:
    if columns and sample.columns:
        found = find_columns((*sample.columns, *sample.row_numbers, *sample.aside), columns)
        if lacking := [column for column, at in zip(columns, found, strict=True) if at is None]:
            return str(other_columns(sample, lacking, model=name))
    calls = [(feed, summary(error)) for feed, error in failures if feed is not None]
    if not calls:
        return str(failures[0][1])
    (feed, first), *later = calls
    others = [text for _, text in later if text != first]
    also = f" Given the rows in another form: {others[0]}." if others else ""
    if feed.examples is None:
        uneven = f" {sample.uneven}" if sample.uneven else ""
        return f"{feed.model.name} fails on the first rows of {sample.name}: {first}.{also}{uneven}"
    return (
        f"{feed.model.name} does not run on examples of shape {feed.input_shape}: "
        f"{first}.{also} Check that {sample.name} is this model's data, or give "
        f"{argument('input_shape')} or {argument('layout')}."
    )


def _choices_of_columns(
    model: UserModel, sample: Sample, columns: Sequence[str] | None
) -> Iterator[tuple[Sample, tuple[str, ...]]]:
    """The sample with the columns that the model gets, and the columns withheld on a guess.

    A model that names no columns may or may not read those that say which group a row is in.
    """
    if not is_table(sample.first):
        yield sample, ()
        return
    titles = [tidy(str(title)) for title in sample.first.columns]
    if columns and sample.columns:
        found = zip(columns, find_columns(titles, columns), strict=True)
        chosen = {at: name for name, at in found if at is not None}
        if unused := [x for x in sample.columns if x not in {titles[at] for at in chosen}]:
            message = f"{model.name} leaves out these columns of {sample.name}: {listing(unused)}."
            sample = replace(sample, notes=(*sample.notes, Note("unused-columns", message)))
        if chosen:
            yield _with_columns(model, sample, chosen), ()
        return
    choices = [sample.aside[given:] for given in range(len(sample.aside) + 1)]
    if sample.aside and vouched("model-reads-columns"):
        doubt("model-reads-columns", f"The model reads the columns {listing(sample.aside)}.")
        choices = [()]
    elif model.input_shape:
        spare = math.prod(sample.shape) + len(sample.aside) - math.prod(model.input_shape)
        choices = [x for x in choices if len(x) == spare] or choices[:1]
    for aside in choices:
        left_out = {tidy(title) for title in (*sample.row_numbers, *aside)}
        kept = {at: x for at, x in enumerate(sample.first.columns) if titles[at] not in left_out}
        settled = model.input_shape and aside == sample.aside
        yield _with_columns(model, sample, kept), () if settled else aside


def _with_columns(model: UserModel, sample: Sample, titles: Mapping[int, Any]) -> Sample:
    """The table's columns at these positions, under these titles, with the model's categories."""
    own = {title: tidy(str(sample.first.columns[at])) for at, title in titles.items()}
    whole = list(titles) == list(range(sample.first.shape[1]))

    def pick(rows: Rows) -> Rows:
        frame, wanted = rows if whole else rows.iloc[:, list(titles)], list(titles.values())
        # The frame's own columns are kept where they fit, since their levels may have names.
        return frame.set_axis(frame.columns if list(frame.columns) == wanted else wanted, axis=1)

    @cache
    def written(title: Any) -> Any:
        return sample.written and sample.written(own[title])

    with reraise(f"The columns of {sample.name} do not fit {model.name}"):
        known = model.categories(pick(sample.first))

    def restored() -> Iterator[Chunk]:
        for rows, y in sample.read():
            frame = pick(rows)
            for at, fitted in known.items():
                cells = written(frame.columns[at]) if _kind_of(fitted.values) == "text" else None
                frame.isetitem(at, _as_fitted(frame.iloc[:, at], fitted, cells, sample.name))
            yield frame, y

    columns = sample.columns and tuple(tidy(str(title)) for title in titles.values())
    picked = with_rows(sample, restored, (len(titles),), columns)
    return replace(picked, written=written if sample.written and not known else None)


def _kind_of(values: Any) -> str:
    """What a column or a list holds, apart from missing values."""
    import pandas as pd

    present = pd.Series(values).dropna()
    kind = pd.api.types.infer_dtype(present) if len(present) else "missing"
    if kind in ("datetime", "datetime64"):
        return "dates"
    if kind in ("integer", "floating", "mixed-integer-float", "boolean", "decimal"):
        return "numbers"
    return "text" if kind == "string" else f"{kind} values"


def _as_fitted(column: Any, known: Known, written: Any, name: str) -> Any:
    """A categorical column with the values and type that the model was fitted on, or a refusal.

    A text file keeps no types: the postcode "01067" reads as a number, and the category "None" as a
    missing value. Most encoders would take both for unseen categories, and answer without an error.
    `written` is the whole column as such a file spells it.
    """
    import pandas as pd

    if written is not None and (known.direct or _kind_of(column) != "numbers"):
        cells = written.loc[column.index]
        misread = cells.isin(known.values) | (column.notna() & (_kind_of(column) != "text"))
        column = cells.where(misread, column.astype(cells.dtype).where(column.notna()))
    distinct, own = (pd.Series(list(x), dtype=object) for x in (column.unique(), known.values))
    if fault := _unrecognised(distinct, own, written is not None, known.direct):
        raise InputError(
            f"The column {quote(str(column.name))} of {name} {fault}. Pass a frame, or a Parquet "
            "file, with the column types that the model was fitted on."
        )
    if not known.typed or column.dtype == "category":
        return column
    # The library matches these to its own by value, and decides what an unseen one means.
    categories = pd.Index(known.values)
    if len(unseen := column[column.notna() & ~column.isin(categories)].unique()):
        categories = categories.append(pd.Index(unseen))
    return pd.Categorical.from_codes(categories.get_indexer(column), categories)


def _unrecognised(column: Any, known: Any, from_text: bool, direct: bool) -> str:
    """Why the model would not recognise a column with these distinct values, if it would not."""
    present, gaps = column.dropna(), column[column.isna()]
    if not present.empty and known.notna().any():
        found, wanted = _kind_of(present), _kind_of(known)
        if found != wanted and (direct or wanted == "dates") and not wanted.startswith("mixed"):
            return f"holds {found}, but the model's categories for it are {wanted}"
        if found == wanted == "numbers":
            unseen = present[~present.isin(known)].to_numpy(np.float32)
            if np.isin(unseen[unseen % 1 != 0], known.dropna().to_numpy(np.float32)).any():
                return "holds the model's categories in another precision"
    blanks = {None if x is None else "NaN" for x in known[known.isna()]}
    lost_none = None in blanks and (from_text or "NaN" not in blanks)
    lost_empty = from_text and len(gaps) and known.isin([""]).any()
    if lost_empty or (lost_none and any(x is not None for x in gaps)):
        return "has empty cells, and the model tells None, NaN and the empty string apart"
    return ""


def sample_for(model: UserModel, data: Any, options: Options, **keywords: Any) -> Sample:
    """Open data for this model, whose columns and library settle what the options leave open."""
    if model.turns_photographs and options.get("rotate") is None:
        options = {**options, "rotate": "exif"}
    return open_sample(data, options, inputs=model.columns, **keywords)


def open_predictor(
    model: Any,
    samples: Sequence[Sample],
    options: Options | None = None,
    *,
    numeric: bool = False,
    any_threshold: bool = False,
) -> Predictor:
    """Open a model and try it on each sample, raising all that is wrong before the long work.

    With `numeric`, its answers are numbers to be compared with numeric labels, and it has no
    classes. With `any_threshold`, a threshold may replace the model's own way to decide, so that
    its weights no longer show what it answers.
    """
    options = options or {}
    shapes = parse_shape(options.get("input_shape")) or possible_shapes(samples[0])
    opened, cut = open_model(model, options, shapes), options.get("threshold")
    predictor = Predictor(opened, options, Preprocessing.declared(options))
    if opened.input_shape:
        check_shape(opened.name, opened.input_shape, options.get("input_shape"))
    if opened.preprocesses:
        check_own_preprocessing(opened.name, predictor.preprocessing)
    if opened.is_regressor and not numeric and cut is None:
        raise InputError(
            f"{opened.name} is not a classifier, so it has no error rate to bound. If its "
            f"answer is a score for a class, give {argument('threshold')}. If it is a measurement, "
            "holdout bounds it by the metrics within[T] and absolute-error[CAP]."
        )
    feed, *_ = [predictor.feed(sample) for sample in samples]
    if numeric:
        if feed.first.ndim > 1 or feed.first.dtype.kind not in "biuf":
            raise InputError(f"{opened.name} does not answer with one number for each row.")
        return predictor
    if cut is not None and (not isinstance(cut, numbers.Real) or not math.isfinite(cut)):
        raise InputError(f"{argument('threshold')} must be a finite number, not {cut!r}.")
    single = feed.first.ndim == 1 and feed.first.dtype.kind in "iuf" and not opened.answers_labels
    if cut is not None and not single and not any_threshold:
        raise InputError(
            f"Here {argument('threshold')} is for a model with one numeric output, and "
            f"{opened.name} gives labels or several scores. Pass a function that returns the score."
        )
    predictor.cut, predictor.threshold = cut, cut if single else None
    if single and cut is None and feed.first.dtype.kind == "f":
        with opened.running(), reraise(f"{opened.name} fails on {samples[0].name}"):
            predictor.threshold = opened.proven_threshold(feed.example(), feed.output)
    classes, predictor.class_notes = _classes(predictor, samples, single)
    positive = _positive(predictor, classes, asks=cut is not None and not single)
    if predictor.threshold is not None and positive == 0:
        classes, positive = classes[::-1], 1
    predictor.classes, predictor.positive = classes, positive
    return predictor


def _positive(predictor: Predictor, classes: tuple[str, ...], asks: bool) -> int:
    """The position of the class that a high score stands for."""
    given = predictor.options.get("positive")
    if given is None and not asks:
        return 1
    if len(classes) != 2:
        raise InputError(
            f"{argument('threshold')} and {argument('positive')} are for two classes, and "
            f"{predictor.name} has {len(classes):,}."
        )
    if given is None and classes in BINARY:
        return 1
    if (position := positions(classes).get(label_text(given))) is None:
        raise InputError(
            f"Say which of the classes {listing(classes)} a high score stands for, as in "
            f"{argument('positive', classes[0])}."
        )
    return position


def _classes(
    predictor: Predictor, samples: Sequence[Sample], single: bool
) -> tuple[tuple[str, ...], tuple[Note, ...]]:
    """The data's labels in the order of the model's outputs. `single` is for one numeric output."""
    model, feed, options = predictor.model, predictor.first_feed, predictor.options
    labelled, given = [x for x in samples if x.known is not None], options.get("classes")
    if single and given is None and not model.classes:
        # Two names of classes need no order: `positive` says whose score it is.
        found, named_one = shared_classes(*labelled), options.get("positive") is not None
        if len(found) == 2 and (named_one or (predictor.gives_scores and found not in BINARY)):
            given = found
            _positive(predictor, found, asks=True)
    if predictor.gives_scores:
        outputs = feed.first[0].size
    else:
        with model.running(), reraise(f"{model.name} fails on {samples[0].name}"):
            outputs = model.class_count(feed.example())
    named = model.classes
    if named and model.numbers_its_classes:
        names = set(map(label_text, named))
        by_name = all(names.issuperset(sample.known_labels) for sample in labelled)
        named = named if by_name and len(named) == max(2, outputs or 0) else None
    notes: tuple[Note, ...] = ()
    if outputs is None and given is None and named is None:
        classes = shared_classes(*labelled)
        if set(classes) < {"0", "1"}:
            classes = ("0", "1")
    else:
        classes, notes = choose_classes((labelled or samples)[0], outputs, given, named)
    for sample in labelled:
        try:
            output_indices(sample, classes, sample.known_labels)
        except InputError as error:
            raise with_notes(str(error), sample) from None
    return classes, notes
