"""The Predictor: a model, fitted to its user's data, with the meaning of its answers settled."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from genbound._base.errors import InputError, argument, blame, out_of_memory, summary
from genbound._base.notes import Note
from genbound._base.options import Options
from genbound._base.text import listing, tidy
from genbound._data.classes import choose_classes, output_indices, parse_classes, shared_classes
from genbound._data.examples import Examples, as_numbers, bind, features_of
from genbound._data.labels import Array, label_text
from genbound._data.rows import Rows, count, is_numeric, is_table, join
from genbound._data.shaping import Preprocessing, Shaping, find_columns, plan_shaping
from genbound._data.source import Sample
from genbound._models.model import (
    Convert,
    ModelOptions,
    Path,
    Shape,
    UserModel,
    as_answers,
    as_dataclass,
    check_shape,
    choose_output,
    parse_shape,
    possible_shapes,
    select,
)
from genbound._models.opening import open_model

_MOST_TRIES = 40


Pick = Callable[[Rows], Rows]


@dataclass(frozen=True, eq=False)
class Feed:
    """The way from a sample's rows to a model's answers."""

    model: UserModel
    picked: Sample
    """The sample with only the columns that the model gets, in its order."""
    shaping: Shaping | None
    """The declared preprocessing and the model's input shape, if the rows go in as numbers."""
    convert: Convert
    notes: tuple[Note, ...] = ()
    output: Path = ()
    first: Any = None
    """The answers for the sample's first rows."""

    def arrange(self, rows: Rows, start: int) -> Rows:
        """Rows of `picked`, from row `start` on, in the model's order. No value changes."""
        if self.shaping is None:
            return rows
        return self.shaping.arrange(as_numbers(self.picked, rows, start))

    def example(self) -> Any:
        """What the model is called with for the sample's first rows."""
        return self.argument(self.arrange(self.picked.first, 0))

    def argument(self, arranged: Rows) -> Any:
        """What the model is called with."""
        if self.shaping is None:
            return self.convert(arranged)
        return self.convert(self.shaping.shaped(arranged))

    def ask(self, arranged: Rows) -> Array:
        """The model's answers. It raises whatever the model raises."""
        rows = count(arranged)
        try:
            return as_answers(select(self.model.call(self.argument(arranged)), self.output), rows)
        except Exception:
            if rows > 1:
                raise
        return self.ask(join([arranged, arranged]))[:1]  # A `squeeze()` may fail on one row.


def find_feed(
    model: UserModel,
    sample: Sample,
    shapes: Sequence[Shape],
    columns: tuple[str, ...] | None,
    preprocessing: Preprocessing,
    classes: int | None,
    as_numbers_only: bool,
) -> Feed:
    """The first way in which the model takes the sample: as it is, or as numbers of some shape."""
    failures: list[tuple[Feed, Exception]] = []
    refusals: list[InputError] = []
    feeds = [] if as_numbers_only else list(_as_they_are(model, sample, columns))
    try:
        feeds += _as_numbers(model, sample, shapes, columns, preprocessing)
    except InputError as error:
        refusals.append(error)
    for feed in feeds[:_MOST_TRIES]:
        rows = feed.arrange(feed.picked.first, 0)
        rows = rows if count(rows) > 1 else join([rows, rows])
        try:
            returned = model.call(feed.argument(rows))
            output, notes = choose_output(returned, count(rows), classes)
        except Exception as error:
            if out_of_memory(error):
                raise
            failures.append((feed, error))
        else:
            first = as_answers(select(returned, output), count(rows))
            return replace(feed, notes=(*feed.notes, *notes), output=output, first=first)
    told = [note.message for note in sample.notes]  # What was left out is often the cause.
    if lacking := _lacking(sample, columns):
        message = (
            f"The columns of {sample.name} are not the model's: it lacks {listing(lacking)}. "
            f"Rename columns, or name the label column with {argument('label')}."
        )
        raise InputError(" ".join([message, *told]))
    if not failures:
        raise InputError(" ".join([str(refusals[0]), *told]))
    raise InputError(" ".join([_why_not(model, sample, failures), *told])) from failures[0][1]


