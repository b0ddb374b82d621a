"""The Predictor: a model, fitted to its user's data, with the meaning of its answers settled."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import walk_tb
from typing import Any

from genbound._base.errors import InputError, argument, out_of_memory, reraise, summary
from genbound._base.notes import Note, doubt, vouched
from genbound._base.options import Options
from genbound._base.text import listing, quote, tidy
from genbound._data.examples import Examples, as_numbers, bind, features_of
from genbound._data.labels import (
    Array,
    choose_classes,
    label_text,
    output_indices,
    parse_classes,
    positions,
    shared_classes,
)
from genbound._data.rows import Rows, Sample, count, is_numeric, is_table, join
from genbound._data.sample import open_sample
from genbound._data.shaping import Preprocessing, Shaping, find_columns
from genbound._models.model import (
    Convert,
    Path,
    Shape,
    UserModel,
    as_answers,
    check_shape,
    declared_preprocessing,
    find_output,
    parse_shape,
    possible_shapes,
    select,
)
from genbound._models.opening import open_model

BINARY = (("0", "1"), ("False", "True"), ("-1", "1"))
"""The pairs of labels whose positive class goes without saying."""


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
    scored: bool = False
    """Whether a model that answers with labels is asked for its scores instead."""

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
        return self.convert(arranged if self.shaping is None else self.shaping.shaped(arranged))

    def ask(self, arranged: Rows) -> Array:
        """The model's answers. It raises whatever the model raises."""
        rows, call = count(arranged), self.model.class_scores if self.scored else self.model.call
        try:
            return as_answers(select(call(self.argument(arranged)), self.output), rows)
        except Exception:
            if rows > 1:
                raise
        return self.ask(join([arranged, arranged]))[:1]  # A `squeeze()` may fail on one row.

    def with_scores(self) -> "Feed":
        """The same way to the model's scores, or a refusal if it has none."""
        if self.scored or not self.model.answers_labels:
            first = self.first
        else:
            with self.model.running(), reraise(f"{self.model.name} fails on {self.picked.name}"):
                first = self.model.class_scores(self.example())
                first = first if first is None else as_answers(first, count(self.picked.first))
        if first is None or first.dtype.kind not in "iuf":
            raise InputError(
                f"{self.model.name} gives labels and no scores, which a threshold or a metric of "
                "scores needs. Pass a function that returns its score."
            )
        return replace(self, first=first, scored=self.model.answers_labels)


