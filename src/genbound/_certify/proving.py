"""What follows from a job: `certify` states it, and `verify` compares it."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from genbound._base.notes import Note
from genbound._certify import names
from genbound._certify.certificate import CertificateRecipe, Part, Rules, error_guarantee
from genbound._certify.job import CertifyJob, Evidence, LabelledTensors, learn_start
from genbound._certify.methods.compression import COMPRESSION
from genbound._certify.methods.holdout import HOLDOUT
from genbound._certify.methods.pac_bayes import PAC_BAYES
from genbound._certify.methods.pick_to_learn import PICK_TO_LEARN
from genbound._certify.methods.recursive import RECURSIVE
from genbound._certify.methods.single_draw import SINGLE_DRAW
from genbound._network.onnx_writer import to_onnx
from genbound._results import numbers
from genbound._results.result import Counts
from genbound.theory._guarantee import Ledger, Spent

_RANDOM_SPLIT = Note(
    "random-split",
    "The shuffle, which is keyed by a hash of the seed and the rows, is as good as random: no one "
    "sample is likely, and no other seed was tried.",
)
_UNFITTED = Note(
    "unfitted-estimator",
    "The estimator's settings, and any list or function among them, were not tuned on these rows "
    "or fitted to them.",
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
    notes = [
        Note("iid", "The rows were drawn independently, from the same source as future examples."),
        Note("fixed-settings", settings),
        Note("fixed-classes", "The list of classes would be the same for any other sample."),
    ]
    if rules.order == "canonical" and len(split) > 1:
        notes.append(_RANDOM_SPLIT)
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
    if recipe.arch == names.ESTIMATOR:
        notes.append(_UNFITTED)
    if recipe.buffers:
        listed = ", ".join(recipe.buffers[:6]) + (", …" if recipe.buffers[6:] else "")
        message = f"The model's buffers ({listed}) were not fitted to these rows."
        notes.append(Note("fixed-buffers", message))
    return tuple(notes)


def statement(
    subject: str,
    label: str | None,
    recipe: CertificateRecipe,
    value: float,
    delta: float,
    n: int,
    assumed: tuple[Note, ...],
) -> str:
    """The certificate as one paragraph."""
    sentences = [
        f"With probability at least {numbers.confidence(delta)}, the certified predictor is wrong "
        f"on at most {numbers.upper_percent(value)} of new examples.",
        f"That predictor is {subject}.",
    ]
    if label is not None:
        sentences.append(f"It predicts the column {label!r}.")
    if recipe.supplied == "init":
        sentences.append("It is a neighbour of the trained model, which is itself not certified.")
    if backbone := recipe.backbone:
        sentences.append(f"It reads {backbone.reads} through the frozen {backbone.description}.")
    if recipe.features is not None:
        sentences.append(f"It reads fixed {recipe.features} features, which no data has touched.")
    sentences.append(f"The bound counts {n:,} rows. It assumes the following.")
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


def learn(job: CertifyJob) -> None:
    """Learn a start where rows are set aside for one, and run the method."""
    if job.recipe.prior_fraction and job.has_network:
        learn_start(job)
    METHODS[job.method].fit(job)


def assess(job: CertifyJob, delta: float) -> tuple[Evidence, tuple[Spent, ...]]:
    """The bound that the job's files give at `delta`, and each item of that δ."""
    tries = Ledger(delta)
    ledger = Ledger(tries.spend("this try", Fraction(1, job.recipe.tries)))
    if tries.left:
        tries.spend("the other tries")
    evidence = METHODS[job.method].assess(job, ledger)
    return evidence, (*ledger.items, *tries.items[1:])


def claims(job: CertifyJob, evidence: Evidence, deltas: tuple[Spent, ...]) -> dict[str, Any]:
    """Fields of the certificate, the most basic first."""
    method, recipe, value, n = METHODS[job.method], job.recipe, evidence.value, evidence.n
    split = (*job.split[:-1], *(evidence.split or job.split[-1:]))
    assumed = assumptions(recipe, job.rules, split)
    file = predictor_name(job)
    return {
        "split": split,
        "n": n,
        "terms": {name: float(term) for name, term in evidence.terms.items()},
        "deltas": deltas,
        "value": value,
        "empirical_error": evidence.empirical_error,
        "guarantees": (error_guarantee(value, evidence.empirical_error, n, job.delta),),
        "predictor": "stochastic" if method.stochastic else "deterministic",
        "classes": len(recipe.classes),
        "vacuous": value >= 1 - 1 / len(recipe.classes),
        "baseline_error": baseline_error(job.stored.y.numpy()),
        "assumptions": assumed,
        "checked": (
            "the hashes of the data and of each file",
            "the split, from the seed",
            *(item.format(file=file) for item in method.checked),
            "the bound, and each item of δ",
        ),
        "statement": statement(
            method.subject.format(file=file), job.label, recipe, value, job.delta, n, assumed
        ),
    }


def predictor_name(job: CertifyJob) -> str:
    """The one file that holds the certified predictor."""
    if METHODS[job.method].stochastic:
        return names.SAMPLER
    return names.PICKLE if job.recipe.arch == names.ESTIMATOR else names.MODEL


def predictor_file(job: CertifyJob, evidence: Evidence) -> dict[str, bytes]:
    """The certified predictor as ONNX, unless it is among the job's files already."""
    if evidence.sampler is not None:
        size = math.prod(job.recipe.input_shape) + torch.numel(evidence.sampler.get_buffer("mean"))
        return {names.SAMPLER: to_onnx(evidence.sampler, (size,))}
    return {} if evidence.network is None else {names.MODEL: job.export(evidence.network)}


def measure(job: CertifyJob, evidence: Evidence, test: LabelledTensors) -> Counts:
    """The certified predictor's errors on other data."""
    if evidence.network is None:
        shortfalls = job.stored_shortfalls(test)
    else:
        shortfalls = job.shortfalls(evidence.network, job.prepared(test.x), test.y)
    return Counts(len(test.y), int((shortfalls >= 0).sum()))