def _why_not(model: UserModel, sample: Sample, failures: list[tuple[Feed, Exception]]) -> str:
    (feed, first), *later = failures
    others = [text for _, error in later if (text := summary(error)) != summary(first)]
    also = f" Given them in another form: {others[0]}." if others else ""
    if feed.shaping is None:
        return f"{model.name} fails on the first rows of {sample.name}: {summary(first)}.{also}"
    return (
        f"{model.name} does not run on examples of shape {feed.shaping.input_shape}: "
        f"{summary(first)}.{also} Check that {sample.name} is this model's data, or give "
        f"{argument('input_shape')} or {argument('layout')}."
    )


def _lacking(sample: Sample, columns: tuple[str, ...] | None) -> list[str]:
    if not columns or not sample.columns:
        return []
    found = find_columns((*sample.columns, *sample.row_numbers, *sample.aside), columns)
    return [column for column, at in zip(columns, found, strict=True) if at is None]


def _picks(
    model: UserModel, sample: Sample, columns: tuple[str, ...] | None
) -> Iterator[tuple[Sample, tuple[Note, ...]]]:
    """Which of a table's columns the model gets: those that it names, or else the features."""
    if not is_table(sample.first):
        yield sample, ()
    elif not (columns and sample.columns):
        for given in range(len(sample.aside) + 1):
            kept = replace(sample, aside=sample.aside[given:])
            message = (
                f"The model names no columns, and runs without {listing(kept.aside)}, so it was "
                "judged without. If it reads such a column, split by a copy under another name."
            )
            certain = not kept.aside or (model.input_shape and not given)
            notes = () if certain else (Note("withheld-columns", message),)
            yield _picked(sample, partial(features_of, kept)), notes
    else:
        titles = [tidy(str(title)) for title in sample.first.columns]
        found = zip(columns, find_columns(titles, columns), strict=True)
        names = {at: name for name, at in found if at is not None}
        unused = [x for x in sample.columns if x not in {titles[at] for at in names}]
        message = f"The model does not take these columns of {sample.name}: {listing(unused)}."
        if names:
            picked = _picked(sample, lambda x: x.iloc[:, [*names]].set_axis(names.values(), axis=1))
            yield picked, (Note("unused-columns", message),) if unused else ()


def _picked(sample: Sample, pick: Pick) -> Sample:
    frame = pick(sample.first)
    return replace(
        sample,
        shape=frame.shape[1:],
        read=lambda: ((pick(x), y) for x, y in sample.read()),
        columns=sample.columns and tuple(tidy(str(title)) for title in frame.columns),
        row_numbers=(),
        aside=(),
    )


def _as_they_are(
    model: UserModel, sample: Sample, columns: tuple[str, ...] | None
) -> Iterator[Feed]:
    if not is_numeric(sample.first):
        for picked, notes in _picks(model, sample, columns):
            for convert in model.conversions(picked.first):
                yield Feed(model, picked, None, convert, notes)


def _as_numbers(
    model: UserModel,
    sample: Sample,
    shapes: Sequence[Shape],
    columns: tuple[str, ...] | None,
    preprocessing: Preprocessing,
) -> list[Feed]:
    """Raises why the rows are not numbers of any of `shapes`, if they are not."""
    feeds: list[Feed] = []
    refusals = []
    for picked, notes in _picks(model, sample, columns):
        wider = picked.shape != sample.shape and not model.input_shape
        for shape in [picked.shape, *shapes] if wider else shapes:
            try:
                first = as_numbers(picked, picked.first, 0)
                stored = picked.name, picked.shape, picked.columns, picked.layout
                plan = plan_shaping(*stored, shape, columns, preprocessing)
            except InputError as error:
                refusals.append(error)
                continue
            for convert in model.conversions(plan.shaped(plan.arrange(first))):
                feeds.append(Feed(model, picked, plan, convert, (*notes, *plan.notes)))
    if not feeds:
        raise refusals[0] if refusals else InputError(f"{model.name} cannot take {sample.name}.")
    return feeds


