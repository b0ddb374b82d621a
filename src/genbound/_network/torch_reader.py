"""Reading an `nn.Module` through `torch.export`.

To support another ATen operation, add a line to one of the two tables at the end.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from genbound._base.errors import summary, trying
from genbound._models.model import Path, seeded, select
from genbound._models.torch.module import first_tensor, unwrap
from genbound._network import ops
from genbound._network.builder import Builder, rules_by_name
from genbound._network.found_layers import exporting, layer_name, not_training, tensors_in
from genbound._network.network import Network, Node, assemble, no_rule
from genbound._network.ops import NoRuleError, Op, Selection, Shape, each_axis
from genbound._network.torus import most_copies

_PREFIX = "module."
_FIRST_ONLY = {"type_as", "view_as", "reshape_as", "expand_as"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "new_zeros", "new_ones"}
_ATTENTION = {"scaled_dot_product_attention", "_native_multi_head_attention"}


def trace(
    module: nn.Module,
    input_shape: Sequence[int],
    rows: int = 0,
    example: Tensor | None = None,
    output: Path | None = None,
) -> Callable[..., Network]:
    """Capture a module in eval mode once, and return a function that builds its Network.

    Each call reads the module's present weights, so gradients flow from the Network back to
    them. It takes an optional dtype. Either step raises `NoRuleError`, naming what is in the way.
    `rows` is the module's batch size, if that is fixed. `example` holds rows that it runs on, and
    `output` says which of its outputs counts.
    """
    module, shape = unwrap(module), tuple(input_shape)
    row = first_tensor(module).new_zeros(1, *shape) if example is None else example[:1]
    program, rows = _export(module, row, rows, output)
    specs = program.graph_signature.input_specs
    state = {spec.arg.name: spec.target.removeprefix(_PREFIX) for spec in specs if spec.target}
    nodes, varying = _needed(program.graph, state)
    operations = [(_place(x), _operation(x)) for x in nodes if x in varying and x.all_input_nodes]
    if unknown := [(place, name) for place, name in operations if name not in _RULES]:
        raise no_rule([(at, "attention" if name in _ATTENTION else name) for at, name in unknown])
    for node, reason in _hidden_effects(program.graph, set(nodes), varying, state):
        raise NoRuleError(f"{_place(node)}: {reason}")
    weight_of, shapes = _weight_sources(nodes, varying, state), list[Shape]()

    def build(dtype: torch.dtype | None = None) -> Network:
        like = first_tensor(module)
        builder = Builder(dtype or like.dtype, like.device, shapes, rows)
        values: dict[fx.Node, Any] = {}
        with torch.autocast(like.device.type, enabled=False):
            for node in nodes:
                if node.name in state:
                    values[node] = _present_value(module, state[node.name], program)
                elif node.op == "placeholder":
                    values[node] = builder.input(shape)
                elif node in varying:
                    weight = weight_of.get(node)
                    with builder.reading(layer_name(weight) if weight else _place(node), weight):
                        values[node] = _RULES[_operation(node)](builder, Call(node, values))
                else:
                    values[node] = _constant(node, values)
            if not isinstance(values[nodes[-1]], Node):
                raise NoRuleError("the model's output does not depend on its input")
            return assemble(values[nodes[-1]], shape)

    return build


def _present_value(module: nn.Module, path: str, program: torch.export.ExportedProgram) -> Any:
    """The tensor now at `path`, or the traced one where the module keeps none."""
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        return program.constants.get(path, program.constants.get(_PREFIX + path))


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
    module: nn.Module, row: Tensor, rows: int, output: Path | None
) -> tuple[torch.export.ExportedProgram, int]:
    """The module's graph, on one row if it can take one, and the batch size that was traced."""
    errors: list[Exception] = []
    for count in [rows] if rows else [1, 2]:
        batch, traced = (torch.cat([row] * count),), module
        # Without gradients, the model's own `no_grad` blocks leave no trace in the graph.
        with trying(errors), not_training(module), torch.no_grad(), exporting(), seeded(0):
            if isinstance(module, torch.jit.ScriptModule):
                from torch._export.converter import TS2EPConverter

                traced = TS2EPConverter(module, batch).convert().module()
            scores = _Scores(traced, None if rows else output)
            return torch.export.export(scores, batch, strict=False), count
    raise NoRuleError(f"torch.export could not capture the model: {summary(errors[-1])}")


