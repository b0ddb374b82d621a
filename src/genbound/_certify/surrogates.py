"""Certified predictors for other bounds to lean on, such as `disagreement`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument
from genbound._base.files import PathLike
from genbound._base.notes import Note, doubt
from genbound._base.options import Options
from genbound._certify import names
from genbound._certify.certificate import Certificate, load_certificate
from genbound._certify.certify import issue, rehearse
from genbound._certify.fit import Fit
from genbound._certify.job import CertifyJob
from genbound._certify.opening import CertifyRequest, open_job
from genbound._certify.predicting import StoredPredictor
from genbound._certify.proving import assess
from genbound._certify.recompute import verify_sample
from genbound._data.groups import Membership
from genbound._data.rows import Sample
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
        predictor = StoredPredictor(self.certificate, self._job.files, self._job.model)
        guesses = predictor.guesses(sample, seed, trust=False)
        # A tie, or an answer that is no class, becomes the empty text.
        return np.asarray(np.array([*self.classes, ""])[np.maximum(guesses, -1)])


def learn_surrogate(
    sample: Sample,
    learner: Any = None,
    *,
    classes: Sequence[str] | None = None,
    arch: str | None = None,
    features: str | None = None,
    groups: Membership | None = None,
    given: Any = None,
    delta: float = 0.05,
    seed: int = 0,
    device: str = "cpu",
) -> Surrogate:
    """Certify by `holdout` a `Fit`, an unfitted copy of an estimator, or genbound's own model.

    The caller has checked the rows. `given` is the data as the user passed it.
    """
    fit, model = (learner, None) if isinstance(learner, Fit) else (None, learner)
    options: Options = {"classes": classes, "label": sample.label, "features": features}
    options["arch"] = arch if model is None else names.ESTIMATOR
    # Nothing is written, so rare values need not be left out.
    request = CertifyRequest(
        model=model, fit=fit, options=options, group=groups, seed=seed, keep_rows=True, given=given
    )
    job, reading = open_job(request, sample, delta, open_device(device), groups)
    rehearse(job)
    certificate = issue(job, reading, None)
    return Surrogate(certificate, certificate.assumptions, job)


def open_surrogate(
    stored: PathLike | Certificate,
    sample: Sample,
    *,
    groups: Membership | None = None,
    trust: bool = False,
    device: str = "cpu",
) -> Surrogate:
    """A certificate of `sample`, once it has verified. The caller has checked the rows."""
    certificate = stored if isinstance(stored, Certificate) else load_certificate(stored)
    if (certificate.recipe.group is None) != (groups is None):
        raise InputError(
            f"The surrogate's certificate and this call must have the same {argument('group')}."
        )
    options: Options = {"trust": trust}
    found, job = verify_sample(
        certificate, sample, groups, open_device(device), options, certificate.model
    )
    if job is None:
        raise InputError(f"The surrogate's certificate does not verify. {found.reason}")
    for note in (*found.assumed, *found.evidence):  # What its maker vouched for, so must this user.
        doubt(note.code, note.message)
    return Surrogate(certificate, found.unchecked, job)
