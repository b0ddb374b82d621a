"""How each ATen operation enters the graph.

A rule gets the builder and the call, whose attributes are the operation's arguments by name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from genbound._network import builder as selection
from genbound._network import ops as activations
from genbound._network import ops as pooling
from genbound._network.affine import each_axis, torch_window
from genbound._network.builder import Builder, Selection
from genbound._network.network import Node
from genbound._network.ops import Mixing, NoRuleError, Opaque, Shape


class Call:
    """One call of an ATen operation. Its first argument is `first`."""

    def __init__(self, target: Any, arguments: dict[str, Any], result: Any) -> None:
        self.target, self.arguments = target, arguments
        self.shape: Shape = tuple(getattr(result, "shape", ()))
        self.results = len(result) if isinstance(result, list | tuple) else 1
        self.first = next(iter(arguments.values()))

    @property
    def x(self) -> Node:
        """The first argument, of an operation that has a rule only where that is the activation."""
        if not isinstance(self.first, Node):
            raise NoRuleError("there is no rule where its weights depend on the input")
        return self.first

    def __getattr__(self, name: str) -> Any:
        return self.arguments.get(name)

    def function(self, **changes: Any) -> Callable[[Tensor], Tensor]:
        """The call as a function of its first argument alone."""
        rest = dict(list((self.arguments | changes).items())[1:])
        if any(isinstance(value, Node | Tensor) for value in rest.values()):
            raise NoRuleError("there is no rule for this operation with a second tensor")
        rest.pop("dtype", None)
        packet = self.target.overloadpacket
        target = getattr(torch.ops.aten, packet.__name__.removesuffix("_"))
        return lambda x: target(x, **rest)


Rule = Callable[[Builder, Call], Node | Sequence[Node]]


def _conv(b: Builder, c: Call) -> Node:
    transposed = c.transposed or "transpose" in c.target.__name__
    extra = c.output_padding if transposed else None
    kernel = b.constant(c.weight).shape[2:]
    window = torch_window(kernel, c.stride, c.padding, c.dilation, c.groups, extra)
    return b.conv(c.x, c.weight, c.bias, window)


def _addmm(b: Builder, c: Call) -> Node:
    product = b.matmul(c.mat1, c.mat2)
    return b.add(
        product if c.alpha == 1 else b.multiply(product, c.alpha), _times(b, c.first, c.beta)
    )


def _times(b: Builder, operand: Any, factor: float) -> Any:
    if factor == 1:
        return operand
    return b.multiply(operand, factor) if isinstance(operand, Node) else operand * factor


def _divide(b: Builder, c: Call) -> Node:
    if c.rounding_mode:
        raise NoRuleError("rounding has no Lipschitz constant")
    return b.divide(c.first, c.other)


def _batch_norm(b: Builder, c: Call) -> Node:
    if c.training or c.running_mean is None:
        raise NoRuleError("BatchNorm without stored statistics depends on the batch")
    return b.batch_norm(c.x, c.weight, c.bias, c.running_mean, c.running_var, c.eps)


def _layer_norm(b: Builder, c: Call) -> Node:
    y = b.apply(Opaque(c.function(weight=None, bias=None), "LayerNorm"), c.x)
    return y if c.weight is None else b.diagonal(y, c.weight, c.bias)


def _dropout(b: Builder, c: Call) -> Node:
    if c.train and c.p:
        raise NoRuleError("this dropout stays on in eval mode")
    return c.x


def _reshape(b: Builder, c: Call) -> Node:
    if c.dtype is not None:
        raise NoRuleError("reading a number's bits as another type has no Lipschitz constant")
    return b.reshape(c.x, c.shape)


def _clamp(b: Builder, c: Call) -> Node:
    if not any(isinstance(limit, Node | Tensor) for limit in (c.min, c.max)):
        return b.apply(activations.clip(c.min, c.max), c.x)
    x = c.x if c.min is None else b.extreme(c.x, c.min, largest=True)
    return x if c.max is None else b.extreme(x, c.max, largest=False)


def _pad(b: Builder, c: Call) -> Node:
    if c.value:
        raise NoRuleError("there is no rule for padding with a constant other than zero")
    mode: Any = "zeros" if c.mode in (None, "constant") else c.mode
    return b.apply(pooling.pad(c.pad, mode), c.x)


def _max_pool(axes: int) -> Rule:
    def rule(b: Builder, c: Call) -> Node:
        kernel = each_axis(c.kernel_size, axes)
        stride, dilation = each_axis(c.stride or kernel, axes), each_axis(c.dilation, axes)
        padding = [(side, side) for side in each_axis(c.padding, axes)]
        sizes = c.x.shape[-axes:]
        op = pooling.max_pool(c.function(), sizes, kernel, stride, dilation, padding, c.ceil_mode)
        return b.apply(op, c.x)

    return rule


def _adaptive_max_pool(b: Builder, c: Call) -> list[Node]:
    function, outputs = c.function(), c.output_size
    op = pooling.adaptive_max_pool(lambda x: function(x)[0], c.x.shape[-len(outputs) :], outputs)
    return [b.apply(op, c.x)]


def _extreme(*, largest: bool) -> Rule:
    def rule(b: Builder, c: Call) -> Node | list[Node]:
        if c.other is not None:
            return b.extreme(c.first, c.other, largest=largest)
        if c.dim is None or c.dim == []:
            raise NoRuleError("there is a rule only for the maximum or minimum along an axis")
        op = selection.extreme(c.x.shape, each_axis(c.dim, 1), c.keepdim, largest=largest)
        return [b.apply(op, c.x)] if isinstance(c.dim, int) else b.apply(op, c.x)

    return rule


def _sort(b: Builder, c: Call) -> list[Node]:
    return [b.apply(selection.sort(c.x.shape, c.dim, descending=c.descending), c.x)]


def _top(b: Builder, c: Call) -> list[Node]:
    if not c.sorted:
        raise NoRuleError("the order of an unsorted top k may jump")
    return [b.top(c.x, c.k, c.dim, largest=c.largest)]


def _parts(b: Builder, c: Call) -> list[Node]:
    function = c.function()

    def part(index: int) -> Selection:
        return Selection(lambda x: function(x)[index])

    return [b.apply(part(index), c.x) for index in range(c.results)]


def _stack(b: Builder, c: Call) -> Node:
    shape = list(c.shape)
    shape[c.dim] = 1
    return b.concat([b.reshape(x, shape) if isinstance(x, Node) else x for x in c.first], c.dim)


def _expand(b: Builder, c: Call) -> Node:
    shape = c.shape if b.rows == 1 else (-1, *c.shape[1:])
    return b.apply(Selection(lambda x: x.expand(shape)), c.x)


def _activation(make: Callable[[Call], activations.Activation]) -> Rule:
    return lambda b, c: b.apply(make(c), c.x)


_GROUPS: dict[str, Rule] = {
    "linear": lambda b, c: b.dense(c.x, c.weight, c.bias),
    "matmul mm bmm mv": lambda b, c: b.matmul(*list(c.arguments.values())[:2]),
    "addmm": _addmm,
    "conv1d conv2d conv_transpose1d conv_transpose2d convolution _convolution": _conv,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "add": lambda b, c: b.add(c.first, _times(b, c.other, c.alpha)),
    "sub": lambda b, c: b.subtract(c.first, _times(b, c.other, c.alpha)),
    "rsub": lambda b, c: b.subtract(c.other, _times(b, c.first, c.alpha)),
    "mul": lambda b, c: b.multiply(c.first, c.other),
    "div": _divide,
    "cat concat concatenate": lambda b, c: b.concat(c.first, c.dim),
    "stack": _stack,
    "clone contiguous detach alias lift_fresh_copy type_as to _to_copy": lambda b, c: c.x,
    "dropout feature_dropout alpha_dropout feature_alpha_dropout": _dropout,
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as": _reshape,
    "expand expand_as": _expand,
    "permute transpose swapaxes movedim t numpy_T mT slice select narrow flip roll repeat "
    "pixel_shuffle pixel_unshuffle channel_shuffle unfold im2col": (
        lambda b, c: b.apply(Selection(c.function()), c.x)
    ),
    "mean sum avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d upsample_nearest1d "
    "upsample_nearest2d upsample_linear1d upsample_bilinear2d": (
        lambda b, c: b.apply(Mixing(c.function()), c.x)
    ),
    "split split_with_sizes chunk unbind": _parts,
    "pad constant_pad_nd": _pad,
    "max_pool1d": _max_pool(1),
    "max_pool2d": _max_pool(2),
    "adaptive_max_pool1d adaptive_max_pool2d": _adaptive_max_pool,
    "amax max maximum": _extreme(largest=True),
    "amin min minimum": _extreme(largest=False),
    "sort": _sort,
    "topk": _top,
    "softmax _softmax": lambda b, c: b.softmax(c.x, c.dim, log=False),
    "log_softmax _log_softmax": lambda b, c: b.softmax(c.x, c.dim, log=True),
    "prelu": lambda b, c: b.prelu(
        c.x, b.constant(c.weight).reshape(-1, *[1] * (len(c.x.shape) - 2))
    ),
    "clamp clip clamp_min clamp_max": _clamp,
    "relu": _activation(lambda c: activations.RELU),
    "relu6": _activation(lambda c: activations.clip(0, 6)),
    "hardtanh": _activation(lambda c: activations.clip(c.min_val, c.max_val)),
    "leaky_relu": _activation(lambda c: activations.leaky_relu(c.negative_slope)),
    "abs": _activation(lambda c: activations.ABS),
    "neg": _activation(lambda c: activations.NEGATE),
    "sigmoid": _activation(lambda c: activations.SIGMOID),
    "hardsigmoid": _activation(lambda c: activations.hard_sigmoid(1 / 6, 0.5)),
    "tanh": _activation(lambda c: activations.TANH),
    "silu": _activation(lambda c: activations.SILU),
    "mish": _activation(lambda c: activations.MISH),
    "hardswish": _activation(lambda c: activations.HARDSWISH),
    "gelu": _activation(lambda c: activations.GELU[c.approximate]),
    "selu": _activation(lambda c: activations.SELU),
    "elu": _activation(lambda c: activations.elu(c.alpha, c.scale, c.input_scale)),
    "celu": _activation(lambda c: activations.celu(c.alpha)),
    "softplus": _activation(lambda c: activations.softplus(c.beta, c.threshold)),
    "exp": lambda b, c: b.function(c.x, torch.exp, "exp"),
    "log": lambda b, c: b.function(c.x, torch.log, "log"),
    "sqrt rsqrt square pow erf reciprocal": (
        lambda b, c: b.function(c.x, c.function(), c.target.overloadpacket.__name__)
    ),
    "linalg_vector_norm linalg_norm norm std var": (
        lambda b, c: b.apply(Opaque(c.function(), c.target.overloadpacket.__name__), c.x)
    ),
}

RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
"""By the operation's name, without the underscore of its in-place form."""
