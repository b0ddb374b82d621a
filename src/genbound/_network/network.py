"""The Network: nodes in topological order, with learned scales folded into their neighbours."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, Self

import torch
from torch import Tensor

from genbound._base.notes import Note
from genbound._network.ops import (
    SIGMOID,
    Affine,
    Concat,
    Conv,
    Dense,
    Diagonal,
    NoRuleError,
    Op,
    Opaque,
    Reshape,
    Shape,
    TransposedConv,
)
from genbound.theory._profile import Graph, Step


@dataclass(frozen=True, eq=False)
class Node:
    """An operation, the nodes that feed it, and the shape of its output for one example."""

    name: str
    op: Op
    inputs: tuple["Node", ...]
    shape: Shape

    @property
    def size(self) -> int:
        """Scalars in its output."""
        return math.prod(self.shape)

    def before(self, kinds: type | UnionType) -> "Node":
        """The node that feeds a run of operations of these kinds, if one ends here; else itself."""
        return self.inputs[0].before(kinds) if isinstance(self.op, kinds) else self


def ancestry(last: Node, first: Node | None = None) -> list[Node]:
    """`last` and all that it is computed from, in topological order, not going past `first`."""
    order: dict[Node, None] = {}
    stack = [last]
    while stack:
        node = stack[-1]
        waiting = [] if node is first else [x for x in node.inputs if x not in order]
        if waiting:
            stack.append(waiting[0])
        else:
            order[stack.pop()] = None
    return list(order)


def evaluate(
    nodes: Sequence[Node], x: Tensor, call: Callable[..., Tensor] = operator.call
) -> Tensor:
    """The last node's output, when the first node's is the stack `x`. `call` applies each op."""
    last_use = {source: node for node in nodes[1:] for source in node.inputs}
    values = {nodes[0]: x}
    for node in nodes[1:]:
        values[node] = call(node.op, *(values[source] for source in node.inputs))
        for source in set(node.inputs):
            if last_use[source] is node:
                del values[source]
    return values[nodes[-1]]


def rewrite(nodes: Sequence[Node], change: Callable[[Node, Node], Node]) -> list[Node]:
    """Rebuild a graph: `change(old, rewired)` gives what stands for each node after the first."""
    new = {nodes[0]: nodes[0]}
    for node in nodes[1:]:
        new[node] = change(node, replace(node, inputs=tuple(new[x] for x in node.inputs)))
    return ancestry(new[nodes[-1]], nodes[0])


@dataclass(frozen=True)
class Stage:
    """A function without weights, before or after the part of a model that the bounds speak of."""

    function: Callable[[Tensor], Tensor]
    note: Note
    nodes: Sequence[Node] = ()
    """The same function as a graph, if it was read as one."""

    @classmethod
    def of(cls, nodes: Sequence[Node], note: Note) -> Self:
        return cls(lambda x: evaluate(nodes, x.reshape(x.shape[0], *nodes[0].shape)), note, nodes)

    @property
    def scaling(self) -> Diagonal | None:
        """The scale and shift that it applies, if it does nothing else."""
        ops = [node.op for node in fold(self.nodes)[1:]] if self.nodes else []
        return ops[0] if len(ops) == 1 and isinstance(ops[0], Diagonal) else None


@dataclass(frozen=True, eq=False)
class Network:
    """A model as a graph. The bounds speak of `nodes`, which start where the `stages` end."""

    input_shape: Shape
    nodes: Sequence[Node]
    stages: tuple[Stage, ...] = ()
    ending: Stage | None = None
    """From the logits to the source's outputs, where a final softmax or sigmoid was dropped."""

    def __call__(self, x: Tensor) -> Tensor:
        """The logits of a batch, one row for each example."""
        return self.logits(self.enter(x))

    def enter(self, x: Tensor) -> Tensor:
        """A batch as it reaches the first node."""
        for stage in self.stages:
            x = stage.function(x)
        return x.reshape(x.shape[0], *self.nodes[0].shape)

    def logits(self, entered: Tensor) -> Tensor:
        """The logits of a batch that has passed `enter`."""
        return evaluate(self.nodes, entered).reshape(entered.shape[0], -1)

    @property
    def layers(self) -> tuple[Affine, ...]:
        """The affine layers in order, each use of a shared one by itself."""
        return tuple(node.op for node in self.nodes if isinstance(node.op, Affine))

    def with_layers(self, layers: Sequence[Affine]) -> "Network":
        """The same graph with other layers of the same shapes."""
        places = [node for node in self.nodes if isinstance(node.op, Affine)]
        changes: Any = {
            node: {"op": x, "name": x.name} for node, x in zip(places, layers, strict=True)
        }
        nodes = rewrite(self.nodes, lambda old, new: replace(new, **changes.get(old, {})))
        return replace(self, nodes=nodes)

    def after(self, scaling: Diagonal) -> "Network":
        """The graph with a scale and shift of its input put in front, in place of any stages."""
        first = self.nodes[0]
        start = replace(first, shape=scaling.input_shape)
        scaled = _reshaped(Node(scaling.name, scaling, (start,), start.shape), first.shape)
        new = {first: scaled}
        for node in self.nodes[1:]:
            new[node] = replace(node, inputs=tuple(new[x] for x in node.inputs))
        return replace(self, nodes=fold(ancestry(new[self.nodes[-1]])), stages=())

    def to(self, device: torch.device | str | None, dtype: torch.dtype | None = None) -> "Network":
        """The network on another device or in another precision."""
        return self.with_layers([layer.to(device, dtype) for layer in self.layers])

    def graph(self) -> Graph:
        """The network as the theorems see it."""
        index = {node: i for i, node in enumerate(self.nodes)}
        steps = [Step("input", "input", (), self.nodes[0].size)]
        for node in self.nodes[1:]:
            step = Step(node.name, "fixed", tuple(index[x] for x in node.inputs), node.size)
            steps.append(node.op.describe(step, node.inputs[0].shape))
        return Graph(tuple(steps))


