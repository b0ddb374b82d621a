"""What the readers build a graph with: arithmetic and selections on nodes and constants."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from genbound._base.errors import summary
from genbound._network import ops
from genbound._network.network import Node, ancestry, evaluate
from genbound._network.ops import (
    NEGATE,
    RELU,
    Dense,
    Diagonal,
    NoRuleError,
    Op,
    Opaque,
    Reshape,
    Selection,
    Shape,
    convolution,
)

Operand = Node | Tensor | float

_SPELT_OUT = (
    *(ops.ACTIVATIONS[name] for name in ("silu", "mish", "hardswish", "softsign")),
    *ops.GELU.values(),
    ops.softplus(),
)
"""Activations that exporters spell out in several operations."""
_GRID = torch.linspace(-14, 14, 4001).sinh()
_LONGEST_SPELLING = 16
_MIXES_ROWS = "there is no rule for an operation across the rows of a batch"


@dataclass
class Builder:
    """Makes nodes. A reader makes those for each operation of its source inside `reading`."""

    dtype: torch.dtype = torch.float64
    device: torch.device | str = "cpu"
    shapes: list[Shape] = field(default_factory=list)
    """The nodes' shapes in order of making. A second build of one graph reuses the first's."""
    rows: int = 1
    """The batch size at which the source was captured."""
    name: str = "input"
    parameter: tuple[str, ...] = ()
    _made: int = 0
    _pairs: dict[frozenset[Node], Node] = field(default_factory=dict)
    """Branches already stacked, so that their maximum and minimum share one node."""

    @contextmanager
    def reading(self, name: str, parameter: str | None = None, label: str = "") -> Iterator[None]:
        """Give the nodes this name and weight, and name the place if the operation has no rule."""
        self.name, self.parameter = name, (parameter,) if parameter else ()
        try:
            yield
        except NoRuleError as error:
            raise NoRuleError(f"{name}{label}: {error}") from error
        except (ArithmeticError, LookupError, RuntimeError) as error:
            reason = f"there is no rule for these shapes and settings ({summary(error)})"
            raise NoRuleError(f"{name}{label}: {reason}") from error

    def input(self, shape: Shape) -> Node:
        """The first node, for examples of this shape."""
        return Node("input", Op(), (), (1, *shape))

    def apply(self, op: Op, *inputs: Operand) -> Node:
        nodes = tuple(x for x in inputs if isinstance(x, Node))
        if len(nodes) < len(inputs):
            raise NoRuleError("there is no rule for this operation on a constant")
        if self._made == len(self.shapes):
            zeros = [torch.zeros(1, *x.shape, dtype=self.dtype, device=self.device) for x in nodes]
            if not (result := op(*zeros)).numel():
                raise NoRuleError("there is no rule for an empty tensor")
            self.shapes.append(tuple(result.shape[1:]))
        self._made += 1
        return Node(self.name, op, nodes, self.shapes[self._made - 1])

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
        x = x.before(Reshape)
        return x if x.shape == target else self.apply(Reshape(target), x)

    def dense(self, x: Node, weight: Operand, bias: Operand | None = None) -> Node:
        """`F.linear`."""
        matrix, shift = self.constant(weight), None if bias is None else self.constant(bias)
        if matrix.ndim == 1:
            return self.reshape(self.dense(x, matrix[None], shift), x.shape[:-1])
        if shift is not None and shift.shape != matrix.shape[:1]:
            return self.add(self.dense(x, matrix), shift)
        return self.apply(Dense(self.name, matrix, shift, x.shape, self.parameter), x)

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

    def conv(self, x: Node, weight: Operand, bias: Operand | None, *settings: Any) -> Node:
        """A `convolution` with these settings, which takes over any padding just before it."""
        kernel, shift = self.constant(weight), None if bias is None else self.constant(bias)
        op = convolution(self.name, kernel, shift, x.shape, self.parameter, *settings)
        if isinstance(x.op, ops.Pad) and (whole := op.after_padding(x.op.widths, x.op.mode)):
            x, op = x.inputs[0], whole
        y = self.apply(op, self.reshape(x, op.input_shape))
        return y if len(x.shape) == 4 else self.reshape(y, (*y.shape[:2], y.shape[3]))

    def diagonal(self, x: Node, scale: Operand | None, shift: Operand | None = None) -> Node:
        """x·scale + shift. Constants count as learned, since they may have been."""
        weight = self.constant(1.0 if scale is None else scale)
        bias = None if shift is None else self.constant(shift)
        if bias is not None:
            weight, bias = torch.broadcast_tensors(weight, bias)
        x = self._broadcast(x, weight.shape)
        full = (1,) * (len(x.shape) - weight.ndim) + tuple(weight.shape)
        weight, bias = weight.reshape(full), None if bias is None else bias.reshape(full)
        parameters = () if scale is None else self.parameter
        op = Diagonal(self.name, weight, bias, x.shape, parameters, shift_only=scale is None)
        return self.apply(op, x)

    def batch_norm(self, x: Node, weight: Any, bias: Any, mean: Any, var: Any, eps: float) -> Node:
        """BatchNorm with its stored statistics, over the second axis."""
        scale = self.constant(1.0 if weight is None else weight) / (self.constant(var) + eps).sqrt()
        shift = self.constant(0.0 if bias is None else bias) - self.constant(mean) * scale
        shape = (-1,) + (1,) * (len(x.shape) - 2)
        return self.diagonal(x, scale.reshape(shape), shift.reshape(shape))

    def layer_norm(self, x: Node, shape: Shape, weight: Any, bias: Any, eps: float) -> Node:
        function = partial(functional.layer_norm, normalized_shape=shape, eps=eps)
        y = self.apply(Opaque(function, "LayerNorm"), x)
        return y if weight is None else self.diagonal(y, weight, bias)

    def prelu(self, x: Node, slope: Operand) -> Node:
        """relu(x) − slope·relu(−x), so that the learned slope is a layer like any other."""
        below = self.apply(RELU, self.apply(NEGATE, x))
        return self.add(self.apply(RELU, x), self.diagonal(below, -self.constant(slope)))

    def add(self, left: Operand, right: Operand) -> Node:
        x, other = _node_first(left, right)
        if not isinstance(other, Node):
            return self.diagonal(x, None, other)
        return self.apply(ops.Sum(), *self._matched(x, other))

    def subtract(self, left: Operand, right: Operand) -> Node:
        if not isinstance(right, Node):
            return self.add(left, -self.constant(right))
        if not isinstance(left, Node):
            return self.diagonal(right, -1.0, left)
        return self.add(left, self.apply(NEGATE, right))

    def multiply(self, left: Operand, right: Operand) -> Node:
        if isinstance(left, Node) and isinstance(right, Node):
            return self.compound(torch.mul, "a product of activations", left, right)
        return self.diagonal(*_node_first(left, right))

    def divide(self, left: Operand, right: Operand) -> Node:
        if isinstance(right, Node):
            return self.compound(torch.div, "a division by an activation", left, right)
        return self.multiply(left, 1 / self.constant(right))

    def scaled(self, value: Any, factor: float) -> Any:
        """A node or a constant times an operation's `alpha` or `beta`, which is usually 1."""
        if factor == 1:
            return value
        return self.diagonal(value, factor) if isinstance(value, Node) else value * factor

    def extreme(self, left: Operand, right: Operand, *, largest: bool) -> Node:
        """The elementwise maximum or minimum. A constant counts as learned."""
        x, other = _node_first(left, right)
        if not isinstance(other, Node):
            above = RELU if largest else ops.clip(None, 0)
            return self.add(self.apply(above, self.subtract(x, other)), other)
        if (key := frozenset((x, other))) not in self._pairs:
            parts = [self.reshape(z, (1, *z.shape)) for z in self._matched(x, other)]
            self._pairs[key] = self.concat(parts, 0)
        pair = self._pairs[key]
        return self.apply(ops.extreme(pair.shape, [0], False, largest=largest), pair)

    def top(self, x: Node, count: int, axis: int, largest: bool, in_order: bool) -> Node:
        """The `count` largest or least entries along an axis."""
        if not in_order:
            raise NoRuleError("the order of an unsorted top k may jump")
        ordered = self.apply(ops.sort(x.shape, axis, descending=largest), x)
        return self.apply(Selection(lambda z: z.narrow(axis, 0, count)), ordered)

    def concat(self, parts: Sequence[Operand], axis: int) -> Node:
        """Nodes side by side. Constant zeros among them are padding."""
        first = next(part for part in parts if isinstance(part, Node))
        axis = axis % len(first.shape) - len(first.shape)

        def zeros(constant: Tensor) -> Node:
            if bool(constant.any()):
                raise NoRuleError("there is no rule for joining a constant other than zero")
            shape = list(first.shape)
            shape[axis] = constant.shape[axis]
            return self.apply(Selection(lambda z: (z.sum() * 0).expand(shape)), first)

        nodes = [x if isinstance(x, Node) else zeros(self.constant(x)) for x in parts]
        if len(nodes) == 1:
            return first
        if len({x.shape[:axis] + x.shape[axis:][1:] for x in nodes}) > 1:
            raise NoRuleError(_MIXES_ROWS)
        if len(nodes) == 2 and nodes[0].op is nodes[1].op is RELU:
            x, negated = (node.inputs[0] for node in nodes)
            if negated.op is NEGATE and negated.inputs[0] is x:
                # Together relu(x) and relu(−x) move no further than x does.
                return self.apply(ops.Ordering(lambda z: torch.cat([z, -z], axis).relu(), 0.5), x)
        return self._rejoined(nodes, axis) or self.apply(ops.Concat(axis), *nodes)

    def _rejoined(self, parts: Sequence[Node], axis: int) -> Node | None:
        """Branches that were cut from one tensor, as one selection from it, or else `None`.

        A concatenation would count the whole tensor once for each branch.
        """
        sources = list(dict.fromkeys(part.before(Selection | Reshape) for part in parts))
        source, numbers = sources[0], {}
        if len(sources) == 2 and (along := _axis_of_one_sort(*sources)) is not None:
            source = self.apply(ops.sort(source.inputs[0].shape, along), source.inputs[0])
            for end in sources:
                assert isinstance(end.op, ops.Extreme)
                numbers[end] = _picks(source, {}).select(along, -1 if end.op.largest else 0)
        elif len(sources) > 1:
            return None
        picks = torch.cat([_picks(part, numbers) for part in parts], axis).long()
        op = Selection(lambda x: functional.pad(x.flatten(), (1, 0))[on_device_of(picks, x)])
        return self.apply(op, source)

    def _along_axis(self, x: Node, function: Callable[..., Tensor], what: str, axis: int) -> Node:
        """A softmax or normalisation along an axis. Over all outputs, it keeps their order."""
        keeps_order = 1 < x.size == x.shape[axis]
        return self.apply(Opaque(partial(function, dim=axis), what, keeps_order=keeps_order), x)

    def softmax(self, x: Node, axis: int, *, log: bool = False) -> Node:
        return self._along_axis(x, torch.log_softmax if log else torch.softmax, ops.SOFTMAX, axis)

    def normalize(self, x: Node, order: float, axis: int) -> Node:
        return self._along_axis(x, partial(functional.normalize, p=order), "normalisation", axis)

    def function(self, x: Node, function: Callable[[Tensor], Tensor], what: str) -> Node:
        """An elementwise function with no Lipschitz constant on record."""
        keeps_order = x.size > 1 and what.lower() in ("exp", "log")
        return self.apply(Opaque(function, what, elementwise=True, keeps_order=keeps_order), x)

    def compound(self, function: Callable[..., Tensor], what: str, *inputs: Operand) -> Node:
        """An elementwise function of several nodes, which has no rule of its own.

        It may end an exporter's spelling of a known activation, such as x·sigmoid(x). So it is
        compared with those on a grid, as a function of each earlier node.
        """
        node = self.apply(Opaque(function, what, elementwise=True), *inputs)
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
            for known in _SPELT_OUT:
                gain = round(float(values[-1] / known(grid[-1])), 5)
                if gain and torch.allclose(values / gain, known(grid), rtol=1e-6, atol=1e-6):
                    y: Node = self.scaled(self.apply(known, root), gain)
                    return y
        return node

    def _matched(self, first: Node, second: Node) -> tuple[Node, Node]:
        return self._broadcast(first, second.shape), self._broadcast(second, first.shape)

    def _broadcast(self, x: Node, other: Sequence[int]) -> Node:
        """`x` broadcast against a shape. That fails where the source mixes the rows of a batch."""
        if any(1 != a != b != 1 for a, b in zip(x.shape[::-1], other[::-1], strict=False)):
            raise NoRuleError(_MIXES_ROWS)
        shape = tuple(torch.broadcast_shapes(x.shape, other))
        if math.prod(shape) == x.size:
            return self.reshape(x, shape)
        return self.apply(Selection(lambda z: z.expand(shape)), x)


