"""The user's `model`, `prior`, `near` and `init`, and signs that they have seen the rows."""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.files import existing
from genbound._base.notes import doubt
from genbound._base.options import Options
from genbound._certify import names
from genbound._certify.fitted import is_estimator, unfitted
from genbound._certify.gaussian import fixed_state, unpack
from genbound._certify.job import Assessment, CertifyJob, LabelledTensors
from genbound._certify.methods.own_posterior import errors_at
from genbound._certify.modules import (
    GraphModule,
    Rescale,
    SurvivingWeightsError,
    bare,
    fresh_copy,
    packed,
)
from genbound._certify.proving import baseline_error
from genbound._certify.recipe import Neighbour
from genbound._data.digests import of_model
from genbound._data.shaping import Preprocessing
from genbound._models.kinds import onnx_model as onnx_file
from genbound._models.kinds.module import unwrap
from genbound._models.model import as_answers, fitting_shape
from genbound._models.torch import zoo
from genbound._models.torch.devices import seeded
from genbound._models.torch.features import WAVELETS, build_features
from genbound._models.unseen import sign_of_having_seen
from genbound._network.network import Network
from genbound._network.onnx_writer import to_onnx
from genbound._network.ops import NoRuleError, Shape
from genbound._network.readers.read import ReadModel, checked_network, read_model
from genbound._results import numbers
from genbound._results.result import Counts, Fingerprint


@dataclass(frozen=True, kw_only=True)
class Source:
    """An architecture. `arch` is `None` where genbound is to choose."""

    arch: str | None
    module: nn.Module | None = None
    estimator: Any = None
    model: Any = None
    """The module that the user's own posterior is for."""
    files: dict[str, bytes] = field(default_factory=dict)
    read: ReadModel | None = None
    """The model as it was read, if it came from a file or an estimator."""
    preprocessing: dict[str, Any] | None = None
    """What its file declares."""
    features: str | None = None
    """The fixed features that its file begins with."""
    weights: dict[str, Tensor] = field(default_factory=dict)


def architecture(model: Any, shapes: list[Shape], options: Options) -> Source:
    """The architecture that `model` or `arch` gives."""
    arch = options.get("arch")
    if model is None:
        return Source(arch=arch, module=own_module(arch, shapes[0]))
    if is_estimator(model):
        if arch not in (None, names.ESTIMATOR):
            raise InputError(f"The estimator gives the model. Leave out {argument('arch', arch)}.")
        arch = None if arch == names.ESTIMATOR else _network_arch(model)
        return (
            Source(arch=arch) if arch else Source(arch=names.ESTIMATOR, estimator=unfitted(model))
        )
    source = with_weights(model, shapes, options)
    if source.module is None:
        return source
    state = source.weights
    kept = {name: state[name] for name in zoo.kept_buffers(source.module) if name in state}
    return replace(source, files={names.START: packed(kept)} if kept else {})


def own_module(arch: str | nn.Module | None, shape: Shape) -> nn.Module | None:
    """The user's own architecture, if `arch` is one. This runs their code."""
    if isinstance(arch, nn.Module):
        return unwrap(arch)
    if arch is None or arch in names.NO_NETWORKS or zoo.parse(arch).family != "factory":
        return None
    return zoo.build(arch, shape, 0)


def loaded(model: Any, weights: Any) -> Any:
    """`weights`, or a copy of the module `model` that holds them if they are a state dict."""
    if not isinstance(model, nn.Module) or not isinstance(weights, Mapping):
        return weights
    with reraise("The state dict does not fit the model"):
        module = copy.deepcopy(model)
        module.load_state_dict(weights)
    return module


