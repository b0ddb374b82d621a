"""`genbound.certify`."""

import numbers
import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Unpack

import torch

from genbound._base.errors import InputError, argument, check_delta
from genbound._base.files import PathLike
from genbound._base.notes import Note, assumed, settle
from genbound._base.options import Options, entry_point
from genbound._base.version import __version__
from genbound._certify import names
from genbound._certify.certificate import Certificate
from genbound._certify.counting import check_steady, in_batches
from genbound._certify.encoding import stored_stage
from genbound._certify.fit import note_skipped_trial
from genbound._certify.folder import certificate_folder, sha256
from genbound._certify.job import CertifyJob
from genbound._certify.opening import (
    CertifyRequest,
    IdentifiedRows,
    open_job,
    open_training_data,
    read_rows,
)
from genbound._certify.predicting import StoredGraph, StoredPredictor, how_to_rebuild
from genbound._certify.proving import assess, claims, learn, measure, predictor_file, predictor_name
from genbound._certify.sources import check_refuted, check_supplied, distances, model_fingerprint
from genbound._data.checks import check_rows
from genbound._data.sample import open_sample
from genbound._models.torch.devices import open_device
from genbound._network.margins import class_logits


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
    delta, place = check_delta(delta), open_device(device)
    if train is None:
        raise InputError(f"Give the data to learn from and to certify on: {argument('train')}.")
    if require is not None and not (isinstance(require, numbers.Real) and 0 < require <= 1):
        raise InputError(
            f"{argument('require')} must be an error rate above 0 and at most 1, as in 0.05 for "
            f"5 %, not {require!r}."
        )
    if (features := options.get("features")) is not None:
        options["features"] = os.fspath(features)
    request = CertifyRequest(
        model=model,
        method=method,
        options=options,
        fit=fit,
        prior=prior,
        posterior=posterior,
        near=near,
        init=init,
        group=group,
        radius=radius,
        prior_fraction=prior_fraction,
        epochs=epochs,
        passes=passes,
        tries=tries,
        seed=seed,
        keep_rows=keep_rows,
        given=train,
    )
    request.checked_method()
    sample, groups = open_training_data(train, group, options)
    warnings = check_rows(sample, groups=groups)
    job, reading = open_job(request, sample, delta, place, groups)
    unseen = None
    if test is not None:
        stage = stored_stage(job.recipe, job.files, str(place))
        sample = open_sample(test, options, name="the test data", main=False)
        unseen = read_rows(sample, job.recipe, stage)
    rehearse(job)
    check_supplied(job, unseen.rows if unseen else None)
    settle()
    inputs = [train, test, model, prior, near, init]
    with nullcontext() if out is None else certificate_folder(out, inputs) as job.folder:
        certificate = issue(
            job, replace(reading, notes=(*reading.notes, *warnings)), unseen, require
        )
        if job.folder is not None:
            job.folder.write(certificate.to_dict(), certificate._files)
    return certificate


def issue(
    job: CertifyJob,
    train: IdentifiedRows,
    test: IdentifiedRows | None,
    require: float | None = None,
) -> Certificate:
    """Do the job's long work, and make its certificate."""
    learn(job)
    assessment, deltas = assess(job, job.delta)
    files = job.files | predictor_file(job, assessment)
    if assessment.network is not None and assessment.sampler is None:
        _check_written(job, assessment.network, files[names.MODEL])
    written = dict(files)
    if job.recipe.arch == names.KERNEL and not job.recipe.keep_rows:
        del written[names.MODEL]  # Its centres are training rows.
    warnings = [*train.notes, *(test.notes if test else ()), *assessment.warnings]
    if predictor_name(job) not in written:
        message = f"The predictor is not in the certificate's folder. {how_to_rebuild(job.recipe)}"
        warnings.append(Note("predictor-not-stored", message))
    measured = measure(job, assessment, test.rows) if test else None
    if measured is not None:
        check_refuted(job, assessment.value, measured)
    note_skipped_trial(job)
    certificate = Certificate(
        genbound_version=__version__,
        method=job.method,
        delta=job.delta,
        test=measured,
        neighbour=distances(job, assessment),
        warnings=tuple(dict.fromkeys(warnings)),
        assumed=assumed(),
        require=require and float(require),
        recipe=job.recipe,
        label=job.label,
        data_sha256=train.digest,
        files_sha256={name: sha256(content) for name, content in written.items()},
        model_fingerprint=model_fingerprint(job),
        **claims(job, assessment, deltas),
        settings=dict(job.settings.values),
        rules=job.rules,
    )
    return certificate._issued_with(StoredPredictor(certificate, files, job.model))


def rehearse(job: CertifyJob) -> None:
    """Before the long work, find out whether there are rows enough and the model can be written."""
    _ = job.split, job.shape
    if job.has_network:
        network = job.start()
        if job.module is not None or job.recipe.arch == names.GRAPH:
            _check_written(job, network.to(job.device), job.export(network))
        if job.recipe.radius is not None and not job.is_orthogonal:  # Is there a Lipschitz bound?
            trial = replace(job, files={names.MODEL: job.export(network)})
            trial.stored_shortfalls(job.stored.take(torch.arange(2)))


def _check_written(job: CertifyJob, network: torch.nn.Module, content: bytes) -> None:
    def run(rows: torch.Tensor) -> torch.Tensor:
        return class_logits(in_batches(network, job.prepared(rows), job.device)).cpu()

    x = job.stored.x[:256]
    check_steady(run, x if len(x) >= 16 else torch.cat([x, x]))  # In calls of two rows at least.
    own, written = run(x), torch.from_numpy(StoredGraph(names.MODEL, content).scores(x.numpy()))
    if not torch.allclose(written, own, rtol=0, atol=2e-3 * float(own.abs().max())):
        raise InputError(
            "The model written as ONNX does not answer as the model itself does, or its answers "
            "are not finite. Use layers that torch.onnx exports faithfully."
        )