_FIXED = Note("fixed-preprocessing", "The scale, mean and std were fixed without the sample.")


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model that has run on a few of its user's rows, and on no others."""

    model: UserModel
    options: Options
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
    def preprocessing(self) -> Preprocessing:
        """The declared scale, mean and std."""
        return declared_preprocessing(self.options)

    @property
    def first_feed(self) -> Feed:
        """How the first sample reaches the model."""
        return next(iter(self.feeds.values()))

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The columns that the model names, or else those of the first sample."""
        if self.model.backbone is not None:
            return None
        return self.model.columns or next((x.picked.columns for x in self.feeds.values()), None)

    @property
    def assumptions(self) -> tuple[Note, ...]:
        """What was taken on trust in reading the model and preparing its input."""
        declared = () if self.preprocessing.is_identity else (_FIXED,)
        return (*self.model.assumptions, *declared)

    @property
    def warnings(self) -> tuple[Note, ...]:
        """What was left out or chosen in reading the model and its samples."""
        notes = [n for sample, feed in self.feeds.items() for n in (*sample.notes, *feed.notes)]
        return tuple(dict.fromkeys((*notes, *self.class_notes)))

    def feed(self, sample: Sample) -> Feed:
        """How this sample reaches the model. The first time, its first rows are put through."""
        if sample not in self.feeds:
            taken = self._as_taken(sample)
            with self.model.running():
                feed = self._first_that_runs(taken, self._shapes(taken))
            self.feeds[sample] = replace(feed, notes=(*taken.notes, *feed.notes))
        return self.feeds[sample]

    def _first_that_runs(self, sample: Sample, shapes: list[Shape]) -> Feed:
        """A library's model has one way. Only a function or a module may leave several open."""
        model, columns = self.model, self._titles()
        failures: list[tuple[Feed | None, Exception]] = []
        for picked, withheld, notes in _choices_of_columns(model, sample, columns):
            for feed in self._ways(picked, shapes, columns, failures):
                rows = feed.arrange(picked.first, 0)
                rows = rows if count(rows) > 1 else join([rows, rows])
                try:
                    returned = model.call(feed.argument(rows))
                    output = self._output(returned, count(rows), sample)
                    first = as_answers(select(returned, output), count(rows))
                except Exception as error:
                    if isinstance(error, InputError) or out_of_memory(error):
                        raise
                    failures.append((feed, error))
                else:
                    _check_withheld(model, withheld)
                    return replace(feed, notes=(*notes, *feed.notes), output=output, first=first)
        told = [note.message for note in sample.notes]  # What was left out is often the cause.
        message = " ".join([_why_not(model, sample, columns, failures), *told])
        raise InputError(message) from (failures[0][1] if failures else None)

    def _ways(
        self,
        picked: Sample,
        shapes: list[Shape],
        columns: tuple[str, ...] | None,
        failures: list[tuple[Feed | None, Exception]],
    ) -> Iterator[Feed]:
        """The rows as they are, or as numbers of each of `shapes`. It adds to `failures`."""
        model, first, earlier = self.model, picked.first, len(failures)
        reshaped = self.options.get("input_shape") is not None and not model.input_shape
        if is_numeric(first) or reshaped or not self.preprocessing.is_identity:
            forms: tuple[bool, ...] = (True,)
        else:
            forms = model.table_forms(first) if getattr(first, "ndim", 0) > 1 else (False,)
        if False in forms:
            yield from (Feed(model, picked, None, x) for x in model.conversions(first))
        if True not in forms or any(_from_a_library(error) for _, error in failures[earlier:]):
            return
        other_width = is_table(first) and math.prod(shapes[0]) != math.prod(picked.shape)
        for shape in [picked.shape, *shapes] if other_width and not model.input_shape else shapes:
            try:
                plan = picked.shaping(shape, columns, self.preprocessing)
                shaped = plan.shaped(plan.arrange(as_numbers(picked, first, 0)))
            except InputError as error:
                failures.append((None, error))
            else:
                yield from (
                    Feed(model, picked, plan, x, plan.notes) for x in model.conversions(shaped)
                )

    def _output(self, returned: Any, rows: int, sample: Sample) -> Path:
        if self.feeds:
            return self.first_feed.output
        wanted = None if self.model.picks_output else self.options.get("output")
        named = parse_classes(argument("classes"), self.options.get("classes"))
        whole = sample.known is not None and sample.known.dtype.kind != "f"
        classes = named or self.model.classes or (sample.known_labels if whole else ())
        return find_output(returned, rows, wanted, len(classes))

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

        elsewhere = self.options.get("features")
        return reopen_backbone(self.model.backbone, elsewhere=elsewhere).apply(sample)

    def examples(self, sample: Sample) -> Examples:
        """The sample as finite numbers of the model's input shape, which a graph needs."""
        feed = self.feed(sample)
        if feed.shaping is not None:
            read = feed.picked, self.classes, self.columns, self.preprocessing
            return Examples(*read, feed.shaping, ())
        shape = self.model.input_shape or feed.picked.natural_shape
        count = len(self.classes)
        return bind(feed.picked, input_shape=shape, outputs=count, model_classes=self.classes)

    def _shapes(self, sample: Sample) -> list[Shape]:
        if self.model.input_shape:
            return [self.model.input_shape]
        given = parse_shape(self.options.get("input_shape"))
        earlier = [feed.shaping.input_shape for feed in self.feeds.values() if feed.shaping][:1]
        same_size = [x for x in earlier if math.prod(x) == math.prod(sample.shape)]
        return given or same_size or possible_shapes(sample)