def _operation(node: fx.Node) -> str:
    """The name of what a node calls, without the underscore of an in-place form."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0].removesuffix("_")


def _place(node: fx.Node) -> str:
    """The path of the module that made a node."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = str(paths[-1]) if paths else ""
    return path.removeprefix(_PREFIX) if path.startswith(_PREFIX) else node.name


def _needed(graph: fx.Graph, state: Collection[str]) -> tuple[list[fx.Node], set[fx.Node]]:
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


def _constant(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """The value of a node that does not vary. It may take an activation, for its shape or type."""

    def argument(source: fx.Node) -> Any:
        if not isinstance(values[source], Node):
            return values[source]
        like = source.meta["val"]
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    if not callable(node.target):
        raise NoRuleError(f"{_place(node)}: there is no rule for control flow")
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
    return node.target(*args, **kwargs)


def _weight_sources(
    nodes: Sequence[fx.Node], varying: set[fx.Node], state: Mapping[str, str]
) -> dict[fx.Node, str]:
    """The first stored tensor that each node takes, directly or after a transpose or a mask."""
    found = {node: state[node.name] for node in nodes if node.name in state}
    for node in nodes:
        if taken := [found[x] for x in node.all_input_nodes if x in found and x not in varying]:
            found[node] = taken[0]
    return found


def _hidden_effects(
    graph: fx.Graph, needed: set[fx.Node], varying: set[fx.Node], state: Collection[str]
) -> Iterator[tuple[fx.Node, str]]:
    """Each call that would make the graph false, whatever rows it is later checked on, and why.

    The reader follows values from the output back to the input. Writes in place, random draws and
    casts do not show in that flow. `state` names the stored tensors.
    """
    # For each node, those that first held memory which it may share.
    memory: dict[fx.Node, set[fx.Node]] = {}
    overwriter: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if source in overwriter and (node in needed or node.op == "output"):
                yield overwriter[source], "there is no rule for a write through a view or an alias"
        if written := set().union(*(memory[x] for x in _written(node))):
            if any(x.name in state for x in written & needed):
                yield node, "the model changes its own weights when it is called"
            overwriter |= {x: node for x, shared in memory.items() if shared & written}
        memory[node] = {node}.union(*(memory[x] for x in _aliased(node)))
        if node in varying and _rounds(node, varying):
            yield node, f"rounding to {node.meta['val'].dtype} has no Lipschitz constant"
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        switched_off = "dropout" in _operation(node) and node.args[2:] == (False,)
        if random and not switched_off and node in needed and node not in varying:
            yield node, "the model draws random numbers"


def _rounds(node: fx.Node, varying: set[fx.Node]) -> bool:
    """Whether a call casts to whole numbers or below float32, or computes in whole numbers."""
    result = node.meta.get("val")
    if not isinstance(result, Tensor) or result.dtype in (torch.float32, torch.float64):
        return False
    exact = result.is_floating_point() or (_aliased(node) and not _written(node))
    sources = varying.intersection(node.all_input_nodes)
    given = [x for source in sources for x in tensors_in(source.meta.get("val"))[:1]]
    return any(not exact or x.dtype != result.dtype for x in given)


def _arguments(node: Any) -> Iterator[tuple[Any, fx.Node]]:
    """Each tensor that a call of an ATen operation takes, with its schema's word on aliasing."""
    for place, argument in enumerate(node.target._schema.arguments):
        value = node.args[place] if place < len(node.args) else node.kwargs.get(argument.name)
        yield from ((argument.alias_info, x) for x in tree_leaves(value) if isinstance(x, fx.Node))


def _written(node: fx.Node) -> list[fx.Node]:
    if isinstance(node.target, torch._ops.HigherOrderOperator):  # Its body is not looked into.
        return node.all_input_nodes
    if not hasattr(node.target, "_schema") or _operation(node) in ("detach", "requires_grad"):
        return []
    return [x for alias, x in _arguments(node) if alias is not None and alias.is_write]


def _aliased(node: fx.Node) -> list[fx.Node]:
    """The inputs whose memory a call's result may share."""
    if _operation(node).endswith(("dropout", "type_as", "_unsafe_view", "getitem")):
        return node.all_input_nodes[:1]
    if not hasattr(node.target, "_schema"):
        return node.all_input_nodes
    own = _storages(node)
    return [x for alias, x in _arguments(node) if alias is not None or own & _storages(x)]


def _storages(node: fx.Node) -> set[int]:
    tensors = tensors_in(node.meta.get("val"))
    return {x.untyped_storage()._cdata for x in tensors if x.layout == torch.strided}


class Call:
    """One call of an ATen operation. Its arguments are attributes, named as in its schema."""

    def __init__(self, node: Any, values: Mapping[fx.Node, Any]) -> None:
        self.operation, self.result = _operation(node), node.meta.get("val")
        self.args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        self.first = self.args[0]
        schema = () if node.target is operator.getitem else node.target._schema.arguments
        self.arguments = {x.name: kwargs.get(x.name, x.default_value) for x in schema}
        self.arguments.update(zip(self.arguments, self.args, strict=False))

    @property
    def x(self) -> Node:
        """The first argument, of an operation that has a rule only where that is the activation."""
        if not isinstance(self.first, Node):
            raise NoRuleError("there is no rule where its weights depend on the input")
        return self.first

    def __getattr__(self, name: str) -> Any:
        return self.arguments.get(name)

    def function(self) -> Callable[[Tensor], Tensor]:
        """The call as a function of its first argument alone."""
        rest = dict(list(self.arguments.items())[1:])
        if any(isinstance(value, Node | Tensor) for value in rest.values()):
            raise NoRuleError("there is no rule for this operation with a second tensor")
        rest.pop("dtype", None)
        target = getattr(torch.ops.aten, self.operation)
        return lambda x: target(x, **rest)


Rule = Callable[[Builder, Call], Node | Sequence[Node]]


def _item(b: Builder, c: Call) -> Any:
    parts, index = c.args
    if index >= len(parts):
        raise NoRuleError("the place of a maximum has no Lipschitz constant")
    return parts[index]


def _conv(b: Builder, c: Call) -> Node:
    extra = c.output_padding if c.transposed or "transpose" in c.operation else None
    return b.conv(c.x, c.weight, c.bias, c.stride, c.padding, c.dilation, c.groups, extra)


def _divide(b: Builder, c: Call) -> Node:
    if c.rounding_mode:
        raise NoRuleError("rounding has no Lipschitz constant")
    return b.divide(c.first, c.other)


def _batch_norm(b: Builder, c: Call) -> Node:
    if c.training or c.running_mean is None:
        raise NoRuleError("BatchNorm without stored statistics depends on the batch")
    return b.batch_norm(c.x, c.weight, c.bias, c.running_mean, c.running_var, c.eps)


def _dropout(b: Builder, c: Call) -> Node:
    if c.train and c.p:
        raise NoRuleError("this dropout stays on in eval mode")
    return c.x


def _reshape(b: Builder, c: Call) -> Node:
    if c.dtype is not None:
        raise NoRuleError("reading a number's bits as another type has no Lipschitz constant")
    return b.reshape(c.x, c.result.shape)


def _clamp(b: Builder, c: Call) -> Node:
    if not any(isinstance(limit, Node | Tensor) for limit in (c.min, c.max)):
        return b.apply(ops.clip(c.min, c.max), c.x)
    x = c.x if c.min is None else b.extreme(c.x, c.min, largest=True)
    return x if c.max is None else b.extreme(x, c.max, largest=False)


def _max_pool(c: Call) -> Op:
    axes = 1 if c.operation == "max_pool1d" else 2
    given = c.kernel_size, c.stride or c.kernel_size, c.padding, c.dilation
    settings = [each_axis(values, axes) for values in given]
    return ops.max_pool(c.function(), c.ceil_mode, c.x.shape[-axes:], *settings)


def _adaptive_max_pool(b: Builder, c: Call) -> list[Node]:
    function, window, overlap = c.function(), 1, 1
    for size, count in zip(c.x.shape[::-1], c.output_size[::-1], strict=False):
        spans = [np.arange(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        window *= max(map(len, spans))
        overlap *= most_copies(np.concatenate(spans))
    return [b.apply(ops.MaxPool(lambda x: function(x)[0], window, overlap), c.x)]


def _extreme(b: Builder, c: Call) -> Node | list[Node]:
    largest = "max" in c.operation
    if c.other is not None:
        return b.extreme(c.first, c.other, largest=largest)
    if c.dim is None or c.dim == []:
        raise NoRuleError("there is a rule only for the maximum or minimum along an axis")
    y = b.apply(ops.extreme(c.x.shape, each_axis(c.dim, 1), c.keepdim, largest=largest), c.x)
    return [y] if isinstance(c.dim, int) else y


def _parts(b: Builder, c: Call) -> list[Node]:
    function = c.function()
    return [b.apply(Selection(lambda x, i=i: function(x)[i]), c.x) for i in range(len(c.result))]


def _stack(b: Builder, c: Call) -> Node:
    shape = list(c.result.shape)
    shape[c.dim] = 1
    return b.concat([b.reshape(x, shape) if isinstance(x, Node) else x for x in c.first], c.dim)


def _expand(b: Builder, c: Call) -> Node:
    shape = c.result.shape if b.rows == 1 else (-1, *c.result.shape[1:])
    return b.apply(Selection(lambda x: x.expand(shape)), c.x)


_SINGLE: dict[str, Callable[[Call], Op]] = {
    " ".join(ops.ACTIVATIONS): lambda c: ops.ACTIVATIONS[c.operation],
    "relu6": lambda c: ops.clip(0, 6),
    "hardtanh": lambda c: ops.clip(c.min_val, c.max_val),
    "leaky_relu": lambda c: ops.leaky_relu(c.negative_slope),
    "hardsigmoid": lambda c: ops.hard_sigmoid(1 / 6, 0.5),
    "gelu": lambda c: ops.GELU[c.approximate],
    "elu": lambda c: ops.elu(c.alpha, c.scale, c.input_scale),
    "celu": lambda c: ops.elu(c.alpha, rate=1 / c.alpha),
    "softplus": lambda c: ops.softplus(c.beta, c.threshold),
    "permute transpose swapaxes movedim t numpy_T mT slice select narrow flip roll repeat "
    "pixel_shuffle pixel_unshuffle channel_shuffle unfold im2col": lambda c: Selection(
        c.function()
    ),
    "mean sum avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d upsample_nearest1d "
    "upsample_nearest2d upsample_linear1d upsample_bilinear2d": lambda c: ops.Mixing(c.function()),
    "pad constant_pad_nd": lambda c: ops.pad(c.pad, c.mode, c.value),
    "max_pool1d max_pool2d": _max_pool,
    "linalg_vector_norm linalg_norm norm std var": lambda c: ops.Opaque(c.function(), c.operation),
}
"""The calls that become one `Op`, which is applied to their first argument."""

_OTHERS: dict[str, Rule] = {
    "getitem": _item,
    "linear": lambda b, c: b.dense(c.x, c.weight, c.bias),
    "matmul mm bmm mv": lambda b, c: b.matmul(*c.args[:2]),
    "addmm": lambda b, c: b.add(
        b.scaled(b.matmul(c.mat1, c.mat2), c.alpha), b.scaled(c.first, c.beta)
    ),
    "conv1d conv2d conv_transpose1d conv_transpose2d convolution _convolution": _conv,
    "batch_norm": _batch_norm,
    "layer_norm": lambda b, c: b.layer_norm(c.x, c.normalized_shape, c.weight, c.bias, c.eps),
    "add": lambda b, c: b.add(c.first, b.scaled(c.other, c.alpha)),
    "sub": lambda b, c: b.subtract(c.first, b.scaled(c.other, c.alpha)),
    "rsub": lambda b, c: b.subtract(c.other, b.scaled(c.first, c.alpha)),
    "mul": lambda b, c: b.multiply(c.first, c.other),
    "div": _divide,
    "cat concat concatenate": lambda b, c: b.concat(c.first, c.dim),
    "stack": _stack,
    "clone contiguous detach alias lift_fresh_copy type_as to _to_copy": lambda b, c: c.x,
    "dropout feature_dropout alpha_dropout feature_alpha_dropout": _dropout,
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze view_as reshape_as": _reshape,
    "expand expand_as": _expand,
    "split split_with_sizes chunk unbind": _parts,
    "adaptive_max_pool1d adaptive_max_pool2d": _adaptive_max_pool,
    "amax max maximum amin min minimum": _extreme,
    "sort": lambda b, c: [b.apply(ops.sort(c.x.shape, c.dim, descending=c.descending), c.x)],
    "topk": lambda b, c: [b.top(c.x, c.k, c.dim, c.largest, c.sorted)],
    "softmax _softmax": lambda b, c: b.softmax(c.x, c.dim),
    "log_softmax _log_softmax": lambda b, c: b.softmax(c.x, c.dim, log=True),
    "prelu": lambda b, c: b.prelu(
        c.x, b.constant(c.weight).reshape(-1, *[1] * (len(c.x.shape) - 2))
    ),
    "clamp clip clamp_min clamp_max": _clamp,
    "exp log sqrt rsqrt square pow erf reciprocal": (
        lambda b, c: b.function(c.x, c.function(), c.operation)
    ),
}
_RULES = rules_by_name(_SINGLE, _OTHERS)
