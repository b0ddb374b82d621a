"""Reading an ONNX model. onnxruntime runs it, and gives every shape and constant of its graph.

To support another operator, add a line to one of the two tables at the end.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._base.errors import summary
from genbound._base.notes import Note
from genbound._data.rows import take
from genbound._models.onnx_model import Feeds, OnnxModel, attributes, reads, session
from genbound._network import ops
from genbound._network.builder import Builder, on_device_of, rules_by_name
from genbound._network.network import Network, Node, Stage, ancestry, assemble, no_rule
from genbound._network.onnx_writer import PREPROCESSED
from genbound._network.ops import NoRuleError, Op, Opaque, Selection, Shape

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_PADDING_MODES = {"edge": "replicate", "wrap": "circular"}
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
    between = partial(_capture, proto, take(feeds.pieces[0], slice(rows)), rows)
    if not (source.preprocesses and any(PREPROCESSED in x.output for x in proto.graph.node)):
        return assemble(between(given.name, scores), shape)

    def prepare(x: Tensor) -> Tensor:
        return torch.from_numpy(source.run(PREPROCESSED, source.convert(x.cpu().numpy()))).to(x)

    front = computing(proto.graph, PREPROCESSED)
    only_scales = all(node.op_type in ("Mul", "Sub", "Div") for node in front)
    nodes = ancestry(between(given.name, PREPROCESSED)) if only_scales else []
    return assemble(between(PREPROCESSED, scores), shape, (Stage(prepare, _DECLARED, nodes),))


def _capture(proto: onnx.ModelProto, feed: Any, rows: int, first: str, last: str) -> Node:
    """The node for the tensor `last`, as a function of `first`. `feed` has this many rows."""
    varying = varying_with(proto.graph, [first])
    # A node whose shape alone is used counts too, since without a rule that shape may vary.
    nodes = [x for x in computing(proto.graph, last, [first]) if varying.intersection(x.output)]
    if unknown := [x for x in nodes if x.op_type not in _RULES or x.domain not in _DOMAINS]:
        raise no_rule([(x.name or x.output[0], x.op_type) for x in unknown])
    if last not in varying:
        raise NoRuleError("the model's output does not depend on its input")
    seen = _values(proto, feed, nodes, first)
    builder = Builder(rows=rows)
    made = {first: builder.input(seen[first].shape[1:])}
    opset = max((x.version for x in proto.opset_import if x.domain in _DOMAINS[:2]), default=0)
    origins = _origins(proto.graph)

    def operand(name: str) -> Any:
        if name not in varying:
            return _constant(seen[name]) if name else None
        if name not in made:
            raise NoRuleError(f"there is no rule for the output {name}")
        return made[name]

    for node in nodes:
        weight = next((origins[x] for x in node.input if x in origins and x not in varying), None)
        place = weight.removesuffix(".weight") if weight else node.name or node.output[0]
        with builder.reading(place, label=f" ({node.op_type})"):
            inputs = [operand(x) for x in node.input]
            shapes = [seen[x].shape for x in node.output if x]
            call = Call(node.op_type, inputs, attributes(node), shapes, opset)
            if any(isinstance(x, float) and math.isnan(x) for x in call.attributes.values()):
                raise NoRuleError("one of its attributes is NaN")
            results = _RULES[node.op_type](builder, call)
            listed = [results] if isinstance(results, Node) else results
            for name, result in zip(node.output, listed, strict=False):
                if name and result is not None:
                    types = {seen[x].dtype for x in node.input if x in varying}
                    _check(result, seen[name], types, any(result is x for x in inputs), rows)
                    made[name] = result
    output: Node = operand(last)
    return output


def _check(result: Node, value: NDArray[Any], types: set[Any], copied: bool, rows: int) -> None:
    """Refuse a result that the model rounds, or that has another shape in the model."""
    moves = copied or isinstance(result.op, ops.Reshape | Selection)
    kept = types <= {value.dtype} and (moves or value.dtype == np.float16)
    comparison = isinstance(result.op, Opaque) and value.dtype == np.bool_
    if not (value.dtype in (np.float32, np.float64) or kept or comparison):
        raise NoRuleError(f"rounding to {value.dtype} has no Lipschitz constant")
    if value.size != rows * result.size or (rows == 1 and value.shape != result.shape):
        raise NoRuleError(f"there is no rule for the shape {value.shape} that it has here")


def _constant(value: NDArray[Any]) -> Tensor:
    if value.dtype.kind not in "fiub" or value.dtype.isbuiltin != 1:
        raise NoRuleError(f"there is no rule for a constant of type {value.dtype}")
    return torch.tensor(value.astype(np.float64 if value.dtype.kind == "f" else np.int64))


def varying_with(graph: onnx.GraphProto, firsts: Collection[str]) -> set[str]:
    """The tensors whose values depend on these, or on chance."""
    varying = set(firsts)
    for node in graph.node:
        sources = node.input[:1] if node.op_type == "CastLike" else reads(node)
        follows = varying.intersection(sources) and node.op_type not in ("Shape", "Size")
        if follows or node.op_type.startswith(_RANDOM):
            varying.update(filter(None, node.output))
    return varying


def computing(graph: onnx.GraphProto, last: str, known: Collection[str] = ()) -> list[Any]:
    """The nodes that compute the tensor `last`, once the tensors `known` are given."""
    wanted, nodes = {last}, []
    for node in reversed(graph.node):
        if any(name in wanted and name not in known for name in node.output):
            wanted.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def _values(
    proto: onnx.ModelProto, feed: Any, nodes: Sequence[onnx.NodeProto], first: str
) -> Mapping[str, NDArray[Any]]:
    """The value of every tensor that `nodes` read or write, when the model runs on `feed`."""
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    names = dict.fromkeys([first, *(x for node in nodes for x in (*node.input, *node.output) if x)])
    computed = [x for x in names if x not in stored]
    try:
        values = {x: onnx.numpy_helper.to_array(stored[x]) for x in names if x in stored}
        results = session(proto, computed, optimize=False).run(None, feed)
    except Exception as error:  # onnxruntime's errors have no narrower class in common.
        raise NoRuleError(f"its inner values cannot be read: {summary(error)}") from error
    if not all(isinstance(x, np.ndarray) for x in results):
        raise NoRuleError("there is no rule for values other than tensors")
    return values | dict(zip(computed, results, strict=True))


def _origins(graph: onnx.GraphProto) -> dict[str, str]:
    """For each tensor that is a stored weight, or one reshaped or copied, that weight's name."""
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
    origins = {x.name: x.name for x in graph.initializer if x.data_type in floats}
    for node in graph.node:
        copies = node.op_type in ("Reshape", "Transpose", "Identity", "Cast")
        if copies and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
    return origins


