"""`genbound.holdout`: from the held-out data and a model or column to its outcomes."""

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from genbound._base.errors import InputError, argument, check_count
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._base.text import listing, quote
from genbound._data.groups import check_order, open_groups, open_subgroups
from genbound._data.labels import Array
from genbound._data.readers.base import choose_label, find_column
from genbound._data.readers.tables import table_of
from genbound._data.sample import Sample, open_sample
from genbound._data.shaping import Preprocessing
from genbound._holdout import doubts
from genbound._holdout.gate import open_gate
from genbound._holdout.metrics import Loss, Reads
from genbound._holdout.outcomes import Outcomes, predicted_classes, predicted_numbers, thresholded
from genbound._holdout.result import Holdout
from genbound._models.model import ModelOptions


@dataclass(frozen=True)
class DataOptions:
    """How to read data."""

    label: str | None
    layout: str | None
    encoding: str | None


class HeldOut:
    """The held-out data, opened once. The columns `aside` are neither labels nor features."""

    def __init__(self, data: Any, options: DataOptions, aside: Sequence[str]) -> None:
        self._data, self.options = data, options
        self.table = table_of(data, "the held-out data", options.label, options.encoding)
        self._aside = aside if self.table else ()

    def is_column(self, against: Any) -> bool:
        """Whether `against` names a column, and not a model's file."""
        if not isinstance(against, str) or self.table is None:
            return False
        is_file = os.path.exists(os.path.expanduser(against))  # noqa: PTH110, PTH111
        named = find_column(self.table.columns, against) is not None
        if is_file and named:
            raise InputError(f"{quote(against)} is both a column and a file. Rename the file.")
        if not is_file and not named:
            raise InputError(
                f"{argument('against', against)} is no file, and does not name one column of "
                f"{self.table.name}. Its columns are {listing(self.table.columns, 30)}."
            )
        return named

    def set_aside(self, column: str) -> None:
        """Keep one more column from the models."""
        self._aside = (*self._aside, column)

    @cached_property
    def sample(self) -> Sample:
        """The rows for a model."""
        return open_sample(
            self.table or self._data,
            label=self.options.label,
            layout=self.options.layout,
            name="the held-out data",
            aside=self._aside,
        )

    @property
    def n(self) -> int:
        """The number of rows."""
        return (self.table or self.sample).n

    def labels_as_given(self, label: str | None) -> Array | None:
        """The labels that are at hand, as pandas reads them or as their user holds them."""
        return self.table.column(label).to_numpy() if self.table and label else self.sample.known

    def by_column(
        self, column: str, threshold: float | None, classes: Any, reads: Reads
    ) -> Outcomes:
        """The outcomes of a column of predictions or, with a threshold, of scores."""
        table = self.table
        if table is None:
            raise InputError(f"{quote(str(column))} names a column, and the data is not a table.")
        column = table.columns[table.position(column)]
        reserved = {*map(table.position, self._aside), *table.row_numbers(self.options.label)}
        candidates = [at for at in range(len(table.columns)) if at not in reserved]
        position, notes = choose_label(table, candidates, self.options.label)
        if (label := table.columns[position]) == column:
            raise InputError(f"{quote(label)} is given as both the labels and the answers to them.")
        if reads == "either":
            texts = table.holds_text(position) or table.holds_text(table.position(column))
            reads = "classes" if texts or classes is not None else "numbers"
        if threshold is not None:
            if not isinstance(threshold, numbers.Real) or not math.isfinite(threshold):
                raise InputError(f"{argument('threshold')} must be finite, not {threshold!r}.")
            found = thresholded(table, label, column, float(threshold), classes)
        elif reads == "numbers":
            found = predicted_numbers(table, label, column)
        else:
            found = predicted_classes(table, label, column, classes)
        return replace(found, label=label, warnings=(*table.notes, *notes, *found.warnings))