def with_weights(model: Any, shapes: list[Shape], options: Options) -> Source:
    """A model together with its weights."""
    if isinstance(model, nn.Module):
        module = unwrap(model)
        with reraise("Cannot read the model's weights"):
            state = {name: value.detach().cpu() for name, value in module.state_dict().items()}
            files = {names.START: packed(state)}
        return Source(arch=names.MODULE, module=module, files=files, weights=state)
    read = read_model(model, shapes, options)
    try:
        with torch.no_grad():
            generator = torch.Generator().manual_seed(0)
            network = checked_network(read, torch.rand(4, *read.input_shape, generator=generator))
    except NoRuleError as error:
        raise InputError(
            f"certify cannot train {read.name}: {error}. Pass an nn.Module, or bound the model as "
            "it is with holdout."
        ) from error
    graph, declared = GraphModule(network), None
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".onnx":
        proto = onnx_file.load(existing(model))
        marks = {mark.key: mark.value for mark in proto.metadata_props}
        content = proto.SerializeToString()
        declared = json.loads(marks.get("genbound.preprocessing", "null"))
    else:
        content = to_onnx(graph, read.input_shape)
    return Source(
        arch=names.GRAPH,
        files={names.GRAPH: content},
        read=read,
        preprocessing=declared,
        features=_own_features(read.name, network, declared),
        weights=graph.state_dict(),
    )


def _own_features(name: str, network: Network, declared: dict[str, Any] | None) -> str | None:
    """Which of genbound's features a file computes. A graph that can be trained leaves them out."""
    shape, stages = network.input_shape, network.stages
    marked = [stage for stage in stages if stage.note.code == "fixed-preprocessing"]
    x = torch.rand(4, *shape, generator=torch.Generator().manual_seed(0))
    if (
        not marked
        or (own := marked[0].function(x.double()).flatten(1).float()).numel() == x.numel()
    ):
        return None
    prepared = Rescale.declared(Preprocessing.parse(**declared or {}), shape)(x)
    for features in WAVELETS:
        with suppress(InputError):  # They do not fit the shape.
            known = build_features(features, shape, 0)(prepared)
            if known.shape == own.shape and torch.allclose(known, own, rtol=0, atol=1e-2):
                return features
    raise InputError(
        f"certify cannot rebuild the fixed features in {name}, which are no wavelet features of "
        f"genbound's. Let it learn a prior itself, with {argument('prior_fraction')}."
    )


class Interface(NamedTuple):
    """What a model fixes."""

    shape: Shape
    """Of one example as the model takes it."""
    outputs: int | None = None
    kept: tuple[str, ...] = ()
    """What a fresh initialisation leaves as it was."""


def interface(source: Source, shapes: list[Shape], features: str | None) -> Interface:
    """Try the model on each of `shapes`."""
    if source.read is not None:
        return Interface(source.read.input_shape, source.read.outputs)
    if source.module is None:
        return Interface(shapes[0])
    module, survivors = source.module, []
    kept: list[str] = []

    def outputs(shape: Shape) -> int:
        front = nn.Identity() if features is None else build_features(features, shape, 0)
        with seeded(0), torch.no_grad():
            x = front(torch.zeros(2, *shape))
            try:
                fresh = fresh_copy(module, 0, x.shape[1:])
            except SurvivingWeightsError as error:  # No other shape would mend that.
                survivors.append(error)
                return 0
            kept[:] = fresh.kept
            return as_answers(fresh.module(x), 2).reshape(2, -1).shape[1]

    shape = fitting_shape("The model", shapes, outputs)
    if survivors:
        raise survivors[0]
    return Interface(shape, outputs(shape), tuple(kept))


def _network_arch(estimator: Any) -> str | None:
    """The network that a linear classifier or a ReLU MLP stands for.

    A pipeline's earlier steps are not kept: `certify` standardises for itself.
    """
    from sklearn.linear_model._base import LinearClassifierMixin
    from sklearn.neural_network import MLPClassifier

    *before, last = [step for _, step in getattr(estimator, "steps", [("", estimator)])]
    scalers = all(type(step).__name__.endswith("Scaler") for step in before)
    if scalers and isinstance(last, LinearClassifierMixin):
        return "linear"
    if scalers and isinstance(last, MLPClassifier) and last.activation == "relu":
        widths = torch.tensor(last.hidden_layer_sizes).flatten().tolist()
        return "mlp:" + ",".join(map(str, widths)) if widths else "linear"
    return None