@dataclass(frozen=True)
class Call:
    """One node: its inputs, its attributes, and the shapes that onnxruntime gave its outputs."""

    operator: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]
    shapes: Sequence[Shape]
    opset: int

    @property
    def x(self) -> Node:
        """The first input, of an operator that has a rule only where that is the activation."""
        if not isinstance(self.inputs[0], Node):
            raise NoRuleError("there is no rule where its weights or settings depend on the input")
        return self.inputs[0]

    def input(self, index: int) -> Any:
        """An optional input."""
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, name: str, default: Any = None, index: int | None = None) -> Any:
        """An attribute, or the constant input at `index` that later opsets made of it."""
        value = None if index is None else self.input(index)
        if isinstance(value, Node):
            raise NoRuleError(f"its {name} depends on the input")
        return self.attributes.get(name, default) if value is None else value.tolist()

    def number(self, name: str, default: float, index: int) -> float:
        """As `get`, for one number in any shape."""
        numbers = np.ravel(self.get(name, default, index))
        if numbers.size != 1 or np.isnan(numbers[0]):
            raise NoRuleError(f"there is a rule only where its {name} is one number")
        return float(numbers[0])


Rule = Callable[[Builder, Call], Node | Sequence[Node | None]]
"""It gives the first output, or a list with `None` for each output that it has no rule for."""


def _gemm(b: Builder, c: Call) -> Node:
    factors = list(c.inputs[:2])
    for index, x in enumerate(factors):
        if c.get(("transA", "transB")[index]):
            factors[index] = b.apply(Selection(torch.t), x) if isinstance(x, Node) else x.T
    y: Node = b.scaled(b.matmul(*factors), c.get("alpha", 1))
    if c.input(2) is None or c.get("beta", 1) == 0:
        return y
    return b.add(y, b.scaled(c.input(2), c.get("beta", 1)))


