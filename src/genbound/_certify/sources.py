"""The user's `model`, `prior`, `near` and `init`, and signs that they have seen the rows."""

import copy
import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from scipy import stats
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, blame
from genbound._base.files import existing
from genbound._base.notes import Note
from genbound._certify import names
from genbound._certify.certificate import Neighbour
from genbound._certify.job import CertifyJob, Evidence, LabelledTensors, packed
from genbound._certify.layers import SurvivingWeightsError, fresh_copy
from genbound._certify.methods.holdout import is_estimator, unfitted
from genbound._certify.modules import GraphModule, Rescale, bare
from genbound._certify.proving import baseline_error
from genbound._data.shaping import Preprocessing
from genbound._models.kinds import onnx_model as onnx_file
from genbound._models.kinds.module import unwrap
from genbound._models.model import ModelOptions
from genbound._models.torch import zoo
from genbound._models.torch.devices import seeded
from genbound._models.torch.features import WAVELETS, build_features
from genbound._network.network import Network
from genbound._network.onnx_writer import to_onnx
from genbound._network.ops import NoRuleError, Shape
from genbound._network.readers.model import ReadModel, checked_network, fitting_shape, score_rows
from genbound._network.readers.read import read_model
from genbound._results import numbers


@dataclass(frozen=True, kw_only=True)
class Source:
    """An architecture. `arch` is `None` where the product is to choose."""

    arch: str | None
    module: nn.Module | None = None
    estimator: Any = None
    files: dict[str, bytes] = field(default_factory=dict)
    read: ReadModel | None = None
    """The model as it was read, if it came from a file or an estimator."""
    preprocessing: dict[str, Any] | None = None
    """What its file declares."""
    features: str | None = None
    """The fixed features that its file begins with."""
    weights: dict[str, Tensor] = field(default_factory=dict)


def architecture(model: Any, shapes: list[Shape], options: ModelOptions) -> Source:
    """The architecture that `model` or `arch` gives."""
    if model is None:
        return Source(arch=options.arch, module=own_module(options.arch, shapes[0]))
    if is_estimator(model):
        arch = None if options.arch == names.ESTIMATOR else _network_arch(model)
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
    with blame("The state dict does not fit the model"):
        module = copy.deepcopy(model)
        module.load_state_dict(weights)
    return module


def with_weights(model: Any, shapes: list[Shape], options: ModelOptions) -> Source:
    """A model together with its weights."""
    if isinstance(model, nn.Module):
        module = unwrap(model)
        with blame("Cannot read the model's weights"):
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
            return score_rows(fresh.module(x), 2).shape[1]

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


_CHANCE_OF_FALSE_ALARM = 0.001
_CLOSE = 0.05
_USUAL_SEEDS = range(1025)


def suspicions(job: CertifyJob, test: LabelledTensors | None) -> tuple[Note, ...]:
    """Flag supplied weights that look as if they had seen the certifying rows."""
    if job.recipe.supplied is None:
        return ()
    network = job.start().to(job.device)

    def errors(x: Tensor, y: Tensor) -> int:
        return int((job.shortfalls(network, x, y) >= 0).sum())

    n, own, baseline = len(job.y), errors(job.x, job.y), baseline_error(job.y.cpu().numpy())
    sign = None
    if own / n < baseline * (0.25 if job.recipe.supplied == "prior" else 0.6):
        sign = f"errs on only {numbers.rate(own, n)} of the certifying rows"
    if test is not None:
        unseen, m = errors(job.prepared(test.x), test.y), len(test.y)
        if stats.hypergeom.cdf(own, n + m, own + unseen, n) < _CHANCE_OF_FALSE_ALARM:
            sign = (
                f"errs on {numbers.rate(own, n)} of the certifying rows, but on "
                f"{numbers.rate(unseen, m)} of the test data"
            )
    if job.near is not None:
        start = {name: value.detach().cpu() for name, value in bare(network).named_parameters()}
        moved = _norm([job.near[name] - value for name, value in start.items()])
        if moved < _CLOSE * _norm(list(start.values())):
            sign = "is very close to the trained weights"
    if sign is None or any(_is_drawn(network, x) for x in (job.recipe.seed, *_USUAL_SEEDS)):
        return ()
    message = (
        f"The supplied {job.recipe.supplied} {sign}. If it was trained, tuned or chosen on any of "
        f"these rows, this certificate is false. {argument('prior_fraction')} learns one safely."
    )
    return (Note("suspicious-prior", message),)


def _norm(tensors: list[Tensor]) -> float:
    return float(torch.cat([tensor.flatten() for tensor in tensors]).norm())


def _is_drawn(network: nn.Module, seed: int) -> bool:
    """Whether every parameter is a constant, or what torch's own layers draw from `seed`."""
    generator, limit, drawn = torch.Generator().manual_seed(seed), 0.0, False
    for parameter in network.parameters():
        values = parameter.detach().cpu()
        if values.ndim > 1:
            limit = 1 / math.sqrt(values[0].numel())
        elif not values.any() or (values - 1).abs().max() < 1e-4:
            continue
        state = generator.get_state()
        for part in (values.flatten()[:1], values.flatten()):  # Most seeds fail at the first.
            own = torch.empty(len(part)).uniform_(
                -limit, limit, generator=generator.set_state(state)
            )
            if not torch.allclose(part, own, rtol=1e-4, atol=1e-4 * limit):
                return False
        drawn = True
    return drawn


def distances(job: CertifyJob, evidence: Evidence) -> Neighbour | None:
    """Over all parameters, the ones that the method could not move included."""
    if job.near is None:
        return None
    network = job.start()
    start = dict(bare(network).named_parameters())
    prefix = "" if bare(network) is network else "model."
    own = start | {name.removeprefix(prefix): value for name, value in evidence.moved.items()}

    def distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
        gaps = [(first[name].cpu() - second[name].cpu()).detach().flatten() for name in start]
        return float(torch.cat(gaps).norm())

    return Neighbour(distance(own, job.near), distance(own, start), distance(job.near, start))
