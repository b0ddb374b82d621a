"""What follows from a job: `certify` states it, and `verify` compares it."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from genbound._base.notes import Note
from genbound._certify import names
from genbound._certify.job import Assessment, CertifyJob, LabelledTensors, Method, learn_start
from genbound._certify.methods.compression import COMPRESSION
from genbound._certify.methods.holdout import HOLDOUT
from genbound._certify.methods.own_posterior import OWN_POSTERIOR
from genbound._certify.methods.pac_bayes import PAC_BAYES, SINGLE_DRAW
from genbound._certify.methods.pick_to_learn import PICK_TO_LEARN
from genbound._certify.methods.recursive import RECURSIVE
from genbound._certify.recipe import CertificateRecipe, Part, Rules
from genbound._network.onnx_writer import to_onnx
from genbound._network.robustness import Radii
from genbound._results import numbers
from genbound._results.result import Counts
from genbound.theory._guarantee import Guarantee, Spent

RANDOM_SPLIT = Note(
    "random-split",
    "The shuffle, which is keyed by a hash of the seed and the rows, is as good as random: no one "
    "sample is likely, and no other seed was tried.",
)
_UNFITTED = Note(
    "unfitted-estimator",
    "The estimator's settings, and any list or function among them, were not tuned on these rows "
    "or fitted to them.",
)


_OWN_ARGUMENTS = Note(
    "fit-uses-arguments",
    "The training function learns only from the rows that it is given, and any pretrained part of "
    "its model never saw these rows.",
)
_OWN_PRIOR = Note(
    "supplied-prior",
    "The prior's means and deviations were fixed without these rows. They are not a posterior's, "
    "nor the best of several priors that were tried on these rows.",
)
_FIXED_PARAMETERS = Note(
    "fixed-parameters",
    "The model's parameters and buffers outside the posterior did not learn from these rows.",
)


def assumptions(
    recipe: CertificateRecipe, rules: Rules, split: tuple[Part, ...]
) -> tuple[Note, ...]:
    """What no computation can establish."""
    settings = (
        "The method, architecture, seed and settings were "
        + ("chosen" if recipe.tries == 1 else f"one of {recipe.tries:,} choices listed")
        + " without looking at these rows."
    )
    code, draws = ("iid", "rows") if recipe.group is None else ("iid-groups", "groups")
    notes = [
        Note(code, f"The {draws} were drawn independently, from the same source as future ones."),
        Note("fixed-settings", settings),
        Note("fixed-classes", "The list of classes would be the same for any other sample."),
    ]
    if rules.order == "canonical" and len(split) > 1:
        notes.append(RANDOM_SPLIT)
    if recipe.backbone is not None:
        notes.append(recipe.backbone.assumption)
    if recipe.preprocessing is not None:
        notes.append(
            Note("fixed-preprocessing", "The declared preprocessing was fixed in advance.")
        )
    if recipe.supplied == "prior":
        notes.append(Note("supplied-prior", "The supplied prior has never seen any of these rows."))
    if recipe.supplied == "init":
        notes.append(
            Note("supplied-init", "The supplied initialisation was drawn without the data.")
        )
    notes += {
        names.ESTIMATOR: [_UNFITTED],
        names.FIT: [_OWN_ARGUMENTS],
        names.GAUSSIAN: [_OWN_PRIOR, _FIXED_PARAMETERS],
    }.get(recipe.arch, [])
    if recipe.radius is not None:
        notes += Radii.assumptions
    if recipe.buffers:
        listed = ", ".join(recipe.buffers[:6]) + (", …" if recipe.buffers[6:] else "")
        message = f"The model's buffers ({listed}) were not fitted to these rows."
        notes.append(Note("fixed-buffers", message))
    return tuple(notes)


def statement(job: CertifyJob, subject: str, found: Assessment, assumed: tuple[Note, ...]) -> str:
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
    unit = "rows" if recipe.group is None else "groups"
    sentences.append(f"The bound counts {found.n:,} {unit}. It assumes the following.")
    return " ".join([*sentences, *(note.message for note in assumed)])


def baseline_error(y: NDArray[np.int64]) -> float:
    """The error of always guessing the commonest class."""
    return 1 - int(np.bincount(y).max()) / len(y)


METHODS = {
    "holdout": HOLDOUT,
    "pac-bayes": PAC_BAYES,
    "single-draw": SINGLE_DRAW,
    "compression": COMPRESSION,
    "pick-to-learn": PICK_TO_LEARN,
    "recursive": RECURSIVE,
}


def method_of(job: CertifyJob) -> Method:
    """The way to the job's certificate."""
    return OWN_POSTERIOR if job.recipe.arch == names.GAUSSIAN else METHODS[job.method]


