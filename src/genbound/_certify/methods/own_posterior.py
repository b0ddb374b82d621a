"""`pac-bayes` for a prior and a posterior that the user made, over any part of any module.

Proof: docs/theory/certificates/own-posterior.md.
"""

import math
import os
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genbound._base.errors import InputError, argument
from genbound._base.notes import doubt, recomputing
from genbound._base.text import listing
from genbound._certify import names
from genbound._certify.counting import mark_errors
from genbound._certify.gaussian import (
    Gaussian,
    assign,
    draw_scores,
    drawn_parameters,
    fixed_state,
    lent,
    unpack,
)
from genbound._certify.job import Assessment, CertifyJob, LabelledTensors, Method
from genbound._certify.methods.pac_bayes import ONE_POSTERIOR, check_passes, resolve_passes
from genbound._certify.split import stream
from genbound._data.labels import positions
from genbound._models.kinds.module import inference, unwrap
from genbound._models.opening import load_model
from genbound.theory._certificates import maurer_bound
from genbound.theory._guarantee import Ledger
from genbound.theory._means import mean_bound

_WORK, _MOST_ROWS = 2e11, 500_000
_FEWEST_DRAWS, _MOST_DRAWS = 1000, 10_000
_MOST_BATCH_ROWS, _TEST_BATCH_ROWS = 256, 4


def check_fixed_state(module: nn.Module, posterior: Gaussian, init: Any, trust: bool) -> None:
    """What the KL divergence does not pay for must not have learned from the rows."""
    drawn_parameters(module, posterior.means)
    # Some adapters merge themselves into the frozen weights in eval mode, so look in that mode.
    with inference(module):
        fixed = fixed_state(module, posterior.means)
        if init is not None:
            _compare_with_init(fixed, init, trust)
            return
    # BatchNorm updates its statistics in training even where its parameters are frozen.
    unfrozen = [
        name
        for name, x in fixed.items()
        if x.requires_grad or x.grad is not None or (name.endswith("num_batches_tracked") and x)
    ]
    if unfrozen:
        doubt(
            "trained-outside-posterior",
            f"Parts of the model outside the posterior are not frozen: {listing(unfrozen, 5)}.",
            "If they learned from these rows, the bound would be false. Put all trained parameters "
            "in the prior and the posterior, or give the weights from before training as "
            f"{argument('init')} to show that the rest did not change.",
        )


def _compare_with_init(fixed: Mapping[str, Tensor], init: Any, trust: bool) -> None:
    state = load_model(init, trust)[0] if isinstance(init, str | os.PathLike) else init
    state = unwrap(state).state_dict() if isinstance(state, nn.Module) else state
    if not isinstance(state, Mapping):
        raise InputError(f"{argument('init')} must be a module, its state dict, or a file of that.")
    if lacking := [name for name in fixed if not isinstance(state.get(name), Tensor)]:
        raise InputError(f"{argument('init')} lacks the model's {listing(lacking, 5)}.")
    if any(x.numel() and x.data_ptr() == state[name].data_ptr() for name, x in fixed.items()):
        raise InputError(
            f"{argument('init')} shares its tensors with the model, so training changed it too. "
            "Take copy.deepcopy(model.state_dict()) before training."
        )
    if moved := [name for name, x in fixed.items() if not state[name].to(x).equal(x)]:
        raise InputError(
            f"{listing(moved, 5)} differ from {argument('init')}, and are not in the posterior, so "
            "the bound would not pay for what they learned. Put such parameters in the prior and "
            "the posterior. Keep buffers fixed, as by training BatchNorm in eval mode."
        )


def errors_at(job: CertifyJob, weights: Mapping[str, Tensor], rows: LabelledTensors) -> int:
    """The errors of the module with these weights."""
    parameters = drawn_parameters(job.model, weights)
    # These weights are not the predictor's, so doubts about what their scores mean do not count.
    with recomputing(), inference(job.model), lent(parameters):
        assign(parameters, weights)
        return int((job.stored_shortfalls(rows) >= 0).sum())


def _shortfalls(
    job: CertifyJob,
    posterior: Gaussian,
    rows: LabelledTensors,
    batches: list[NDArray[np.int64]],
    rng: np.random.Generator,
) -> Tensor:
    predictor, sample = job.predictor(rows)
    if predictor.first_feed.first.ndim == 1 and predictor.threshold is None:
        raise InputError(
            f"{predictor.name} gives one number for each row. Say above which value that means "
            f"the second class, as in {argument('threshold', 0)}."
        )
    own = positions(predictor.classes)
    y = torch.tensor([own[label] for label in job.recipe.classes])[rows.y]
    scores = np.concatenate(draw_scores(predictor, sample, posterior, batches, rng))
    return job.shortfall(torch.from_numpy(scores), y[np.concatenate(batches)])


def _assess(job: CertifyJob, ledger: Ledger) -> Assessment:
    share = Fraction(job.rules.monte_carlo_share)
    delta, sampling = ledger.spend("the PAC-Bayes bound", 1 - share), ledger.spend("Monte Carlo")
    content, n = job.files[names.POSTERIOR], len(job.y)
    prior, posterior = unpack(content)
    kl = posterior.kl(prior)
    affordable = _WORK / sum(x.numel() for x in job.model.parameters())
    total = n * resolve_passes(job, "passes", math.ceil(min(affordable, _MOST_ROWS, 200 * n) / n))
    wanted = min(max(n, _FEWEST_DRAWS), _MOST_DRAWS)
    size = job.settings.resolve("rows_for_each_draw", min(-(-total // wanted), _MOST_BATCH_ROWS))
    draws = -(-total // size)

    def sampled() -> Tensor:
        # This refuses a module whose answer for a row depends on the rest of its batch.
        errors_at(job, posterior.means, job.stored.take(job.positions(job.split[-1])[:64]))
        # Each batch is drawn with replacement, so the batches' error rates are i.i.d.
        rng = stream(job.recipe.seed, "monte carlo", content)
        batches = list(job.order[rng.integers(n, size=(draws, size))])
        return _shortfalls(job, posterior, job.stored, batches, rng)

    def measure(rows: LabelledTensors) -> Tensor:
        batches = np.array_split(np.arange(len(rows.y)), -(-len(rows.y) // _TEST_BATCH_ROWS))
        return _shortfalls(job, posterior, rows, batches, stream(job.recipe.seed, "test", content))

    wrong = mark_errors(job.once("shortfalls", sampled), job.stated)
    upper, errors = mean_bound(wrong.reshape(draws, size).mean(1), sampling, "upper"), wrong.sum()
    return Assessment(
        value=maurer_bound(upper, kl, n, delta),
        n=n,
        empirical_error=float(wrong.mean()),
        terms={
            "errors": errors,
            "draws": draws,
            "answers": wrong.size,
            "error_upper": upper,
            "kl": kl,
        },
        network=None,
        measure=measure,
    )


OWN_POSTERIOR = Method(
    fit=check_passes,
    assess=_assess,
    stochastic=True,
    subject="the user's module, with weights drawn afresh from the posterior for each "
    "prediction; the bound does not hold for its mean weights, nor for any one draw",
    checked=("the KL divergence", "the Monte Carlo errors, draw by draw"),
    unchecked=(ONE_POSTERIOR,),
)
