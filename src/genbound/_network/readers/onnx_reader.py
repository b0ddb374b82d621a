"""Reading an ONNX model. onnxruntime runs it, and gives every shape and constant of its graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._base.errors import summary
from genbound._base.notes import Note
from genbound._data.rows import take
from genbound._models.kinds import onnx_model as onnx_file
from genbound._models.kinds.onnx_model import Feeds, OnnxModel, attributes, reads
from genbound._network.builder import Builder, Selection
from genbound._network.network import Network, Node, Stage, ancestry, assemble, no_rule
from genbound._network.onnx_writer import PREPROCESSED
from genbound._network.ops import NoRuleError, Opaque, Reshape, Shape
from genbound._network.readers.onnx_rules import RULES, Call

Observe = Callable[[Sequence[str]], Sequence[Any]]
"""Runs the model on one batch, and gives the values of the named tensors."""

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def capture(proto: onnx.ModelProto, first: str, last: str, rows: int, observe: Observe) -> Node:
    """The node for the tensor `last`, as a function of `first`. A batch has this many rows."""
    nodes, varying = _needed(proto.graph, first, last)
    if unknown := [x for x in nodes if x.op_type not in RULES or x.domain not in _DOMAINS]:
        raise no_rule([(x.name or x.output[0], x.op_type) for x in unknown])
    if last not in varying:
        raise NoRuleError("the model's output does not depend on its input")
    seen = _values(proto.graph, nodes, first, observe)
    builder = Builder(torch.float64, torch.device("cpu"), [], rows)
    made: dict[str, Node | None] = {first: builder.input(seen[first].shape[1:])}
    opset = max((x.version for x in proto.opset_import if x.domain in _DOMAINS[:2]), default=0)
    origins = _origins(proto.graph)

    def operand(name: str) -> Any:
        if name not in varying:
            return _constant(seen[name]) if name else None
        if made.get(name) is None:
            raise NoRuleError(f"there is no rule for the output {name}")
        return made[name]

    for node in nodes:
        weight = next((origins[x] for x in node.input if x in origins and x not in varying), None)
        builder.name = weight.removesuffix(".weight") if weight else node.name or node.output[0]
        try:
            sizes = [tuple(seen[x].shape) for x in node.output if x]
            call = Call([operand(x) for x in node.input], attributes(node), sizes, opset)
            if any(isinstance(x, float) and math.isnan(x) for x in call.attributes.values()):
                raise NoRuleError("one of its attributes is NaN")
            results = RULES[node.op_type](builder, call)
            listed = [results] if isinstance(results, Node) else results
            for name, result in zip(node.output, listed, strict=False):
                if name and result is not None:
                    given = [seen[x] for x in node.input if x in varying]
                    _check(result, seen[name], given, call.inputs, rows)
                    made[name] = result
        except NoRuleError as error:
            raise NoRuleError(f"{builder.name} ({node.op_type}): {error}") from error
    output: Node = operand(last)
    return output


def _check(
    result: Node, value: NDArray[Any], given: Sequence[Any], inputs: Sequence[Any], rows: int
) -> None:
    """Refuse a result that the model rounds, or that has another shape in the model."""
    moves = result in [x for x in inputs if isinstance(x, Node)]
    moves = moves or isinstance(result.op, Reshape | Selection)
    kept = all(x.dtype == value.dtype for x in given) and (moves or value.dtype == np.float16)
    comparison = isinstance(result.op, Opaque) and value.dtype == np.bool_
    if not (value.dtype in (np.float32, np.float64) or kept or comparison):
        raise NoRuleError(f"rounding to {value.dtype} has no Lipschitz constant")
    if value.size != rows * result.size or (rows == 1 and value.shape != result.shape):
        raise NoRuleError(f"there is no rule for the shape {value.shape} that it has here")


def _constant(value: NDArray[Any]) -> torch.Tensor:
    if value.dtype.kind not in "fiub" or value.dtype.isbuiltin != 1:
        raise NoRuleError(f"there is no rule for a constant of type {value.dtype}")
    return torch.tensor(value.astype(np.float64 if value.dtype.kind == "f" else np.int64))


def _needed(graph: onnx.GraphProto, first: str, last: str) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes before `last` that vary with `first`, and the tensors that do.

    A node whose shape alone is used is among them, since without a rule that shape may vary too.
    """
    varying, nodes = {first}, []
    for node in graph.node:
        sources = node.input[:1] if node.op_type == "CastLike" else reads(node)
        follows = varying.intersection(sources) and node.op_type not in ("Shape", "Size")
        if follows or node.op_type.startswith(_RANDOM):
            varying.update(filter(None, node.output))
    wanted = {last}
    for node in reversed(graph.node):
        if wanted.intersection(node.output) - {first}:
            wanted.update(reads(node))
            if varying.intersection(node.output):
                nodes.append(node)
    return nodes[::-1], varying


