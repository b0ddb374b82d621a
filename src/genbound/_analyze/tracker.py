"""Norms, margins and bounds as training goes."""

import math
import warnings
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from genbound._analyze.analyze import checked_request, report_on
from genbound._analyze.data import open_data
from genbound._analyze.operator_norms import gives_scores, own_margins
from genbound._analyze.subject import Subject, open_subject
from genbound._analyze.theorems import HEAD, Theorems
from genbound._base.errors import InputError
from genbound._base.notes import asking, doubt, recomputing
from genbound._base.options import Options, entry_point
from genbound._models.kinds.module import unwrap
from genbound._models.torch.devices import seeded
from genbound.theory._summary import REFERENCE

_LEVELS = (10, 50, 90)
# The one output of a network that has hardly been trained often looks misread. That must not stop
# the training, so such a call only goes without bounds.
_OF_SCORES = (
    "one-output",
    "score-backwards",
    "score-is-confidence",
    "threshold-scale",
    "all-positive",
)


class Tracker:
    """A callback: each call analyses the model as it now is, and returns a flat dict of floats.

    The keys are `train_error`, `norm/<layer>`, `margin/p10`, `margin/p50`, `margin/p90`,
    `log10_lipschitz`, and `bound/<name>` and `log10_uncapped/<name>` for each bound that `analyze`
    proves from the training data. A key with no finite value is left out.

    Each bound holds for all calls at once, so picking the epoch with the best one is free. Only
    `pac-bayes-sharpness` has to pay for that, since it draws fresh noise at each call: it is
    slightly higher here than in `analyze`. A call leaves the model as it was.

    Args:
        model: The module being trained.
        train: Its training data, in any form that `analyze` takes.
        init: A copy of the model before training. Until the model has moved away from it, the
            bounds that measure from it are left out. The other arguments are those of `analyze`.

    Attributes:
        history: What each call returned.
    """

    @entry_point()
    def __init__(
        self,
        model: nn.Module,
        train: Any,
        *,
        init: nn.Module | None = None,
        holdout: None = None,
        group: Any = None,
        delta: float = 0.05,
        gamma: float | None = None,
        theorems: Theorems | None = None,
        tight: bool = False,
        seed: int = 0,
        device: str | torch.device = "cpu",
        **options: Unpack[Options],
    ) -> None:
        if holdout is not None:
            raise InputError(
                "Data that is watched during training is no longer held out. Pass it to analyze "
                "once, at the end."
            )
        if init is not None and (unwrap(init) is unwrap(model) or _shapes(init) != _shapes(model)):
            raise InputError("init must be copy.deepcopy(model), taken before training.")
        self._request = checked_request(delta, gamma, theorems, seed)
        with seeded(seed):
            self._data = open_data(options, train, group=group, seed=seed)
        self._model, self._options = model, options
        self._reading: dict[str, Any] = {"init": init, "device": device, "tight": tight}
        self._trained_layers: list[str] | None = None
        self._calls = 0
        self.history: list[dict[str, float]] = []

    def __call__(self) -> dict[str, float]:
        """Analyse the model now, and add the result to `history`."""
        assume = self._options.get("assume")
        with asking(assume), seeded(self._request.seed):
            with recomputing() as evidence, asking(assume):
                subject = open_subject(self._model, self._data, self._options, **self._reading)
            for note in evidence:
                if note.code not in _OF_SCORES:
                    doubt(note.code, note.message)
                elif self._calls and not subject.start.near:
                    warnings.warn(f"{note.message} So this call's bounds are 1.", stacklevel=2)
            self._calls += 1
            assert subject.trained_on is not None
            values = {"train_error": subject.trained_on.wrong.mean()}
            values |= {f"norm/{layer.name}": layer.norm_upper for layer in subject.layers}
            values |= (
                self._bounds(subject, bool(evidence))
                if subject.network
                else _without_graph(subject)
            )
        finite = {key: float(x) for key, x in values.items() if x is not None and math.isfinite(x)}
        self.history.append(finite)
        return dict(finite)

    def _bounds(self, subject: Subject, misread: bool) -> dict[str, Any]:
        # Early in training a model is rightly near its initialisation, so that is no refusal here.
        if not subject.start.near:
            subject.start.check()
        # The shares 1/(t(t + 1)) of the calls t = 1, 2, … add up to one.
        call = self._calls
        report = report_on(subject, replace(self._request, draws_shared_by=call * (call + 1)))
        for note in report.warnings:
            if note.code == "theorem-failed":
                warnings.warn(note.message, stacklevel=3)
        bounds = {
            name: bound
            for name, bound in report.bounds.items()
            if not (subject.start.near and (name == HEAD or REFERENCE in bound.assumptions))
        }
        comparable = self._same_trained_layers(subject) and not misread
        return {
            "log10_lipschitz": report.log10_lipschitz_upper,
            "lipschitz_after_preprocessing": report.lipschitz_after_preprocessing,
            **_percentiles(subject.profile.margins),
            **{f"bound/{name}": x.value if comparable else 1 for name, x in bounds.items()},
            **{f"log10_uncapped/{name}": x.log10_uncapped for name, x in bounds.items()},
        }

    def _same_trained_layers(self, subject: Subject) -> bool:
        """A bound holds for all weights of one trained part. Another part would need its own δ.

        Before the first step, nothing shows which layers will be trained.
        """
        if subject.start.same:
            return False
        names = [layer.name for layer in subject.layers]
        self._trained_layers = self._trained_layers or names
        if names != self._trained_layers:
            message = (
                "Training now changes other layers than at first, so this Tracker's bounds are 1. "
                "Make a new Tracker when you unfreeze layers."
            )
            warnings.warn(message, stacklevel=4)
        return names == self._trained_layers


def _without_graph(subject: Subject) -> dict[str, float]:
    predictor, train, answers = subject.predictor, subject.data.train, subject.trained_on
    assert train is not None and answers is not None and answers.truth is not None
    if not subject.layers:
        raise InputError(f"There is nothing to track: {subject.obstacle}.")
    if not gives_scores(predictor):
        return {}
    return _percentiles(own_margins(predictor, train, answers.truth))


def _percentiles(margins: NDArray[np.float64]) -> dict[str, float]:
    return {f"margin/p{level}": float(np.percentile(margins, level)) for level in _LEVELS}


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in module.parameters()]
