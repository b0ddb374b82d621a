"""A network with Gaussian noise on its weights, drawn afresh for each example and each use."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional

from genbound._network.affine import Affine, Dense
from genbound._network.network import Network, Node, evaluate, rewrite
from genbound._network.ops import Activation, Op, Reshape
from genbound.theory._profile import Graph, Step


def sees_one_vector(op: Op) -> bool:
    """Whether this is a dense layer applied once to each example."""
    return isinstance(op, Dense) and op.shape().positions == 1


def last_rows(network: Network, graph: Graph) -> tuple[Tensor, Step | None] | None:
    """The rows of a dense layer that gives the logits, one for each class; `None` without one.

    With them comes the activation before that layer, if a dense layer feeds the activation.
    """
    head = _unshaped(network.nodes[-1])
    if not (isinstance(head.op, Dense) and sees_one_vector(head.op)):
        return None
    rows = head.op.weight
    if len(rows) == 1:
        rows = functional.pad(rows, (0, 0, 1, 0))
    bend = _unshaped(head.inputs[0])
    if isinstance(bend.op, Activation) and sees_one_vector(_unshaped(bend.inputs[0]).op):
        return rows, graph.steps[list(network.nodes).index(bend)]
    return rows, None


def noisy_logits(
    network: Network,
    entered: Tensor,
    sigmas: Sequence[Tensor | float | None],
    generator: torch.Generator | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The logits of a batch that has passed `enter`, with noise σᵢ on layer i, or none for `None`.

    Also returns, for each dense layer that sees one vector, the norms of its noisy inputs, with a
    constant 1 where it has a bias.
    """
    sizes: list[Tensor] = []
    places = [node for node in network.nodes if isinstance(node.op, Affine)]
    ops = {
        node: _Noisy(layer, sigma, generator, sizes)
        for node, layer, sigma in zip(places, network.layers, sigmas, strict=True)
    }
    nodes = rewrite(network.nodes, lambda old, new: replace(new, op=ops.get(old, old.op)))
    return evaluate(nodes, entered).reshape(len(entered), -1), sizes


@dataclass(frozen=True, eq=False)
class _Noisy(Op):
    layer: Affine
    sigma: Tensor | float | None
    generator: torch.Generator | None
    sizes: list[Tensor] = field(repr=False)

    def __call__(self, *inputs: Tensor) -> Tensor:
        x, layer = inputs[0], self.layer
        clean = layer(x)
        if sees_one_vector(layer):  # Its outputs get independent noise, which is quicker to draw.
            size = torch.linalg.vector_norm(x.flatten(1), dim=1)
            self.sizes.append(size if layer.bias is None else (size.square() + 1).sqrt())
            if self.sigma is None:
                return clean
            scale = (self.sigma * self.sizes[-1]).reshape(-1, *[1] * (clean.ndim - 1))
            return torch.addcmul(clean, scale, self._normal(x, clean.shape[1:]))
        if self.sigma is None:
            return clean

        def move(row: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return replace(layer, weight=weight, bias=bias)(row[None])[0]

        noise = [self._normal(x, p.shape) for p in (layer.weight, layer.bias) if p is not None]
        moved: Tensor = torch.vmap(move)(x, *noise)
        return clean + self.sigma * moved

    def _normal(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.randn(len(x), *shape, generator=self.generator, dtype=x.dtype, device=x.device)


def _unshaped(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node