def _values(
    graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], first: str, observe: Observe
) -> Mapping[str, NDArray[Any]]:
    """The value of every tensor that `nodes` read or write."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    names = dict.fromkeys([first, *(x for node in nodes for x in (*node.input, *node.output) if x)])
    computed = [x for x in names if x not in stored]
    try:
        values = {x: onnx.numpy_helper.to_array(stored[x]) for x in names if x in stored}
        values.update(zip(computed, observe(computed), strict=True))
    except Exception as error:  # onnxruntime's errors have no narrower class in common.
        raise NoRuleError(f"its inner values cannot be read: {summary(error)}") from error
    if not all(isinstance(x, np.ndarray) for x in values.values()):
        raise NoRuleError("there is no rule for values other than tensors")
    return values


def _origins(graph: onnx.GraphProto) -> dict[str, str]:
    """For each tensor that is a stored weight, or one reshaped or copied, that weight's name."""
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
    origins = {x.name: x.name for x in graph.initializer if x.data_type in floats}
    for node in graph.node:
        copies = node.op_type in ("Reshape", "Transpose", "Identity", "Cast")
        if copies and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
    return origins


_DECLARED = Note(
    "fixed-preprocessing", "The preprocessing marked in the model's file was fixed in advance."
)


def capture_onnx(source: OnnxModel, shape: Shape, feeds: Feeds) -> Network:
    """The graph of an opened file, which runs on `feeds`."""
    proto, scores, given = source.proto, source.score_name, source.inputs[0]
    if not scores:
        raise NoRuleError("the model gives labels only, and no scores")
    if len(source.inputs) > 1:
        raise NoRuleError("there is no rule for a model with several inputs")
    rows = given.rows or 1
    feed = take(feeds.pieces[0], slice(rows))

    def observe(names: Sequence[str]) -> Any:
        return onnx_file.session(proto, names, optimize=False).run(None, feed)

    def prepare(x: Tensor) -> Tensor:
        pieces = source.feeds(given.rows or int(len(feeds.pieces) > 1), x.cpu().numpy()).pieces
        done = [source.session(PREPROCESSED).run(None, piece)[0] for piece in pieces]
        return torch.from_numpy(np.concatenate(done)[: len(x)]).to(x)

    if not (source.preprocesses and any(PREPROCESSED in x.output for x in proto.graph.node)):
        return assemble(capture(proto, given.name, scores, rows, observe), shape)
    front, _ = _needed(proto.graph, given.name, PREPROCESSED)
    stage = Stage(prepare, _DECLARED)
    if all(node.op_type in ("Mul", "Sub", "Div") for node in front):
        scaled = capture(proto, given.name, PREPROCESSED, rows, observe)
        stage = Stage(prepare, _DECLARED, ancestry(scaled))
    return assemble(capture(proto, PREPROCESSED, scores, rows, observe), shape, (stage,))
