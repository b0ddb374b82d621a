"""A network's layers as the theorems want them: their norms, reference weights and noise."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from genbound._base.errors import InputError, argument
from genbound._base.progress import track
from genbound._models.torch.module import TorchModule
from genbound._network.found_layers import find_layers
from genbound._network.network import Network, evaluate
from genbound._network.ops import SLACK, Activation, Affine, Dense, Diagonal, Op, Reshape
from genbound._results.result import Layer
from genbound.theory._profile import Graph, LayerNorms, Step

Reference = tuple[Affine | None, ...]
"""W⁰ for each layer. `None` is zero."""


def reference_layers(network: Network, init: Network) -> Reference:
    """The initialisation's dense layers and convolutions, with nothing folded into them.

    A scale that the initialisation shares with the trained model, such as a standardiser, may have
    been learned. So it never enters W⁰, and a diagonal layer's W⁰ is zero.
    """
    ours, theirs = (
        [layer for layer in net.layers if not isinstance(layer, Diagonal)]
        for net in (network, init)
    )
    for layer, other in zip_longest(ours, theirs):
        if layer is None or other is None:
            raise InputError(
                f"{argument('init')} has {len(theirs)} layers, but the model has {len(ours)}."
            )
        if (layer.kind, layer.weight.shape) != (other.kind, other.weight.shape):
            raise InputError(
                f"{argument('init')} is not this model's initialisation: its {other.name} has "
                f"shape {tuple(other.weight.shape)}, and {layer.name} has "
                f"{tuple(layer.weight.shape)}."
            )
    partners = {layer: other.unfolded or other for layer, other in zip(ours, theirs, strict=True)}
    return tuple(partners.get(layer) for layer in network.layers)


def layer_records(network: Network, *, tight: bool, spectra: bool) -> tuple[Layer, ...]:
    """Each layer with its proven operator norm and, if asked, its singular values."""
    layers = track(network.layers, "Layer norms", len(network.layers))
    return tuple(_record(layer, tight, spectra) for layer in layers)


def found_records(
    model: TorchModule, example: Any, device: torch.device, *, tight: bool, spectra: bool
) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    """The same for a module that has no graph, and the names of its other parameters."""
    with model.running():
        found = find_layers(model.source, example)
        sites = track(found.sources, "Layer norms", len(found.sources))
        layers = (site.layer(model.source).detached().to(device, None) for site in sites)
        return tuple(_record(layer, tight, spectra) for layer in layers), found.others


def _record(layer: Affine, tight: bool, spectra: bool) -> Layer:
    if not layer.weight.isfinite().all():
        raise InputError(f"The model's layer {layer.name} holds NaN or infinite weights.")
    shape, norm = layer.shape(), layer.norm(tight=tight)
    sizes = shape.inputs, shape.outputs, shape.parameters
    spectrum = layer.singular_values() if spectra else ()
    return Layer(layer.name, layer.kind, *sizes, norm.upper, norm.lower, spectrum)


def layer_norms(
    network: Network, records: Sequence[Layer], reference: Reference
) -> tuple[LayerNorms, ...]:
    """All the norms that the theorems read, each rounded up."""
    layers = network.layers
    biased = any(layer.bias is not None for layer in layers)
    norms = []
    for layer, record, start in zip(layers, records, reference, strict=True):
        spectral, moved = record.norm_upper, layer.minus(start)
        last = layer is layers[-1]
        norms.append(
            LayerNorms(
                spectral=spectral,
                bias=float(layer.bias_norm()) * SLACK,
                frobenius=float(layer.frobenius()) * SLACK,
                augmented=layer.augmented_norm(spectral, last=last) if biased else spectral,
                distance=float(moved.parameter_norm()) * SLACK,
                row_distance=float(moved.row_norms()) * SLACK,
            )
        )
    return tuple(norms)


def head_difference(network: Network) -> torch.Tensor | None:
    """The norm of the difference of the last layer's rows, if it is dense and gives two logits."""
    node = network.nodes[-1].before(Reshape)
    head = node.op
    if not isinstance(head, Dense) or node.size != 2 or len(head.weight) != 2:
        return None
    rows = head.weight if head.bias is None else torch.cat([head.weight, head.bias[:, None]], 1)
    difference: torch.Tensor = torch.linalg.vector_norm(rows[1] - rows[0])
    return difference


def sees_one_vector(op: Op) -> bool:
    """Whether this is a dense layer applied once to each example."""
    return isinstance(op, Dense) and op.shape().positions == 1


def last_rows(network: Network, graph: Graph) -> tuple[Tensor, Step | None] | None:
    """The rows of a dense layer that gives the logits, one for each class; `None` without one.

    With them comes the activation before that layer, if a dense layer feeds the activation.
    """
    head = network.nodes[-1].before(Reshape)
    if not (isinstance(head.op, Dense) and sees_one_vector(head.op)):
        return None
    rows = head.op.weight
    if len(rows) == 1:
        rows = functional.pad(rows, (0, 0, 1, 0))
    before = head.inputs[0].before(Reshape)
    if isinstance(before.op, Activation) and sees_one_vector(before.inputs[0].before(Reshape).op):
        return rows, graph.steps[list(network.nodes).index(before)]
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
    sigma_of = dict(zip(network.layers, sigmas, strict=True))

    def normal(like: Tensor, shape: Sequence[int]) -> Tensor:
        return like.new_empty(len(like), *shape).normal_(generator=generator)

    def noisy(op: Op, x: Tensor, *others: Tensor) -> Tensor:
        clean = op(x, *others)
        if not isinstance(op, Affine):
            return clean
        if one_vector := sees_one_vector(op):
            size = torch.linalg.vector_norm(x.flatten(1), dim=1)
            sizes.append(size if op.bias is None else (size.square() + 1).sqrt())
        if (sigma := sigma_of[op]) is None:
            return clean
        if one_vector:  # Its outputs get independent noise, which is quicker to draw.
            scale = (sigma * sizes[-1]).reshape(-1, *[1] * (clean.ndim - 1))
            return torch.addcmul(clean, scale, normal(x, clean.shape[1:]))

        def move(row: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            return replace(op, weight=weight, bias=bias)(row[None])[0]

        noise = [normal(x, p.shape) for p in (op.weight, op.bias) if p is not None]
        moved: Tensor = torch.vmap(move)(x, *noise)
        return clean + sigma * moved

    return evaluate(network.nodes, entered, noisy).reshape(len(entered), -1), sizes
