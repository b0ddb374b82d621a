"""What follows from a job: `certify` states it, and `verify` compares it with what is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import stats

from genbound._base.errors import argument
from genbound._base.notes import Note, doubt, vouched
from genbound._certify.job import Assessment, Job
from genbound._certify.modules import distance
from genbound._certify.page import ASSUMES
from genbound._certify.predicting import StoredPredictor
from genbound._certify.recipe import IGNORED_ARGUMENTS, RANDOM_SPLIT, Arch, File, Indices
from genbound._certify.rows import LabelledRows
from genbound._data.rows import Sample
from genbound._models.answers import sign_of_having_seen
from genbound._network.lipschitz import Radii
from genbound._results import numbers
from genbound._results.result import Counts
from genbound.theory._guarantee import Guarantee, Spent

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate

SUSPICIOUS_PRIOR = "suspicious-prior"
_CLOSE, _CHANCE, _CHECKED_ROWS = 0.05, 1e-4, 2000
_VOUCHED_FOR = {
    Arch.ESTIMATOR: {
        "unfitted-estimator": "The estimator's settings, and any list or function among them, were "
        "not tuned on these rows or fitted to them."
    },
    Arch.FIT: {
        "fit-uses-arguments": "The training function learns only from the rows that it is given, "
        "and any pretrained part of its model never saw these rows."
    },
    Arch.GAUSSIAN: {
        "supplied-prior": "The prior's means and deviations were fixed without these rows. They "
        "are not a posterior's, nor the best of several priors that were tried on these rows.",
        "fixed-parameters": "The model's parameters and buffers outside the posterior did not "
        "learn from these rows.",
    },
}


def check_supplied(job: Job, test: LabelledRows | None) -> None:
    """Refuse a prior or an initialisation that shows signs of having seen the certifying rows."""
    if job.recipe.supplied is None and job.recipe.arch != Arch.GAUSSIAN:
        return
    what = {"prior": "prior", "init": "initialisation", None: "prior's mean"}[job.recipe.supplied]
    start, trained = job.supplied_weights()

    def counts(weights: Mapping[str, torch.Tensor], rows: LabelledRows) -> Counts:
        return Counts(len(rows.y), job.errors_at(weights, rows))

    # The rows are shuffled, and a few thousand show a leak as well as all of them would.
    rows = job.rows.take(job.certifying[:_CHECKED_ROWS])
    own = counts(start, rows)
    sign = sign_of_having_seen(own, None if test is None else counts(start, test))
    close = trained is not None and distance(trained, start) <= _CLOSE * distance({}, start)
    if trained is not None and close and not sign:
        # Fine-tuning moves little too, but there the start has yet to learn the task.
        guessing = _baseline_error(rows.y)
        learned = stats.binom.cdf(own.errors, own.n, guessing) < _CHANCE
        if learned and own.errors < (guessing * own.n + counts(trained, rows).errors) / 2:
            sign = "has nearly the trained weights, and does nearly as well as they do"
    if sign:
        doubt(
            SUSPICIOUS_PRIOR,
            f"The supplied {what} {sign}.",
            "If it was trained, tuned or chosen on any of these rows, the certificate would be "
            "false. Give weights from before training, or let genbound learn a prior on a share "
            f"of the rows, with {argument('prior_fraction')}.",
        )


def check_refuted(job: Job, bound: float, test: Counts) -> None:
    """Refuse a bound that rests on the user's assumptions, if the test data contradicts it."""
    on_trust = job.recipe.supplied or job.recipe.arch in (Arch.FIT, Arch.GAUSSIAN)
    independent = job.groups is None
    if on_trust and independent and stats.binom.sf(test.errors - 1, test.n, bound) < _CHANCE:
        doubt(
            "refuted-by-test",
            f"The predictor errs on {numbers.rate(test.errors, test.n)} of the test data, which is "
            "above the bound by more than chance explains.",
            "Either a part of the model that should not have seen the training rows has seen "
            "them, or the test data comes from another source.",
        )


def _baseline_error(y: Indices) -> float:
    """The error of always guessing the commonest class."""
    return 1 - int(np.bincount(y).max()) / len(y)


def predictor_name(job: Job) -> str:
    """The one file that may hold the certified predictor."""
    if job.recipe.arch in Arch.USERS_MODELS:
        return File.POSTERIOR if job.stochastic else File.PICKLE
    return File.SAMPLER if job.stochastic else File.MODEL