def fold(nodes: Sequence[Node]) -> list[Node]:
    """The same function with learned scales and shifts folded in, by a rule fixed beforehand.

    A diagonal layer goes into the affine layer just before it. Failing that, it goes into the one
    just after it, reshapes aside. Failing both, it stays a layer. Nothing is folded across a
    nonlinearity or a fork, and no shift is folded into a convolution that pads with zeros.
    """
    return _merge(_merge(nodes, _into_previous), _into_next)


def _merge(nodes: Sequence[Node], fold_pair: Callable[[Node, Node], Node | None]) -> list[Node]:
    """Try `fold_pair` on each node and the one before it, unless the graph forks between them."""
    readers = Counter(source for node in nodes[1:] for source in node.inputs)

    def change(old: Node, new: Node) -> Node:
        source = new.inputs[0]
        while isinstance(source.op, Reshape) and readers[source] <= 1:
            source = source.inputs[0]
        if readers[source] <= 1 and source is not nodes[0]:
            new = fold_pair(source, new) or new
        readers[new] = readers[old]
        return new

    return rewrite(nodes, change)


def _reshaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else Node(node.name, Reshape(shape), (node,), shape)


def _along(values: Tensor, over: Shape, shape: Shape, axis: int) -> Tensor | None:
    """`values`, broadcast `over` a tensor then seen as `shape`, if they vary along `axis` only."""
    if over != shape:
        owners = torch.arange(values.numel()).reshape(values.shape).expand(over).reshape(shape)
        owners = owners.movedim(axis, 0).reshape(shape[axis], -1)
        return values.flatten()[owners[:, 0]] if bool((owners == owners[:, :1]).all()) else None
    if values.numel() == values.shape[axis]:
        return values.flatten().expand(shape[axis])
    return None


def _plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second


def _into_previous(source: Node, node: Node) -> Node | None:
    layer, diagonal = source.op, node.op
    if not (isinstance(layer, Affine) and isinstance(diagonal, Diagonal)):
        return None
    scale, shift = diagonal.weight, diagonal.bias
    if isinstance(layer, Diagonal):
        if source.shape != node.shape:
            return None
        weight = layer.weight * scale
        bias = _plus(None if layer.bias is None else layer.bias * scale, shift)
        bias = None if bias is None else bias.expand(weight.shape)
        layer = replace(layer, shift_only=layer.shift_only and diagonal.shift_only)
    else:
        place = node.shape, source.shape, layer.channel_axis
        gains = _along(scale, *place)
        if gains is None:
            return None
        shift = None if shift is None else _along(shift, *place)
        weight = layer.weight * gains.reshape(-1, *[1] * (layer.weight.ndim - 1))
        bias = _plus(None if layer.bias is None else layer.bias * gains, shift)
        # An addition straight after a layer without a bias is that layer's own bias.
        if not (diagonal.shift_only and layer.bias is None):
            layer = replace(layer, unfolded=layer.unfolded or layer)
    parameters = layer.parameters + diagonal.parameters
    folded = replace(layer, weight=weight, bias=bias, parameters=parameters)
    return _reshaped(replace(source, op=folded), node.shape)


