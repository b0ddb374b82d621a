"""What the readers build a graph with: arithmetic and selections on nodes and constants."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from genbound._base.errors import summary
from genbound._network import ops as activations
from genbound._network.affine import Dense, Diagonal, Window, convolution
from genbound._network.network import Node, ancestry, evaluate
from genbound._network.ops import (
    NEGATE,
    RELU,
    SOFTMAX,
    Activation,
    Concat,
    Mapped,
    MaxPool,
    Mixing,
    NoRuleError,
    Op,
    Opaque,
    Pad,
    Reshape,
    Shape,
    Sum,
)
from genbound.theory._profile import Step

# Operations that only pick and reorder values: slices, sorts, maxima and minima.
#
# Branches that were cut from one tensor and are joined again become one selection from it. The walk
# over a graph would otherwise count the whole tensor once for each branch.


Apply = Callable[[Op, Node], Node]


@dataclass(frozen=True)
class Selection(Mixing):
    """Each output is one of the inputs, or zero."""


@dataclass(frozen=True)
class Extreme(MaxPool):
    """The `largest` or else the least entry along some axes."""

    axes: tuple[int, ...]
    largest: bool


@dataclass(frozen=True)
class Sort(Mapped):
    """Sorting in groups of `group` values, which is 1-Lipschitz (Anil, Lucas and Grosse 2019)."""

    group: int

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return replace(step, sign_tests=step.size * (self.group - 1) // 2)


class BothSigns(Mapped):
    """relu(x) beside relu(−x). Together they move no further than x does."""

    def describe(self, step: Step, input_shape: Shape) -> Step:
        return replace(step, sign_tests=step.size // 2)


def extreme(shape: Shape, axes: Sequence[int], keep: bool, *, largest: bool) -> Extreme:
    """The maximum or minimum along these axes of a tensor of this shape."""
    along = tuple(_axis(shape, axis) for axis in axes)
    function = partial(torch.amax if largest else torch.amin, dim=along, keepdim=keep)
    return Extreme(function, math.prod(shape[axis] for axis in along), 1, along, largest)


def sort(shape: Shape, axis: int, *, descending: bool = False) -> Sort:
    """Sorting along one axis of a tensor of this shape."""
    return Sort(lambda x: x.sort(axis, descending).values, shape[_axis(shape, axis)])


def rejoined(apply: Apply, parts: Sequence[Node], axis: int) -> Node | None:
    """The parts side by side as a function of one node, if they are all taken from it."""
    if (source := _of_both_signs(parts)) is not None:
        return apply(BothSigns(lambda x: torch.cat([x, -x], axis).relu()), source)
    sources = list(dict.fromkeys(map(_source, parts)))
    if len(sources) == 1:
        source, numbers = sources[0], {sources[0]: _numbered(sources[0])}
    elif len(sources) == 2 and _ends_of_one_sort(*sources):
        groups, (along,) = sources[0].inputs[0], _extreme(sources[0]).axes
        source = apply(sort(groups.shape, along), groups)
        numbers = {
            end: _numbered(source).select(along, -_extreme(end).largest).reshape(end.shape)
            for end in sources
        }
    else:
        return None
    picks = torch.cat([_picks(part, numbers[_source(part)]) for part in parts], axis).long()
    return apply(Selection(lambda x: functional.pad(x.flatten(), (1, 0))[beside(picks, x)]), source)


def beside(indices: Tensor, x: Tensor) -> Tensor:
    """Indices on `x`'s device. They are copied, since autograd refuses any from inference mode."""
    return indices.to(x.device, copy=True)


def _axis(shape: Shape, axis: int) -> int:
    if not shape:
        raise NoRuleError("there is no rule for ordering a single number")
    return axis % len(shape)


def _source(node: Node) -> Node:
    """The node from which this one's values are picked."""
    while isinstance(node.op, Selection | Reshape):
        node = node.inputs[0]
    return node


def _numbered(node: Node) -> Tensor:
    return torch.arange(1, node.size + 1, dtype=torch.float64, device="cpu").reshape(node.shape)


def _picks(node: Node, numbers: Tensor) -> Tensor:
    """The node's values if those of its source are `numbers`."""
    if isinstance(node.op, Selection | Reshape):
        return node.op(_picks(node.inputs[0], numbers)[None])[0]
    return numbers


def _extreme(node: Node) -> Extreme:
    assert isinstance(node.op, Extreme)
    return node.op


