"""Reading an `nn.Module` through `torch.export`, with a rule for each ATen operation."""

import io
import logging
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from genbound._base.errors import summary, trying
from genbound._models.kinds.module import Arguments, first_tensor, unwrap
from genbound._models.model import Path, select
from genbound._models.torch.devices import full_precision, seeded
from genbound._network import builder as selection
from genbound._network import ops as activations
from genbound._network import ops as pooling
from genbound._network.affine import each_axis, torch_window
from genbound._network.builder import Builder, Selection
from genbound._network.found_layers import layer_name, not_training, stored_tensor
from genbound._network.network import Network, Node, assemble, no_rule
from genbound._network.ops import Mixing, NoRuleError, Opaque, Shape

# What an exported graph does that its flow of values does not show: writes, chance and casts.
#
# The reader follows values from the output back to the input. Each function here lists the calls
# that would make that reading false, whatever rows it is later checked on.


Problem = tuple[fx.Node, str]

_KEEP_VALUES = {"detach_", "requires_grad_"}
_MAY_RETURN_THEIR_INPUT = ("dropout", "type_as", "_unsafe_view", "getitem")


def hidden_effects(
    graph: fx.Graph,
    needed: Collection[fx.Node],
    varying: Collection[fx.Node],
    state: Collection[str],
) -> list[Problem]:
    """Each call in the way of a faithful graph, and why. `state` names the stored tensors."""
    problems = list(_lost_writes(graph, set(needed), state))
    for node in needed:
        if node.op != "call_function":
            continue
        if node in varying:
            problems.extend(_rounding(node, varying))
        elif _draws(node):
            problems.append((node, "the model draws random numbers"))
    return problems


def _draws(node: fx.Node) -> bool:
    switched_off = "dropout" in _name(node) and node.args[2:] == (False,)
    return (
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not switched_off
    )


def _lost_writes(
    graph: fx.Graph, needed: set[fx.Node], state: Collection[str]
) -> Iterator[Problem]:
    """Writes in place whose memory the output also reads under an older name, as with a view."""
    # For each node, those that first held memory which it may share.
    memory: dict[fx.Node, set[fx.Node]] = {}
    stale: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node in needed or node.op == "output":
            for write in {stale[x] for x in node.all_input_nodes if x in stale}:
                yield write, "there is no rule for a write through a view or an alias"
        written = set().union(*(memory[x] for x in _written(node)))
        if any(x.name in state and x in needed for x in written):
            yield node, "the model changes its own weights when it is called"
        if written:
            stale |= {x: node for x, shared in memory.items() if shared & written}
        memory[node] = {node}.union(*(memory[x] for x in _aliased(node)))


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _arguments(node: fx.Node) -> Iterator[tuple[Any, fx.Node]]:
    """Each tensor that a call of an ATen operation takes, with its schema's word on aliasing."""
    for place, argument in enumerate(getattr(node.target, "_schema").arguments):  # noqa: B009
        value = node.args[place] if place < len(node.args) else node.kwargs.get(argument.name)
        yield from ((argument.alias_info, x) for x in tree_leaves(value) if isinstance(x, fx.Node))


def _written(node: fx.Node) -> list[fx.Node]:
    if isinstance(node.target, torch._ops.HigherOrderOperator):  # Its body is not looked into.
        return node.all_input_nodes
    if not hasattr(node.target, "_schema") or _name(node) in _KEEP_VALUES:
        return []
    return [x for alias, x in _arguments(node) if alias is not None and alias.is_write]


def _aliased(node: fx.Node) -> list[fx.Node]:
    """The inputs whose memory a call's result may share."""
    name = _name(node).removesuffix("_")
    if name.endswith(_MAY_RETURN_THEIR_INPUT):
        return node.all_input_nodes[:1]
    if not hasattr(node.target, "_schema"):
        return node.all_input_nodes
    own = _storages(node)
    return [x for alias, x in _arguments(node) if alias is not None or own & _storages(x)]


def _tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def _storages(node: fx.Node) -> set[int]:
    return {x.untyped_storage()._cdata for x in _tensors(node) if x.layout == torch.strided}


