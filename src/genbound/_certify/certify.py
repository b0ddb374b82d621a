"""`genbound.certify`."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from genbound._base.errors import InputError, argument, check_delta
from genbound._base.files import PathLike
from genbound._base.version import __version__
from genbound._certify import names
from genbound._certify.certificate import Certificate
from genbound._certify.encoding import stored_stage
from genbound._certify.folder import certificate_folder, sha256
from genbound._certify.job import CertifyJob
from genbound._certify.layers import check_steady, in_batches
from genbound._certify.opening import CertifyRequest, IdentifiedRows, open_job, read_rows
from genbound._certify.predicting import StoredGraph
from genbound._certify.proving import assess, claims, learn, measure, predictor_file
from genbound._certify.sources import distances, suspicions
from genbound._data.sample import open_sample
from genbound._data.shaping import Preprocessing
from genbound._models.model import ModelOptions
from genbound._models.torch.devices import open_device
from genbound._train.loop import class_logits


def certify(
    model: Any = None,
    train: Any = None,
    *,
    method: str | None = None,
    arch: str | None = None,
    features: PathLike | None = None,
    no_bias: bool = False,
    prior_fraction: float = 0.0,
    prior: Any = None,
    near: Any = None,
    init: Any = None,
    epochs: int | None = None,
    passes: int | None = None,
    tries: int = 1,
    test: Any = None,
    out: PathLike | None = None,
    trust: bool = False,
    label: str | None = None,
    encoding: str | None = None,
    classes: str | Sequence[Any] | None = None,
    layout: str | None = None,
    scale: float | None = None,
    mean: Any = None,
    std: Any = None,
    delta: float = 0.05,
    seed: int = 0,
    device: str = "cpu",
) -> Certificate:
    """Train a predictor, and prove that with probability 1 − δ it errs on at most a stated share.

    Args:
        model: A module, a model's file or a scikit-learn estimator. Nothing that it has learned
            is used: a copy starts afresh from `seed`. With neither this nor `arch`, a model is
            chosen from the data's shape.
        train: The data: a pair (x, y), a frame, a Dataset, a DataLoader or a path.
        method: holdout, pac-bayes, single-draw, compression, pick-to-learn or recursive.
        arch: linear, mlp, mlp:600,600, cnn, photonet, file.py:factory; trees for holdout;
            kernel for pick-to-learn.
        features: Fixed features in front of the layers: gabor, scattering, colour, random or
            none. Or a frozen backbone: hf:NAME, or a folder.
        no_bias: Layers without biases.
        prior_fraction: The share of rows that train a prior, and so do not count in the bound.
        prior: A model that has never seen `train`, to start from. That becomes an assumption.
        near: A trained model to search near. A neighbour of it is certified.
        init: The initialisation that `near` was trained from.
        epochs: Passes over the rows in each spell of training.
        passes: Monte Carlo passes over the certifying rows.
        tries: How many runs, listed beforehand, the best will be kept of. Each takes δ/`tries`.
        test: Data to measure the predictor on. It never enters the certificate.
        out: A folder to write the certificate to. A run that was killed resumes from it.
        trust: Whether to load a model's file that can run code.
        label: A table's label column.
        encoding: That of a text table, if it is not UTF-8.
        classes: The labels in output order.
        layout: How images are stored: nchw or nhwc.
        scale: With `mean` and `std`, declares (x·scale − mean)/std as fixed in advance. Without
            them, inputs are standardised on rows that the bound does not count.
        mean: One number, or one for each channel or column.
        std: As `mean`.
        delta: The chance that the bound may fail, in all.
        seed: Seeds the split, the prior and every draw.
        device: cpu or cuda.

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
    declared = any(value is not None for value in (scale, mean, std))
    request = CertifyRequest(
        model=model,
        method=method,
        options=ModelOptions(
            arch, None if features is None else os.fspath(features), no_bias, trust
        ),
        prior=prior,
        near=near,
        init=init,
        prior_fraction=prior_fraction,
        epochs=epochs,
        passes=passes,
        tries=tries,
        seed=seed,
        label=label,
        classes=classes,
        preprocessing=Preprocessing.parse(scale, mean, std) if declared else None,
    )
    request.checked_method()
    opening = partial(open_sample, label=label, layout=layout, encoding=encoding)
    job, reading = open_job(request, opening(train, name="the training data"), delta, place)
    unseen = None
    if test is not None:
        stage = stored_stage(job.recipe, job.files, str(place))
        unseen = read_rows(opening(test, name="the test data"), job.recipe, stage)
    rehearse(job)
    inputs = [train, test, model, prior, near, init]
    with nullcontext() if out is None else certificate_folder(out, inputs) as job.folder:
        certificate = issue(job, reading, unseen)
        if job.folder is not None:
            job.folder.write(certificate, certificate._files)
    return certificate


def issue(job: CertifyJob, train: IdentifiedRows, test: IdentifiedRows | None) -> Certificate:
    """Do the job's long work, and make its certificate."""
    warnings = [
        *train.notes,
        *(test.notes if test else ()),
        *suspicions(job, test.rows if test else None),
    ]
    learn(job)
    evidence, deltas = assess(job, job.delta)
    files = job.files | predictor_file(job, evidence)
    if evidence.network is not None and evidence.sampler is None:
        _check_written(job, evidence.network, files[names.MODEL])
    return Certificate(
        genbound_version=__version__,
        method=job.method,
        delta=job.delta,
        test=measure(job, evidence, test.rows) if test else None,
        neighbour=distances(job, evidence),
        warnings=tuple(dict.fromkeys([*warnings, *evidence.warnings])),
        recipe=job.recipe,
        label=job.label,
        data_sha256=train.digest,
        files_sha256={name: sha256(content) for name, content in files.items()},
        **claims(job, evidence, deltas),
        settings=dict(job.settings.values),
        rules=job.rules,
    )._with_files(files)


def rehearse(job: CertifyJob) -> None:
    """Before the long work, find out whether there are rows enough and the model can be written."""
    _ = job.split, job.shape
    if job.has_network:
        network = job.start()
        if job.module is not None or job.recipe.arch == names.GRAPH:
            _check_written(job, network.to(job.device), job.export(network))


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