def _ends_of_one_sort(first: Node, second: Node) -> bool:
    """Whether these are the maxima and the minima of the same groups of values."""
    one, other = first.op, second.op
    if not (isinstance(one, Extreme) and isinstance(other, Extreme)):
        return False
    groups = first.inputs[0], second.inputs[0]
    source = _source(groups[0])
    if one.axes != other.axes or len(one.axes) > 1 or _source(groups[1]) is not source:
        return False
    members = [_picks(x, _numbered(source)).sort(one.axes[0]).values for x in groups]
    return one.largest != other.largest and torch.equal(*members)


def _of_both_signs(parts: Sequence[Node]) -> Node | None:
    """x, if the parts are relu(x) and relu(−x)."""
    if len(parts) != 2 or any(part.op is not RELU for part in parts):
        return None
    x, negated = (part.inputs[0] for part in parts)
    return x if negated.op is NEGATE and negated.inputs[0] is x else None


Operand = Node | Tensor | float

_GRID = torch.linspace(-14, 14, 4001).sinh()
_LONGEST_SPELLING = 16
_MIXES_ROWS = "there is no rule for an operation across the rows of a batch"


@dataclass
class Builder:
    """Makes nodes. A reader sets `name` and `parameter` before each operation of its source."""

    dtype: torch.dtype
    device: torch.device
    shapes: list[Shape]
    """The nodes' shapes in order of making. A second build of one graph reuses the first's."""
    rows: int = 1
    """The batch size at which the source was captured."""
    name: str = "input"
    parameter: tuple[str, ...] = ()
    made: int = 0
    _pairs: dict[frozenset[Node], Node] = field(default_factory=dict)
    """Branches already stacked, so that their maximum and minimum share one node."""

    def input(self, shape: Shape) -> Node:
        """The first node, for examples of this shape."""
        return Node("input", Op(), (), (1, *shape))

    def apply(self, op: Op, *inputs: Operand) -> Node:
        """`op` applied to nodes."""
        nodes = tuple(x for x in inputs if isinstance(x, Node))
        if len(nodes) < len(inputs):
            raise NoRuleError("there is no rule for this operation on a constant")
        if self.made == len(self.shapes):
            zeros = [torch.zeros(1, *x.shape, dtype=self.dtype, device=self.device) for x in nodes]
            try:
                result = op(*zeros)
            except (RuntimeError, IndexError) as error:
                raise NoRuleError(f"there is no rule at this shape ({summary(error)})") from error
            if not result.numel():
                raise NoRuleError("there is no rule for an empty tensor")
            self.shapes.append(tuple(result.shape[1:]))
        self.made += 1
        return Node(self.name, op, nodes, self.shapes[self.made - 1])

    def constant(self, value: Operand) -> Tensor:
        """A weight, in the graph's precision."""
        if isinstance(value, Node):
            raise NoRuleError(
                "a product of activations, as in attention, has no Lipschitz constant"
            )
        return torch.as_tensor(value, dtype=self.dtype, device=self.device)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """`x` in another shape, which may be the shape of the source's whole batch."""
        target = tuple(shape)
        if self.rows > 1 and math.prod(target) == self.rows * x.size and target[0] % self.rows == 0:
            target = (target[0] // self.rows, *target[1:])
        if isinstance(x.op, Reshape):
            x = x.inputs[0]
        return x if x.shape == target else self.apply(Reshape(target), x)

    def dense(self, x: Node, weight: Operand, bias: Operand | None = None) -> Node:
        """`F.linear`."""
        if self.constant(weight).ndim == 1:
            return self.reshape(self.dense(x, self.constant(weight)[None], bias), x.shape[:-1])
        if bias is not None and self.constant(bias).shape != self.constant(weight).shape[:1]:
            return self.add(self.dense(x, weight), bias)
        op = Dense(
            name=self.name,
            weight=self.constant(weight),
            bias=None if bias is None else self.constant(bias),
            input_shape=x.shape,
            parameters=self.parameter,
        )
        return self.apply(op, x)

    def matmul(self, left: Operand, right: Operand) -> Node:
        """The product of a node and a constant matrix or vector, in either order."""
        x, weight = _node_first(left, right)
        matrix = self.constant(weight)
        if math.prod(matrix.shape[:-2]) != 1:
            raise NoRuleError("there is no rule for a product with a stack of matrices")
        rank, matrix = matrix.ndim, matrix.reshape(matrix.shape[-2:])
        if x is left:
            y = self.dense(x, matrix.t())
        elif len(x.shape) == 1:
            y = self.dense(x, matrix)
        else:
            swap = Selection(lambda z: z.mT)
            y = self.dense(self.apply(swap, x), matrix)
            y = y if rank == 1 else self.apply(swap, y)
        return self.reshape(y, (1,) * (rank - max(2, len(x.shape))) + y.shape)

    def conv(self, x: Node, weight: Operand, bias: Operand | None, window: Window) -> Node:
        """A convolution over one or two axes, which takes over any padding just before it."""
        if isinstance(x.op, Pad) and (whole := window.after_padding(x.op.widths, x.op.mode)):
            x, window = x.inputs[0], whole
        shift = None if bias is None else self.constant(bias)
        op = convolution(self.name, self.constant(weight), shift, x.shape, window, self.parameter)
        y = self.apply(op, self.reshape(x, op.input_shape))
        return y if len(x.shape) == 4 else self.reshape(y, (*y.shape[:2], y.shape[3]))

    def diagonal(self, x: Node, scale: Operand | None, shift: Operand | None = None) -> Node:
        """x·scale + shift. Constants count as learned, since they may have been."""
        weight = self.constant(1.0 if scale is None else scale)
        bias = None if shift is None else self.constant(shift)
        if bias is not None:
            weight, bias = torch.broadcast_tensors(weight, bias)
        x = self._broadcast(x, _common_shape(x.shape, weight.shape))
        full = (1,) * (len(x.shape) - weight.ndim) + tuple(weight.shape)
        op = Diagonal(
            name=self.name,
            weight=weight.reshape(full),
            bias=None if bias is None else bias.reshape(full),
            input_shape=x.shape,
            parameters=() if scale is None else self.parameter,
            shift_only=scale is None,
        )
        return self.apply(op, x)

    def batch_norm(
        self,
        x: Node,
        weight: Operand | None,
        bias: Operand | None,
        mean: Operand,
        variance: Operand,
        eps: float,
    ) -> Node:
        """BatchNorm with its stored statistics, over the second axis."""
        scale = self.constant(1.0 if weight is None else weight)
        scale = scale / (self.constant(variance) + eps).sqrt()
        shift = self.constant(0.0 if bias is None else bias) - self.constant(mean) * scale
        shape = (-1,) + (1,) * (len(x.shape) - 2)
        return self.diagonal(x, scale.reshape(shape), shift.reshape(shape))

    def prelu(self, x: Node, slope: Operand) -> Node:
        """relu(x) − slope·relu(−x), so that the learned slope is a layer like any other."""
        below = self.apply(activations.RELU, self.apply(activations.NEGATE, x))
        return self.add(
            self.apply(activations.RELU, x), self.diagonal(below, -self.constant(slope))
        )

    def add(self, left: Operand, right: Operand) -> Node:
        """left + right."""
        if isinstance(left, Node) and isinstance(right, Node):
            shape = _common_shape(left.shape, right.shape)
            return self.apply(Sum(), self._broadcast(left, shape), self._broadcast(right, shape))
        x, shift = _node_first(left, right)
        return self.diagonal(x, None, shift)

    def subtract(self, left: Operand, right: Operand) -> Node:
        """left − right."""
        if not isinstance(right, Node):
            return self.add(left, -self.constant(right))
        if not isinstance(left, Node):
            return self.diagonal(right, -1.0, left)
        return self.add(left, self.apply(activations.NEGATE, right))

    def multiply(self, left: Operand, right: Operand) -> Node:
        """left·right. A product of two nodes has a rule only if it spells a known activation."""
        if isinstance(left, Node) and isinstance(right, Node):
            op = Opaque(torch.mul, "a product of activations", elementwise=True)
            return self._recognised(self.apply(op, left, right))
        return self.diagonal(*_node_first(left, right))

    def divide(self, left: Operand, right: Operand) -> Node:
        """left / right."""
        if isinstance(right, Node):
            op = Opaque(torch.div, "a division by an activation", elementwise=True)
            return self._recognised(self.apply(op, left, right))
        return self.multiply(left, 1 / self.constant(right))

    def extreme(self, left: Operand, right: Operand, *, largest: bool) -> Node:
        """The elementwise maximum or minimum. A constant counts as learned."""
        x, other = _node_first(left, right)
        if not isinstance(other, Node):
            above = activations.RELU if largest else activations.clip(None, 0)
            return self.add(self.apply(above, self.subtract(x, other)), other)
        shape, key = _common_shape(x.shape, other.shape), frozenset((x, other))
        if key not in self._pairs:
            parts = [self.reshape(self._broadcast(z, shape), (1, *shape)) for z in (x, other)]
            self._pairs[key] = self.concat(parts, 0)
        pair = self._pairs[key]
        return self.apply(extreme(pair.shape, [0], False, largest=largest), pair)

    def top(self, x: Node, count: int, axis: int, *, largest: bool) -> Node:
        """The `count` largest or least entries along an axis, in order."""
        ordered = self.apply(sort(x.shape, axis, descending=largest), x)
        return self.apply(Selection(lambda z: z.narrow(axis, 0, count)), ordered)

    def concat(self, parts: Sequence[Operand], axis: int) -> Node:
        """Nodes side by side. Constant zeros among them are padding."""
        nodes = [part for part in parts if isinstance(part, Node)]
        axis = axis % len(nodes[0].shape) - len(nodes[0].shape)

        def zeros(constant: Tensor) -> Node:
            if bool(constant.any()):
                raise NoRuleError("there is no rule for joining a constant other than zero")
            shape = list(nodes[0].shape)
            shape[axis] = constant.shape[axis]
            return self.apply(Selection(lambda z: (z.sum() * 0).expand(shape)), nodes[0])

        filled = [x if isinstance(x, Node) else zeros(self.constant(x)) for x in parts]
        if len(filled) == 1:
            return filled[0]
        if len({x.shape[:axis] + x.shape[axis:][1:] for x in filled}) > 1:
            raise NoRuleError(_MIXES_ROWS)
        return rejoined(self.apply, filled, axis) or self.apply(Concat(axis), *filled)

    def softmax(self, x: Node, axis: int, *, log: bool) -> Node:
        """Softmax or its logarithm. Over all of several outputs, it keeps their order."""
        function = partial(torch.log_softmax if log else torch.softmax, dim=axis)
        return self.apply(Opaque(function, SOFTMAX, ranks=1 < x.size == x.shape[axis]), x)

    def normalize(self, x: Node, order: float, axis: int) -> Node:
        """Division by a norm along an axis. Over all of several outputs, it keeps their order."""
        function = partial(torch.nn.functional.normalize, p=order, dim=axis)
        return self.apply(Opaque(function, "normalisation", ranks=1 < x.size == x.shape[axis]), x)

    def function(self, x: Node, function: Callable[[Tensor], Tensor], what: str) -> Node:
        """An elementwise function with no Lipschitz constant on record."""
        ranks = x.size > 1 and function in (torch.exp, torch.log)
        return self.apply(Opaque(function, what, elementwise=True, ranks=ranks), x)

    def choose(self, condition: Operand, first: Operand, second: Operand) -> Node:
        """`torch.where`, which has a rule only if it spells a known activation."""
        op = Opaque(lambda c, a, b: torch.where(c.bool(), a, b), "Where", elementwise=True)
        return self._recognised(self.apply(op, condition, first, second))

    def _broadcast(self, x: Node, shape: Shape) -> Node:
        if math.prod(shape) == x.size:
            return self.reshape(x, shape)
        return self.apply(Selection(lambda z: z.expand(shape)), x)

    def _recognised(self, node: Node) -> Node:
        """`node` as a multiple of a known activation of an earlier node, if that is what it is."""
        earlier = [node]
        for later in earlier:
            if _is_scalar(later.op) and len(earlier) < _LONGEST_SPELLING:
                earlier.extend(x for x in later.inputs if x not in earlier)
        grid = self.constant(_GRID)
        for root in earlier[1:]:
            nodes = ancestry(node, root)
            if nodes[0] is not root or not all(_is_scalar(x.op) for x in nodes[1:]):
                continue
            values = evaluate(nodes, grid.reshape(-1, *[1] * len(root.shape))).detach().flatten()
            for known in activations.SPELT_OUT:
                gain = round(float(values[-1] / known(grid[-1])), 5)
                if gain and torch.allclose(values / gain, known(grid), rtol=1e-6, atol=1e-6):
                    y = self.apply(known, root)
                    return y if gain == 1 else self.diagonal(y, gain)
        return node


def _common_shape(first: Sequence[int], second: Sequence[int]) -> Shape:
    """What two shapes broadcast to. One row's may not, where the source mixes those of a batch."""
    if any(1 != a != b != 1 for a, b in zip(first[::-1], second[::-1], strict=False)):
        raise NoRuleError(_MIXES_ROWS)
    return tuple(torch.broadcast_shapes(first, second))


def _node_first(left: Operand, right: Operand) -> tuple[Node, Operand]:
    x, other = (left, right) if isinstance(left, Node) else (right, left)
    if not isinstance(x, Node):
        raise NoRuleError("there is no rule where only the bias depends on the input")
    return x, other


def _is_scalar(op: Op) -> bool:
    """Whether `op` applies one function of one number everywhere."""
    if isinstance(op, Diagonal):
        return op.weight.numel() == 1
    return isinstance(op, Activation | Sum) or (isinstance(op, Opaque) and op.elementwise)