def _window(c: Call, kernel: Sequence[int]) -> tuple[list[int], list[tuple[int, int]], list[int]]:
    """The strides, padding and dilations of a convolution or pooling."""
    axes = len(kernel)
    if axes > 2:
        raise NoRuleError("there is a rule for windows over one or two axes only")
    stride, dilation = c.get("strides", [1] * axes), c.get("dilations", [1] * axes)
    pads, auto = c.get("pads", [0] * 2 * axes), c.get("auto_pad", "NOTSET")
    if (len(stride), len(dilation), len(pads), len(c.x.shape)) != (axes, axes, 2 * axes, axes + 2):
        raise NoRuleError("its strides, dilations and pads do not match its kernel")
    if not (auto.startswith("SAME") or c.get("output_shape")):
        padding = list(zip(pads[:axes], pads[axes:], strict=True))
        return stride, [(0, 0)] * axes if auto == "VALID" else padding, dilation
    # The padding is whatever gives the output the size that it has in the model.
    long, short = c.x.shape[2:], c.shapes[0][2:]
    if c.operator == "ConvTranspose":
        long, short = short, long
    padding, extra = [], c.get("output_padding", [0] * axes)
    for n, m, k, s, d, more in zip(long, short, kernel, stride, dilation, extra, strict=True):
        total = max(0, (m - 1) * s + d * (k - 1) + 1 + more - n)
        before = total // 2 if auto == "SAME_UPPER" else total - total // 2
        padding.append((before, total - before))
    return stride, padding, dilation


def _conv(b: Builder, c: Call) -> Node:
    window = _window(c, b.constant(c.inputs[1]).shape[2:])
    extra = c.get("output_padding", 0) if c.operator == "ConvTranspose" else None
    return b.conv(c.x, c.inputs[1], c.input(2), *window, c.get("group", 1), extra)


def _widths(padding: Sequence[tuple[int, int]]) -> list[int]:
    """Each axis's padding, in `F.pad`'s order."""
    return [side for pair in reversed(padding) for side in pair]


def _pool(c: Call) -> Op:
    kernel, ceil_mode = c.get("kernel_shape"), bool(c.get("ceil_mode"))
    stride, padding, dilation = _window(c, kernel)
    widths, crop = _widths(padding), (slice(None), *map(slice, c.shapes[0][1:]))

    def largest(x: Tensor) -> Any:
        pool = functional.max_pool1d if len(kernel) == 1 else functional.max_pool2d
        padded = functional.pad(x, widths, value=-math.inf) if any(widths) else x
        return pool(padded, kernel, stride, 0, dilation, ceil_mode)[crop]

    def average(x: Tensor) -> Tensor:
        pool = functional.avg_pool1d if len(kernel) == 1 else functional.avg_pool2d
        return pool(functional.pad(x, widths), kernel, stride, 0, ceil_mode)[crop]

    if c.operator == "MaxPool":
        if min(widths) < 0:
            raise NoRuleError("there is no rule for pooling with negative padding")
        return ops.max_pool(largest, ceil_mode, c.x.shape[2:], kernel, stride, padding, dilation)
    if max(dilation) > 1:
        raise NoRuleError("there is no rule for a dilated average")
    if c.get("count_include_pad"):
        return ops.Mixing(average)
    return ops.Mixing(lambda x: average(x) / average(x.new_ones(1, 1, *x.shape[2:])))


def _reduction(c: Call) -> Op:
    rank, keep = len(c.x.shape), bool(c.get("keepdims", 1))
    axes = range(2, rank) if c.operator.startswith("Global") else c.get("axes", None, 1)
    if not axes and (c.get("noop_with_empty_axes") or not rank):
        raise NoRuleError("there is no rule for a reduction over no axis")
    axes = sorted({axis % rank for axis in axes or range(rank)})
    if c.operator in ("ReduceMax", "GlobalMaxPool", "ReduceMin"):
        return ops.extreme(c.x.shape, axes, keep, largest=c.operator != "ReduceMin")
    if c.operator == "ReduceL2":
        return Opaque(partial(torch.linalg.vector_norm, dim=axes, keepdim=keep), c.operator)
    function = torch.sum if c.operator == "ReduceSum" else torch.mean
    return ops.Mixing(partial(function, dim=axes, keepdim=keep))


def _take(picks: dict[int, Any]) -> Selection:
    """The entries at evenly spaced indices along each of some axes."""
    along = {axis: torch.tensor(x, dtype=torch.long).flatten() for axis, x in picks.items()}
    if any(indices.diff(n=2).any() for indices in along.values()):
        raise NoRuleError("a stored choice of entries may have been fitted to the sample")

    def function(x: Tensor) -> Tensor:
        for axis, indices in along.items():
            x = x.index_select(axis, on_device_of(indices, x))
        return x

    return Selection(function)