def _into_next(source: Node, node: Node) -> Node | None:
    diagonal, layer = source.op, node.op
    if not (isinstance(diagonal, Diagonal) and isinstance(layer, Dense | Conv)):
        return None
    groups = 1
    if isinstance(layer, Conv):
        groups = layer.geometry.groups
        pads_zeros = layer.geometry.padding_mode == "zeros" and any(layer.geometry.padding)
        if (pads_zeros or isinstance(layer, TransposedConv)) and diagonal.bias is not None:
            return None
    place = source.shape, layer.input_shape, layer.channel_axis
    gains = _along(diagonal.weight, *place)
    if gains is None:
        return None
    blocks = layer.weight.reshape(groups, len(layer.weight) // groups, layer.weight.shape[1], -1)
    bias = layer.bias
    if diagonal.bias is not None and (shift := _along(diagonal.bias, *place)) is not None:
        bias = _plus(bias, (blocks * shift.reshape(groups, 1, -1, 1)).sum((2, 3)).flatten())
    folded = replace(
        layer,
        weight=(blocks * gains.reshape(groups, 1, -1, 1)).reshape(layer.weight.shape),
        bias=bias,
        parameters=diagonal.parameters + layer.parameters,
        unfolded=layer.unfolded or layer,
    )
    return replace(node, op=folded, inputs=(_reshaped(source.inputs[0], layer.input_shape),))


_LARGEST_EPSILON = 1e-3
_NORMALIZED = Note(
    "input-normalization",
    "Each example is first normalised by itself, in a way fixed without the sample. Input norms "
    "and the Lipschitz bound are those after that step.",
)
_DROPPED = Note(
    "dropped-softmax", "The final softmax or sigmoid was dropped: margins and norms are of logits."
)


def assemble(output: Node, input_shape: Shape, stages: tuple[Stage, ...] = ()) -> Network:
    """The folded Network that ends in `output`, or `NoRuleError` naming all that is in the way."""
    logits = _logits(output)
    nodes = ancestry(logits)
    if opaque := [node for node in nodes if isinstance(node.op, Opaque)]:
        entry = opaque[-1]
        stage, nodes = ancestry(entry), ancestry(logits, entry)
        if set(stage) & set(nodes) != {entry} or not _normalizes(stage):
            raise no_rule([(x.name, x.op.what) for x in opaque if isinstance(x.op, Opaque)])
        stages = (*stages, Stage.of(stage, _NORMALIZED))
    ending = None
    if output.before(Reshape) is not logits:
        ending = Stage.of(ancestry(output, logits), _DROPPED)
    network = Network(input_shape, fold(nodes), stages, ending)
    if not network.layers:
        raise NoRuleError("the model has no layer with weights")
    uses: Counter[str] = Counter()
    return network.with_layers([replace(x, name=numbered(x.name, uses)) for x in network.layers])


def no_rule(problems: Sequence[tuple[str, str]]) -> NoRuleError:
    """One error for all the (place, operation) pairs, each operation named once."""
    places: dict[str, list[str]] = {}
    for place, what in problems:
        places.setdefault(what, []).append(place)
    clauses = []
    for what, (first, *more) in places.items():
        where = f"{first} and {len(more)} more" if more else first
        subject = what if where == what else f"{where}: {what}"
        clauses.append(f"{subject} has no known Lipschitz constant")
    return NoRuleError("; ".join(clauses))


def _logits(node: Node, *, after_sigmoid: bool = False) -> Node:
    """The node before whatever ends the graph without changing the predicted class."""
    if node.op is SIGMOID and not after_sigmoid:
        # One sigmoid puts the threshold of a single output at ½. A second is a real layer.
        return _logits(node.inputs[0], after_sigmoid=node.size == 1)
    keeps_order = isinstance(node.op, Opaque) and node.op.keeps_order
    if keeps_order or isinstance(node.op, Reshape) or _is_complement(node):
        return _logits(node.inputs[-1], after_sigmoid=after_sigmoid)
    return node


def _is_complement(node: Node) -> bool:
    """Whether `node` is (1 − p, p) for one sigmoid p, as exporters spell a two-class model."""
    if not isinstance(node.op, Concat) or node.size != 2 or len(node.inputs) != 2:
        return False
    first, p = node.inputs
    flip = first.op
    return (
        p.op is SIGMOID
        and first.inputs == (p,)
        and isinstance(flip, Diagonal)
        and flip.bias is not None
        and (flip.weight.item(), flip.bias.item()) == (-1, 1)
    )


def _normalizes(stage: Sequence[Node]) -> bool:
    """Whether these nodes hold no weight and give an example and its double the same output."""
    for node in stage:
        if isinstance(node.op, Affine):
            # A constant may only adjust a statistic of the example, such as its deviation.
            statistic = any(isinstance(x.op, Opaque) for x in ancestry(node))
            if not (statistic and node.size < stage[0].size and _is_convention(node.op)):
                return False
    x = 1e3 * torch.rand(2, *stage[0].shape, generator=torch.Generator().manual_seed(0))
    return torch.allclose(evaluate(stage, x), evaluate(stage, 2 * x), rtol=1e-2, atol=1e-4)


def _is_convention(layer: Affine) -> bool:
    """Whether a layer only adds an ε, or multiplies by a count n, by 1/n or by n/(n − 1)."""
    if not isinstance(layer, Diagonal) or layer.weight.numel() != 1:
        return False
    if layer.bias is not None:
        return layer.shift_only and 0 <= layer.bias.item() <= _LARGEST_EPSILON
    gain = layer.weight.detach().double()
    counts = torch.stack([gain, 1 / gain, gain / (gain - 1)])
    return bool(((counts.round() >= 1) & ((counts / counts.round() - 1).abs() < 1e-6)).any())


def numbered(name: str, uses: Counter[str]) -> str:
    """Count one more use of a shared layer, and tell it from the others: `fc`, `fc#2`."""
    uses[name] += 1
    return name if uses[name] == 1 else f"{name}#{uses[name]}"
