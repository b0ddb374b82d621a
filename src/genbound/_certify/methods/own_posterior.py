"""`pac-bayes` for a `Gaussian` prior and posterior of the user's, over any part of any module.

Proof: docs/theory/certificates/own-posterior.md.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._base.errors import InputError, argument
from genbound._base.notes import recomputing
from genbound._certify.gaussian import Gaussian, draw_scores, fixed_state, overwritable, unpack
from genbound._certify.job import Assessment, Job, mark_errors, shortfall
from genbound._certify.methods.pac_bayes import ONE_POSTERIOR, resolve_passes, split_delta
from genbound._certify.recipe import File, Indices, stream
from genbound._certify.rows import LabelledRows
from genbound._data.digests import of_model
from genbound._data.labels import positions
from genbound._models.torch.module import inference
from genbound._results.result import Fingerprint
from genbound.theory._guarantee import Ledger
from genbound.theory._means import mean_bound
from genbound.theory._pac_bayes import maurer_bound

_WORK, _MOST_ROWS = 2e11, 500_000
_FEWEST_DRAWS, _MOST_DRAWS = 1000, 10_000
_MOST_BATCH_ROWS, _TEST_BATCH_ROWS = 256, 4


class OwnPosterior(Job):
    """It learns nothing: the prior and the posterior are in its files from the start."""

    method = "pac-bayes"
    stochastic = True
    subject = (
        "the user's module, with weights drawn afresh from the posterior for each prediction; the "
        "bound does not hold for its mean weights, nor for any one draw"
    )
    checked = ("the KL divergence", "the Monte Carlo errors, draw by draw")
    unchecked = (ONE_POSTERIOR,)

    @cached_property
    def prior(self) -> Gaussian:
        """The stored prior."""
        return unpack(self.files[File.POSTERIOR], "prior")

    @cached_property
    def posterior(self) -> Gaussian:
        """The stored posterior."""
        return unpack(self.files[File.POSTERIOR])

    def assess(self, ledger: Ledger) -> Assessment:
        delta, sampling = split_delta(self, ledger)
        kl, wrong, n = self.posterior.kl(self.prior), self._wrong, len(self.y)
        upper = mean_bound(wrong.mean(1), sampling, "upper")
        counts = {"errors": float(wrong.sum()), "draws": len(wrong), "answers": wrong.size}
        terms = counts | {"error_upper": upper, "kl": kl}
        return Assessment(maurer_bound(upper, kl, n, delta), n, float(wrong.mean()), terms)

    @cached_property
    def _wrong(self) -> NDArray[np.bool_]:
        """For each draw of the weights, which rows of its batch are errors."""
        n, affordable = len(self.y), _WORK / sum(x.numel() for x in self.model.parameters())
        passes = math.ceil(min(affordable, _MOST_ROWS, 200 * n) / n)
        total = n * resolve_passes(self, "passes", passes)
        size = math.ceil(total / min(max(n, _FEWEST_DRAWS), _MOST_DRAWS))
        size = self.settings.resolve("rows_for_each_draw", min(size, _MOST_BATCH_ROWS))
        # This refuses a module whose answer for a row depends on the rest of its batch.
        self.errors_at(self.posterior.means, self.rows.take(self.certifying[:64]))
        # Each batch is drawn with replacement, so the batches' error rates are i.i.d.
        rng = stream(self.recipe.seed, "monte carlo", self.files[File.POSTERIOR])
        batches = self.order[rng.integers(n, size=(math.ceil(total / size), size))]
        shortfalls = self._shortfalls(self.rows, list(batches), rng)
        return mark_errors(shortfalls, self.stated).reshape(batches.shape)

    def test_shortfalls(self, found: Assessment, rows: LabelledRows) -> Tensor:
        batches = np.array_split(np.arange(len(rows.y)), math.ceil(len(rows.y) / _TEST_BATCH_ROWS))
        rng = stream(self.recipe.seed, "test", self.files[File.POSTERIOR])
        return self._shortfalls(rows, batches, rng)

    def _shortfalls(
        self, rows: LabelledRows, batches: list[Indices], rng: np.random.Generator
    ) -> Tensor:
        predictor, sample = self.predictor(rows)
        if not predictor.gives_scores:
            raise InputError(
                f"{predictor.name} gives one number for each row. Say above which value that means "
                f"the second class, as in {argument('threshold', 0)}."
            )
        own = positions(predictor.classes)
        y = torch.tensor([own[label] for label in self.recipe.classes])[rows.y]
        scores = draw_scores(predictor, sample, self.posterior, batches, rng)
        return shortfall(torch.from_numpy(scores), y[np.concatenate(batches)], self.rules)

    def supplied_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        return self.prior.means, self.posterior.means

    def errors_at(self, weights: Mapping[str, Tensor], rows: LabelledRows) -> int:
        # These weights are not the predictor's, so doubts about their scores do not count.
        with recomputing(), inference(self.model), overwritable(self.model, weights) as values:
            for name, x in values.items():
                x.copy_(weights[name])
            return int((self.stored_shortfalls(rows) >= 0).sum())

    def fingerprint(self) -> Fingerprint:
        """Of the part of the module that is not drawn."""
        fixed = fixed_state(self.model, self.posterior)
        return of_model(SimpleNamespace(state_dict=lambda: fixed))
