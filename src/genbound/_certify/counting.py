"""Counting a predictor's errors, so that another machine's rounding cannot overturn the count.

A margin within a small allowance of zero counts as an error. A row's shortfall is how far its
margin is below that allowance, in allowances: from 0 up it is an error, and from 1 up it is one on
any machine. The allowance only raises a bound. It lets `verify` accept a stated count that is no
lower than its own count without the allowance.
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._base.errors import InputError
from genbound._base.notes import vouched
from genbound._base.progress import track
from genbound._certify.recipe import Rules
from genbound._data.rows import Sample
from genbound._models.evaluation import BATCHED, RANDOM, Probe, evaluate
from genbound._models.model import SINGLE_EPSILON
from genbound._models.predictor import Predictor
from genbound._models.torch.devices import evaluating
from genbound._network.margins import class_logits, margins
from genbound._network.robustness import certified_radii

UNSTEADY = (
    "The model's answer for a row is not finite, is random, or depends on the other rows of the "
    "batch, as with BatchNorm without running statistics. No bound holds for such a model."
)
_SCORES = 2**24
_BATCH_VALUES = 2**16


def shortfall(logits: Tensor, y: Tensor, rules: Rules) -> Tensor:
    """How far each margin is below the allowance, in allowances. From 0 up it is an error."""
    if len(logits) > (step := max(1, _SCORES // logits[0].numel())):
        pieces = zip(logits.split(step), y.split(step), strict=True)
        return torch.cat([shortfall(*piece, rules) for piece in pieces])
    scores = class_logits(logits)
    allowance = rules.allowance * scores.abs().amax(1).clamp_min(rules.least_logit)
    return (1 - margins(scores, y) / allowance).nan_to_num(torch.inf)


def count(shortfalls: Tensor, name: str, stated: Mapping[str, float]) -> int:
    """The errors among `shortfalls`, or the `stated` term `name` if rounding explains the gap."""
    least, own, most = (int((shortfalls >= level).sum()) for level in (1, 0, -1))
    claim = stated.get(name, own)
    return int(claim) if least <= claim <= most else own


def mark_errors(shortfalls: Tensor, stated: Mapping[str, float]) -> NDArray[np.bool_]:
    """Which rows the term `errors` counts: those with the largest shortfalls."""
    wrong = np.zeros(len(shortfalls), bool)
    worst = shortfalls.cpu().argsort(descending=True, stable=True)
    wrong[worst[: count(shortfalls, "errors", stated)].numpy()] = True
    return wrong


def in_batches(
    function: Callable[[Tensor], Tensor], x: Tensor, device: torch.device, doing: str = "Evaluating"
) -> Tensor:
    """`function` of every row of `x`, on `device`, a few rows at a time."""
    size = max(32, _BATCH_VALUES // x[0].numel()) * (16 if device.type == "cuda" else 1)
    with evaluating():
        first = function(x[:size].to(device))
        result = first.new_empty((len(x), *first.shape[1:]))
        result[:size] = first
        for start in track(range(size, len(x), size), doing):
            result[start : start + size] = function(x[start : start + size].to(device))
    return result


def check_steady(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    """Refuse a function whose answer for a row depends on chance, or on the other rows."""

    def ask(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return function(torch.tensor(rows)).reshape(len(rows), -1).cpu().numpy()

    rows = x.numpy()
    if Probe(ask, len(rows), SINGLE_EPSILON).check(rows, ask(rows), 0):
        raise InputError(UNSTEADY)


def predictor_shortfalls(
    predictor: Predictor, sample: Sample, rules: Rules, radius: float | None
) -> Tensor:
    """The shortfall of each row, for a model that is called as `holdout` would call it.

    With a `radius`, it is how far the row's proven radius falls short of that.
    """
    answers = evaluate(predictor, sample, partial(_leads, rules))
    if answers.one_at_a_time and (RANDOM in answers.warnings or not vouched(BATCHED.code)):
        raise InputError(UNSTEADY)
    if radius is not None:
        radii = certified_radii(predictor, sample, answers).values
        return torch.from_numpy(1 + (1 - radii / radius) / rules.allowance)
    leads = answers.measured
    assert leads is not None
    return torch.from_numpy(np.where(answers.wrong, 1 + leads, 1 - leads))


def _leads(rules: Rules, scores: NDArray[np.float32]) -> NDArray[np.float64]:
    """How far each row's largest score is above the next, in allowances."""
    if scores.ndim == 1:  # A label is right or wrong beyond any allowance.
        return np.full(len(scores), np.inf)
    second, first = np.partition(scores.astype(np.float64), -2, axis=1)[:, -2:].T
    size = np.abs(np.where(np.isfinite(scores), scores, 0)).max(1)
    return np.asarray((first - second) / (rules.allowance * np.maximum(size, rules.least_logit)))
