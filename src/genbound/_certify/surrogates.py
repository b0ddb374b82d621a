"""Certified predictors for other bounds to lean on, such as `disagreement`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._certify import names
from genbound._certify.certificate import Certificate
from genbound._certify.certify import issue, rehearse
from genbound._certify.folder import load_certificate
from genbound._certify.job import CertifyJob
from genbound._certify.opening import CertifyRequest, open_job
from genbound._certify.proving import assess
from genbound._certify.recompute import verify_sample
from genbound._data.source import Sample
from genbound._models.model import ModelOptions
from genbound._models.torch.devices import open_device


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A predictor whose certificate was made or recomputed in this run."""

    certificate: Certificate
    assumptions: tuple[Note, ...]
    """The certificate's and, for a stored one, all else that `verify` takes on trust."""
    _job: CertifyJob

    @property
    def classes(self) -> tuple[str, ...]:
        """Its labels."""
        return self.certificate.recipe.classes

    def bound(self, delta: float) -> float:
        """Its error is at most this, with probability 1 − `delta`. Its tries are paid for."""
        return assess(self._job, delta)[0].value

    def predict(self, sample: Sample, seed: int | None = None) -> NDArray[np.str_]:
        """Each row's label, as text. A stochastic predictor draws afresh for each row."""
        guesses = self.certificate._predictor.guesses(sample, seed, self._job.trust)
        return np.array(self.classes).take(guesses)


def learn_surrogate(
    sample: Sample,
    estimator: Any = None,
    *,
    classes: Sequence[str] | None = None,
    features: str | None = None,
    delta: float = 0.05,
    seed: int = 0,
    device: str = "cpu",
) -> Surrogate:
    """Certify by `holdout` the default model, or an unfitted copy of `estimator` as it is."""
    options = ModelOptions(arch=None if estimator is None else names.ESTIMATOR, features=features)
    request = CertifyRequest(
        model=estimator, options=options, seed=seed, label=sample.label, classes=classes
    )
    job, reading = open_job(request, sample, delta, open_device(device))
    rehearse(job)
    certificate = issue(job, reading, None)
    return Surrogate(certificate, certificate.assumptions, job)


def open_surrogate(
    stored: PathLike | Certificate, sample: Sample, *, trust: bool = False, device: str = "cpu"
) -> Surrogate:
    """A certificate of `sample`, once it has verified."""
    certificate = stored if isinstance(stored, Certificate) else load_certificate(stored)
    trust = trust or isinstance(certificate._source, dict)  # This very process made it.
    found, job = verify_sample(certificate, sample, open_device(device), None, trust)
    if job is None:
        raise InputError(f"The surrogate's certificate does not verify. {found.reason}")
    return Surrogate(certificate, found.unchecked, job)