def _slice(c: Call) -> Op:
    starts, ends = c.get("starts", None, 1), c.get("ends", None, 2)
    axes, steps = c.get("axes", range(len(starts)), 3), c.get("steps", [1] * len(starts), 4)
    each = zip(axes, map(slice, starts, ends, steps), strict=True)
    return _take({axis: range(c.x.shape[axis])[part] for axis, part in each})


def _gather(b: Builder, c: Call) -> Node:
    axis = c.get("axis", 0)
    indices = np.mod(c.get("indices", None, 1), c.x.shape[axis])
    return b.reshape(b.apply(_take({axis: indices}), c.x), c.shapes[0])


def _split(b: Builder, c: Call) -> list[Node]:
    axis = c.get("axis", 0)
    ends = np.cumsum([0, *(shape[axis] for shape in c.shapes)])
    if ends[-1] != c.x.shape[axis]:
        raise NoRuleError("there is no rule for splitting a batch")
    return [b.apply(_take({axis: part}), c.x) for part in map(range, ends, ends[1:])]


def _pad(c: Call) -> Op:
    rank, pads, mode = len(c.x.shape), c.get("pads", None, 1), c.get("mode")
    padding, axes = [(0, 0)] * rank, c.get("axes", range(rank), 3)
    for index, axis in enumerate(axes):
        padding[axis] = pads[index], pads[index + len(axes)]
    widths = _widths(padding) or [0, 0]
    return ops.pad(widths, _PADDING_MODES.get(mode, mode), c.number("value", 0, 2))


