"""Norms, margins and bounds as training goes."""

import math
import warnings
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from genbound._analyze.analyze import report_on
from genbound._analyze.evaluated import NEAR, SAME, Data, EvaluatedModel
from genbound._analyze.operator_norms import own_margins
from genbound._analyze.theorems import HEAD, Request, Theorems
from genbound._base.errors import InputError
from genbound._base.notes import asking, doubt, recomputing
from genbound._base.options import Options, entry_point
from genbound._models.model import seeded
from genbound._models.torch.module import unwrap
from genbound.theory._summary import REFERENCE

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
        self._request = Request(delta, gamma, theorems, seed)
        with seeded(seed):
            data = Data(options, train, group=group, seed=seed)
        reading: dict[str, Any] = {"init": init, "device": device, "tight": tight}
        self._evaluate = partial(EvaluatedModel, model, data, options, **reading)
        self._assume, self._calls = options.get("assume"), 0
        self._trained_layers: list[str] | None = None
        self.history: list[dict[str, float]] = []

    def __call__(self) -> dict[str, float]:
        """Analyse the model now, and add the result to `history`."""
        with asking(self._assume), seeded(self._request.seed):
            with recomputing() as evidence, asking(self._assume):
                now = self._evaluate()
            for note in evidence:
                if note.code not in _OF_SCORES:
                    doubt(note.code, note.message)
                elif self._calls and now.moved >= NEAR:
                    warnings.warn(f"{note.message} So this call's bounds are 1.", stacklevel=2)
            self._calls += 1
            if not (now.network or now.layers):
                raise InputError(f"There is nothing to track: {now.obstacle}.")
            assert now.trained_on is not None and now.trained_on.truth is not None
            values = {"train_error": now.trained_on.wrong.mean()}
            values |= {f"norm/{layer.name}": layer.norm_upper for layer in now.layers}
            if now.network:
                values |= self._bounds(now, bool(evidence))
            if now.network or now.predictor.gives_scores:
                train = now.predictor, now.samples[0], now.trained_on.truth
                margins = now.profile.margins if now.network else own_margins(*train)
                values |= {f"margin/p{q}": np.percentile(margins, q) for q in (10, 50, 90)}
        finite = {key: float(x) for key, x in values.items() if x is not None and math.isfinite(x)}
        self.history.append(finite)
        return dict(finite)

    def _bounds(self, now: EvaluatedModel, misread: bool) -> dict[str, Any]:
        # Early in training a model is rightly near its initialisation, so that is no refusal here.
        if now.moved >= NEAR:
            now.check_init()
        # The shares 1/(t(t + 1)) of the calls t = 1, 2, … add up to one.
        self._request.draws_shared_by = self._calls * (self._calls + 1)
        report = report_on(now, self._request)
        for note in report.warnings:
            if note.code == "theorem-failed":
                warnings.warn(note.message, stacklevel=3)
        # A bound holds for all weights of one trained part, and another part would need its own δ.
        # Before the first step, nothing shows which layers will be trained.
        layers, trained = [layer.name for layer in now.layers], now.moved > SAME
        if trained and not self._trained_layers:
            self._trained_layers = layers
        if trained and layers != self._trained_layers:
            message = (
                "Training now changes other layers than at first, so this Tracker's bounds are 1. "
                "Make a new Tracker when you unfreeze layers."
            )
            warnings.warn(message, stacklevel=3)
        holds = trained and layers == self._trained_layers and not misread
        values = {
            "log10_lipschitz": report.log10_lipschitz_upper,
            "lipschitz_after_preprocessing": report.lipschitz_after_preprocessing,
        }
        for name, bound in report.bounds.items():
            if now.moved >= NEAR or not (name == HEAD or REFERENCE in bound.assumptions):
                values[f"bound/{name}"] = bound.value if holds else 1
                values[f"log10_uncapped/{name}"] = bound.log10_uncapped
        return values


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in module.parameters()]