def holdout(
    data: Any = None,
    *,
    model: Any = None,
    prediction: str | None = None,
    score: str | None = None,
    threshold: float | None = None,
    label: str | None = None,
    metrics: Sequence[str | Loss] | str | Loss | None = None,
    by: Any = None,
    group: Any = None,
    against: Any = None,
    tries: int = 1,
    require: Sequence[str | float] | str | float | None = None,
    strict: bool = False,
    train: Any = None,
    out: PathLike | None = None,
    delta: float = 0.05,
    errors: int | None = None,
    samples: int | None = None,
    arch: str | None = None,
    features: str | None = None,
    no_bias: bool = False,
    trust: bool = False,
    input_shape: str | Sequence[int] | None = None,
    classes: str | Sequence[Any] | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    scale: float | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    seed: int = 0,
) -> Holdout:
    """Bound any model's metrics from rows that no choice has seen, and judge them by rules.

    With probability 1 − `delta`, all the result's `guarantees` hold together. A loss of 0 or 1 gets
    the exact binomial bound (Clopper and Pearson 1934), and any other a betting bound (Waudby-Smith
    and Ramdas 2024). A missed rule raises nothing: read `passed`.

    Args:
        data: A frame, a pair (x, y), a `Dataset`, a `DataLoader` or a path.
        model: An estimator, a module, a function or a path. It is never changed.
        prediction: In place of `model`, the column that holds its predictions.
        score: In place of `model`, the column that holds its scores.
        threshold: A score, or a model's one output, above this means the second class.
        label: A table's label column.
        metrics: Any of `error`, `balanced-error`, `recall[CLASS]`, `precision[CLASS]`,
            `false-positive-rate[CLASS]`, `within[T]` and a `Loss`. The default is `error` or, with
            `against`, `error-difference`.
        by: A column, or a value for each row. Each metric is also bounded in each subgroup.
        group: Likewise. Rows with the same value, such as a patient's, may depend on each other.
            Each bound is then on the average over groups.
        against: A second model or column. `error-difference` is the first's error less its.
        tries: How many models, fixed beforehand, are tried on these rows.
        require: Rules such as `"recall[bad]>=0.7"`. A bare number limits the error.
        strict: Whether a warning that voids an assumption also makes `passed` false.
        train: The training data, only to look for rows and groups that it shares.
        out: A folder for the record that `verify` recomputes.
        delta: The chance that any of the bounds may fail.
        errors: In place of `data`, how many held-out examples the model got wrong.
        samples: And how many there were.
        classes: The labels in the order of the model's outputs.
        encoding: A text table's encoding, if not UTF-8.
        seed: Seeds a model that draws random numbers from torch.

    The other arguments say how to open and feed a model, as in `analyze`.

    Examples:
        >>> import pandas as pd
        >>> y = ["bad", "good"] * 500
        >>> rows = pd.DataFrame({"y": y, "p": ["good"] * 100 + y[100:]})
        >>> result = holdout(rows, label="y", prediction="p", require="recall[bad]>=0.85")
        >>> [(one.metric, round(one.value, 3)) for one in result.guarantees], result.passed
        ([('error', 0.065), ('recall[bad]', 0.87)], True)
    """
    if out is not None:
        arguments = dict(locals())
        from genbound._holdout.record import recorded

        return recorded(holdout, arguments)
    paired = against is not None
    gate = open_gate(metrics, require, paired=paired, delta=delta, tries=tries, strict=strict)
    sources = {"model": model, "prediction": prediction, "score": score}
    if errors is not None or samples is not None:
        rows = (data, *sources.values(), threshold, by, group, against, train)
        if errors is None or samples is None or any(x is not None for x in rows):
            raise InputError(
                f"Give {argument('errors')} and {argument('samples')} together, and then no data, "
                "model or column."
            )
        return gate.on_counts(errors, samples)
    _check_sources(data, sources, threshold)
    seed = check_count(argument("seed"), seed, 0, 2**64 - 1)
    options = ModelOptions(
        arch=arch,
        features=features,
        no_bias=no_bias,
        trust=trust,
        input_shape=input_shape,
        classes=classes,
        threshold=threshold,
        preprocessing=Preprocessing.parse(scale, mean, std),
    )

    columns = [name for name in (prediction, score) if name is not None]
    aside = [name for name in (*columns, by, group) if isinstance(name, str)]
    held = HeldOut(data, DataOptions(label, layout, encoding), aside)
    if rival_is_column := held.is_column(against):
        held.set_aside(against)
    for keyword, values in (("by", by), ("group", group)):
        check_order(keyword, values, data)
    subgroups = None if by is None else open_subgroups(by, held.table, held.n)
    groups = None if group is None else open_groups(group, held.table, held.n)
    trained_on = None if train is None else table_of(train, "the training data", None, encoding)

    warnings: tuple[Note, ...] = ()
    if model is None:
        outcomes = held.by_column(columns[0], threshold, classes, gate.reads)
        if train is not None and held.table:
            answers = [*columns, *[against] * rival_is_column]
            warnings = doubts.overlap_of_predictions(
                trained_on, held.table, outcomes.label, answers
            )
    else:
        from genbound._holdout.models import by_model, hashes_of

        outcomes, predictor = by_model(held.sample, model, options, gate.reads, seed)
        assert outcomes.hashes is not None
        warnings = doubts.repeats(outcomes.hashes, groups, held.sample.name)
        taken = predictor.feed(held.sample).picked.columns
        if trained_on and held.table and taken:
            warnings += doubts.overlap_of_tables(trained_on, held.table, taken)
        elif train is not None:
            hashes = hashes_of(trained_on or train, held.sample.label, layout, predictor)
            warnings += doubts.overlap(hashes, outcomes.hashes, held.sample.name)
    if rival_is_column:
        cut = threshold if score is not None else None
        outcomes = replace(outcomes, rival=held.by_column(against, cut, classes, gate.reads))
    elif paired:
        from genbound._holdout.models import by_model

        # With one seed, its noise on a row could be the first model's on another row.
        rival, _ = by_model(held.sample, against, options, gate.reads, seed ^ 2**31)
        outcomes = replace(outcomes, rival=rival)
    if train is not None:
        warnings += doubts.shared_groups(trained_on, groups)
    warnings += doubts.weak_rival(outcomes)
    if outcomes.classes and any(metric.reads == "either" for metric in gate.metrics):
        outcomes = replace(outcomes, given=held.labels_as_given(outcomes.label))
    return gate.on_rows(outcomes, subgroups, groups, warnings)


def _check_sources(data: Any, sources: dict[str, Any], threshold: float | None) -> None:
    if data is None:
        raise InputError(
            f"Give the held-out data or, for counts alone, {argument('errors')} and "
            f"{argument('samples')}."
        )
    given = [name for name, source in sources.items() if source is not None]
    if len(given) != 1:
        model, prediction, score = map(argument, sources)
        raise InputError(f"Give exactly one of {model}, {prediction} and {score}.")
    if given == ["score"] and threshold is None:
        raise InputError(
            f"{argument('score')} needs the value above which it means the second class, as in "
            f"{argument('threshold', 0.5)}."
        )
    if given == ["prediction"] and threshold is not None:
        raise InputError(f"For a column with a threshold, use {argument('score')}.")
