"""Outcomes that come from running a model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import recomputing
from genbound._base.options import Options
from genbound._data.labels import label_text
from genbound._data.sample import Sample, open_sample
from genbound._holdout import columns
from genbound._holdout.gate import Gate, listed
from genbound._holdout.outcomes import TIE, UNKNOWN, Outcomes
from genbound._holdout.sources import HeldOut, blank_cells
from genbound._models.evaluation import evaluate
from genbound._models.model import UserModel, parse_shape, possible_shapes
from genbound._models.opening import open_model
from genbound._models.predictor import open_predictor, sample_for
from genbound._models.unseen import doubt_if_swapped


class Run:
    """A model that is open and has been tried on a few rows, but not yet run on all."""

    def __init__(
        self, held: HeldOut, model: Any, options: Options, gate: Gate, seed: int, *, rival: bool
    ) -> None:
        answers = gate.needs("answers", of_rival=rival) or gate.needs("radii", of_rival=rival)
        choose = isinstance(threshold := options.get("threshold"), str)
        uncut = choose or (threshold is None and not answers)
        options = {**options, "threshold": None} if choose else options
        self.seed, self.label, self.filled = seed, None, None
        with _seeded(seed):
            opened = self._open(held, model, options)
            self.numeric = options.get("threshold") is None and (
                gate.reads == "numbers"
                or (gate.reads == "either" and (opened.is_regressor or _measured(self.labelled)))
            )
            samples = list(dict.fromkeys([self.labelled, self.sample]))
            fit = partial(open_predictor, opened, samples, numeric=self.numeric, any_threshold=True)
            predictor = None if uncut and opened.is_regressor else fit(options)
            # A lone score is no answer without a threshold, so it gets one that is then ignored.
            lone = predictor is None or predictor.first_feed.first.ndim == 1
            self.uncut = uncut and (choose or (lone and not opened.answers_labels))
            if predictor is None or self.uncut:
                predictor = fit({**options, "threshold": 0.5})
            self.predictor = predictor

    def _open(self, held: HeldOut, model: Any, options: Options) -> UserModel:
        """Open the model and its rows. Either can depend on the other."""
        shape, table = parse_shape(options.get("input_shape")), held.table
        # A model that names its columns settles which column holds the labels. Bare weights name
        # none, and need the rows' shape.
        opened = open_model(model, options, shape or []) if options.get("arch") is None else None
        read = open_sample if opened is None else partial(sample_for, opened)
        if table is None:
            if "arrays" not in vars(held):
                held.arrays = read(held.data, options, name="the held-out data")
            self.sample = self.labelled = held.arrays
            held.label = self.sample.label
        else:
            self.label = held.labels(opened.columns if opened else None)
            drop = [*listed(options.get("drop"), "drop"), *held.draw_columns]
            reading: Options = {**options, "label": self.label.name, "drop": drop}
            aside = [name for name in held.aside if name != self.label.name]
            blank = blank_cells(table.labels(self.label.name))
            if blank.all():
                raise self.label.refuse(blank, "is blank, and so is every other label.")
            self.sample = self.labelled = read(
                table, reading, aside=aside, labelled=not blank.any()
            )
            if blank.any():
                self.filled = ~blank
                self.labelled = read(table.take(np.flatnonzero(~blank)), reading, aside=aside)
        return opened or open_model(model, options, shape or possible_shapes(self.sample))

    def stored_rows(self) -> Any:
        """The training rows that a nearest-neighbour model or a support vector machine keeps."""
        steps: Any = getattr(self.predictor.model, "steps", [])
        estimator = steps[0][1] if len(steps) == 1 else None
        kept = (getattr(estimator, name, None) for name in ("_fit_X", "support_vectors_"))
        return next((rows for rows in kept if isinstance(rows, np.ndarray) and rows.size), None)

    def check_not_swapped(self, train: Any, held: HeldOut, rows: Outcomes) -> None:
        """Run the model on the training data too, to see whether the two were swapped."""
        if self.numeric or self.uncut or self.filled is not None:
            return
        reading: Options = {**held.options, "label": held.label}
        errors = n = 0
        # The training data need not have labels, and its other faults are no concern here.
        with suppress(InputError), recomputing(), _seeded(self.seed):
            inputs, name = self.predictor.model.columns, "the training data"
            sample = open_sample(train, reading, name=name, inputs=inputs, main=False)
            # After a swap the training data is seldom the larger, so a long pass is spared.
            if sample.n <= 2 * self.sample.n:
                answers = evaluate(self.predictor, sample, checked=False)
                errors, n = int(np.count_nonzero(answers.guesses != answers.truth)), sample.n
        if n:
            remedy = f"Check that the held-out data and {argument('train')} are not swapped."
            doubt_if_swapped(errors, n, rows.wrong, remedy)

    def outcomes(self, held: HeldOut, *, scores: bool, radii: bool) -> Outcomes:
        """Run the model on every row."""
        predictor = self.predictor
        with _seeded(self.seed):
            answers = evaluate(
                predictor, self.sample, scores=scores or self.uncut, checked=not self.uncut
            )
        truth, classes = answers.truth, answers.classes
        if self.numeric:
            truth, _ = columns.measurements(self.label or held.labels())
        elif truth is None:
            assert self.label is not None
            truth = columns.Texts(self.label, classes, blanks=True).truth(classes)
        rows = Outcomes(
            name=predictor.name,
            classes=classes,
            truth=truth,
            labelled=self.filled,
            guesses=answers.guesses,
            fixed_classes=predictor.model.classes is not None
            or predictor.first_feed.first.ndim > 1,
            threshold=None if self.uncut else answers.threshold,
            assumptions=(*predictor.assumptions, *answers.assumptions),
            warnings=(*predictor.warnings, *answers.warnings),
        )
        if self.numeric:
            return rows
        ties, stray = answers.guesses == TIE, answers.guesses == UNKNOWN
        strays = np.full(len(rows), None, object)
        if answers.strays is not None:
            strays[stray] = [label_text(answer) or "nan" for answer in answers.strays]
        two = len(classes) == 2
        rows = replace(
            rows,
            ties=ties if ties.any() and not self.uncut else None,
            strays=strays if stray.any() else None,
            positive=answers.positive if two else None,
            scores=answers.scores if answers.scores is None or not two else answers.positive_scores,
            uncut=self.uncut,
        )
        if not radii:
            return rows
        from genbound._network.robustness import certified_radii  # Imports torch.

        found = certified_radii(predictor, self.sample, answers)
        return replace(
            rows, radii=found.values, assumptions=(*rows.assumptions, *found.assumptions)
        )


def _measured(sample: Sample) -> bool:
    """Whether the labels are not whole numbers, and so no classes."""
    labels = sample.known
    return labels is not None and labels.dtype.kind == "f" and bool((labels % 1 != 0).any())


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed a model that draws from torch, and hand the user's generator back as it was."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield
