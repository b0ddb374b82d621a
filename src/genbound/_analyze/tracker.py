"""Norms, margins and bounds as training goes."""

import math
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from genbound._analyze import operator_norms as graphless
from genbound._analyze.analyze import report_on
from genbound._analyze.profile import check_theorems
from genbound._analyze.subject import Subject, open_subject
from genbound._base.errors import InputError, check_choice, check_delta, check_positive
from genbound._data.shaping import Preprocessing
from genbound._models.kinds.module import unwrap
from genbound._models.model import ModelOptions
from genbound._models.torch.devices import seeded
from genbound._network.layers import UnmovedError
from genbound.theory._summary import REFERENCE

_LEVELS = (10, 50, 90)
_OF_MODEL = ("arch", "features", "no_bias", "trust", "input_shape", "classes", "threshold")
_OF_SUBJECT = ("label", "layout", "encoding", "device", "tight")
_OF_INPUTS = ("scale", "mean", "std")
_OPTIONS = (*_OF_MODEL, *_OF_SUBJECT, *_OF_INPUTS, "delta", "gamma", "theorems", "seed")


class Tracker:
    """A callback: each call analyses the model as it now is, and returns a flat dict of floats.

    The keys are `train_error`, `norm/<layer>`, `margin/p10`, `margin/p50` and `margin/p90` and,
    for a model with a Lipschitz bound, `log10_lipschitz`, `bound/<name>` and
    `log10_uncapped/<name>`. One with no finite value is left out. The norms are proven. Only those
    of genbound's bounds are tracked that hold for all weights at once, so choosing an epoch by one
    is free. A call costs two forward passes over `train`, and leaves the model as it was.

    Args:
        model: The module being trained.
        train: Its training data, in any form that `analyze` takes.
        init: A copy of the model before training. Until the model has moved away from it, the
            bounds that measure from it are left out.
        options: Keywords of `analyze`: those that describe the model and its data, `delta`,
            `gamma`, `theorems`, `tight`, `seed` and `device`.

    Attributes:
        history: What each call returned.
    """

    def __init__(
        self, model: nn.Module, train: Any, *, init: nn.Module | None = None, **options: Any
    ) -> None:
        if "holdout" in options:
            raise InputError(
                "Data that is watched during training is no longer held out. Pass it to analyze "
                "once, at the end."
            )
        if init is not None and (unwrap(init) is unwrap(model) or _shapes(init) != _shapes(model)):
            raise InputError("init must be copy.deepcopy(model), taken before training.")
        for name in options:
            check_choice("option of Tracker:", name, _OPTIONS)
        self._model, self._train, self._init, self._options = model, train, init, options
        self._delta, self._gamma = check_delta(options.get("delta", 0.05)), options.get("gamma")
        self._theorems = check_theorems(options.get("theorems"))
        if self._gamma is not None:
            check_positive("gamma", self._gamma)
        self.history: list[dict[str, float]] = []

    def __call__(self) -> dict[str, float]:
        """Analyse the model now, and add the result to `history`."""
        steps = Preprocessing.parse(*map(self._options.get, _OF_INPUTS))
        options = ModelOptions(preprocessing=steps, **self._given(_OF_MODEL))
        read = partial(
            open_subject, self._model, self._train, options=options, **self._given(_OF_SUBJECT)
        )
        with seeded(self._options.get("seed", 0)):
            try:
                subject, unmoved = read(init=self._init), False
            except UnmovedError:
                subject, unmoved = read(), True
            assert subject.trained_on is not None
            values = {"train_error": subject.trained_on.wrong.mean()}
            values |= self._bounds(subject, unmoved) if subject.network else _without_graph(subject)
        finite = {key: float(x) for key, x in values.items() if x is not None and math.isfinite(x)}
        self.history.append(finite)
        return dict(finite)

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self._options[name] for name in names if name in self._options}

    def _bounds(self, subject: Subject, unmoved: bool) -> dict[str, Any]:
        report = report_on(subject, self._delta, self._gamma, theorems=self._theorems, quick=True)
        for note in report.warnings:
            if note.code == "theorem-failed":
                warnings.warn(note.message, stacklevel=3)
        bounds = {
            name: bound
            for name, bound in report.bounds.items()
            if not (unmoved and REFERENCE in bound.assumptions)
        }
        return {
            "log10_lipschitz": report.log10_lipschitz_upper,
            **_norms(subject),
            **_percentiles(subject.profile.margins),
            **{f"bound/{name}": bound.value for name, bound in bounds.items()},
            **{f"log10_uncapped/{name}": bound.log10_uncapped for name, bound in bounds.items()},
        }


def _without_graph(subject: Subject) -> dict[str, Any]:
    predictor, train, answers = subject.predictor, subject.train, subject.trained_on
    assert train is not None and answers is not None and answers.truth is not None
    if not subject.layers:
        raise InputError(f"There is nothing to track: {subject.obstacle}.")
    values = _norms(subject)
    if graphless.gives_scores(predictor):
        values |= _percentiles(graphless.own_margins(predictor, train, answers.truth))
    return values


def _norms(subject: Subject) -> dict[str, float]:
    return {f"norm/{layer.name}": layer.norm_upper for layer in subject.layers}


def _percentiles(margins: NDArray[np.float64]) -> dict[str, float]:
    return {f"margin/p{level}": float(np.percentile(margins, level)) for level in _LEVELS}


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in module.parameters()]
