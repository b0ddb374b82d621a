"""Reading an ONNX model. onnxruntime runs it, and gives every shape and constant of its graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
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
from genbound._models.kinds import onnx_model as onnx_file
from genbound._models.kinds.onnx_model import Feeds, OnnxModel, attributes, reads
from genbound._network import builder as selection
from genbound._network import ops as activations
from genbound._network import ops as pooling
from genbound._network.affine import Window
from genbound._network.builder import Builder, Selection
from genbound._network.network import Network, Node, Stage, ancestry, assemble, no_rule
from genbound._network.norms.torus import PaddingMode
from genbound._network.onnx_writer import PREPROCESSED
from genbound._network.ops import Mixing, NoRuleError, Opaque, Reshape, Shape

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


_PADDING_MODES: dict[str, PaddingMode] = {
    "constant": "zeros",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}


@dataclass(frozen=True)
class Call:
    """One node: its inputs, its attributes, and the shapes that onnxruntime gave its outputs."""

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

    def number(self, name: str, default: float | None, index: int) -> Any:
        """As `get`, for one number in any shape."""
        value = self.get(name, default, index)
        if value is None:
            return None
        numbers = torch.tensor(value, dtype=torch.float64)
        if numbers.numel() != 1 or numbers.isnan().any():
            raise NoRuleError(f"there is a rule only where its {name} is one number")
        return numbers.item()


Rule = Callable[[Builder, Call], Node | Sequence[Node | None]]
"""It gives the first output, or a list with `None` for each output that it has no rule for."""


def _gemm(b: Builder, c: Call) -> Node:
    left, right = (
        _transposed(b, x) if c.get(flag) else x
        for x, flag in zip(c.inputs, ("transA", "transB"), strict=False)
    )
    y = b.matmul(left, right)
    if c.get("alpha", 1) != 1:
        y = b.multiply(y, c.get("alpha"))
    shift = c.input(2)
    if shift is None or c.get("beta", 1) == 0:
        return y
    if c.get("beta", 1) != 1:
        shift = (
            b.multiply(shift, c.get("beta"))
            if isinstance(shift, Node)
            else b.constant(shift) * c.get("beta")
        )
    return b.add(y, shift)


def _transposed(b: Builder, x: Any) -> Any:
    return b.apply(Selection(torch.t), x) if isinstance(x, Node) else x.T


def _window(c: Call, kernel: Sequence[int]) -> tuple[list[int], list[int], list[tuple[int, int]]]:
    """The strides, dilations and padding of a convolution or pooling."""
    axes = len(kernel)
    if axes > 2:
        raise NoRuleError("there is a rule for windows over one or two axes only")
    stride, dilation = c.get("strides", [1] * axes), c.get("dilations", [1] * axes)
    pads, auto = c.get("pads", [0] * 2 * axes), c.get("auto_pad", "NOTSET")
    if (len(stride), len(dilation), len(pads), len(c.x.shape)) != (axes, axes, 2 * axes, axes + 2):
        raise NoRuleError("its strides, dilations and pads do not match its kernel")
    padding: list[tuple[int, int]] = (
        list(zip(pads[:axes], pads[axes:], strict=True)) if auto != "VALID" else [(0, 0)] * axes
    )
    if auto.startswith("SAME"):
        padding = []
        for size, k, s, d in zip(c.x.shape[2:], kernel, stride, dilation, strict=True):
            total = max(0, (-(-size // s) - 1) * s + d * (k - 1) + 1 - size)
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
            padding.append((before, total - before))
    return stride, dilation, padding


def _conv(b: Builder, c: Call) -> Node:
    stride, dilation, padding = _window(c, b.constant(c.inputs[1]).shape[2:])
    window = Window(stride, padding, dilation, c.get("group", 1))
    return b.conv(c.x, c.inputs[1], c.input(2), window)


def _transposed_conv(b: Builder, c: Call) -> Node:
    kernel = b.constant(c.inputs[1]).shape[2:]
    stride, dilation, padding = _window(c, kernel)
    extra, auto = c.get("output_padding", [0] * len(kernel)), c.get("auto_pad", "NOTSET")
    if auto.startswith("SAME") or c.get("output_shape"):
        padding = []
        each = zip(c.x.shape[2:], c.shapes[0][2:], kernel, stride, dilation, extra, strict=True)
        for size, wanted, k, s, d, more in each:
            total = (size - 1) * s + d * (k - 1) + 1 + more - wanted
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
            padding.append((before, total - before))
    window = Window(stride, padding, dilation, c.get("group", 1), output_padding=extra)
    return b.conv(c.x, c.inputs[1], c.input(2), window)


def _flat(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [side for pair in reversed(padding) for side in pair]


def _max_pool(b: Builder, c: Call) -> Node:
    kernel, ceil_mode = c.get("kernel_shape"), bool(c.get("ceil_mode"))
    stride, dilation, padding = _window(c, kernel)
    if min(_flat(padding)) < 0:
        raise NoRuleError("there is no rule for pooling with negative padding")
    pool = functional.max_pool1d if len(kernel) == 1 else functional.max_pool2d
    crop = (slice(None), *map(slice, c.shapes[0][1:]))

    def function(x: Tensor) -> Tensor:
        padded = functional.pad(x, _flat(padding), value=-math.inf) if any(_flat(padding)) else x
        pooled: Tensor = pool(padded, kernel, stride, 0, dilation, ceil_mode)
        return pooled[crop]

    sizes = c.x.shape[2:]
    op = pooling.max_pool(function, sizes, kernel, stride, dilation, padding, ceil_mode)
    return b.apply(op, c.x)


def _average_pool(b: Builder, c: Call) -> Node:
    kernel = c.get("kernel_shape")
    stride, dilation, padding = _window(c, kernel)
    if max(dilation) > 1:
        raise NoRuleError("there is no rule for a dilated average")
    pool = functional.avg_pool1d if len(kernel) == 1 else functional.avg_pool2d
    crop = (slice(None), *map(slice, c.shapes[0][1:]))

    def average(x: Tensor) -> Tensor:
        return pool(functional.pad(x, _flat(padding)), kernel, stride, 0, bool(c.get("ceil_mode")))[
            crop
        ]

    def without_padding(x: Tensor) -> Tensor:
        return average(x) / average(x.new_ones(1, 1, *x.shape[2:]))

    return b.apply(Mixing(average if c.get("count_include_pad") else without_padding), c.x)


def _reduce(
    function: Callable[..., Tensor], what: str | None = None, *, spatial: bool = False
) -> Rule:
    def rule(b: Builder, c: Call) -> Node:
        rank = len(c.x.shape)
        axes = list(range(2, rank)) if spatial else c.get("axes", None, 1)
        if not axes and (c.get("noop_with_empty_axes") or not rank):
            raise NoRuleError("there is no rule for a reduction over no axis")
        axes = sorted({axis % rank for axis in axes or range(rank)})
        reduced = partial(function, dim=axes, keepdim=bool(c.get("keepdims", 1)))
        if function in (torch.amax, torch.amin):
            keep, largest = bool(c.get("keepdims", 1)), function is torch.amax
            return b.apply(selection.extreme(c.x.shape, axes, keep, largest=largest), c.x)
        return b.apply(Mixing(reduced) if what is None else Opaque(reduced, what), c.x)

    return rule


def _take(b: Builder, x: Node, picks: dict[int, Tensor]) -> Node:
    """The entries of `x` at evenly spaced indices along each of some axes."""
    if any(indices.diff(n=2).any() for indices in picks.values()):
        raise NoRuleError("a stored choice of entries may have been fitted to the sample")

    def function(z: Tensor) -> Tensor:
        for axis, indices in picks.items():
            z = z.index_select(axis, selection.beside(indices, z))
        return z

    return b.apply(Selection(function), x)


def _slice(b: Builder, c: Call) -> Node:
    starts, ends = c.get("starts", None, 1), c.get("ends", None, 2)
    axes, steps = c.get("axes", range(len(starts)), 3), c.get("steps", [1] * len(starts), 4)
    picks = {
        axis: torch.tensor(range(c.x.shape[axis])[start:end:step], dtype=torch.long)
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return _take(b, c.x, picks)


def _gather(b: Builder, c: Call) -> Node:
    axis = c.get("axis", 0)
    indices = torch.tensor(c.get("indices", None, 1), dtype=torch.long).flatten() % c.x.shape[axis]
    return b.reshape(_take(b, c.x, {axis: indices}), c.shapes[0])


def _split(b: Builder, c: Call) -> list[Node]:
    axis = c.get("axis", 0)
    sizes = [shape[axis] for shape in c.shapes]
    if sum(sizes) != c.x.shape[axis]:
        raise NoRuleError("there is no rule for splitting a batch")
    parts = torch.arange(sum(sizes)).split(sizes)
    return [_take(b, c.x, {axis: part}) for part in parts]


def _pad(b: Builder, c: Call) -> Node:
    if c.number("value", 0, 2):
        raise NoRuleError("there is no rule for padding with a constant other than zero")
    rank, pads = len(c.x.shape), c.get("pads", None, 1)
    padding = [(0, 0)] * rank
    axes = c.get("axes", range(rank), 3)
    for index, axis in enumerate(axes):
        padding[axis] = pads[index], pads[index + len(axes)]
    return b.apply(
        pooling.pad(_flat(padding) or [0, 0], _PADDING_MODES[c.get("mode", "constant")]), c.x
    )


def _softmax(b: Builder, c: Call, *, log: bool) -> Node:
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


def _layer_norm(b: Builder, c: Call) -> Node:
    shape, eps = c.x.shape[c.get("axis", -1) :], c.get("epsilon", 1e-5)
    op = Opaque(partial(functional.layer_norm, normalized_shape=shape, eps=eps), "LayerNorm")
    return b.diagonal(b.apply(op, c.x), c.inputs[1], c.input(2))


def _dropout(b: Builder, c: Call) -> Node:
    if c.get("training_mode", False, 2):
        raise NoRuleError("this dropout stays on at inference")
    return c.x


def _sum(b: Builder, c: Call) -> Node:
    total, *rest = sorted(c.inputs, key=lambda x: not isinstance(x, Node))
    for term in rest:
        total = b.add(total, term)
    result: Node = total
    return result


def _extreme(b: Builder, c: Call, *, largest: bool) -> Node:
    x: Node
    x, *others = sorted(c.inputs, key=lambda x: not isinstance(x, Node))
    for other in others:
        if isinstance(other, Node) or other.numel() != 1 or other.isnan().any():
            x = b.extreme(x, other, largest=largest)
        else:
            limits = (other.item(), None) if largest else (None, other.item())
            x = b.reshape(
                b.apply(activations.clip(*limits), x), (1,) * (other.ndim - len(x.shape)) + x.shape
            )
    return x


def _top(b: Builder, c: Call) -> Node:
    if not c.get("sorted", 1):
        raise NoRuleError("the order of an unsorted top k may jump")
    axis = c.get("axis", -1)
    return b.top(c.x, c.shapes[0][axis], axis, largest=bool(c.get("largest", 1)))


def _clip(c: Call) -> activations.Activation:
    # Exporters write float32's largest number for no limit.
    limits = c.number("min", None, 1), c.number("max", None, 2)
    return activations.clip(*(None if x is None or abs(x) > 3e38 else x for x in limits))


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
        y = (
            b.softmax(y, -1, log=False)
            if transform == "SOFTMAX"
            else b.apply(activations.SIGMOID, y)
        )
    return [None, y]


def _normalizer(b: Builder, c: Call) -> Node:
    norm = c.get("norm", "MAX")
    if norm != "MAX":
        return b.normalize(c.x, {"L1": 1, "L2": 2}[norm], -1)

    def over_largest(x: Tensor) -> Tensor:  # onnxruntime takes the largest value, sign and all.
        largest = x.amax(-1, keepdim=True)
        return x / torch.where(largest == 0, 1, largest)

    return b.apply(Opaque(over_largest, "normalisation"), c.x)


def _activation(make: Callable[[Call], activations.Activation]) -> Rule:
    return lambda b, c: b.apply(make(c), c.x)


_GROUPS: dict[str, Rule] = {
    "Gemm": _gemm,
    "MatMul": lambda b, c: b.matmul(*c.inputs),
    "Conv": _conv,
    "ConvTranspose": _transposed_conv,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "Add Sum": _sum,
    "Sub": lambda b, c: b.subtract(*c.inputs),
    "Mul": lambda b, c: b.multiply(*c.inputs),
    "Div": lambda b, c: b.divide(*c.inputs),
    "Concat": lambda b, c: b.concat(c.inputs, c.get("axis")),
    "Identity Cast CastLike": lambda b, c: c.x,
    "Dropout": _dropout,
    "Reshape Flatten Squeeze Unsqueeze": lambda b, c: b.reshape(c.x, c.shapes[0]),
    "Expand": lambda b, c: b.apply(Selection(lambda x: x.expand(c.shapes[0])), c.x),
    "Transpose": lambda b, c: b.apply(
        Selection(lambda x: x.permute(c.get("perm", list(range(x.ndim))[::-1]))), c.x
    ),
    "Slice": _slice,
    "Gather": _gather,
    "Split": _split,
    "Pad": _pad,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": _reduce(torch.mean, spatial=True),
    "GlobalMaxPool": _reduce(torch.amax, spatial=True),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMin": _reduce(torch.amin),
    "ReduceL2": _reduce(torch.linalg.vector_norm, "ReduceL2"),
    "Softmax": partial(_softmax, log=False),
    "LogSoftmax": partial(_softmax, log=True),
    "PRelu": lambda b, c: b.prelu(c.x, c.inputs[1]),
    "Max": partial(_extreme, largest=True),
    "Min": partial(_extreme, largest=False),
    "TopK": _top,
    "Clip": _activation(_clip),
    "Relu": _activation(lambda c: activations.RELU),
    "LeakyRelu": _activation(lambda c: activations.leaky_relu(c.get("alpha", 0.01))),
    "Abs": _activation(lambda c: activations.ABS),
    "Neg": _activation(lambda c: activations.NEGATE),
    "Sigmoid": _activation(lambda c: activations.SIGMOID),
    "HardSigmoid": _activation(
        lambda c: activations.hard_sigmoid(c.get("alpha", 0.2), c.get("beta", 0.5))
    ),
    "Tanh": _activation(lambda c: activations.TANH),
    "Softsign": _activation(lambda c: activations.SOFTSIGN),
    "Softplus": _activation(lambda c: activations.softplus()),
    "Mish": _activation(lambda c: activations.MISH),
    "HardSwish": _activation(lambda c: activations.HARDSWISH),
    "Gelu": _activation(lambda c: activations.GELU[c.get("approximate", "none")]),
    "Elu": _activation(lambda c: activations.elu(c.get("alpha", 1.0))),
    "Celu": _activation(lambda c: activations.celu(c.get("alpha", 1.0))),
    "Swish": _activation(lambda c: activations.swish(c.get("alpha", 1.0))),
    "Selu": _activation(
        lambda c: activations.elu(
            c.get("alpha", 1.6732632423543772), c.get("gamma", 1.0507009873554805)
        )
    ),
    "Sqrt": lambda b, c: b.function(c.x, torch.sqrt, "Sqrt"),
    "Exp": lambda b, c: b.function(c.x, torch.exp, "Exp"),
    "Log": lambda b, c: b.function(c.x, torch.log, "Log"),
    "Erf": lambda b, c: b.function(c.x, torch.erf, "Erf"),
    "Reciprocal": lambda b, c: b.function(c.x, torch.reciprocal, "Reciprocal"),
    "Pow": lambda b, c: b.function(
        c.x, partial(torch.pow, exponent=c.number("exponent", 1, 1)), "Pow"
    ),
    "Greater": lambda b, c: b.function(
        c.x, partial(torch.gt, other=c.number("limit", None, 1)), "Greater"
    ),
    "Where": lambda b, c: b.choose(*c.inputs),
    "ArrayFeatureExtractor": lambda b, c: _take(
        b, c.x, {-1: torch.tensor(c.get("indices", None, 1)).flatten()}
    ),
    "Scaler": _scaler,
    "LinearClassifier": _linear_classifier,
    "Normalizer": _normalizer,
    "LpNormalization": lambda b, c: b.normalize(c.x, c.get("p", 2), c.get("axis", -1)),
}

RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
"""By the operator's type, in the default and machine-learning domains."""