SUSPICIOUS_PRIOR = "suspicious-prior"
_CLOSE, _CHANCE, _CHECKED_ROWS = 0.05, 1e-4, 2000


def check_supplied(job: CertifyJob, test: LabelledTensors | None) -> None:
    """Refuse a prior or an initialisation that shows signs of having seen the certifying rows."""
    start: Mapping[str, Tensor]
    trained: Mapping[str, Tensor] | None
    if job.recipe.arch == names.GAUSSIAN:
        prior, posterior = unpack(job.files[names.POSTERIOR])
        what, start, trained = "prior's mean", prior.means, posterior.means
    elif job.recipe.supplied is not None:
        what = "prior" if job.recipe.supplied == "prior" else "initialisation"
        start, trained = dict(bare(job.start()).named_parameters()), job.near
    else:
        return

    def counts(weights: Mapping[str, Tensor], rows: LabelledTensors) -> Counts:
        if job.recipe.arch == names.GAUSSIAN:
            return Counts(len(rows.y), errors_at(job, weights, rows))
        network = job.start()
        bare(network).load_state_dict(weights, strict=False)
        shortfalls = job.shortfalls(network.to(job.device), job.prepared(rows.x), rows.y)
        return Counts(len(rows.y), int((shortfalls >= 0).sum()))

    # The rows are shuffled, and a few thousand show a leak as well as all of them would.
    rows = job.stored.take(job.positions(job.split[-1])[:_CHECKED_ROWS])
    own = counts(start, rows)
    sign = sign_of_having_seen(own, None if test is None else counts(start, test))
    close = trained is not None and _distance(trained, start) <= _CLOSE * _distance({}, start)
    if trained is not None and close and not sign:
        # Fine-tuning moves little too, but there the start has yet to learn the task.
        guessing = baseline_error(rows.y.numpy())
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


def check_refuted(job: CertifyJob, bound: float, test: Counts) -> None:
    """Refuse a bound that rests on the user's word, where the test data shows it to be false."""
    on_trust = job.recipe.supplied or job.recipe.arch in (names.FIT, names.GAUSSIAN)
    independent = job.groups is None
    if on_trust and independent and stats.binom.sf(test.errors - 1, test.n, bound) < _CHANCE:
        doubt(
            "refuted-by-test",
            f"The predictor errs on {numbers.rate(test.errors, test.n)} of the test data, which is "
            "above the bound by more than chance explains.",
            "Either a part of the model that should not have seen the training rows has seen "
            "them, or the test data comes from another source.",
        )


def model_fingerprint(job: CertifyJob) -> Fingerprint | None:
    """What identifies a model that `verify` may be given. Of a posterior's, the fixed part."""
    if job.recipe.arch == names.FIT:
        return of_model(job.model)
    if job.recipe.arch != names.GAUSSIAN:
        return None
    fixed = fixed_state(job.model, unpack(job.files[names.POSTERIOR])[1].means)
    return of_model(SimpleNamespace(state_dict=lambda: fixed))


def _distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    """Over the weights of `second`. One that `first` lacks counts as zero there."""
    gaps = [x.cpu() - (first[name].cpu() if name in first else 0) for name, x in second.items()]
    return float(torch.cat([gap.detach().flatten() for gap in gaps]).norm())


def distances(job: CertifyJob, assessment: Assessment) -> Neighbour | None:
    """Over all parameters, the ones that the method could not move included."""
    if job.near is None:
        return None
    network = job.start()
    start = dict(bare(network).named_parameters())
    prefix = "" if bare(network) is network else "model."
    own = start | {name.removeprefix(prefix): value for name, value in assessment.moved.items()}
    own = {name: own[name] for name in start}
    return Neighbour(_distance(job.near, own), _distance(own, start), _distance(job.near, start))