def _choices_of_columns(
    model: UserModel, sample: Sample, columns: tuple[str, ...] | None
) -> Iterator[tuple[Sample, tuple[str, ...], tuple[Note, ...]]]:
    """The sample with the columns that the model gets, those withheld on a guess, and notes.

    A model that names no columns may or may not read those that say which group a row is in.
    """
    if not is_table(sample.first):
        yield sample, (), ()
    elif columns and sample.columns:
        titles = [tidy(str(title)) for title in sample.first.columns]
        found = zip(columns, find_columns(titles, columns), strict=True)
        names = {at: name for name, at in found if at is not None}
        unused = [x for x in sample.columns if x not in {titles[at] for at in names}]
        message = f"The model does not take these columns of {sample.name}: {listing(unused)}."
        if names:
            pick = lambda x: x.iloc[:, [*names]].set_axis(names.values(), axis=1)  # noqa: E731
            notes = (Note("unused-columns", message),) if unused else ()
            yield _picked(model, sample, pick), (), notes
    else:
        choices = [sample.aside[given:] for given in range(len(sample.aside) + 1)]
        if sample.aside and vouched("model-reads-columns"):
            doubt("model-reads-columns", f"The model reads the columns {listing(sample.aside)}.")
            choices = [()]
        elif model.input_shape:
            spare = math.prod(sample.shape) + len(sample.aside) - math.prod(model.input_shape)
            choices = [x for x in choices if len(x) == spare] or choices[:1]
        for aside in choices:
            settled = model.input_shape and aside == sample.aside
            pick = partial(features_of, replace(sample, aside=aside))
            yield _picked(model, sample, pick), () if settled else aside, ()


def _check_withheld(model: UserModel, withheld: tuple[str, ...]) -> None:
    if withheld:
        doubt(
            "withheld-columns",
            f"{model.name} does not name its columns, so it may read {listing(withheld)}.",
            f"Pass {argument('drop', withheld[0])} for each column that it does not read. If it "
            f"reads the rest, pass {argument('assume', 'model-reads-columns')}.",
        )


def _picked(model: UserModel, sample: Sample, pick: Callable[[Rows], Rows]) -> Sample:
    """The table's columns that `pick` takes, with the categories that the model knows."""
    from genbound._models.categories import kind_of, restored  # Imports pandas.

    frame = pick(sample.first)
    titles = tuple(tidy(str(title)) for title in frame.columns)
    with reraise(f"The columns of {sample.name} do not fit {model.name}"):
        known = model.categories(frame)
    text = [at for at, x in known.items() if kind_of(x.values) == "text"]
    own = [tidy(str(title)) for title in sample.first.columns]
    found = zip(text, find_columns(own, [titles[at] for at in text]), strict=True)
    written = {at: sample.written(own[x]) for at, x in found if sample.written and x is not None}
    return replace(
        sample,
        shape=frame.shape[1:],
        read=lambda: (
            (restored(pick(x), known, written, sample.name), y) for x, y in sample.read()
        ),
        columns=sample.columns and titles,
        row_numbers=(),
        aside=(),
    )


def _from_a_library(error: Exception) -> bool:
    """Whether a library inside a function refused a frame.

    It would take the same values as an array, but read categories as codes, and ignore the names.
    """
    *_, (frame, _) = walk_tb(error.__traceback__)
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("sklearn", "xgboost", "lightgbm", "catboost")