_FIXED = Note("fixed-preprocessing", "The scale, mean and std were fixed without the sample.")


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model that has run on a few of its user's rows, and on no others."""

    model: UserModel
    options: ModelOptions
    feeds: dict[Sample, Feed] = field(default_factory=dict)
    """For each sample met so far. The first fixes the shape and the order of columns for all."""
    classes: tuple[str, ...] = ()
    """The data's labels in output order. Empty where the answers are read as plain numbers."""
    threshold: float | None = None
    """Where its one output changes class, if the user said so or the model proves it."""
    class_notes: tuple[Note, ...] = ()

    @property
    def name(self) -> str:
        """The model's file or type."""
        return self.model.name

    @property
    def preprocessing(self) -> Preprocessing:
        """The declared scale, mean and std."""
        return self.options.preprocessing

    @property
    def first_feed(self) -> Feed:
        """How the first sample reaches the model."""
        return next(iter(self.feeds.values()))

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The columns that the model names, or else those of the first sample."""
        if self.model.backbone is not None:
            return None
        return self.model.columns or next((sample.columns for sample in self.feeds), None)

    @property
    def assumptions(self) -> tuple[Note, ...]:
        """What was taken on trust in reading the model and preparing its input."""
        declared = () if self.options.preprocessing.is_identity else (_FIXED,)
        return (*self.model.assumptions, *declared)

    @property
    def warnings(self) -> tuple[Note, ...]:
        """What was left out or chosen in reading the model and its samples."""
        notes = [n for sample, feed in self.feeds.items() for n in (*sample.notes, *feed.notes)]
        return tuple(dict.fromkeys((*self.model.warnings, *notes, *self.class_notes)))

    def feed(self, sample: Sample) -> Feed:
        """How this sample reaches the model. The first time, that is found by trying."""
        if sample not in self.feeds:
            options, shapes, taken = self.options, self._shapes(sample), self._as_taken(sample)
            declared = options.input_shape is not None or not options.preprocessing.is_identity
            with self.model.running():
                feed = find_feed(
                    self.model,
                    taken,
                    shapes,
                    self._titles() if self.model.columns or not sample.aside else None,
                    options.preprocessing,
                    self._expected_classes(sample),
                    as_numbers_only=declared,
                )
            if self.feeds:
                notes = tuple(note for note in feed.notes if note.code != "several-outputs")
                feed = replace(feed, output=self.first_feed.output, notes=notes)
            self.feeds[sample] = replace(feed, notes=(*taken.notes, *feed.notes))
        return self.feeds[sample]

    def _titles(self) -> tuple[str, ...] | None:
        """`columns`, spelt as the model knows them or as it first met them."""
        if self.model.columns or not self.columns:
            return self.columns
        met = getattr(self.first_feed.picked.first, "columns", ())
        spelt = {tidy(title): title for title in met if isinstance(title, str)}
        return tuple(spelt.get(name, name) for name in self.columns)

    def _as_taken(self, sample: Sample) -> Sample:
        """The sample, or its features if the model stands behind a backbone."""
        if self.model.backbone is None:
            return sample
        from genbound._models.torch.backbones import reopen_backbone  # Imports torch.

        return reopen_backbone(self.model.backbone, elsewhere=self.options.features).apply(sample)

    def examples(self, sample: Sample) -> Examples:
        """The sample as finite numbers of the model's input shape, which a graph needs."""
        feed = self.feed(sample)
        if feed.shaping is not None:
            read = feed.picked, self.classes, self.columns, self.options.preprocessing
            return Examples(*read, feed.shaping, ())
        shape = self.model.input_shape or feed.picked.natural_shape
        count = len(self.classes)
        return bind(feed.picked, input_shape=shape, outputs=count, model_classes=self.classes)

    def _shapes(self, sample: Sample) -> list[Shape]:
        if self.model.input_shape:
            return [self.model.input_shape]
        given = parse_shape(self.options.input_shape)
        earlier = [feed.shaping.input_shape for feed in self.feeds.values() if feed.shaping][:1]
        same_size = [x for x in earlier if math.prod(x) == math.prod(sample.shape)]
        return given or same_size or possible_shapes(sample)

    def _expected_classes(self, sample: Sample) -> int | None:
        if named := parse_classes(argument("classes"), self.options.classes) or self.model.classes:
            return len(named)
        whole = sample.known is not None and sample.known.dtype.kind != "f"
        return len(sample.known_labels) if whole else None