def _softmax(b: Builder, c: Call) -> Node:
    log = c.operator == "LogSoftmax"
    if c.opset >= 13:
        return b.softmax(c.x, c.get("axis", -1), log=log)
    rows = math.prod(c.x.shape[: c.get("axis", 1)])
    flat = b.reshape(c.x, (rows, c.x.size // rows))
    return b.reshape(b.softmax(flat, 1, log=log), c.x.shape)


def _batch_norm(b: Builder, c: Call) -> Node:
    if c.get("training_mode") or len(c.shapes) > 1:
        raise NoRuleError("BatchNorm in training mode depends on the batch")
    weight, bias, mean, variance = c.inputs[1:]
    return b.batch_norm(c.x, weight, bias, mean, variance, c.get("epsilon", 1e-5))


def _dropout(b: Builder, c: Call) -> Node:
    if c.get("training_mode", False, 2):
        raise NoRuleError("this dropout stays on at inference")
    return c.x


def _nodes_first(c: Call) -> list[Any]:
    return sorted(c.inputs, key=lambda x: not isinstance(x, Node))


def _extreme(b: Builder, c: Call) -> Any:
    largest = c.operator == "Max"
    x, *others = _nodes_first(c)
    for other in others:
        if isinstance(other, Node) or other.numel() != 1 or other.isnan().any():
            x = b.extreme(x, other, largest=largest)
        else:
            clip = ops.clip(other.item(), None) if largest else ops.clip(None, other.item())
            x = b.reshape(b.apply(clip, x), (1,) * (other.ndim - len(x.shape)) + x.shape)
    return x


def _top(b: Builder, c: Call) -> Node:
    axis = c.get("axis", -1)
    return b.top(c.x, c.shapes[0][axis], axis, bool(c.get("largest", 1)), c.get("sorted", 1))


def _clip(c: Call) -> Op:
    # Exporters write float32's largest number for no limit.
    limits = c.number("min", -math.inf, 1), c.number("max", math.inf, 2)
    return ops.clip(*(None if abs(x) > 3e38 else x for x in limits))


def _scaler(b: Builder, c: Call) -> Node:
    scale = b.constant(c.get("scale", 1.0))
    return b.diagonal(c.x, scale, -b.constant(c.get("offset", 0.0)) * scale)


def _linear_classifier(b: Builder, c: Call) -> list[Node | None]:
    weight = b.constant(c.get("coefficients")).reshape(-1, c.x.shape[-1])
    y = b.dense(c.x, weight, c.get("intercepts"))
    transform = c.get("post_transform", "NONE")
    if transform not in ("NONE", "SOFTMAX", "LOGISTIC") or y.size != c.shapes[1][-1]:
        raise NoRuleError(f"there is no rule for this classifier's {transform} scores")
    if transform != "NONE":
        y = b.softmax(y, -1) if transform == "SOFTMAX" else b.apply(ops.SIGMOID, y)
    return [None, y]


def _normalizer(b: Builder, c: Call) -> Node:
    if (norm := c.get("norm", "MAX")) != "MAX":
        return b.normalize(c.x, {"L1": 1, "L2": 2}[norm], -1)

    def over_largest(x: Tensor) -> Tensor:  # onnxruntime takes the largest value, sign and all.
        largest = x.amax(-1, keepdim=True)
        return x / torch.where(largest == 0, 1, largest)

    return b.apply(Opaque(over_largest, "normalisation"), c.x)


def _function(b: Builder, c: Call) -> Node:
    function = getattr(torch, c.operator.lower())
    if c.operator in ("Pow", "Greater"):
        number = c.number("exponent" if c.operator == "Pow" else "limit", 1, 1)
        return b.function(c.x, lambda x: function(x, number), c.operator)
    return b.function(c.x, function, c.operator)


_SINGLE: dict[str, Callable[[Call], Op]] = {
    "Relu Abs Neg Sigmoid Tanh Softsign Mish HardSwish": (
        lambda c: ops.ACTIVATIONS[c.operator.lower()]
    ),
    "Clip": _clip,
    "LeakyRelu": lambda c: ops.leaky_relu(c.get("alpha", 0.01)),
    "HardSigmoid": lambda c: ops.hard_sigmoid(c.get("alpha", 0.2), c.get("beta", 0.5)),
    "Softplus": lambda c: ops.softplus(),
    "Gelu": lambda c: ops.GELU[c.get("approximate", "none")],
    "Elu": lambda c: ops.elu(c.get("alpha", 1.0)),
    "Celu": lambda c: ops.elu(c.get("alpha", 1.0), rate=1 / c.get("alpha", 1.0)),
    "Swish": lambda c: ops.swish(c.get("alpha", 1.0)),
    "Selu": lambda c: ops.elu(
        c.get("alpha", 1.6732632423543772), c.get("gamma", 1.0507009873554805)
    ),
    "Expand": lambda c: Selection(lambda x: x.expand(c.shapes[0])),
    "Transpose": lambda c: Selection(lambda x: x.permute(c.get("perm", list(range(x.ndim))[::-1]))),
    "Slice": _slice,
    "ArrayFeatureExtractor": lambda c: _take({-1: c.get("indices", None, 1)}),
    "Pad": _pad,
    "MaxPool AveragePool": _pool,
    "GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2": _reduction,
}
"""The operators that become one `Op`, which is applied to their first input."""

_OTHERS: dict[str, Rule] = {
    "Gemm": _gemm,
    "MatMul": lambda b, c: b.matmul(*c.inputs),
    "Conv ConvTranspose": _conv,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": lambda b, c: b.layer_norm(
        c.x, c.x.shape[c.get("axis", -1) :], c.inputs[1], c.input(2), c.get("epsilon", 1e-5)
    ),
    "Add Sum": lambda b, c: reduce(b.add, _nodes_first(c)),
    "Sub": lambda b, c: b.subtract(*c.inputs),
    "Mul": lambda b, c: b.multiply(*c.inputs),
    "Div": lambda b, c: b.divide(*c.inputs),
    "Concat": lambda b, c: b.concat(c.inputs, c.get("axis")),
    "Identity Cast CastLike": lambda b, c: c.x,
    "Dropout": _dropout,
    "Reshape Flatten Squeeze Unsqueeze": lambda b, c: b.reshape(c.x, c.shapes[0]),
    "Gather": _gather,
    "Split": _split,
    "Softmax LogSoftmax": _softmax,
    "PRelu": lambda b, c: b.prelu(c.x, c.inputs[1]),
    "Max Min": _extreme,
    "TopK": _top,
    "Sqrt Exp Log Erf Reciprocal Pow Greater": _function,
    "Where": lambda b, c: b.compound(lambda w, x, y: x.where(w.bool(), y), "Where", *c.inputs),
    "Scaler": _scaler,
    "LinearClassifier": _linear_classifier,
    "Normalizer": _normalizer,
    "LpNormalization": lambda b, c: b.normalize(c.x, c.get("p", 2), c.get("axis", -1)),
}
_RULES = rules_by_name(_SINGLE, _OTHERS)
