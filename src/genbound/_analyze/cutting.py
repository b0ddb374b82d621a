"""Cutting a model into a frozen front and a trained tail, whose data is the front's output."""

import hashlib
import math
import pathlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from genbound._analyze.frozen import (
    Slot,
    TracedCall,
    check_attributes,
    replay,
    same_tensor,
    stored_tensors,
    tracing,
    vouched_tensors,
)
from genbound._base.errors import InputError, argument
from genbound._base.text import listing
from genbound._data.arrays import read_pair
from genbound._data.examples import Examples, bind
from genbound._data.labels import Array
from genbound._data.sample import Sample
from genbound._models.evaluation import Answers, arguments
from genbound._models.kinds.module import TorchModule
from genbound._models.kinds.onnx_model import Feeds, OnnxModel, reads
from genbound._models.model import Path, UserModel, select
from genbound._models.predictor import Predictor
from genbound._network.layers import reference_layers
from genbound._network.network import Network
from genbound._network.onnx_writer import PREPROCESSED
from genbound._network.ops import NoRuleError, Shape
from genbound._network.readers.read import checked_network, read_model


@dataclass(frozen=True, kw_only=True)
class Cut:
    """The model is `tail` on what `front` gives, and the front holds nothing that was trained."""

    front: Callable[[Any], Array]
    """From the model's argument to a row of features for each example, and perhaps a few more."""
    shape: Shape
    """Of one example's features."""
    tail: UserModel
    initial: UserModel | None
    """The tail with the initialisation's tensors, if it has them all."""
    weights: Sequence[str]
    """The front's weights, which are those of the initialisation."""
    changed: Sequence[str]
    """The tail's stored tensors that are not."""

    def examples(self, predictor: Predictor, sample: Sample, answers: Answers) -> Examples:
        """One pass of the front over a sample that the model has answered."""
        width, features = math.prod(self.shape), None
        with predictor.model.running():
            for rows, given in arguments(predictor, sample, "Frozen part"):
                found = self.front(given).reshape(-1, width)
                if len(found) < rows.stop - rows.start:
                    raise NoRuleError("the trained part does not take one row for each example")
                if features is None:
                    features = np.empty((sample.n, width), np.result_type(found, np.float32))
                features[rows] = found[: rows.stop - rows.start]
        outputs = len(answers.classes)
        return bind(
            read_pair(features, answers.truth, sample.name),
            input_shape=(width,),
            outputs=outputs,
            model_classes=range(outputs),
        )


def no_cut(changed: Sequence[str], detail: str = "") -> NoRuleError:
    """Why the trained part cannot be set apart, with the first tensors that it holds."""
    moved = f"training changed {listing(changed, 2)}" if changed else ""
    return NoRuleError("; ".join(filter(None, (moved, detail))) or "no part is")


def cut_module(
    model: TorchModule, first: Any, output: Path, init: nn.Module | None, *, from_state: bool
) -> Cut:
    """The cut. `NoRuleError` if nothing but a scale stands before it, or the tail is not one piece.

    `first` is the model's argument for a few rows. `from_state` says that `init` is a copy of the
    model that was given a state dict, so that its other tensors show nothing.
    """
    ours = stored_tensors(model.source)
    theirs = {} if init is None else vouched_tensors(init, from_state)
    frozen = {name for name, x in ours.items() if name in theirs and same_tensor(x, theirs[name])}
    arrays = check_attributes(model.source, None if from_state else init, lambda: model.call(first))
    same = set(frozen)
    run = _trace(model, first, frozen, arrays)[0]
    while run.scales & frozen:  # A scale just before the tail may be a fitted standardiser.
        frozen -= run.scales
        run = _trace(model, first, frozen, arrays)[0]
    changed = [name for name in run.stored.values() if name not in same and init is not None]
    if not run.calls and ours:
        raise NoRuleError(f"{argument('init')} holds the trained model's own tensors")
    if not run.worked and len(run.features) < 2:
        raise no_cut(changed)
    features = _features(run, output, changed)
    steps = [call.function for call in run.calls]

    def front(rows: Any) -> Array:
        runs = _trace(model, rows, frozen, arrays)
        found = [_features(again, output, changed) for again in runs]
        if any([call.function for call in again.calls] != steps for again in runs):
            raise NoRuleError("the model's last steps differ from batch to batch")
        if any(x.shape[1:] != features.shape[1:] for x in found):
            raise no_cut(changed, "what enters them has another shape in each batch")
        joined = torch.cat(found).cpu()
        return (joined if joined.dtype == torch.float64 else joined.float()).numpy()

    def tail(tensors: Mapping[str, Tensor]) -> TorchModule:
        module = _Tail(run, output, tensors)
        return TorchModule(
            module, model.name, 0 if _takes_any_rows(module, features) else len(features)
        )

    fits = all(
        name in theirs and theirs[name].shape == ours[name].shape for name in run.stored.values()
    )
    return Cut(
        front=front,
        shape=tuple(features.shape[1:]),
        tail=tail(ours),
        initial=tail(theirs) if fits and not run.foreign else None,
        weights=[x for x in ours if x in run.frozen_used and _is_weight(model.source, x, ours[x])],
        changed=changed,
    )