def learn(job: CertifyJob) -> None:
    """Learn a start where rows are set aside for one, and run the method."""
    if job.recipe.prior_fraction and job.has_network:
        learn_start(job)
    method_of(job).fit(job)


def assess(job: CertifyJob, delta: float) -> tuple[Assessment, tuple[Spent, ...]]:
    """The bound that the job's files give at `delta`, and each item of that δ."""
    ledger, other_tries = job.ledger(delta)
    assessment = method_of(job).assess(job, ledger)
    return assessment, (*ledger.items, *other_tries)


def claims(job: CertifyJob, assessment: Assessment, deltas: tuple[Spent, ...]) -> dict[str, Any]:
    """Fields of the certificate, the most basic first."""
    method, recipe, value, n = method_of(job), job.recipe, assessment.value, assessment.n
    split = (*job.split[:-1], *(assessment.split or job.split[-1:]))
    assumed = assumptions(recipe, job.rules, split)
    predictor, estimate = _in_words(job), assessment.empirical_error
    claim = Guarantee(metric=recipe.metric, value=value, estimate=estimate, n=n, delta=job.delta)
    return {
        "split": split,
        "n": n,
        "terms": {name: float(term) for name, term in assessment.terms.items()},
        "deltas": deltas,
        "value": value,
        "empirical_error": estimate,
        "guarantees": (claim,),
        "predictor": "stochastic" if method.stochastic else "deterministic",
        "classes": len(recipe.classes),
        "vacuous": value >= 1 - 1 / len(recipe.classes),
        "baseline_error": baseline_error(job.stored.y.numpy()),
        "assumptions": assumed,
        "checked": (
            "the hashes of the data and of each file",
            "the split, from the seed",
            *(item.format(predictor=predictor) for item in method.checked),
            "the bound, and how δ is shared",
        ),
        "statement": statement(
            job, method.subject.format(predictor=predictor), assessment, assumed
        ),
    }


def predictor_name(job: CertifyJob) -> str:
    """The one file that may hold the certified predictor."""
    if job.recipe.arch in names.USERS_MODELS:
        return names.POSTERIOR if job.recipe.arch == names.GAUSSIAN else names.PICKLE
    return names.SAMPLER if method_of(job).stochastic else names.MODEL


def _in_words(job: CertifyJob) -> str:
    return {
        names.FIT: "the model that the training function returned",
        names.ESTIMATOR: "the fitted copy of the estimator",
        names.KERNEL: "the kernel machine",
    }.get(job.recipe.arch, f"the model in {predictor_name(job)}")


def predictor_file(job: CertifyJob, assessment: Assessment) -> dict[str, bytes]:
    """The certified predictor as ONNX, unless it is among the job's files already."""
    if assessment.sampler is not None:
        size = math.prod(job.recipe.input_shape) + torch.numel(
            assessment.sampler.get_buffer("mean")
        )
        return {names.SAMPLER: to_onnx(assessment.sampler, (size,))}
    return {} if assessment.network is None else {names.MODEL: job.export(assessment.network)}


def measure(job: CertifyJob, assessment: Assessment, test: LabelledTensors) -> Counts:
    """The certified predictor's errors on other data."""
    if assessment.network is None:
        shortfalls = (assessment.measure or job.stored_shortfalls)(test)
    else:
        shortfalls = job.shortfalls(assessment.network, job.prepared(test.x), test.y)
    return Counts(len(test.y), int((shortfalls >= 0).sum()))
