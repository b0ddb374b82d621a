"""`genbound.certify`: open a job, run it, and issue its certificate."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from genbound._base.errors import InputError, argument
from genbound._base.files import PathLike
from genbound._base.notes import Note, assumed, settle
from genbound._base.options import Options, entry_point
from genbound._base.version import __version__
from genbound._certify import proving
from genbound._certify.certificate import Certificate, certificate_folder
from genbound._certify.job import Job
from genbound._certify.methods.pac_bayes import MOST_DRAWS
from genbound._certify.modules import check_steady, in_batches
from genbound._certify.opening import Request, open_job
from genbound._certify.predicting import StoredGraph, StoredPredictor, not_stored
from genbound._certify.proving import Surrogate
from genbound._certify.recipe import Arch, File
from genbound._certify.rows import LabelledRows, open_training_data, read_rows, stored_stage
from genbound._data.checks import check_rows
from genbound._data.rows import Sample
from genbound._data.sample import Membership, open_sample
from genbound._network.margins import class_logits
from genbound._results.result import Counts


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
    if (features := options.get("features")) is not None:
        options["features"] = os.fspath(features)
    sample, groups = open_training_data(train, group, options)
    warnings = check_rows(sample, groups=groups)
    job, unseen = open_job(request, sample, groups), None
    if test is not None:
        sample = open_sample(test, options, name="the test data", main=False)
        unseen = read_rows(sample, job.recipe, stored_stage(job.recipe, job.files, str(job.device)))
    _check_feasible(job)
    proving.check_supplied(job, unseen)
    settle()
    inputs = [train, test, model, prior, near, init]
    with nullcontext() if out is None else certificate_folder(out, inputs) as folder:
        job.folder = None if folder is None else folder.path
        certificate = _issue(job, unseen, warnings, request.require)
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
    if proving.predictor_name(job) not in written:
        warnings.append(Note("predictor-not-stored", not_stored(job.recipe)))
    if test is not None:
        measured = Counts(len(test.y), int((job.test_shortfalls(found, test) >= 0).sum()))
        proving.check_refuted(job, found.value, measured)
    claims = proving.claims(job, found, deltas)
    certificate = Certificate(
        genbound_version=__version__,
        method=job.method,
        delta=job.delta,
        test=measured,
        neighbour=job.neighbour(),
        warnings=tuple(dict.fromkeys(warnings)),
        assumed=assumed(),
        require=require,
        recipe=job.recipe,
        label=job.label,
        data_sha256=job.rows.digest_with(job.groups),
        files_sha256={name: hashlib.sha256(x).hexdigest() for name, x in written.items()},
        model_fingerprint=job.fingerprint(),
        settings=dict(job.settings.values),
        rules=job.rules,
        **claims,
    )
    predictor = StoredPredictor(certificate, job.files, job.model)
    vars(certificate).update(_files=written, _predictor=predictor)  # It has no folder to read.
    return certificate


def _check_feasible(job: Job) -> None:
    """Before the long work, find out whether there are rows enough and the model can be written."""
    recipe, n = job.recipe, len(job.certifying)
    _ = job.shape  # This refuses features that do not fit the rows.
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


def learn_surrogate(request: Request, sample: Sample, groups: Membership | None) -> Surrogate:
    """Certify a model on rows that the caller has checked, and write nothing."""
    job = open_job(request, sample, groups)
    _check_feasible(job)
    certificate = _issue(job, None)
    return Surrogate(certificate, certificate.assumptions, job)