def open_predictor(
    model: Any,
    samples: Sequence[Sample],
    options: Options | ModelOptions | None = None,
    *,
    numeric: bool = False,
) -> Predictor:
    """Open a model and try it on each sample, raising all that is wrong before the long work.

    With `numeric`, its answers are numbers to be compared with numeric labels, and it has no
    classes.
    """
    options = as_dataclass(options or {})
    shapes = parse_shape(options.input_shape) or possible_shapes(samples[0])
    opened = open_model(model, options, shapes)
    if opened.input_shape:
        check_shape(opened.name, opened.input_shape, options.input_shape)
    if opened.preprocesses and not options.preprocessing.is_identity:
        raise InputError(
            f"{opened.name} does its own preprocessing and takes the data as stored. Leave out "
            f"{argument('scale')}, {argument('mean')} and {argument('std')}."
        )
    if opened.is_regressor and not numeric:
        raise InputError(
            f"{opened.name} is not a classifier, so it has no error rate to bound. For a "
            "regressor, use holdout with the metric within[T]."
        )
    predictor = Predictor(opened, options)
    for sample in samples:
        predictor.feed(sample)
    first = predictor.first_feed.first
    if numeric:
        if first.ndim > 1 or first.dtype.kind not in "biuf":
            raise InputError(f"{opened.name} does not answer with one number for each row.")
        return predictor
    threshold = _threshold(predictor, samples[0])
    classes, notes = _classes(predictor, samples, one_output=threshold is not None)
    return replace(predictor, classes=classes, threshold=threshold, class_notes=notes)


def _threshold(predictor: Predictor, sample: Sample) -> float | None:
    model, feed, given = predictor.model, predictor.first_feed, predictor.options.threshold
    single = feed.first.ndim == 1 and feed.first.dtype.kind in "iuf" and not model.answers_labels
    if given is not None:
        if not isinstance(given, numbers.Real) or not math.isfinite(given):
            raise InputError(f"{argument('threshold')} must be a finite number, not {given!r}.")
        if not single:
            raise InputError(
                f"{argument('threshold')} is for a model with one numeric output, and {model.name} "
                "gives labels or several scores. Pass a function that returns the one score."
            )
        return float(given)
    if not single or feed.first.dtype.kind != "f":
        return None
    with model.running(), blame(f"{model.name} fails on {sample.name}"):
        return model.proven_threshold(feed.example(), feed.output)


def _classes(
    predictor: Predictor, samples: Sequence[Sample], one_output: bool
) -> tuple[tuple[str, ...], tuple[Note, ...]]:
    model, first, given = predictor.model, predictor.first_feed.first, predictor.options.classes
    labelled = [sample for sample in samples if sample.known is not None]
    if first.ndim > 1 or one_output:
        outputs = first.shape[1] if first.ndim > 1 else 1
    else:
        with model.running(), blame(f"{model.name} fails on {samples[0].name}"):
            outputs = model.class_count(predictor.first_feed.example())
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
        except InputError as error:  # What the reader assumed is often the cause.
            raise InputError(" ".join([str(error), *(n.message for n in sample.notes)])) from None
    return classes, notes
