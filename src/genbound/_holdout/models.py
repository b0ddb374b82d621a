"""Outcomes that come from running a model."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._base.notes import recomputing
from genbound._base.options import Options, listed
from genbound._data.sample import Sample, open_sample
from genbound._data.tables import find_column
from genbound._holdout.gate import CHOOSE, Gate
from genbound._holdout.metrics import Outcomes
from genbound._holdout.sources import HeldOut, blank_cells
from genbound._models.answers import doubt_if_swapped
from genbound._models.evaluation import evaluate
from genbound._models.model import UserModel, parse_shape, possible_shapes, seeded
from genbound._models.opening import open_model
from genbound._models.predictor import open_predictor, sample_for


class Run:
    """A model that is open and has been tried on a few rows, but not yet run on all."""

    def __init__(self, held: HeldOut, gate: Gate, *, rival: bool) -> None:
        self.held, self.gate, self.rival, call = held, gate, rival, held.call
        threshold = call.threshold_of(rival)
        answers = gate.needs("answers", of_rival=rival) or gate.needs("radii", of_rival=rival)
        choose = threshold == CHOOSE
        uncut = choose or (threshold is None and not answers)
        options: Options = {**held.options, "threshold": None if choose else threshold}
        self.seed = call.seed
        if rival:
            options |= {"output": None, "weights": None}
            # With one seed, its noise on a row could be the first model's on another row.
            self.seed ^= 2**31
        with seeded(self.seed, exclusive=False):
            opened, labelled = self._open(call.against if rival else call.model, options)
            either = gate.reads == "either" and (opened.is_regressor or _measured(labelled))
            self.numeric = options["threshold"] is None and (gate.reads == "numbers" or either)
            samples = list(dict.fromkeys([labelled, self.sample]))
            fit = partial(open_predictor, opened, samples, numeric=self.numeric, any_threshold=True)
            predictor = None if uncut and opened.is_regressor else fit(options)
            # A lone score is no answer without a threshold, so it gets one that is then ignored.
            lone = predictor is None or predictor.first_feed.first.ndim == 1
            self.uncut = uncut and (choose or (lone and not opened.answers_labels))
            if predictor is None or self.uncut:
                predictor = fit({**options, "threshold": 0.5})
            self.predictor = predictor

    def _open(self, model: Any, options: Options) -> tuple[UserModel, Sample]:
        """Open the model and its rows. Returns the model, and the rows that have labels."""
        held, shape, self.filled = self.held, parse_shape(options.get("input_shape")), None
        # A model that names its columns settles which column holds the labels. Bare weights name
        # none, and need the rows' shape.
        opened = open_model(model, options, shape or []) if options.get("arch") is None else None
        read = open_sample if opened is None else partial(sample_for, opened)
        if (table := held.table) is None:
            if "arrays" not in vars(held):
                held.arrays = read(held.call.data, options, name="the held-out data")
            self.sample = labelled = held.arrays
            held.label = self.sample.label
        else:
            label = held.labels(opened.columns if opened else None)
            drop = [*listed(options.get("drop")), *held.draw_columns]
            reading: Options = {**options, "label": label.name, "drop": drop}
            aside = [name for name in held.aside if name != label.name]
            if (blank := blank_cells(table.labels(label.name))).all():
                raise label.refuse(blank, "is blank, and so is every other label.")
            self.sample = labelled = read(table, reading, aside=aside, labelled=not blank.any())
            if blank.any():
                self.filled = ~blank
                labelled = read(table.take(np.flatnonzero(~blank)), reading, aside=aside)
        return opened or open_model(model, options, shape or possible_shapes(self.sample)), labelled

    def stored_rows(self) -> Any:
        """The training rows that a nearest-neighbour model or a support vector machine keeps."""
        steps: Any = getattr(self.predictor.model, "steps", [])
        estimator = steps[0][1] if len(steps) == 1 else None
        kept = (getattr(estimator, name, None) for name in ("_fit_X", "support_vectors_"))
        return next((rows for rows in kept if isinstance(rows, np.ndarray) and rows.size), None)

    def unused_columns(self) -> set[str]:
        """The features that a model which names its columns does not name."""
        own, named = self.sample.columns or (), self.predictor.model.columns
        return {x for x in own if named and find_column(named, x) is None}

    def outcomes(self) -> Outcomes:
        """Run the model on every row."""
        held, predictor = self.held, self.predictor
        needs = partial(self.gate.needs, of_rival=self.rival)
        with seeded(self.seed, exclusive=False):
            scores = needs("scores") or self.uncut
            answers = evaluate(predictor, self.sample, scores=scores, checked=not self.uncut)
        rows = Outcomes(**answers.fields(), labelled=self.filled, uncut=self.uncut)
        if self.numeric:
            return replace(rows, truth=held.labels().measurements()[0])
        if self.uncut:
            rows = replace(rows, threshold=None)
        if self.filled is not None:
            rows = replace(rows, truth=held.labels().truth(rows.classes))
        elif held.call.train is not None and not self.rival and not self.uncut:
            self._check_not_swapped(rows)
        if not needs("radii"):
            return rows
        from genbound._network.lipschitz import certified_radii  # Imports torch.

        radii = certified_radii(predictor, self.sample, answers)
        return replace(
            rows, radii=radii.values, assumptions=(*rows.assumptions, *radii.assumptions)
        )

    def _check_not_swapped(self, rows: Outcomes) -> None:
        """Run the model on the training data too, to see whether the two were swapped."""
        errors = n = 0
        # The training data need not have labels, and its other faults are no concern here.
        with suppress(InputError), recomputing(), seeded(self.seed, exclusive=False):
            sample = self.held.training(self.held.call.train, self.predictor.model.columns, True)
            # After a swap the training data is seldom the larger, so a long pass is spared.
            if sample.n <= 2 * self.sample.n:
                answers = evaluate(self.predictor, sample, checked=False)
                errors, n = int(answers.wrong.sum()), sample.n
        if n:
            remedy = f"Check that the held-out data and {argument('train')} are not swapped."
            doubt_if_swapped(errors, n, rows.wrong, remedy)


def _measured(sample: Sample) -> bool:
    """Whether the labels are not whole numbers, and so no classes."""
    labels = sample.known
    return labels is not None and labels.dtype.kind == "f" and bool((labels % 1 != 0).any())