def _rounding(node: fx.Node, varying: Collection[fx.Node]) -> Iterator[Problem]:
    """A cast to whole numbers or to fewer bits than float32, or arithmetic in whole numbers."""
    result = node.meta.get("val")
    if isinstance(result, Tensor) and result.dtype not in (torch.float32, torch.float64):
        given = [
            x.dtype
            for source in node.all_input_nodes
            if source in varying
            for x in _tensors(source)[:1]
        ]
        exact = result.is_floating_point() or (_aliased(node) and not _written(node))
        if not exact or any(dtype != result.dtype for dtype in given):
            yield node, f"rounding to {result.dtype} has no Lipschitz constant"


_PREFIX = "module."
_FIRST_ONLY = {"type_as", "view_as", "reshape_as", "expand_as"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "new_zeros", "new_ones"}
_COMMON_NAMES = {
    "scaled_dot_product_attention": "attention",
    "_native_multi_head_attention": "attention",
}


def capture_module(
    module: nn.Module, rows: int, argument: Any, output: Path, shape: Shape
) -> Network:
    """The graph of a module that is called with `argument`. `rows` is its batch size, if fixed."""
    example = argument.args[0] if isinstance(argument, Arguments) else None
    build = trace(module, shape, rows, example=example, output=output)
    with torch.no_grad():
        network = build(torch.float64)
        # A float64 module's own parameters would otherwise stand in the graph, gradients and all.
        return network.with_layers([layer.detached() for layer in network.layers])


def trace(
    module: nn.Module,
    input_shape: Sequence[int],
    rows: int = 0,
    *,
    example: Tensor | None = None,
    output: Path | None = None,
) -> Callable[..., Network]:
    """Capture a module in eval mode once, and return a function that builds its Network.

    Each call reads the module's present weights, so gradients flow from the Network back to
    them. It takes an optional dtype. Either step raises `NoRuleError`, naming what is in the way.
    `example` holds rows that the module runs on, and `output` says which of its outputs counts.
    """
    module, shape = unwrap(module), tuple(input_shape)
    program, rows = _export(module, shape, rows, example, output)
    signature = program.graph_signature
    state = {
        spec.arg.name: spec.target.removeprefix(_PREFIX)
        for spec in signature.input_specs
        if spec.target
    }
    constants = {key.removeprefix(_PREFIX): x for key, x in program.constants.items()}
    nodes, varying = _needed(program.graph, state)
    problems = [
        (_place(node), _COMMON_NAMES.get(_operation(node), _operation(node)))
        for node in nodes
        if node in varying and node.op == "call_function" and node.target is not operator.getitem
        if _operation(node) not in RULES
    ]
    if problems:
        raise no_rule(problems)
    for node, reason in hidden_effects(program.graph, nodes, varying, state):
        raise NoRuleError(f"{_place(node)}: {reason}")
    shapes: list[Shape] = []

    def build(dtype: torch.dtype | None = None) -> Network:
        like = first_tensor(module)
        builder = Builder(dtype or like.dtype, like.device, shapes, rows)
        values: dict[fx.Node, Any] = {}
        with torch.autocast(like.device.type, enabled=False):
            for node in nodes:
                if node.name in state:
                    target = state[node.name]
                    values[node] = _live(module, target, constants)
                elif node.op == "placeholder":
                    values[node] = builder.input(shape)
                else:
                    values[node] = _call(node, values, builder if node in varying else None, state)
            if not isinstance(values[nodes[-1]], Node):
                raise NoRuleError("the model's output does not depend on its input")
            return assemble(values[nodes[-1]], shape)

    return build


def _live(module: nn.Module, path: str, constants: Mapping[str, Any]) -> Any:
    """The tensor now at `path`, or the traced one where the module keeps none."""
    try:
        return stored_tensor(module, path)
    except AttributeError:
        return constants[path]


class _Scores(nn.Module):
    def __init__(self, module: nn.Module, output: Path | None) -> None:
        super().__init__()
        self.module, self.output = module, output

    def forward(self, x: Tensor) -> Any:
        returned = self.module(x)
        return _first_scores(returned) if self.output is None else select(returned, self.output)