def claims(job: Job, found: Assessment, deltas: tuple[Spent, ...]) -> dict[str, Any]:
    """The fields of the certificate that `verify` recomputes, the most basic first."""
    recipe, value, n, estimate = job.recipe, found.value, found.n, found.empirical_error
    if recipe.arch == Arch.FIT and vouched(IGNORED_ARGUMENTS):  # The trial was skipped.
        doubt(IGNORED_ARGUMENTS, "Nothing checked that the training function uses its arguments.")
    assumptions = tuple(_assumptions(job))
    predictor = {
        Arch.FIT: "the model that the training function returned",
        Arch.ESTIMATOR: "the fitted copy of the estimator",
        Arch.KERNEL: "the kernel machine",
    }.get(recipe.arch, f"the model in {predictor_name(job)}")
    claim = Guarantee(metric=recipe.metric, value=value, estimate=estimate, n=n, delta=job.delta)
    return {
        "split": job.parts(),
        "n": n,
        "terms": {name: float(term) for name, term in found.terms.items()},
        "deltas": deltas,
        "value": value,
        "empirical_error": estimate,
        "guarantees": (claim,),
        "predictor": "stochastic" if job.stochastic else "deterministic",
        "classes": len(recipe.classes),
        "vacuous": value >= 1 - 1 / len(recipe.classes),
        "baseline_error": _baseline_error(job.rows.y),
        "assumptions": assumptions,
        "checked": (
            "the hashes of the data and of each file",
            "the split, from the seed",
            *(item.format(predictor=predictor) for item in job.checked),
            "the bound, and how δ is shared",
        ),
        "statement": _statement(job, job.subject.format(predictor=predictor), found, assumptions),
    }


def _statement(job: Job, subject: str, found: Assessment, assumed: tuple[Note, ...]) -> str:
    """The certificate as one paragraph."""
    recipe = job.recipe
    wrong = "is wrong"
    if recipe.radius is not None:
        wrong = f"can be made wrong, by a change of ℓ₂ size {recipe.radius:g} or less,"
    sentences = [
        f"With probability at least {numbers.confidence(job.delta)}, the certified predictor "
        f"{wrong} on at most {numbers.upper_percent(found.value)} of new examples.",
        f"That predictor is {subject}.",
    ]
    if recipe.group is not None:
        sentences.append(f"The share is an average over new groups, as given by {recipe.group!r}.")
    if job.label is not None:
        sentences.append(f"It predicts the column {job.label!r}.")
    if recipe.supplied == "init":
        sentences.append("It is a neighbour of the trained model, which is itself not certified.")
    if backbone := recipe.backbone:
        sentences.append(f"It reads {backbone.reads} through the frozen {backbone.description}.")
    if recipe.features is not None:
        sentences.append(f"It reads fixed {recipe.features} features, which no data has touched.")
    sentences.append(f"The bound counts {found.n:,} {recipe.unit}. {ASSUMES}")
    return " ".join([*sentences, *(note.message for note in assumed)])


def _assumptions(job: Job) -> Iterator[Note]:
    """What no computation can establish."""
    recipe = job.recipe
    chosen = "chosen" if recipe.tries == 1 else f"one of {recipe.tries:,} choices listed"
    settings = "The method, architecture, seed and settings"
    iid = f"The {recipe.unit} were drawn independently, from the same source as future ones."
    yield Note("iid" if recipe.group is None else "iid-groups", iid)
    yield Note("fixed-settings", f"{settings} were {chosen} without looking at these rows.")
    yield Note("fixed-classes", "The list of classes does not depend on which rows were drawn.")
    if job.rules.order == "canonical" and len(job.parts()) > 1:
        yield RANDOM_SPLIT
    if recipe.backbone is not None:
        yield recipe.backbone.assumption
    if recipe.preprocessing is not None:
        yield Note("fixed-preprocessing", "The declared preprocessing was fixed in advance.")
    if recipe.supplied == "prior":
        yield Note("supplied-prior", "The supplied prior has never seen any of these rows.")
    if recipe.supplied == "init":
        yield Note("supplied-init", "The supplied initialisation was drawn without the data.")
    for code, message in _VOUCHED_FOR.get(recipe.arch, {}).items():
        yield Note(code, message)
    if recipe.radius is not None:
        yield from Radii.assumptions
    if recipe.buffers:
        listed = ", ".join(recipe.buffers[:6]) + (", …" if recipe.buffers[6:] else "")
        yield Note("fixed-buffers", f"The model's buffers ({listed}) were not fitted to the rows.")


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A surrogate for `analyze`, whose certificate was made or verified in this run."""

    certificate: "Certificate"
    assumptions: tuple[Note, ...]
    """The certificate's and, for a stored one, all else that `verify` takes on trust."""
    job: Job

    def bound(self, delta: float) -> float:
        """Its error is at most this, with probability 1 − `delta`. Its tries are paid for."""
        return self.job.bound(delta)[0].value

    def guesses(self, sample: Sample, seed: int | None = None) -> Indices:
        """Each row's class, by its place in the recipe's list, or −1 where there is none."""
        predictor = StoredPredictor(self.certificate, self.job.files, self.job.model)
        return predictor.guesses(sample, seed)