def _is_weight(module: nn.Module, name: str, tensor: Tensor) -> bool:
    """Whether it is of a kind that learns. The buffers of genbound's fixed features are not."""
    owner = module.get_submodule(name.rpartition(".")[0])
    ours = type(owner).__module__.startswith("genbound.")
    return isinstance(tensor, nn.Parameter) or (tensor.ndim > 1 and not ours)


def _trace(
    model: TorchModule, rows: Any, frozen: Collection[str], arrays: Collection[int]
) -> list[TracedCall]:
    with tracing(model.source, frozen, arrays) as runs:
        model.call(rows)
    return runs


def _features(run: TracedCall, output: Path, changed: list[str]) -> Tensor:
    """What the tail takes from the front, if it takes one tensor and gives the model's answer."""
    if run.obstacle:
        raise no_cut(changed, run.obstacle)
    if len(run.features) != 1 or not next(iter(run.features.values())).is_floating_point():
        raise no_cut(changed, "the trained part takes more than one array of features")
    if not isinstance(select(run.output, output), Slot):
        raise NoRuleError("the model's answer does not come straight from its trained layers")
    return next(iter(run.features.values()))


class _Tail(nn.Module):
    """The recorded calls, on copies of the stored tensors that keep their names."""

    def __init__(self, run: TracedCall, output: Path, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        ((slot, features),) = run.features.items()
        self._traced = run, output, slot, features.dtype
        for name in run.stored.values():
            *path, last = name.split(".")
            owner: nn.Module = self
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())  # type: ignore[assignment]
            owner._buffers[last] = tensors[name].detach().to(features.device, copy=True)
        self.eval()

    def forward(self, x: Tensor) -> Any:
        run, output, slot, dtype = self._traced
        values = {slot: self.get_buffer(name) for slot, name in run.stored.items()}
        values |= {slot: constant.clone() for slot, constant in run.constants.items()}
        return select(replay(run, values | {slot: x.to(dtype, copy=True)}), output)


def _takes_any_rows(tail: _Tail, features: Tensor) -> bool:
    """A call such as `view(len(x), -1)` was recorded with the traced batch's size in it."""
    try:
        return bool(tail(features[:1]).shape == (1, *tail(features).shape[1:]))
    except (RuntimeError, ValueError):
        return False


_SCALING = {
    *("Add", "Sub", "Mul", "Div", "BatchNormalization", "Scaler"),
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout"),
}


def cut_graph(model: OnnxModel, first: Feeds, init: OnnxModel) -> Cut:
    """The cut. `NoRuleError` if nothing but a scale stands before it, or the tail is not one piece.

    A tensor is frozen if `init` computes one by the same nodes from the same numbers.
    """
    if not model.score_name:
        raise NoRuleError("the model gives labels only, and no scores")
    graph = model.proto.graph
    ours, theirs = _fingerprints(model), _fingerprints(init)
    twins = {mark: name for name, mark in theirs.items()}
    if ours[model.score_name] in twins:
        raise NoRuleError(f"{argument('init')} holds the trained model's own tensors")
    varying = {given.name for given in model.inputs}
    for node in graph.node:
        if varying.intersection(reads(node)) and node.op_type not in ("Shape", "Size"):
            varying.update(node.output)
    frozen = {name for name in varying if ours[name] in twins}
    nodes = _between(graph, frozen, model.score_name)
    taken = list(dict.fromkeys(name for node in nodes for name in reads(node)))
    stored = {tensor.name for tensor in graph.initializer}
    changed = [name for name in taken if name in stored and ours[name] not in twins]
    if len(entering := frozen.intersection(taken)) != 1:
        raise no_cut(changed, "the trained part takes more than one array of features")

    (name,) = entering
    makers = {output: node for node in graph.node for output in node.output}
    while name in makers and name != PREPROCESSED and makers[name].op_type in _SCALING:
        sources = varying.intersection(makers[name].input)
        if len(sources) > 1:
            break
        (name,) = sources  # A scale just before the tail may be a fitted standardiser.
    if name not in makers or name == PREPROCESSED:
        raise no_cut(changed)

    def front(feeds: Feeds) -> Array:
        found = [model.session(name).run(None, piece)[0] for piece in feeds.pieces]
        if any(x.shape[:1] != (feeds.size,) or x.dtype.kind != "f" for x in found):
            raise no_cut(changed, "what enters them is not a row of numbers for each example")
        return np.concatenate(found)

    features = front(first)
    tail = _tail(model, name, features)
    if tail is None:
        raise no_cut(changed, "the trained part reads the shapes of earlier tensors")
    used = {x for node in _between(graph, (), name) for x in reads(node)}
    return Cut(
        front=front,
        shape=features.shape[1:],
        tail=tail,
        initial=_tail(init, twins[ours[name]], features),
        weights=[x.name for x in graph.initializer if x.name in used and len(x.dims) > 1],
        changed=changed,
    )


