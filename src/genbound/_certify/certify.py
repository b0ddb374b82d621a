"""`genbound.certify`: run a job, and state what follows from it."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import torch
from scipy import stats

from genbound._base.errors import InputError, argument
from genbound._base.files import PathLike
from genbound._base.notes import Note, assumed, doubt, settle, vouched
from genbound._base.options import Options, entry_point
from genbound._base.version import __version__
from genbound._certify.certificate import Certificate, certificate_folder
from genbound._certify.job import Assessment, Job
from genbound._certify.methods.pac_bayes import MOST_DRAWS
from genbound._certify.modules import check_steady, distance, in_batches
from genbound._certify.opening import Request, open_job
from genbound._certify.page import ASSUMES
from genbound._certify.predicting import StoredGraph, StoredPredictor, not_stored
from genbound._certify.recipe import IGNORED_ARGUMENTS, RANDOM_SPLIT, Arch, File, Indices
from genbound._certify.rows import LabelledRows, open_training_data, read_rows, stored_stage
from genbound._data.checks import check_rows
from genbound._data.groups import Membership
from genbound._data.rows import Sample
from genbound._data.sample import open_sample
from genbound._models.unseen import sign_of_having_seen
from genbound._network.margins import class_logits
from genbound._network.robustness import Radii
from genbound._results import numbers
from genbound._results.result import Counts
from genbound.theory._guarantee import Guarantee, Spent

SUSPICIOUS_PRIOR = "suspicious-prior"
_CLOSE, _CHANCE, _CHECKED_ROWS = 0.05, 1e-4, 2000

_DECLARED = Note("fixed-preprocessing", "The declared preprocessing was fixed in advance.")
_PRIOR = Note("supplied-prior", "The supplied prior has never seen any of these rows.")
_INIT = Note("supplied-init", "The supplied initialisation was drawn without the data.")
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


@entry_point()
def certify(
    model: Any = None,
    train: Any = None,
    *,
    method: str | None = None,
    fit: Any = None,
    group: Any = None,
    radius: float | None = None,
    prior_fraction: float = 0.0,
    prior: Any = None,
    posterior: Any = None,
    near: Any = None,
    init: Any = None,
    epochs: int | None = None,
    passes: int | None = None,
    tries: int = 1,
    require: float | None = None,
    test: Any = None,
    out: PathLike | None = None,
    keep_rows: bool = False,
    delta: float = 0.05,
    seed: int = 0,
    device: str = "cpu",
    **options: Unpack[Options],
) -> Certificate:
    """Train a predictor, and prove that with probability 1 − δ it errs on at most a stated share.

    Args:
        model: A module, a model's file or a scikit-learn estimator. Without `posterior`, nothing
            that it has learned is used: a copy starts afresh from `seed`. With neither this nor
            `arch`, a model is chosen from the data's shape.
        train: The data: a pair (x, y), a frame, a Dataset, a DataLoader or a path.
        method: holdout, pac-bayes, single-draw, compression, pick-to-learn or recursive.
        fit: Your own training: a function that trains a new model on (x, y) and returns it. It
            is first called on a few rows with their classes renamed, to check that it uses them.
        group: A column, or a value for each row, that says which rows belong together, such as a
            patient. The bound is then on the average error over new groups.
        radius: Bound the share of inputs that a change of at most this ℓ₂ size can make wrong.
        prior_fraction: The share of rows that train the model or its prior, and so do not count.
        prior: A model to start from, or with `posterior` a `Gaussian`. It must not have seen
            `train`.
        posterior: A `Gaussian` that you learned, over some or all parameters of `model`.
        near: A trained model to search near. A neighbour of it is certified.
        init: The weights before training: those of `near`, or of the module with a `posterior`.
        epochs: Passes over the rows in each stage of training.
        passes: Monte Carlo passes over the certifying rows.
        tries: How many runs, listed beforehand, the best will be kept of. Each takes δ/`tries`.
        require: The certificate's `passed` says whether the bound is at most this.
        test: Data to measure the predictor on. It never enters the certificate.
        out: A folder to write the certificate to. A run that was killed resumes from it.
        keep_rows: Let the certificate's files hold training rows and rare values, as a kernel
            machine or a nearest-neighbour rule does. Otherwise it is rebuilt from the data.
        delta: The chance that the bound may fail, in all.
        seed: Seeds the split, the training and every draw.
        device: cpu or cuda.
        **options: How to read the data and the model, such as `label` and `assume`. Here `arch`
            may also be trees or kernel. Without `scale`, `mean` and `std`, inputs are
            standardised on rows that the bound does not count.

    Examples:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).standard_normal((400, 2))
        >>> certificate = certify(train=(x, x[:, 0] > 0))
        >>> certificate.value < 0.1, certificate.predict([[2.0, 0.0]]).tolist()
        (True, [True])
    """
    request = Request(**locals())  # Here the locals are still just the arguments.
    if train is None:
        raise InputError(f"Give the data to learn from and to certify on: {argument('train')}.")
    if (features := options.get("features")) is not None:
        options["features"] = os.fspath(features)
    sample, groups = open_training_data(train, group, options)
    warnings = check_rows(sample, groups=groups)
    job, unseen = open_job(request, sample, groups), None
    if test is not None:
        sample = open_sample(test, options, name="the test data", main=False)
        unseen = read_rows(sample, job.recipe, stored_stage(job.recipe, job.files, str(job.device)))
    _check_feasible(job)
    check_supplied(job, unseen)
    settle()
    inputs = [train, test, model, prior, near, init]
    with nullcontext() if out is None else certificate_folder(out, inputs) as folder:
        job.folder = None if folder is None else folder.path
        certificate = _issue(job, unseen, warnings, require)
        if folder is not None:
            certificate._write(folder)
    return certificate


def _issue(
    job: Job, test: LabelledRows | None, notes: Sequence[Note] = (), require: float | None = None
) -> Certificate:
    """Do the job's long work, and make its certificate."""
    job.learn()
    found, deltas = job.bound(job.delta)
    job.files |= job.predictor_file(found)
    if found.network is not None:
        _check_written(job, found.network, job.files[File.MODEL])
    written, measured = dict(job.files), None
    if job.recipe.arch == Arch.KERNEL and not job.recipe.keep_rows:
        del written[File.MODEL]  # Its centres are training rows.
    warnings = [*job.rows.notes, *notes, *(test.notes if test else ()), *job.warnings()]
    if predictor_name(job) not in written:
        warnings.append(Note("predictor-not-stored", not_stored(job.recipe)))
    if test is not None:
        measured = Counts(len(test.y), int((job.test_shortfalls(found, test) >= 0).sum()))
        _check_refuted(job, found.value, measured)
    note_skipped_trial(job)
    certificate = Certificate(
        genbound_version=__version__,
        method=job.method,
        delta=job.delta,
        test=measured,
        neighbour=job.neighbour(),
        warnings=tuple(dict.fromkeys(warnings)),
        assumed=assumed(),
        require=require and float(require),
        recipe=job.recipe,
        label=job.label,
        data_sha256=job.rows.digest_with(job.groups),
        files_sha256={name: hashlib.sha256(x).hexdigest() for name, x in written.items()},
        model_fingerprint=job.fingerprint(),
        **claims(job, found, deltas),
        settings=dict(job.settings.values),
        rules=job.rules,
    )
    predictor = StoredPredictor(certificate, job.files, job.model)
    vars(certificate).update(_files=written, _predictor=predictor)  # It has no folder to read.
    return certificate


