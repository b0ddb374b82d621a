"""Outcomes that come from running a model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from genbound._base.errors import InputError
from genbound._base.text import quote
from genbound._data.digests import row_hashes
from genbound._data.labels import Array
from genbound._data.sample import Sample, open_sample
from genbound._holdout.metrics import Reads
from genbound._holdout.outcomes import Outcomes
from genbound._models.evaluation import TIE, evaluate
from genbound._models.model import ModelOptions, parse_shape, possible_shapes
from genbound._models.opening import open_model
from genbound._models.predictor import Predictor, open_predictor


def by_model(
    sample: Sample, model: Any, options: ModelOptions, reads: Reads, seed: int
) -> tuple[Outcomes, Predictor]:
    """The outcomes of a model, from the one evaluator."""
    with _seeded(seed):
        opened = open_model(
            model, options, parse_shape(options.input_shape) or possible_shapes(sample)
        )
    numeric = options.threshold is None and (
        reads == "numbers" or (reads == "either" and (opened.is_regressor or _measured(sample)))
    )
    with _seeded(seed):
        predictor = open_predictor(opened, [sample], options, numeric=numeric)
        answers = evaluate(predictor, sample)
    assert answers.truth is not None
    outcomes = Outcomes(
        name=predictor.name,
        label=sample.label,
        classes=answers.classes,
        truth=_finite(answers.truth, sample) if numeric else answers.truth,
        guesses=answers.guesses,
        ties=None if numeric else answers.guesses == TIE,
        hashes=answers.hashes,
        assumptions=(*predictor.assumptions, *answers.assumptions),
        warnings=(*predictor.warnings, *answers.warnings),
    )
    return outcomes, predictor


def hashes_of(train: Any, label: str | None, layout: str | None, predictor: Predictor) -> Array:
    """A hash of each training row, over what the model takes of it."""
    sample = open_sample(
        train,
        label=label,
        layout=layout,
        name="the training data",
        labelled=False,
        inputs=predictor.columns,
    )
    feed = predictor.feed(sample)
    chunks = feed.picked.chunks()
    return np.concatenate([row_hashes(feed.arrange(x, start)) for start, x, _ in chunks])


def _measured(sample: Sample) -> bool:
    """Whether the labels are not whole numbers, and so no classes."""
    labels = sample.known
    return labels is not None and labels.dtype.kind == "f" and bool((labels % 1 != 0).any())


def _finite(labels: Array, sample: Sample) -> Array:
    """A regressor's labels. A text file gives them as text."""
    import pandas as pd

    values = np.asarray(pd.to_numeric(labels, errors="coerce"))
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise InputError(
            f"{sample.name}, {sample.place(int(bad[0]))}: the label is "
            f"{quote(str(labels[bad[0]]))}, and the metrics need a finite number."
        )
    return values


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