def rules_by_name(
    single: dict[str, Callable[[Any], Op]], others: dict[str, Callable[[Builder, Any], Any]]
) -> dict[str, Callable[[Builder, Any], Any]]:
    """One table from a reader's two, whose keys list names with spaces between them."""

    def applying(make: Callable[[Any], Op]) -> Callable[[Builder, Any], Node]:
        return lambda builder, call: builder.apply(make(call), call.x)

    rules = {names: applying(make) for names, make in single.items()} | others
    return {name: rule for names, rule in rules.items() for name in names.split()}


def on_device_of(indices: Tensor, x: Tensor) -> Tensor:
    """Indices on `x`'s device. They are copied, since autograd refuses any from inference mode."""
    return indices.to(x.device, copy=True)


def _picks(node: Node, numbers: dict[Node, Tensor]) -> Tensor:
    """A selection's values if those of its source are given in `numbers`, or else 1, 2, 3, …"""
    source = node.before(Selection | Reshape)
    counted = torch.arange(1, source.size + 1, dtype=torch.float64, device="cpu")
    values = numbers.get(source, counted).reshape(1, *source.shape)
    return evaluate(ancestry(node, source), values)[0]


def _axis_of_one_sort(first: Node, second: Node) -> int | None:
    """If these are the maxima and the minima of the same groups of values, the groups' axis."""
    one, other = first.op, second.op
    if not (isinstance(one, ops.Extreme) and isinstance(other, ops.Extreme)):
        return None
    groups = first.inputs[0], second.inputs[0]
    sources = {x.before(Selection | Reshape) for x in groups}
    if one.largest == other.largest or one.axes != other.axes or len(sources) > 1:
        return None
    members = [_picks(x, {}).sort(one.axes[0]).values for x in groups]
    return one.axes[0] if len(one.axes) == 1 and torch.equal(*members) else None


def _node_first(left: Operand, right: Operand) -> tuple[Node, Operand]:
    x, other = (left, right) if isinstance(left, Node) else (right, left)
    if not isinstance(x, Node):
        raise NoRuleError("there is no rule where only the bias depends on the input")
    return x, other


def _is_scalar(op: Op) -> bool:
    """Whether `op` applies one function of one number everywhere."""
    if isinstance(op, Diagonal):
        return op.weight.numel() == 1
    return isinstance(op, ops.Activation | ops.Sum) or (isinstance(op, Opaque) and op.elementwise)