def _check_feasible(job: Job) -> None:
    """Before the long work, find out whether there are rows enough and the model can be written."""
    recipe, n, _ = job.recipe, len(job.certifying), job.shape
    if (recipe.passes or 0) * n > MOST_DRAWS:
        raise InputError(
            f"{argument('passes')} times the {n:,} certifying rows must be at most {MOST_DRAWS:,}."
        )
    if recipe.arch in Arch.NO_NETWORKS:
        return
    network = job.start()
    if job.untrained is not None or recipe.arch == Arch.GRAPH:
        _check_written(job, network.to(job.device), job.export(network))
    if recipe.radius is not None and not job.is_orthogonal:  # Is there a Lipschitz bound?
        trial = replace(job, files={File.MODEL: job.export(network)})
        trial.stored_shortfalls(job.rows.take(np.arange(2)))


def _check_written(job: Job, network: torch.nn.Module, content: bytes) -> None:
    def run(rows: torch.Tensor) -> torch.Tensor:
        return class_logits(in_batches(network, job.prepared(rows.numpy()), job.device)).cpu()

    x = torch.from_numpy(job.rows.x[:256])
    check_steady(run, x if len(x) >= 16 else torch.cat([x, x]))  # In calls of two rows at least.
    own, written = run(x), torch.from_numpy(StoredGraph(File.MODEL, content).scores(x.numpy()))
    if not torch.allclose(written, own, rtol=0, atol=2e-3 * float(own.abs().max())):
        raise InputError(
            "The model written as ONNX does not answer as the model itself does, or its answers "
            "are not finite. Use layers that torch.onnx exports faithfully."
        )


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