def _why_not(
    model: UserModel,
    sample: Sample,
    columns: tuple[str, ...] | None,
    failures: list[tuple[Feed | None, Exception]],
) -> str:
    if columns and sample.columns:
        found = find_columns((*sample.columns, *sample.row_numbers, *sample.aside), columns)
        if lacking := [column for column, at in zip(columns, found, strict=True) if at is None]:
            return (
                f"The columns of {sample.name} are not the model's: it lacks {listing(lacking)}. "
                f"Rename columns, or name the label column with {argument('label')}."
            )
    calls = [(feed, summary(error)) for feed, error in failures if feed is not None]
    if not calls:
        return str(failures[0][1])
    (feed, first), *later = calls
    others = [text for _, text in later if text != first]
    also = f" Given the rows in another form: {others[0]}." if others else ""
    if feed.shaping is None:
        uneven = f" {sample.uneven}" if sample.uneven else ""
        return f"{model.name} fails on the first rows of {sample.name}: {first}.{also}{uneven}"
    return (
        f"{model.name} does not run on examples of shape {feed.shaping.input_shape}: "
        f"{first}.{also} Check that {sample.name} is this model's data, or give "
        f"{argument('input_shape')} or {argument('layout')}."
    )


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
    opened = open_model(model, options, shapes)
    predictor = Predictor(opened, options)
    if opened.input_shape:
        check_shape(opened.name, opened.input_shape, options.get("input_shape"))
    if opened.preprocesses and not predictor.preprocessing.is_identity:
        raise InputError(
            f"{opened.name} does its own preprocessing and takes the data as stored. Leave out "
            f"{argument('scale')}, {argument('mean')} and {argument('std')}."
        )
    if opened.is_regressor and not numeric and options.get("threshold") is None:
        raise InputError(
            f"{opened.name} is not a classifier, so it has no error rate to bound. If its "
            f"answer is a score for a class, give {argument('threshold')}. If it is a measurement, "
            "holdout bounds it by the metrics within[T] and absolute-error[CAP]."
        )
    for sample in samples:
        predictor.feed(sample)
    first = predictor.first_feed.first
    if numeric:
        if first.ndim > 1 or first.dtype.kind not in "biuf":
            raise InputError(f"{opened.name} does not answer with one number for each row.")
        return predictor
    cut = options.get("threshold")
    if cut is not None and (not isinstance(cut, numbers.Real) or not math.isfinite(cut)):
        raise InputError(f"{argument('threshold')} must be a finite number, not {cut!r}.")
    single = first.ndim == 1 and first.dtype.kind in "iuf" and not opened.answers_labels
    if cut is not None and not single and not any_threshold:
        raise InputError(
            f"Here {argument('threshold')} is for a model with one numeric output, and "
            f"{opened.name} gives labels or several scores. Pass a function that returns the score."
        )
    threshold = cut if single else None
    if single and cut is None and first.dtype.kind == "f":
        with opened.running(), reraise(f"{opened.name} fails on {samples[0].name}"):
            feed = predictor.first_feed
            threshold = opened.proven_threshold(feed.example(), feed.output)
    classes, notes = _classes(predictor, samples, single, one_output=threshold is not None)
    positive = _positive(predictor, classes, asks=cut is not None and not single)
    if threshold is not None and positive == 0:
        classes, positive = classes[::-1], 1
    predictor = replace(predictor, classes=classes, class_notes=notes, positive=positive)
    return replace(predictor, threshold=threshold, cut=cut)


def _positive(predictor: Predictor, classes: tuple[str, ...], asks: bool) -> int:
    """The position of the class that a high score stands for."""
    given = predictor.options.get("positive")
    if (given is not None or asks) and len(classes) != 2:
        raise InputError(
            f"{argument('threshold')} and {argument('positive')} are for two classes, and "
            f"{predictor.name} has {len(classes):,}."
        )
    if given is None:
        if asks and classes not in BINARY:
            raise InputError(
                f"Say which of the classes {listing(classes)} a high score stands for, as in "
                f"{argument('positive', classes[0])}."
            )
        return 1
    if label_text(given) not in (index := positions(classes)):
        raise InputError(
            f"{argument('positive')} names {quote(label_text(given))}, but the classes are "
            f"{listing(classes)}."
        )
    return index[label_text(given)]


def _classes(
    predictor: Predictor, samples: Sequence[Sample], single: bool, one_output: bool
) -> tuple[tuple[str, ...], tuple[Note, ...]]:
    model, first, options = predictor.model, predictor.first_feed.first, predictor.options
    labelled, given = [x for x in samples if x.known is not None], options.get("classes")
    if single and given is None and not model.classes:
        # Two names of classes need no order: `positive` says whose score it is.
        found, named_one = shared_classes(*labelled), options.get("positive") is not None
        if len(found) == 2 and (named_one or (one_output and found not in BINARY)):
            given = found
            _positive(predictor, found, asks=True)
    if first.ndim > 1 or one_output:
        outputs = first.shape[1] if first.ndim > 1 else 1
    else:
        with model.running(), reraise(f"{model.name} fails on {samples[0].name}"):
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