def _fingerprints(model: OnnxModel) -> dict[str, bytes]:
    """For each tensor, a hash of how it is computed, which no name enters."""
    graph = model.proto.graph

    def mark(*parts: object) -> bytes:
        return hashlib.sha256(repr(parts).encode()).digest()

    marks = {given.name: mark("input", place) for place, given in enumerate(model.inputs)}
    for tensor in graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        content = values.tolist() if values.dtype.kind == "O" else values.tobytes()
        digest = hashlib.sha256(content).digest() if isinstance(content, bytes) else content
        marks[tensor.name] = mark(values.dtype.str, values.shape, digest)
    for sparse in graph.sparse_initializer:
        marks[sparse.values.name] = mark(sparse.SerializeToString())
    versions = {opset.domain: opset.version for opset in model.proto.opset_import}
    functions = mark(*(function.SerializeToString() for function in model.proto.functions))
    for node in graph.node:
        settings = sorted(hashlib.sha256(x.SerializeToString()).digest() for x in node.attribute)
        sources = [marks.get(name) for name in (*node.input, *reads(node))]
        kind = node.domain, versions.get(node.domain), node.op_type, functions
        for place, output in enumerate(node.output):
            # Exporters write a second copy of equal weights as an Identity of the first.
            copied = node.op_type == "Identity" and sources[0]
            marks[output] = copied or mark(kind, settings, sources, place)
    return marks


def _between(graph: onnx.GraphProto, known: Collection[str], last: str) -> list[onnx.NodeProto]:
    """The nodes that compute `last` once the tensors `known` are given, in order."""
    wanted, nodes = {last}, []
    for node in reversed(graph.node):
        if any(name in wanted and name not in known for name in node.output):
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def _tail(model: OnnxModel, first: str, features: Array) -> OnnxModel | None:
    """The graph from `first` to the scores, unless it needs the model's input as well."""
    proto, helper = model.proto, onnx.helper
    nodes = _between(proto.graph, {first}, model.score_name)
    taken = {name for node in nodes for name in reads(node)}
    if not nodes or any(given.name in taken for given in model.inputs):
        return None
    kind = helper.np_dtype_to_tensor_dtype(features.dtype)
    shape = [model.inputs[0].rows or "rows", *features.shape[1:]]
    graph = helper.make_graph(
        nodes,
        "tail",
        [helper.make_tensor_value_info(first, kind, shape)],
        [onnx.ValueInfoProto(name=model.score_name)],
        [tensor for tensor in proto.graph.initializer if tensor.name in taken],
    )
    tail = helper.make_model(graph, opset_imports=proto.opset_import, ir_version=proto.ir_version)
    with TemporaryDirectory() as folder:
        path = pathlib.Path(folder, model.name)
        path.write_bytes(tail.SerializeToString())
        return OnnxModel(path)


MOST_VALUES = 2**29
"""Features are held in memory."""


def find_cut(
    predictor: Predictor, sample: Sample, init: UserModel | None, *, from_state: bool
) -> Cut | None:
    """Where the frozen part ends, or `NoRuleError`. `None` for a kind of model that has none."""
    model, feed = predictor.model, predictor.feed(sample)
    with model.running():
        if isinstance(model, TorchModule) and not isinstance(model.source, torch.jit.ScriptModule):
            start = init.source if isinstance(init, TorchModule) else None
            return cut_module(model, feed.example(), feed.output, start, from_state=from_state)
        if hasattr(model, "proto") and hasattr(init, "proto"):
            return cut_graph(model, feed.example(), init)  # type: ignore[arg-type]
    return None


def read_tail(
    cut: Cut, predictor: Predictor, samples: list[Sample]
) -> tuple[Network, Network | None]:
    """The tail's graph, and that of its initialisation if the two have the same layers.

    `NoRuleError` if the tail has no graph, or the features would not fit in memory.
    """
    if (values := sum(sample.n for sample in samples) * math.prod(cut.shape)) > MOST_VALUES:
        detail = f"the features would be {values:,} numbers, past the limit of {MOST_VALUES:,}"
        raise no_cut(cut.changed, detail)
    with predictor.model.running():
        probe = torch.from_numpy(cut.front(predictor.feed(samples[0]).example()))

    def graph(tail: UserModel) -> Network:
        with torch.no_grad():
            return checked_network(read_model(tail, [cut.shape], {}), probe)

    try:
        network = graph(cut.tail)
    except (InputError, NoRuleError) as error:
        raise no_cut(cut.changed, str(error).rstrip(".")) from error
    if cut.initial is not None:
        try:
            initial = graph(cut.initial)
            reference_layers(network, initial)
            return network, initial
        except (InputError, NoRuleError):  # A backbone that came with another head.
            pass
    return network, None