def _first_scores(output: Any) -> Any:
    """The scores among what a module returns: its `logits`, or else the first thing."""
    if isinstance(output, Mapping):
        return _first_scores(output.get("logits", next(iter(output.values()))))
    return _first_scores(output[0]) if isinstance(output, tuple | list) else output


def _export(
    module: nn.Module, shape: Shape, rows: int, example: Tensor | None, output: Path | None
) -> tuple[torch.export.ExportedProgram, int]:
    """The module's graph, on one row if it can take one, and the batch size that was traced."""
    like = first_tensor(module)
    row = like.new_zeros(1, *shape) if example is None else example[:1]
    errors: list[Exception] = []
    for count in [rows] if rows else [1, 2]:
        batch = torch.cat([row] * count)
        with (
            trying(errors),
            not_training(module),
            seeded(0),
            _quiet(),
            torch.no_grad(),  # So that the model's own `no_grad` blocks leave no trace.
            full_precision(),
        ):
            scores = _Scores(_unscripted(module, batch), None if rows else output)
            return torch.export.export(scores, (batch,), strict=False), count
    raise NoRuleError(f"torch.export could not capture the model: {summary(errors[-1])}")


def _unscripted(module: nn.Module, example: Tensor) -> nn.Module:
    if not isinstance(module, torch.jit.ScriptModule):
        return module
    from torch._export.converter import TS2EPConverter

    return TS2EPConverter(module, (example,)).convert().module()


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep the tracer's remarks and graph dumps from users, who get the reason in the report."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _operation(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(packet, "__name__", packet)).removesuffix("_")


def _place(node: fx.Node) -> str:
    """The path of the module that made a node."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = str(paths[-1]) if paths else ""
    return path.removeprefix(_PREFIX) if path.startswith(_PREFIX) else node.name


def _needed(graph: fx.Graph, state: Mapping[str, str]) -> tuple[list[fx.Node], set[fx.Node]]:
    """The nodes that the output needs, it being last, and those that vary with the input."""
    output: Any = graph.output_node().args[0]
    needed = {output[-1]}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    nodes = [node for node in graph.nodes if node in needed]
    varying: set[fx.Node] = set()
    for node in nodes:
        is_input = node.op == "placeholder" and node.name not in state
        sources = node.all_input_nodes[: 1 if _operation(node) in _FIRST_ONLY else None]
        if is_input or (varying.intersection(sources) and _operation(node) not in _SHAPE_ONLY):
            varying.add(node)
    return nodes, varying


def _weight_source(node: fx.Node, state: Mapping[str, str]) -> str | None:
    """The first stored tensor that a node takes, directly or as a transposed or masked weight."""
    for source in node.all_input_nodes:
        if source.name in state:
            return state[source.name]
        if source.meta.get("constant") and (found := _weight_source(source, state)):
            return found
    return None


def _call(
    node: fx.Node, values: Mapping[fx.Node, Any], builder: Builder | None, state: Mapping[str, str]
) -> Any:
    """A node's value: computed if it is constant, and otherwise made by `builder`."""
    target: Any = node.target
    if node.op != "call_function":
        raise NoRuleError(f"{_place(node)}: there is no rule for control flow")
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if builder is None:
        node.meta["constant"] = True
        stand_ins = [x.meta["val"] for x in node.all_input_nodes if isinstance(values[x], Node)]
        blank = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in stand_ins]
        return target(*(blank[0] if isinstance(x, Node) else x for x in args), **kwargs)
    source = _weight_source(node, state)
    builder.name = _place(node) if source is None else layer_name(source)
    builder.parameter = () if source is None else (source,)
    try:
        if target is operator.getitem:
            parts, index = cast(tuple[Any, int], args)
            if index >= len(parts):
                raise NoRuleError("the place of a maximum has no Lipschitz constant")
            return parts[index]
        names = target._schema.arguments
        arguments = {x.name: kwargs.get(x.name, x.default_value) for x in names}
        arguments.update(zip(arguments, args, strict=False))
        return RULES[_operation(node)](builder, Call(target, arguments, node.meta.get("val")))
    except NoRuleError as error:
        raise NoRuleError(f"{builder.name}: {error}") from error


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