def _check_refuted(job: Job, bound: float, test: Counts) -> None:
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


def note_skipped_trial(job: Job) -> None:
    """Put it on the record if the user assumed what the trial would check."""
    if job.recipe.arch == Arch.FIT and vouched(IGNORED_ARGUMENTS):
        doubt(IGNORED_ARGUMENTS, "Nothing checked that the training function uses its arguments.")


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
    assumptions = _assumptions(job)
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


def _assumptions(job: Job) -> tuple[Note, ...]:
    """What no computation can establish."""
    recipe = job.recipe
    chosen = "chosen" if recipe.tries == 1 else f"one of {recipe.tries:,} choices listed"
    settings = "The method, architecture, seed and settings"
    iid = f"The {recipe.unit} were drawn independently, from the same source as future ones."
    notes = [
        Note("iid" if recipe.group is None else "iid-groups", iid),
        Note("fixed-settings", f"{settings} were {chosen} without looking at these rows."),
        Note("fixed-classes", "The list of classes would be the same for any other sample."),
    ]
    if job.rules.order == "canonical" and len(job.parts()) > 1:
        notes.append(RANDOM_SPLIT)
    if recipe.backbone is not None:
        notes.append(recipe.backbone.assumption)
    if recipe.preprocessing is not None:
        notes.append(_DECLARED)
    if recipe.supplied is not None:
        notes.append(_PRIOR if recipe.supplied == "prior" else _INIT)
    notes += {
        Arch.ESTIMATOR: [_UNFITTED],
        Arch.FIT: [_OWN_ARGUMENTS],
        Arch.GAUSSIAN: [_OWN_PRIOR, _FIXED_PARAMETERS],
    }.get(recipe.arch, [])
    if recipe.radius is not None:
        notes += Radii.assumptions
    if recipe.buffers:
        listed = ", ".join(recipe.buffers[:6]) + (", …" if recipe.buffers[6:] else "")
        message = f"The model's buffers ({listed}) were not fitted to these rows."
        notes.append(Note("fixed-buffers", message))
    return tuple(notes)


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A surrogate for `analyze`, whose certificate was made or verified in this run."""

    certificate: Certificate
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


def learn_surrogate(request: Request, sample: Sample, groups: Membership | None) -> Surrogate:
    """Certify a model on rows that the caller has checked, and write nothing."""
    job = open_job(request, sample, groups)
    _check_feasible(job)
    certificate = _issue(job, None)
    return Surrogate(certificate, certificate.assumptions, job)
